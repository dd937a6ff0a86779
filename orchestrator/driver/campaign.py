"""What a sweep and the searches share: stored rows and running trials."""

import base64
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Protocol, cast

from orchestrator.core.options import settled_device
from orchestrator.core.reports import MeasureReport
from orchestrator.core.results import Ranked
from orchestrator.core.spec import Point, Spec
from orchestrator.core.study import Study
from orchestrator.core.task import Cluster, Finished, Placed, Waiting
from orchestrator.core.trial import FINDINGS, Trial
from orchestrator.driver.scheduler import Scheduler, Script, T
from orchestrator.driver.store import results_folder
from orchestrator.driver.store.freshness import Freshness, with_libraries
from orchestrator.driver.trial import aggregate, corrections
from orchestrator.driver.trial.lifecycle import eager_twin
from orchestrator.host.machine import machine_type
from orchestrator.host.redaction import redact, redact_row

_MOST_CPUS_PER_GPU = 8


class Observer(Protocol):
    def begin(self, points: Sequence[Point], resumed: int) -> None: ...

    def begin_search(self, keys: Sequence[str], resumed: int) -> None: ...

    def introduce(self, point: Point) -> None: ...

    def task_event(self, event: Placed | Waiting | Finished) -> None: ...

    def trial_finished(self, trial: Trial) -> None: ...

    def say(self, message: str) -> None: ...

    def ends_by(self, deadline: float) -> None: ...

    def measuring_on(self, state: str) -> None: ...


class Campaign:
    def __init__(
        self, cluster: Cluster, writer: results_folder.Writer, observer: Observer, study: Study
    ) -> None:
        self.cluster, self.observer, self.study = cluster, observer, study
        self._writer = writer
        # An earlier version may have stored what is a secret to this one.
        rows = (redact_row(one.to_dict()) for one in results_folder.read(writer.folder).values())
        self.stored = {row["id"]: Trial(**row) for row in rows}
        # This command's rows, new or resumed.
        self.trials: dict[str, Trial] = {}
        self.specs: dict[str, Spec] = {}
        self._machine_types = {machine_type(machine) for machine in cluster.machines}
        self._freshness = Freshness(cluster.machines)

    def settle(self, point: Point) -> Point:
        """Fills in the settings that were left to the hardware."""
        spec, per_gpu = point.spec, [cpus // gpus for cpus, gpus in self.cluster.shapes if gpus]
        device = settled_device(spec.device, has_gpus=bool(per_gpu))
        share = min([*per_gpu, _MOST_CPUS_PER_GPU]) if device.is_gpu and per_gpu else 1
        cpus = spec.cpus_per_rank or max(1, int(share))
        return replace(point, spec=replace(spec, device=device.name, cpus_per_rank=cpus))

    def resume(self, spec: Spec, *, even_cut: bool = False) -> Trial | None:
        """Takes over the stored row, if it still holds."""
        trial = self.stored.get(spec.id)
        if trial is None or (trial.stage == "cut" and not even_cut):
            return None
        ran_on = trial.environment.get("machines", [])
        lacks_profile = spec.profile and spec.sees_the_model and not trial.profile
        holds = (
            trial.status in FINDINGS
            and not corrections.why_outdated(trial, spec)
            # A rank that was killed could not say which files it had read.
            and (trial.sources or not ran_on or (not spec.sees_the_model and trial.status == "ok"))
            and all(
                (part in spec.overrules) == (part in trial.config["overrules"])
                for part in trial.environment.get("workload_has", ())
            )
            and not (lacks_profile and trial.status == "ok")
            and all(machine_type(machine) in self._machine_types for machine in ran_on)
            and not self._freshness.what_changed(trial)
        )
        if holds:
            self.trials[trial.id], self.specs[trial.id] = trial, spec
            for warning in self._freshness.unchecked(trial):
                self.observer.say(warning)
        return trial if holds else None

    def record(self, spec: Spec, trial: Trial, *, announce: bool = True) -> Trial:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        trial = corrections.stamped(with_libraries(replace(trial, finished_at=now)))
        earlier = None if trial.id in self.trials else self.stored.get(trial.id)
        if earlier and (
            reason := corrections.why_outdated(earlier, spec)
            or self._freshness.what_changed(earlier)
        ):
            trial = aggregate.noted(trial, f"the stored row was run again: {reason}")
        twin = eager_twin(spec)
        if trial.runs and twin and (eager := self.trials.get(twin.id)) and eager.runs:
            trial = aggregate.with_payback(trial, eager.metrics["step_time_s"])
        stored = self._writer.append(trial)
        self.trials[trial.id], self.specs[trial.id] = stored, spec
        if announce:
            self.observer.trial_finished(stored)
        return stored

    def run(self, scripts: Iterable[Script[T]], cohort: int = 1) -> list[T]:
        return list(Scheduler[T](self.cluster, self._on_event, cohort).run(scripts))

    def ranked(self, keep: Callable[[Trial], bool] = lambda trial: True) -> Ranked:
        return Ranked(filter(keep, self.trials.values()), study=self.study)

    def _on_event(self, event: Placed | Waiting | Finished) -> None:
        if isinstance(event, Finished):
            self._save_files(event)
        self.observer.task_event(event)

    def _save_files(self, event: Finished) -> None:
        for rank, text in event.outcome.logs.items():
            name = f"{results_folder.LOGS}/{event.task.name}-rank{rank}.log"
            self._writer.save(name, redact(text).encode())
        spec, reports = event.task.spec, event.outcome.reports
        if event.task.kind != "measure" or not spec.sees_the_model:
            return
        for rank, report in cast(dict[int, MeasureReport], reports).items():
            if (analysis := report["analysis"]) and (profile := analysis["profile"]):
                name = f"{results_folder.TRACES}/{spec.id}-rank{rank}.json.gz"
                self._writer.save(name, base64.b64decode(profile["trace"]))
                profile["trace"] = name
