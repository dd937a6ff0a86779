"""The manual's code runs, its commands compose, and it names every key."""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import ROOT

import orchestrator
from orchestrator.cli import main
from orchestrator.config.schema import Config
from orchestrator.core.spec import Spec

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands():
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            name, *words = shlex.split(line, comments=True)
            if name == "orchestrator" and words[0] not in ("report", "compare", "apply"):
                yield words[words.index("--") + 1 :] if words[0] == "submit" else words


@pytest.mark.parametrize("name", ["capture.md", "metrics.md", "profiling.md"])
def test_snippets_run(name):
    (snippet,) = blocks(ROOT / "docs" / name, "python")
    namespace = {}
    exec(snippet, namespace)
    assert "model" in namespace


@pytest.mark.slow
def test_the_api_snippet_runs_and_its_winner_trains(folder, capsys):
    exec(*blocks(ROOT / "docs/api.md", "python"), {})
    assert "samples_per_s" in capsys.readouterr().out
    assert [trial.status for trial in orchestrator.load("runs/a")] == ["ok", "ok"]
    Path("my_model.py").write_text(blocks(ROOT / "README.md", "python")[0])
    check = "assert model.weight.equal(step.model.weight) and loss.isfinite()"
    program = "".join(blocks(ROOT / "docs/own-loop.md", "python")) + check
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_commands_compose(folder, words):
    Path("my_model.py").write_text(blocks(ROOT / "README.md", "python")[0])
    shutil.copy(ROOT / "examples/script/train.py", ".")
    cut = words.index("--") if "--" in words else len(words)
    assert main([*words[:cut], "--cfg", "job", "--resolve", *words[cut:]]) == 0


def test_every_key_is_documented():
    page = (ROOT / "docs/config.md").read_text()
    assert [key.name for key in fields(Config) if f"`{key.name}" not in page] == []


def test_results_of_format_1_open_whole():
    results = orchestrator.load(ROOT / "tests/stored/format-1")
    assert sorted(trial.status for trial in results) == ["invalid", "ok", "ok", "ok"]
    assert results.best.metrics["model_flops_per_step"] == 8 * 2 * (2 * 64 * 64 + 3 * 64 * 10)
    assert results.best.profile["bound"] == "launch"
    for name in ("table", "json", "csv", "markdown", "html"):
        assert main(["report", str(results.output), "--format", name]) == 0


def test_configs_of_format_1_keep_their_ids():
    for trial in orchestrator.load(ROOT / "tests/stored/format-1"):
        assert Spec.from_config(trial.config).id == trial.id
