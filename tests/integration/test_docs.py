"""The manual's code runs, its commands compose, and it names every key."""

import os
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

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LESSONS = [
    page for page in PAGES if page.stem in ("README", "tutorial") or page.parent.name == "guides"
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()


def commands():
    for page in PAGES:
        for line in shell_lines(page):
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
    shutil.copytree(ROOT / "examples", "examples")
    cut = words.index("--") if "--" in words else len(words)
    assert main([*words[:cut], "--cfg", "job", "--resolve", *words[cut:]]) == 0


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("page", LESSONS, ids=lambda page: page.stem)
def test_lessons_work_word_for_word(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for source in blocks(page, "python"):
        (tmp_path / "my_model.py").write_text(source)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    lines = [line for line in shell_lines(page) if not line.startswith(("make ", "source "))]
    assert lines
    for line in lines:
        done = subprocess.run(
            ["bash", "-c", line],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        print(f"$ {line}\n{done.stderr}{done.stdout}")
        # On a busy machine, `compare` may find a slowdown that is not there.
        assert done.returncode in ((0, 1) if " compare " in line and not done.stderr else (0,)), (
            line
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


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
