"""Copies of the results in experiment trackers."""

import io
import os
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.core.results import Ranked
from orchestrator.core.settings import digest, flatten, settings_of
from orchestrator.core.trial import Trial
from orchestrator.host.patching import updated
from orchestrator.host.redaction import redact
from orchestrator.report import labels

# MLflow would report usage to its makers, and retry a dead server for minutes.
_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}
_LONGEST_PARAMETER = 6000
# `databricks` is MLflow's name for that service.
_IN_A_FILE = re.compile(r"(?P<scheme>sqlite:///|file:(?://)?|(?!.*://|databricks$))(?P<path>.+)")
_ON_LOOPBACK = re.compile(r"[\w+]+://([^/@]*@)?(localhost|127\.[\d.]+|\[::1\])([:/]|$)")


def anchored(targets: Mapping[str, str | None], folder: Path) -> dict[str, str]:
    """Those that are named, with each relative path taken from `folder`."""
    found = {}
    for name, target in targets.items():
        if target and (match := _IN_A_FILE.fullmatch(target)):
            found[name] = match["scheme"] + (folder / Path(match["path"]).expanduser()).as_posix()
        elif target:
            found[name] = target
    return found


def is_local(target: str) -> bool:
    """Whether it means something else on another machine."""
    return bool(_IN_A_FILE.fullmatch(target) or _ON_LOOPBACK.match(target))


def send(
    results: Ranked,
    targets: Mapping[str, str | None],
    warn: Callable[[str], None],
    origin: str = "",
) -> list[str]:
    """Returns the trackers written. One that fails costs a warning: the rows are stored already.

    `origin` tells their folder from others of its name.
    """
    written = []
    to_mlflow = partial(_to_mlflow, origin=origin or digest(str(results.output)))
    for name, sink in (("mlflow", to_mlflow), ("tensorboard", _to_tensorboard)):
        try:
            if target := targets.get(name):
                sink(results, target)
                written.append(name)
        except Exception as error:  # each has errors of its own
            cause = (redact(str(error)) or type(error).__name__).splitlines()[0]
            lacks_ours = isinstance(error, ImportError) and error.name
            hint = "; install the extra `track`" if lacks_ours else ""
            warn(f"warning: track.{name} was not written: {cause}{hint}")
    return written


def _to_mlflow(results: Ranked, uri: str, origin: str) -> None:
    """An experiment named after the results folder, with one run for each trial."""

    with updated(os.environ, _MLFLOW_DEFAULTS | dict(os.environ)):
        import mlflow
        from mlflow.entities import Metric, Param

        client, name = mlflow.MlflowClient(uri), Path(str(results.output)).name
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        for trial in results:
            alike = client.search_runs([experiment], f"tags.trial = '{trial.id}'")
            if any(run.data.tags.get("finished_at") == trial.finished_at for run in alike):
                continue
            earlier = [run for run in alike if run.data.tags.get("origin") == origin]
            tags = {"trial": trial.id, "status": trial.status, "verified": str(trial.verified)}
            tags["origin"] = origin
            run = client.create_run(experiment, tags=tags | {"finished_at": ""}, run_name=trial.id)
            now, id_ = int(time.time() * 1000), run.info.run_id
            metrics = [Metric(_plain(k), v, now, 0) for k, v in _numbers(trial).items()]
            metrics += [Metric("loss", loss, now, step) for step, loss in enumerate(trial.losses)]
            texts = _texts(trial).items()
            client.log_batch(
                id_, metrics, [Param(_plain(k), v[:_LONGEST_PARAMETER]) for k, v in texts]
            )
            client.set_terminated(id_, "FINISHED" if trial.status == "ok" else "FAILED")
            client.set_tag(id_, "finished_at", trial.finished_at)
            for old in earlier:
                client.delete_run(old.info.run_id)


def _to_tensorboard(results: Ranked, folder: str) -> None:
    """A run for each trial, with its settings as hyperparameters."""
    import fsspec
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    def scalars(values: dict[str, float]) -> Any:
        return Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in values.items()])

    files, root = fsspec.url_to_fs(folder, skip_instance_cache=True)
    for trial in results:
        summaries = [(0, hparams_pb(_texts(trial), trial.id)), (0, scalars(_numbers(trial)))]
        summaries += [(step, scalars({"loss": loss})) for step, loss in enumerate(trial.losses)]
        events = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        events += [Event(wall_time=time.time(), step=step, summary=one) for step, one in summaries]
        content = io.BytesIO()
        for event in events:
            RecordWriter(content).write(event.SerializeToString())
        if "file" in files.protocol:
            files.makedirs(f"{root}/{trial.id}", exist_ok=True)
        # One name, so that resuming replaces the file.
        files.pipe_file(f"{root}/{trial.id}/events.out.tfevents.orchestrator", content.getvalue())


def _numbers(trial: Trial) -> dict[str, float]:
    return {key: value for key, value in flatten(trial.metrics) if type(value) in (int, float)}


def _texts(trial: Trial) -> dict[str, str]:
    return {k: labels.text(v) for k, v in settings_of(trial.config, trial.choices).items()}


def _plain(key: str) -> str:
    return re.sub(r"[^\w. -]", "_", key)
