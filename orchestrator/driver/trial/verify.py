"""Verification: does a trial compute what plain eager fp32 on one rank computes?

A probe is a list of steps. Each holds a loss and, per quantity and tensor, a short linear sketch
whose distance from another sketch estimates the distance between the tensors themselves.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any

from orchestrator.core.options import EAGER, FP32, Precision
from orchestrator.core.reports import VerifyReport
from orchestrator.core.spec import Measure, Spec

# Some models magnify rounding. They are allowed this many times what jittering the reference's
# own weights by one rounding error does to it.
NOISE_FACTOR = 6.0
# An allowance beyond this would let a plainly wrong gradient through.
_MEANINGLESS = 0.9
# A tensor far smaller than its peers is mostly rounding error; judge it on their scale.
_FLOOR = 0.05
# Adaptive optimizers scale a gradient that is pure rounding error up to a full step, so the
# direction of an update is far noisier than its size.
_UPDATE_DIRECTION = 10.0

Sketches = dict[str, list[float]]


@dataclass
class Verdict:
    verified: bool | None
    reason: str | None = None
    errors: dict[str, float] = field(default_factory=dict)


def is_reference(spec: Spec) -> bool:
    plain = spec.capture_mode is EAGER and spec.number_format is FP32 and spec.world_size == 1
    return plain and not spec.checkpointing and not spec.sharded


def rounding_of(spec: Spec) -> Precision:
    """The coarsest number format in the step."""
    formats = filter(None, (spec.number_format, spec.parallel_options.wire))
    return max(formats, key=lambda precision: precision.tolerances)


def reference_of(spec: Spec) -> Spec:
    """The same training on one rank. Settings that cannot matter are reset, so trials share it."""
    return replace(
        spec.on_one_rank(),
        accumulation=spec.accumulation * spec.replicas,
        nodes=None,
        placement=replace(spec.placement, exclusive=False),
        precision=FP32.name,
        master_weights=False,
        checkpointing=False,
        measure=Measure(),
        peak_tflops=None,
        labels={},
    )


def judge(
    spec: Spec,
    probes: list[VerifyReport],
    reference: VerifyReport,
    jittered: VerifyReport | None = None,
) -> Verdict:
    """`probes` has one entry a rank. Without `jittered`, only the stated tolerances apply."""
    errors: dict[str, float] = {}
    problems, too_noisy, rounding = [], False, rounding_of(spec)
    usual = _usual_gradients(reference)
    for index, expected in enumerate(reference["steps"]):
        wobble = dict(_differences(jittered["steps"][index], expected, usual)) if jittered else {}
        for got in _whole_steps([probe["steps"][index] for probe in probes]):
            for (quantity, name), error in _differences(got, expected, usual):
                if quantity == "buffer" and spec.world_size > 1:
                    continue  # each rank keeps statistics of its own share of the work
                noise = NOISE_FACTOR * wobble.get((quantity, name), 0.0)
                allowed = max(_stated(rounding, quantity), noise)
                if name == "all":
                    errors[quantity] = max(errors.get(quantity, 0.0), error)
                    decisive = index == 0 and quantity in ("gradient", "output")
                    too_noisy |= decisive and allowed > _MEANINGLESS
                if not error <= allowed:
                    what = quantity if name == "all" else f"{quantity} of {name}"
                    problems.append(
                        f"step {index}: the {what} differs from eager fp32 on one rank by "
                        f"{error:.2g}, relative; {rounding.name} allows {allowed:.2g}"
                    )
    if problems and reference["random"] and spec.number_format is not FP32:
        return Verdict(None, "it draws random numbers, which differ between precisions", errors)
    if problems:
        return Verdict(False, problems[0], errors)
    if too_noisy:
        return Verdict(None, f"rounding to {rounding.name} alone swamps its gradients", errors)
    return Verdict(True, None, errors)


def _stated(precision: Precision, quantity: str) -> float:
    for_losses, for_tensors = precision.tolerances
    if quantity == "loss":
        return for_losses
    return for_tensors * (_UPDATE_DIRECTION if quantity == "update" else 1)


def _whole_steps(by_rank: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each rank's step, with the loss and the outputs of the whole global batch."""
    together: dict[str, Any] = {}
    if "loss" in by_rank[0]:
        together["loss"] = fmean(step["loss"] for step in by_rank)
    if "output" in by_rank[0]:
        together["output"] = {k: v for step in by_rank for k, v in step["output"].items()}
    return (step | together for step in by_rank)


def _usual_gradients(reference: VerifyReport) -> dict[tuple[str, str], float]:
    """A bias's gradient can cancel out on one batch, and its rounding error does not."""
    steps = [step["gradient"] for step in reference["steps"] if "gradient" in step]
    return {
        ("gradient", name): median(math.hypot(*step.get(name, ())) for step in steps)
        for name in set().union(*steps)
    }


def _differences(
    got: dict[str, Any], expected: dict[str, Any], usual: dict[tuple[str, str], float]
) -> Iterator[tuple[tuple[str, str], float]]:
    """Relative errors in one step, by quantity and tensor name ("all" for the whole)."""
    for quantity, theirs in expected.items():
        mine = got[quantity]
        if not isinstance(theirs, dict):
            # A loss can pass through zero, where relative error means nothing.
            scale = max(abs(theirs), 1e-2) if quantity == "loss" else abs(theirs)
            yield (quantity, "all"), _ratio(abs(mine - theirs), scale)
            continue
        distances = {name: _distance(mine, theirs, name) for name in mine | theirs}
        sizes = {name: math.hypot(*theirs.get(name, ())) for name in distances}
        whole = math.hypot(*sizes.values())
        if quantity != "update":
            floor = _FLOOR * whole / math.sqrt(len(sizes) or 1)
            for name, distance in distances.items():
                scale = max(sizes[name], floor, usual.get((quantity, name), 0.0))
                yield (quantity, name), _ratio(distance, scale)
        yield (quantity, "all"), _ratio(math.hypot(*distances.values()), whole)


def _distance(first: Sketches, second: Sketches, name: str) -> float:
    if name in first and name in second and len(first[name]) == len(second[name]):
        return math.dist(first[name], second[name])
    return math.hypot(*first.get(name, ()), *second.get(name, ()))


def _ratio(difference: float, scale: float) -> float:
    if difference == 0:
        return 0.0
    return difference / scale if scale else math.inf
