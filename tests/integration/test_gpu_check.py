"""`make gpu-check`, shrunk for a CPU."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT

from benchmarks import gpu_check


def test_the_stages_go_on_after_a_failure_and_after_a_hang(tmp_path):
    groups = [
        {"fails": (["-c", "print('MISS  a target'); exit(1)"], 20)},
        {"hangs": (["-c", "import time; time.sleep(60)"], 0.5), "passes": (["-c", ""], 20)},
    ]
    file = tmp_path / "results.json"
    assert not gpu_check.check_all(groups, file, seconds=60, side_by_side=2, about={})
    stages = json.loads(file.read_text())["stages"]
    statuses = {name: stage["status"] for name, stage in stages.items()}
    assert statuses == {"fails": "failed", "hangs": "out of time", "passes": "passed"}
    assert stages["fails"]["targets"] == ["MISS  a target"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_stage_passes_on_a_cpu(tmp_path):
    file = tmp_path / "results.json"
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--device=cpu", f"--output={file}"]
    status = subprocess.run(command).returncode
    stages = json.loads(file.read_text())["stages"]
    assert {n: s["output"] for n, s in stages.items() if s["status"] != "passed"} == {}
    assert (status, len(stages)) == (0, 7)
