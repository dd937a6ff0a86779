"""MLflow and TensorBoard, on real local stores."""

from dataclasses import replace

import pytest
from helpers import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import orchestrator
from orchestrator.driver.store import results_folder
from orchestrator.report import sinks

RESULTS = orchestrator.load(ROOT / "tests/stored/format-1")


def send(results, mlflow=None, tensorboard=None):
    warnings = []
    sinks.send(results, {"mlflow": mlflow, "tensorboard": tensorboard}, warnings.append)
    return warnings


def test_mlflow_gets_each_trial_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    uri, best = f"sqlite:///{tmp_path}/mlflow.db", RESULTS.best
    again = orchestrator.Results([replace(best, finished_at="later"), *RESULTS[1:]], RESULTS.output)
    assert send(RESULTS, uri) == send(again, uri) == []

    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("format-1").experiment_id])
    assert sorted(run.info.run_name for run in runs) == sorted(trial.id for trial in RESULTS)
    (run,) = (run for run in runs if run.info.run_name == best.id)
    assert run.data.metrics["samples_per_s"] == best.metrics["samples_per_s"]
    assert run.data.params["batch_size"] == str(best.config["batch_size"])
    assert [m.value for m in client.get_metric_history(run.info.run_id, "loss")] == best.losses


def test_folders_of_one_name_keep_their_own_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    for user, finished in [("one", "1"), ("other", "2"), ("one", "3")]:
        folder = tmp_path / user / "runs/a"
        with results_folder.writing(folder) as writer:
            writer.append(replace(RESULTS.best, finished_at=finished))
            sinks.send(orchestrator.load(folder), {"mlflow": uri}, pytest.fail, writer.origin())

    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("a").experiment_id])
    assert sorted(run.data.tags["finished_at"] for run in runs) == ["2", "3"]


def test_tensorboard_reads_what_is_written(tmp_path):
    assert send(RESULTS, tensorboard=str(tmp_path)) == send(RESULTS, None, str(tmp_path)) == []
    events = EventAccumulator(str(tmp_path / RESULTS.best.id)).Reload()
    assert [e.value for e in events.Scalars("loss")] == pytest.approx(RESULTS.best.losses)
    assert events.Scalars("parameters")[0].value == RESULTS.best.metrics["parameters"]
    assert b"batch_size" in next(iter(events.PluginTagToContent("hparams").values()))


def test_a_sink_that_fails_only_warns(tmp_path):
    (file := tmp_path / "a file").write_text("")
    warnings = send(RESULTS, "nonsense://x", str(file))
    assert [text.split()[1] for text in warnings] == ["track.mlflow", "track.tensorboard"]
