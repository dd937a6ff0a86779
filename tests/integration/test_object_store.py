"""Results at an S3 URI, against a local S3-compatible server."""

from pathlib import Path

import pytest
from helpers import ROOT, custom

import orchestrator
from benchmarks.harness.processes import QUICK
from orchestrator import ConfigError
from orchestrator.host import shipping
from orchestrator.report import sinks


@pytest.mark.slow
def test_a_sweep_is_stored_in_and_resumed_from_a_bucket(s3, folder):
    overrides = [*custom("known.linear"), "output=s3://bucket/study", "device=cpu", *QUICK]
    (first,) = orchestrator.sweep([*overrides, "seed=0"], quiet=True)
    both = orchestrator.sweep([*overrides, "seed=0,1"], quiet=True)
    assert first in both
    assert list(orchestrator.load("s3://bucket/study")) == list(both)
    assert len(s3.ls("bucket/study/rows", refresh=True)) == 2
    assert s3.cat(f"bucket/study/logs/{first.id}-measure-0-rank0.log") == b"hello from the model\n"
    assert not Path("runs").exists()


def test_tensorboard_is_written_to_a_bucket(s3, folder):
    results = orchestrator.load(ROOT / "tests/stored/format-1")
    sinks.send(results, {"tensorboard": "s3://bucket/board"}, pytest.fail)
    assert len(s3.find("bucket/board")) == len(results)
    assert not Path("s3:").exists()


def test_a_wrong_uri_is_named(s3):
    with pytest.raises(ConfigError, match="s3://bucket/nothing is not a results folder"):
        orchestrator.load("s3://bucket/nothing")
    with pytest.raises(orchestrator.OrchestratorError, match="output=s3://no-bucket/x"):
        orchestrator.sweep(["output=s3://no-bucket/x"])
    with pytest.raises(ConfigError, match="output=nonsense://x"):
        orchestrator.sweep(["output=nonsense://x"])


def test_only_code_and_data_are_shipped(tmp_path):
    kept = ["model.py", "data/train.txt"]
    left = [".env", ".git/config", "env/pyvenv.cfg", "out/results.jsonl", "big/a.bin", "data/x.pt"]
    for name in kept + left:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / ".rayignore").write_text("big/\n*.pt\n")
    assert shipping.files_to_ship(tmp_path) == sorted(map(Path, kept))
