"""The runs that verify one trial, in order."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orchestrator.core.reports import VerifyReport
from orchestrator.core.spec import Measure, Spec
from orchestrator.core.task import Check, Outcome, Task
from orchestrator.driver.scheduler import Request, Script
from orchestrator.driver.verify import explain
from orchestrator.driver.verify.judge import (
    MEANINGLESS,
    MOST_JITTERS,
    Judgement,
    Problem,
    judge,
    judge_curve,
    rounding_of,
)
from orchestrator.driver.verify.masks import fault_in_masks
from orchestrator.driver.verify.procedure import Procedure, further_run
from orchestrator.driver.verify.reference import pairs_for
from orchestrator.driver.verify.verdict import NoVerdict, Verdict

_HANDED_OVER = "depend on the rank or the run, so the reference was given the trial's"


class Verification(Procedure):
    def __init__(
        self,
        spec: Spec,
        run_own: Callable[[Task], Script[Outcome]],
        seen: Callable[[Outcome], None],
    ) -> None:
        super().__init__(spec, run_own, seen)
        self._pair = next(pairs_for(spec))
        # For the trial, and for the reference.
        self._ours, self._theirs = Check(), Check(replicas=spec.replicas)

    @property
    def _compared(self) -> Spec:
        return self._pair.trial

    def _verify(self, timed_losses: list[float]) -> Script[Verdict]:
        expected = yield from self._first_reference()
        if self._adapt_to(expected):
            expected = yield from self._reference()
        probes = yield from self._probe()
        if probes[0]["first_weights"] != expected["first_weights"]:
            self._ours = replace(self._ours, sends_weights=True)
            probes = yield from self._probe(may_fail=True)
            self._theirs = replace(self._theirs, weights=probes[0]["weights"])
            expected = yield from self._reference()
            self._notes.append(f"its first weights {_HANDED_OVER}")
        if _batches(probes) != _batches([expected]):
            if fault := _fault_in_batches(probes, expected):
                return Verdict(False, fault)
            probes, expected = yield from self._on_the_trials_batches(probes, expected)
        if not all(math.isfinite(step.get("loss", 0.0)) for step in expected["steps"]):
            return Verdict(None, "the reference's loss is not finite")
        spec, jittered = self._pair.trial, list[VerifyReport]()
        while (found := judge(spec, probes, expected, jittered)).problems:
            self._differs = True
            if len(jittered) == MOST_JITTERS:
                return (yield from self._mismatch(found, probes, expected))
            jittered.append((yield from self._reference(jitter=self._jitter(len(jittered)))))
        if found.too_noisy:
            reason = f"rounding to {rounding_of(spec).name} alone swamps its gradients"
            failed = max(found.errors.get(kind, 0) for kind in ("gradient", "output")) > MEANINGLESS
            return Verdict(None, reason, found.errors, {"failed": failed})
        if fault := (yield from self._check_masks()):
            return Verdict(False, fault, found.errors)
        if any(name in probes[0]["partial"] for name in _moved_buffers(expected)):
            self._notes.append("buffers that see only a rank's part of the batch were not compared")
        return (yield from self._check_curve(timed_losses, found, probes, expected))

    def _first_reference(self) -> Script[VerifyReport]:
        """Settles on the first pair whose reference fits."""
        too_large = None
        for pair in pairs_for(self._timed):
            self._pair = pair
            elsewhere = pair.reference.device != pair.trial.device
            self._theirs = replace(self._theirs, on_another_device=elsewhere)
            try:
                expected = yield from self._reference()
            except NoVerdict as error:
                if too_large is None and error.status != "oom":
                    raise
                too_large = too_large or error
                continue
            if concession := self._pair.concession:
                self._notes.append(
                    f"verified {concession}: plain fp32 on one rank ran out of memory"
                )
            return expected
        assert too_large is not None
        raise too_large

    def _adapt_to(self, expected: VerifyReport) -> bool:
        """Makes the two sides alike. Returns whether the reference has to run again for that."""
        spec, before = self._pair.trial, self._theirs
        if expected["random"]:
            # A mask is drawn in the order of its tensor's memory.
            differs = spec.splits_activations or spec.kernels.channels_last
            if differs or spec.device != self._pair.reference.device:
                self._ours = replace(self._ours, dropout="none")
            elif spec.on_gpus:
                self._ours = replace(self._ours, dropout="outside kernels")
            self._ours = replace(self._ours, draws_as_reference=True)
            self._theirs = replace(
                before, dropout=self._ours.dropout, stages=spec.degree("pipeline")
            )
        if spec.replicas > 1:
            own_buffers = bool(_moved_buffers(expected)) and not spec.broadcasts_buffers
            moving = tuple(expected["moving"])
            self._theirs = replace(self._theirs, own_buffers=own_buffers, moving=moving)
        return self._theirs != before

    def _on_the_trials_batches(
        self, probes: list[VerifyReport], expected: VerifyReport
    ) -> Script[tuple[list[VerifyReport], VerifyReport]]:
        """Unless the data is repeatable on both sides, and yet depends on the layout."""
        sending = yield from self._probe(sends_batches=True, may_fail=True)
        batches = _sent(sending)
        given = yield from self._reference(batches=batches, weights=sending[0]["weights"])
        is_plain = all(probe["has_plain_data"] for probe in sending)
        if is_plain and _batches([given]) == _batches([expected]) and self._timed.world_size > 1:
            return probes, expected
        self._theirs = replace(self._theirs, batches=batches, weights=sending[0]["weights"])
        self._notes.append(f"its batches {_HANDED_OVER}")
        return sending, given

    def _mismatch(
        self, found: Judgement, probes: list[VerifyReport], expected: VerifyReport
    ) -> Script[Verdict]:
        spec, problem, parted = self._pair.trial, found.problems[0], None
        if expected["random"] and spec.device != self._pair.reference.device:
            reason = f"{problem}; but the CPU, where the reference ran, draws other random numbers"
            return Verdict(None, reason, found.errors, {"failed": True})
        if not self._theirs.batches and _batches(probes) != _batches([expected]):
            cause = "the workload makes other batches on several ranks than on one"
            return _explained(problem, found, None, "", cause)
        if problem.quantity in ("loss", "output", "gradient"):
            parted = yield from self._trace(problem.step)
        cause = explain.likely_cause(spec, problem, parted, probes[0], expected)
        return _explained(problem, found, *explain.place_of(problem, parted), cause)

    def _trace(self, step: int) -> Script[str | None]:
        try:
            sends = bool(self._theirs.batches)
            probes = yield from self._probe(traced_step=step, sends_batches=sends, may_fail=True)
            inputs = {"batches": _sent(probes) if sends else (), "weights": probes[0]["weights"]}
            expected = yield from self._reference(traced_step=step, **inputs)
        except NoVerdict:
            return None
        return explain.first_to_part(self._pair.trial, probes, expected)

    def _check_masks(self) -> Script[str | None]:
        """Of the dropout that had to be off. A replay's masks cannot be seen."""
        spec = self._pair.trial
        if self._ours.dropout == "all":
            return None
        if spec.capture_mode.replays_whole_step:
            self._notes.append("dropout inside attention and recurrent kernels was not checked")
            return None
        return fault_in_masks((yield from self._run_own(Task("masks", spec))).by_rank)

    def _check_curve(
        self,
        losses: list[float],
        found: Judgement,
        probes: list[VerifyReport],
        expected: VerifyReport,
    ) -> Script[Verdict]:
        """The timed run's own losses, if the reference can take the very same steps."""
        spec = self._timed
        redrawn = self._ours.dropout != "all" or any(probe["redrawn"] for probe in probes)
        redrawn |= expected["random"] and spec.compiles and not spec.capture_mode.replays_whole_step
        differs = (
            self._theirs.batches or self._theirs.weights or self._pair.trial != spec or redrawn
        )
        # A loss scaler skips the first steps, and the reference does not.
        if differs or not losses or spec.number_format.scales_loss:
            return Verdict(True, None, found.errors, {"curve_steps": 0})
        try:
            curve, jittered = (yield from self._curve()), list[list[float]]()
        except NoVerdict as error:
            self._notes.append(f"the curve of losses was not compared: {error}")
            curve, jittered = [], []
        while (late := judge_curve(spec, losses, curve, jittered)).problems:
            self._differs = True
            if len(jittered) == MOST_JITTERS:
                late.errors |= found.errors
                return _explained(late.problems[0], late, None, "", explain.cause_of_curve(spec))
            jittered.append((yield from self._curve(jitter=self._jitter(len(jittered)))))
        steps = min(len(losses), len(curve))
        return Verdict(True, None, found.errors | late.errors, {"curve_steps": steps})

    def _jitter(self, seed: int) -> tuple[str, int]:
        return rounding_of(self._timed).name, seed

    def _probe(self, *, may_fail: bool = False, **changes: Any) -> Script[list[VerifyReport]]:
        """Unless it `may_fail`, its failure is the trial's."""
        task = Task("probe", self._pair.trial, check=replace(self._ours, **changes))
        return (yield from (further_run if may_fail else self._run_own)(task)).by_rank

    def _reference(self, **changes: Any) -> Script[VerifyReport]:
        task = Task("reference", self._pair.reference, check=replace(self._theirs, **changes))
        return (yield from self._shared(task))

    def _curve(self, **changes: Any) -> Script[list[float]]:
        timed = self._timed.measure
        spec = replace(self._pair.reference, measure=Measure(0, timed.warmup + timed.steps))
        task = Task("curve", spec, check=replace(self._theirs, **changes))
        return (yield from self._shared(task))["losses"]

    def _shared(self, task: Task) -> Script[Any]:
        outcome = yield Request(task, keep=not (task.check.batches or task.check.weights))
        if outcome.failure:
            raise NoVerdict("the reference run", outcome.failure)
        self._seen(outcome)
        return outcome.reports[0]


def _explained(
    problem: Problem, found: Judgement, module: str | None, where: str, cause: str
) -> Verdict:
    reason = f"{problem}.{where} Likely cause: {cause}"
    return Verdict(False, reason, found.errors, {"module": module, "cause": cause})


def _batches(reports: list[VerifyReport]) -> set[tuple[int, str, str]]:
    """Each micro-batch's step, place and digest."""
    return {
        (index, place, digest)
        for report in reports
        for index, step in enumerate(report["steps"])
        for place, digest in step["batches"].items()
    }


def _sent(probes: list[VerifyReport]) -> tuple[str, ...]:
    by_replica = {probe["replica"]: probe["batches"] for probe in probes}
    return tuple(by_replica[replica] for replica in sorted(by_replica))


def _fault_in_batches(probes: list[VerifyReport], expected: VerifyReport) -> str | None:
    ours, theirs = _batches(probes), _batches([expected])
    if len(ours) > len(theirs):
        return (
            "the ranks of one replica get different batches. Likely cause: `batch` depends on the "
            "rank, or on a generator of its own in place of `rng`"
        )
    mine, plain = (len({(step, digest) for step, _, digest in each}) for each in (ours, theirs))
    if mine == len(expected["steps"]) * len(probes[0]["steps"][0]["batches"]) < plain:
        return (
            "all replicas train on the same batches. Likely cause: the data comes from an iterator "
            "or a generator of its own, which starts alike on every rank; draw from `rng`"
        )
    return None


def _moved_buffers(reference: VerifyReport) -> set[str]:
    states = (state for step in reference["steps"] for state in step.get("state", {}).values())
    return {name for state in states for name in state["buffer"]}
