"""The life of one trial: measure it, verify it, repeat it."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

from orchestrator.core import units
from orchestrator.core.options import EAGER
from orchestrator.core.spec import Point, Spec
from orchestrator.core.task import Failure, Outcome, Task
from orchestrator.core.trial import Trial
from orchestrator.driver.scheduler import Request, Script
from orchestrator.driver.trial.aggregate import Evidence, aggregate, remeasured
from orchestrator.driver.verify.reference import is_reference
from orchestrator.driver.verify.scripts import ScriptVerification
from orchestrator.driver.verify.verdict import Verdict
from orchestrator.driver.verify.verification import Verification
from orchestrator.host import fingerprints

_CAUSE_CHARACTERS = 200


class _Stopped(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def run_trial(
    point: Point,
    *,
    shared: bool = False,
    enough: Callable[[Trial], bool] = lambda trial: False,
    go_on: Callable[[], bool] = lambda: True,
) -> Script[Trial]:
    """`shared` runs are wanted by other trials too.

    `enough` may end it after one run, unverified. `go_on` is asked before each later run.
    """
    evidence = Evidence()
    try:
        yield from _gather(point, evidence, shared, enough, go_on)
    except _Stopped as stop:
        evidence.failure = stop.failure
    return aggregate(point, evidence)


def measure_again(finalists: list[tuple[Spec, Trial]], runs: dict[str, int]) -> Script[list[Trial]]:
    """One run at a time, taking turns."""
    fresh = {trial.id: Evidence(sources=trial.sources) for _, trial in finalists}
    for round_ in range(max(runs.values())):
        for spec, trial in finalists[:: -1 if round_ % 2 else 1]:
            evidence = fresh[trial.id]
            if evidence.failure is None and round_ < runs[trial.id]:
                yield from run_again(spec, spec.measure.repeats + round_, evidence)
    return [remeasured(trial, spec, fresh[trial.id]) for spec, trial in finalists]


def run_again(spec: Spec, repeat: int, evidence: Evidence) -> Script[None]:
    """Adds a timed run to `evidence`, or its failure."""
    try:
        yield from _time(spec, repeat, evidence)
    except _Stopped as stop:
        evidence.failure = stop.failure


def eager_twin(spec: Spec) -> Spec | None:
    """The spec against which a capture has to pay for itself."""
    return None if spec.capture_mode is EAGER else spec.captured_as(EAGER)


def _gather(
    point: Point,
    evidence: Evidence,
    shared: bool,
    enough: Callable[[Trial], bool],
    go_on: Callable[[], bool],
) -> Script[None]:
    spec = point.spec
    if reason := spec.illegal():
        raise _Stopped(Failure("invalid", reason))
    # The losses of a script's first run are what its other trials are compared with.
    is_untouched = spec.kind == "script" and is_reference(spec)
    yield from _time(spec, 0, evidence, shared=shared or is_untouched)
    so_far = aggregate(point, evidence)
    _check_memory(spec, so_far)
    to_verify = spec.verify and spec.sees_the_model and not is_reference(spec)
    if (to_verify or spec.measure.repeats > 1) and enough(so_far):
        evidence.cut = True
        return
    if to_verify:
        evidence.verdict = verdict = yield from _verify(spec, evidence, so_far.losses)
        if verdict.verified is False:
            raise _Stopped(Failure("mismatch", str(verdict.reason)))
    for repeat in takewhile(lambda _: go_on(), range(1, spec.measure.repeats)):
        yield from _time(spec, repeat, evidence, shared=shared)


def _time(spec: Spec, repeat: int, evidence: Evidence, *, shared: bool = False) -> Script[None]:
    try:
        outcome = yield from _run(Request(Task("measure", spec, repeat), shared), evidence)
    except _Stopped as stop:
        if not stop.failure.in_analysis:
            raise
        # In new processes: the other ranks were left in the middle of a step.
        cause = stop.failure.message.splitlines()[0][:_CAUSE_CHARACTERS]
        lean = Task("measure", spec, repeat, analysis_failed=cause)
        outcome = yield from _run(Request(lean, shared), evidence)
    # Any rank of a program may be the one that prints its steps.
    if spec.kind == "command" and all(report["silence"] for report in outcome.by_rank):
        raise _Stopped(Failure("error", outcome.reports[0]["silence"]))
    evidence.timed.append(outcome)


def _check_memory(spec: Spec, trial: Trial) -> None:
    metrics = trial.metrics
    peak = metrics.get("peak_memory_bytes") or metrics.get("peak_reserved_bytes") or 0
    if spec.max_memory and peak > spec.max_memory:
        held, limit = units.size(peak), units.size(spec.max_memory)
        raise _Stopped(Failure("oom", f"a rank holds {held}, over max_memory={limit}"))


def _verify(spec: Spec, evidence: Evidence, losses: list[float]) -> Script[Verdict]:
    kind = ScriptVerification if spec.kind == "script" else Verification
    verification = kind(
        spec, lambda task: _run(Request(task), evidence), partial(_check_sources, evidence)
    )
    return (yield from verification.run(losses))


def _run(request: Request, evidence: Evidence) -> Script[Outcome]:
    outcome = yield request
    evidence.outcomes.append(outcome)
    _check_sources(evidence, outcome)
    if outcome.failure:
        raise _Stopped(outcome.failure)
    return outcome


def _check_sources(evidence: Evidence, outcome: Outcome) -> None:
    evidence.sources = fingerprints.merged(evidence.sources, outcome.sources)
    for name, mark in outcome.sources.items():
        if name.endswith(".py") and evidence.sources[name] != mark:
            raise _Stopped(
                Failure("error", f"{name} was edited while this trial ran; run it again")
            )
