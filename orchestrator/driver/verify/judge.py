"""Which differences from the reference are more than rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from orchestrator.core.options import FP32, Precision
from orchestrator.core.reports import VerifyReport
from orchestrator.core.spec import Spec
from orchestrator.driver.verify.differences import ALL, differences, ratio

# Some models magnify rounding. They are allowed this many times what jittering the reference's
# own weights by one rounding error does to it.
NOISE_FACTOR = 6.0
# One jitter may miss a jump, such as a token's change of expert, that the trial's rounding makes.
MOST_JITTERS = 3
# An allowance beyond this would let a plainly wrong gradient through.
MEANINGLESS = 0.9
# An optimizer that follows real gradients scales one that is pure rounding error up to a full step.
_UPDATE_DIRECTION = 10.0
# Both sides make these from the same gradients, in fp32.
OF_THE_OPTIMIZER = ("gradient norm", "update size", "update", "weight decay", "rounded copy")


class Problem(NamedTuple):
    step: int
    quantity: str
    name: str
    error: float
    allowed: float
    precision: str

    def __str__(self) -> str:
        return self.against("eager fp32 on one rank")

    def against(self, reference: str) -> str:
        what = self.quantity if self.name == ALL else f"{self.quantity} of {self.name}"
        return (
            f"step {self.step}: the {what} differs from {reference} by "
            f"{self.error:.2g}, relative; {self.precision} allows {self.allowed:.2g}"
        )


@dataclass
class Judgement:
    problems: list[Problem] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    # Rounding alone swamps the first step's gradients or outputs.
    too_noisy: bool = False


def rounding_of(spec: Spec) -> Precision:
    """The coarsest number format in the step."""
    formats = filter(None, (spec.number_format, spec.parallel_options.wire))
    return max(formats, key=lambda precision: precision.tolerances)


def judge(
    spec: Spec,
    probes: list[VerifyReport],
    reference: VerifyReport,
    jittered: Sequence[VerifyReport] = (),
) -> Judgement:
    """`probes` has one entry a rank. Without `jittered`, only the stated tolerances apply."""
    found, rounding, prescribed = Judgement(), rounding_of(spec), reference["prescribed"]
    rerouted = _first_rerouted(probes[0], reference) if rounding is not FP32 else None
    for index in range(len(reference["steps"])):
        wobbles = [differences([each], reference, index) for each in jittered]
        for (quantity, name), error in differences(probes, reference, index).items():
            if quantity in OF_THE_OPTIMIZER and rerouted is not None and index >= rerouted:
                continue
            precision = FP32 if prescribed and quantity in OF_THE_OPTIMIZER else rounding
            stated = precision.tolerances[quantity != "loss"]
            if not prescribed and quantity in ("update", "weight decay"):
                stated *= _UPDATE_DIRECTION
            noise = max((wobble.get((quantity, name), 0.0) for wobble in wobbles), default=0.0)
            if precision is not rounding:  # the jitter is coarser than what it stands for here
                noise *= precision.rounding / rounding.rounding
            allowed = max(stated, NOISE_FACTOR * noise)
            if name == ALL:
                found.errors[quantity] = max(found.errors.get(quantity, 0.0), error)
                decisive = index == 0 and quantity in ("gradient", "output")
                found.too_noisy |= decisive and allowed > MEANINGLESS
            if not error <= allowed:
                found.problems.append(
                    Problem(index, quantity, name, error, allowed, precision.name)
                )
    return found


def judge_curve(
    spec: Spec, losses: list[float], reference: list[float], jittered: Sequence[list[float]] = ()
) -> Judgement:
    """Rounding builds up along a curve, so each step is allowed the most noise up to the next."""
    precision, found = rounding_of(spec), Judgement()
    wobbles = [[*accumulate(_curve_errors(each, reference), max)] for each in jittered if each]
    for index, error in enumerate(_curve_errors(losses, reference)):
        noise = max((wobble[: index + 2][-1] for wobble in wobbles), default=0.0)
        allowed = max(precision.tolerances[0], NOISE_FACTOR * noise)
        found.errors["loss curve"] = max(found.errors.get("loss curve", 0.0), error)
        if not error <= allowed:
            found.problems.append(Problem(index, "timed loss", ALL, error, allowed, precision.name))
    return found


def _curve_errors(losses: list[float], reference: list[float]) -> list[float]:
    """On the scale of the mean loss so far, since a loss may fall to zero."""
    sums = accumulate(map(abs, reference))
    return [
        ratio(abs(mine - theirs), max(abs(theirs), total / count, 1e-2))
        for count, (mine, theirs, total) in enumerate(zip(losses, reference, sums, strict=False), 1)
    ]


def _first_rerouted(probe: VerifyReport, reference: VerifyReport) -> int | None:
    """The step in which rounding gave work to an expert that the other side left idle.

    From there on, the optimizers have not had the same gradients.
    """
    sides = [[set(step.get("gradient", ())) for step in r["steps"]] for r in (probe, reference)]
    routed = set().union(*(set.union(*side) - set.intersection(*side) for side in sides))
    parted = (index for index, (a, b) in enumerate(zip(*sides, strict=True)) if (a ^ b) & routed)
    return next(parted, None)
