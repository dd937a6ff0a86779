"""docs/extending.md, followed to the letter in a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from benchmarks.harness.processes import COMMAND, QUICK
from benchmarks.harness.replay import grid_of

PAGE = (ROOT / "docs/extending.md").read_text()


def insert(file, anchor, lines):
    before, found, after = Path(file).read_text().partition(anchor)
    assert found
    Path(file).write_text(before + found + lines + after)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("orchestrator", "conf"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_a_mode_a_precision_and_a_metric_take_one_file_and_one_row_each(checkout):
    files = re.findall(r"```python\n# (\S+\.py)\n(.*?)```", PAGE, re.DOTALL)
    rows = re.findall(r"```python\n# A row of (\w+), in (\S+)\n(.*?)```", PAGE, re.DOTALL)
    assert (len(files), len(rows)) == (3, 3)
    for file, code in files:
        Path(file).write_text(code)
    for table, file, row in rows:
        anchor = re.search(rf'{table} = Table\(\n +"\w+",\n', Path(file).read_text())[0]
        insert(file, anchor, f"{row},")
    sweep = ["capture=eager,no_gc", "precision=fp32,coarse", "device=cpu", "output=out", *QUICK]
    done = subprocess.run([*COMMAND, *sweep], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # The default MLP has two linear layers.
    for words in (r" tensors\b.*\n─+\n1 .* 4\b", r"no_gc +ok ✓", r"coarse +eager +ok ✓"):
        assert re.search(words, done.stdout), done.stdout
    stored = map(json.loads, Path("out/results.jsonl").read_text().splitlines())
    found = {(row["capture_used"], row["config"]["precision"]): row for row in stored}
    assert {row["metrics"]["parameter_tensors"] for row in found.values()} == {4}
    plain = found["eager", "fp32"]["losses"]
    assert found["no_gc", "fp32"]["losses"] == plain != found["no_gc", "coarse"]["losses"]


def test_a_new_key_at_its_default_changes_no_id(checkout):
    spec = "orchestrator/core/spec.py"
    insert(spec, "class Spec:\n", '    flavour: str = "auto"\n')
    insert(spec, "class Measure:\n", "    seconds: float = 1.0\n")
    insert(spec, '`parallel` may have."""\n', "    lanes: int = 1\n")
    insert("conf/orchestrator.yaml", "\nparallel:\n", "  lanes: 1\n")
    program = (
        "import sys; from orchestrator.config.composer import composer\n"
        "from orchestrator.config.grid import build_grid\n"
        "with composer() as source:\n"
        "    print(*(point.spec.id for point in build_grid(source, sys.argv[1:]).points))"
    )
    keys = ["flavour=auto,math", "measure.seconds=1,2", "parallel.lanes=1,2"]
    ids = subprocess.check_output([sys.executable, "-c", program, *keys], text=True).split()
    assert ids[0] == grid_of("verify=true").points[0].spec.id
    assert len(set(ids)) == 8
