"""The life of one trial: measure it, verify it, repeat it."""

from collections.abc import Callable, Generator
from dataclasses import asdict, replace

from orchestrator.core import units
from orchestrator.core.options import EAGER
from orchestrator.core.spec import Point, Spec
from orchestrator.core.task import Failure, Outcome, Task
from orchestrator.core.trial import Trial
from orchestrator.driver.scheduler import Request, Script
from orchestrator.driver.trial import summary, timing, verify
from orchestrator.host import fingerprints


class _Stopped(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def run_trial(
    point: Point, *, shared: bool = False, enough: Callable[[Trial], bool] = lambda trial: False
) -> Script[Trial]:
    """`shared` runs are wanted by other trials too. `enough` may end it after one run."""
    spec = point.spec
    trial = Trial(
        spec.id, "ok", config=asdict(spec), choices=point.choices, position=point.position
    )
    try:
        if reason := spec.illegal():
            raise _Stopped(Failure("invalid", reason))
        yield from _run_trial(spec, trial, shared, enough)
    except _Stopped as stop:
        trial.status, trial.error = stop.failure.status, stop.failure.message
        timing.forget(trial)
    return trial


def measure_again(finalists: list[tuple[Spec, Trial]], runs: dict[str, int]) -> Script[None]:
    """One run at a time, taking turns. The runs that chose a finalist do not count for it."""
    fresh: dict[str, list[Outcome]] = {trial.id: [] for _, trial in finalists}
    for round_ in range(max(runs.values())):
        for spec, trial in finalists[:: -1 if round_ % 2 else 1]:
            if trial.id in fresh and round_ < runs[trial.id]:
                task = Task("measure", spec, spec.measure.repeats + round_)
                try:
                    fresh[trial.id].append((yield from _run(Request(task), trial)))
                except _Stopped as stop:
                    trial.status, trial.error = stop.failure.status, stop.failure.message
                    timing.forget(trial)
                    del fresh[trial.id]
    for spec, trial in finalists:
        if trial.id in fresh:
            trial.earlier_runs, trial.stage = trial.runs, "final"
            timing.add(trial, spec, fresh[trial.id])


def eager_twin(spec: Spec) -> Spec | None:
    """The spec against which a capture has to pay for itself."""
    return None if spec.capture_mode is EAGER else spec.captured_as(EAGER)


def _run_trial(
    spec: Spec, trial: Trial, shared: bool, enough: Callable[[Trial], bool]
) -> Script[None]:
    outcomes = [(yield from _run(Request(Task("measure", spec), shared), trial))]
    summary.describe(trial, spec, outcomes[0])
    _check_memory(spec, trial)
    timing.add(trial, spec, outcomes)
    to_verify = spec.verify and spec.kind == "model" and not verify.is_reference(spec)
    if (to_verify or spec.measure.repeats > 1) and enough(trial):
        trial.stage = "cut"
        trial.notes.append("cut short after one run, and not verified")
    else:
        if to_verify:
            yield from _verify(spec, trial)
        for repeat in range(1, spec.measure.repeats):
            task = Task("measure", spec, repeat)
            outcomes.append((yield from _run(Request(task, shared), trial)))
        timing.add(trial, spec, outcomes)
    if spec.profile and spec.kind == "model":
        summary.add_profile(trial, spec, outcomes[0])


def _check_memory(spec: Spec, trial: Trial) -> None:
    metrics = trial.metrics
    peak = metrics.get("peak_memory_bytes") or metrics.get("peak_reserved_bytes") or 0
    if spec.max_memory and peak > spec.max_memory:
        held, limit = units.size(peak), units.size(spec.max_memory)
        raise _Stopped(Failure("oom", f"a rank holds {held}, over max_memory={limit}"))


def _verify(spec: Spec, trial: Trial) -> Script[None]:
    plain = Task("reference", verify.reference_of(spec), derandomize=True)
    reference = yield Request(plain, keep=True)
    if failure := reference.failure:
        cause = failure.message.splitlines()[0]
        verdict = verify.Verdict(None, f"the reference run ended as {failure.status}: {cause}")
    else:
        _check_sources(trial, reference)
        expected = reference.reports[0]
        task = Task("probe", spec, derandomize=expected["dropout"] or expected["random"])
        probes = list((yield from _run(Request(task), trial)).reports.values())
        verdict = verify.judge(spec, probes, expected)
        if not verdict.verified:
            noise = yield Request(
                replace(plain, kind="noise", jitter=verify.rounding_of(spec).name), keep=True
            )
            verdict = verify.judge(spec, probes, expected, noise.reports.get(0))
    trial.verified = verdict.verified
    trial.verification = {"errors": verdict.errors, "reason": verdict.reason}
    if verdict.verified is False:
        raise _Stopped(Failure("mismatch", str(verdict.reason)))
    if verdict.verified is None:
        trial.notes.append(f"unverified: {verdict.reason}")


def _run(request: Request, trial: Trial) -> Generator[Request, Outcome, Outcome]:
    outcome = yield request
    if outcome.machines:
        trial.environment.setdefault("machines", outcome.machines)
    if outcome.retries:
        trial.notes.append(f"a run was retried {outcome.retries}x after losing a node or its agent")
    _check_sources(trial, outcome)
    if outcome.failure:
        raise _Stopped(outcome.failure)
    # Any rank of a program may be the one that prints its steps.
    reports = outcome.reports
    if all("silence" in report for report in reports.values()):
        raise _Stopped(Failure("error", reports[0]["silence"]))
    return outcome


def _check_sources(trial: Trial, outcome: Outcome) -> None:
    trial.sources = fingerprints.merged(trial.sources, outcome.sources)
    for name, mark in outcome.sources.items():
        if name.endswith(".py") and trial.sources[name] != mark:
            raise _Stopped(
                Failure("error", f"{name} was edited while this trial ran; run it again")
            )
