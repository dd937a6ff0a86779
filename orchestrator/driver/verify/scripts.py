"""The runs that verify a script's trial against the same script untouched, rank by rank."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal

from orchestrator.core.reports import VerifyReport
from orchestrator.core.spec import Spec
from orchestrator.core.task import Check, Outcome, Task
from orchestrator.driver.scheduler import Request, Script
from orchestrator.driver.verify.judge import (
    MEANINGLESS,
    MOST_JITTERS,
    Judgement,
    judge,
    judge_curve,
    rounding_of,
)
from orchestrator.driver.verify.procedure import Procedure
from orchestrator.driver.verify.reference import reference_of
from orchestrator.driver.verify.verdict import NoVerdict, Verdict

_UNTOUCHED = "the untouched script"


class ScriptVerification(Procedure):
    def __init__(
        self,
        spec: Spec,
        run_own: Callable[[Task], Script[Outcome]],
        seen: Callable[[Outcome], None],
    ) -> None:
        super().__init__(spec, run_own, seen)
        self._reference = reference_of(spec)
        # On a GPU, a low precision's attention kernel draws other masks.
        is_unlike = spec.on_gpus and spec.number_format.is_low
        self._check = Check(dropout="outside kernels" if is_unlike else "all")

    def _verify(self, timed_losses: list[float]) -> Script[Verdict]:
        spec = self._timed
        expected = yield from self._untouched("reference")
        probes = (yield from self._run_own(Task("probe", spec, check=self._check))).by_rank
        if spec.loader.workers is not None and _inputs(probes) != _inputs(expected):
            self._reference = replace(self._reference, loader=spec.loader)
            expected = yield from self._untouched("reference")
            self._notes.append(
                "its batches are random, and workers draw other numbers; the script that it was "
                "compared with has the same workers"
            )
        if not all(math.isfinite(s["loss"]) for rank in expected for s in rank["steps"]):
            return Verdict(None, f"the loss of {_UNTOUCHED} is not finite")
        jittered: list[list[VerifyReport]] = []
        while (found := _judged(spec, probes, expected, jittered)).problems:
            self._differs = True
            if not jittered and _inputs(probes) != _inputs(expected):
                again = yield from self._untouched("reference", repeat=1)
                if _inputs(again) != _inputs(expected):
                    return Verdict(
                        None,
                        "the script does not repeat: two untouched runs have other weights or "
                        "batches. Seed each of its generators with a fixed number",
                    )
            if len(jittered) == MOST_JITTERS:
                return Verdict(False, found.problems[0].against(_UNTOUCHED), found.errors)
            jittered.append((yield from self._untouched("reference", jitter=len(jittered))))
        if found.too_noisy:
            reason = f"rounding to {rounding_of(spec).name} alone swamps its gradients"
            failed = found.errors.get("gradient", 0) > MEANINGLESS
            return Verdict(None, reason, found.errors, {"failed": failed})
        redrawn = self._check.dropout != "all" or any(probe["redrawn"] for probe in probes)
        if redrawn or not timed_losses:
            return Verdict(True, None, found.errors, {"curve_steps": 0})
        return (yield from self._check_curve(timed_losses, found))

    def _check_curve(self, losses: list[float], found: Judgement) -> Script[Verdict]:
        curve, jittered = _mean_losses((yield from self._untouched("measure"))), list[list[float]]()
        while (late := judge_curve(self._timed, losses, curve, jittered)).problems:
            self._differs = True
            if len(jittered) == MOST_JITTERS:
                return Verdict(
                    False, late.problems[0].against(_UNTOUCHED), found.errors | late.errors
                )
            jittered.append(
                _mean_losses((yield from self._untouched("curve", jitter=len(jittered))))
            )
        steps = min(len(losses), len(curve))
        return Verdict(True, None, found.errors | late.errors, {"curve_steps": steps})

    def _untouched(
        self,
        kind: Literal["reference", "measure", "curve"],
        *,
        repeat: int = 0,
        jitter: int | None = None,
    ) -> Script[list[Any]]:
        check = self._check if kind == "reference" else Check()
        if jitter is not None:
            check = replace(check, jitter=(rounding_of(self._timed).name, jitter))
        outcome = yield Request(Task(kind, self._reference, repeat, check), keep=True)
        if outcome.failure:
            raise NoVerdict(_UNTOUCHED, outcome.failure)
        self._seen(outcome)
        return outcome.by_rank


def _judged(
    spec: Spec,
    probes: list[VerifyReport],
    expected: list[VerifyReport],
    jittered: list[list[VerifyReport]],
) -> Judgement:
    whole = Judgement()
    for probe, reference, *others in zip(probes, expected, *jittered, strict=True):
        found = judge(spec, [probe], reference, others)
        whole.problems += found.problems
        whole.too_noisy |= found.too_noisy
        for quantity, error in found.errors.items():
            whole.errors[quantity] = max(whole.errors.get(quantity, 0.0), error)
    return whole


def _inputs(reports: list[VerifyReport]) -> list[Any]:
    return [(r["first_weights"], [step["batches"] for step in r["steps"]]) for r in reports]


def _mean_losses(reports: list[Any]) -> list[float]:
    return [fmean(step) for step in zip(*(report["losses"] for report in reports), strict=False)]
