"""Config files as people save them, and shell completion."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from orchestrator.cli import main
from orchestrator.config.composer import composer
from orchestrator.config.grid import build_grid

CLEAN = """\
# @package _global_
defaults:
  - override /workload: resnet50
precision: bf16
checkpointing: true
workload:
  channels_last: true
optimizer:
  lr: 0.001
labels:
  who: Zoë
"""
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def save(folder, content, name="mine.yaml"):
    path = Path(folder, "experiment", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def spec(folder, *overrides):
    with composer([folder]) as source:
        return build_grid(source, ["experiment=mine", *overrides]).points[0].spec


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN.encode("utf-8-sig"), "mine.yaml"),
        (CLEAN.encode("utf-16"), "mine.yaml"),
        (CLEAN.replace("\n", "\r\n"), "mine.yaml"),
        (CLEAN.replace("\n", "\r"), "mine.yaml"),
        (f"\ufeff{CLEAN}".encode("utf-16-be"), "mine.yaml"),
        (CLEAN.replace("0.001", "1e-3"), "mine.yaml"),
        (CLEAN.replace("bf16", "BF16"), "mine.yaml"),
        (CLEAN.replace("true", "True"), "mine.yaml"),
        (CLEAN.replace("true", "yes"), "mine.yaml"),
        (CLEAN.replace("# @package _global_\n", ""), "mine.yaml"),
        (f"# My study\n---\n{CLEAN}", "mine.yaml"),
        (CLEAN, "mine.yml"),
    ],
    ids=range(12),
)
def test_it_gives_the_clean_files_result(tmp_path, content, name):
    clean = spec(save(tmp_path / "clean", CLEAN))
    assert (clean.precision, clean.workload["channels_last"]) == ("bf16", True)
    assert spec(save(tmp_path / "mes études", content, name)) == clean


def test_yes_is_true_on_the_command_line_too(tmp_path):
    folder = save(tmp_path, CLEAN.replace("true", "false"))
    found = spec(folder, "checkpointing=yes", "workload.channels_last=Yes")
    assert (found.checkpointing, found.workload["channels_last"]) == (True, True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("  lr", "\tlr"), "mine.yaml, line 9: YAML allows no tab"),
        (CLEAN.replace("  lr", "\xa0\xa0lr"), "mine.yaml, line 9: U+00A0"),
        (CLEAN + "precision: fp16\n", "duplicate key precision"),
        (CLEAN.encode("latin-1"), "mine.yaml is not UTF-8"),
        ("- a\n- b\n", "mine.yaml: expected `key: value`"),
        (BOMB, "limit of 10,000 values"),
        ("a: &a [*a]\n", "limit of 10,000 values"),
        ("a: " + "[" * 5000, "mine.yaml"),
        (CLEAN.replace("checkpointing", "checkpoiting"), "did you mean 'checkpointing'"),
        (CLEAN.replace("  who: Zoë", ""), "'experiment/mine': 'labels' is empty"),
        (CLEAN + "batch_size:\n", "'experiment/mine': 'batch_size' is empty"),
    ],
    ids=range(11),
)
def test_or_a_message_names_the_cause(tmp_path, capsys, content, words):
    assert main([f"--config-dir={save(tmp_path, content)}", "experiment=mine", "--cfg=job"]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "axes", [["seed=range(1000)", "batch_size=range(1,1001)"], ["seed=range(1e9)"]]
)
def test_a_million_points_are_refused(capsys, axes):
    assert main(axes) == 2
    assert "the limit is 100,000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tu", ["tune", "tune.budget=", "tune.objective=", "tune.seconds="]),
        ("plan seed=1,2 capture=eager,f", ["capture=eager,fused"]),
        ("workload=gpt workload.he", ["workload.heads="]),
        ("precision=b", ["precision=bf16"]),
    ],
)
def test_bash_completes(line, expected):
    script = """
        PATH="$1:$PATH"; eval "$(orchestrator -sc install=bash)"
        COMP_LINE=$2; words=($2); COMP_CWORD=$((${#words[@]} - 1))
        $(complete -p orchestrator | sed 's/.*-F //; s/ .*//'); echo "${COMPREPLY[@]}"
    """
    command = ["bash", "-c", script, "bash", Path(sys.executable).parent, f"orchestrator {line}"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.split() == expected


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"orchestrator {version('ray-torch-orchestrator')}\n"
