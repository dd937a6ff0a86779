"""Where a trial parts from the reference, and the likely cause."""

import math
from statistics import median

from orchestrator.core.options import EAGER, FP32
from orchestrator.core.reports import Sketches, VerifyReport
from orchestrator.core.spec import Spec
from orchestrator.driver.verify.differences import ALL, ratio
from orchestrator.driver.verify.judge import OF_THE_OPTIMIZER, Problem, rounding_of

# Two gradients whose ratio is this steady differ only by a factor.
_STEADY = 0.05
_CROSSES_A_CUT = (
    "a tensor besides the hidden state crosses a cut between stages, as a skip connection or an "
    "auxiliary loss does"
)


def first_to_part(spec: Spec, probes: list[VerifyReport], reference: VerifyReport) -> str | None:
    """Such as "output of blocks.1", in the order in which the reference computed them."""
    ours: dict[tuple[str, str, tuple[int, ...]], list[list[float]]] = {}
    for probe in probes:
        for key, values in _first_calls(probe).items():
            ours.setdefault(key, []).append(values)
    errors = [
        (key[0], ratio(max(math.dist(mine, theirs) for mine in ours[key]), math.hypot(*theirs)))
        for key, theirs in _first_calls(reference).items()
        if key in ours
    ]
    for_losses, for_tensors = rounding_of(spec).tolerances
    # Rounding grows from module to module, and a fault stands out from it.
    worst = max((error for _, error in errors), default=0.0)
    limit = min(for_tensors, max(for_losses, worst / 4))
    return next((what for what, error in errors if error > limit), None)


def place_of(problem: Problem, parted: str | None) -> tuple[str | None, str]:
    """The module, and a sentence about it."""
    if parted:
        return parted.partition(" of ")[2], f" The first to part is the {parted}."
    if problem.name == ALL or problem.quantity == "output":
        return None, ""
    module = problem.name.rpartition(".")[0] or "the model"
    if problem.quantity == "gradient":
        return module, f" The modules' outputs agree, and backward first parts in {module}."
    return module, ""


def likely_cause(
    spec: Spec, problem: Problem, parted: str | None, probe: VerifyReport, reference: VerifyReport
) -> str:
    mine, theirs = (report["steps"][problem.step] for report in (probe, reference))
    if problem.quantity in OF_THE_OPTIMIZER:
        return _of_the_optimizer(spec, problem)
    if problem.quantity in ("buffer", "frozen weight"):
        if spec.sharding.shards_parameters and problem.quantity == "frozen weight":
            return "forward changes this weight, and FSDP throws the gathered copy away"
        return f"forward changes this tensor, and does so otherwise under {_changes(spec)}"
    if parted is None and problem.step and spec.capture_mode.replays_whole_step:
        return f"capture={spec.capture_mode.name} replays something that changes between steps"
    if parted is None and problem.quantity == "gradient":
        return _of_backward(spec, _common_factor(mine["gradient"], theirs["gradient"]))
    if parted and reference["random"] and _is_output_without_weights(parted, reference):
        return f"that module draws other random numbers under {_changes(spec)}"
    if spec.degree("pipeline") > 1:
        return _CROSSES_A_CUT
    if parted and spec.degree("context") > 1:
        return "that code mixes tokens outside attention, and sees only part of the sequence"
    if parted and spec.degree("tensor") > 1:
        return "that code needs all features, and gets only a slice"
    if not parted and spec.capture_mode is not EAGER:
        return (
            f"capture={spec.capture_mode.name} computes something else: the modules' outputs agree "
            "when the step is not captured"
        )
    return f"{'that code' if parted else 'the loss'} acts otherwise under {_changes(spec)}"


def cause_of_curve(spec: Spec) -> str:
    return (
        "something changes later in training, such as a term that begins at some step, and does "
        f"so otherwise under {_changes(spec)}"
    )


def _of_backward(spec: Spec, factor: float | None) -> str:
    if factor:
        return f"all gradients are {factor:.3g} times the reference's: a sum or a scale is wrong"
    if spec.checkpointing:
        return "a recomputed block does not repeat its forward pass, as with a draw of its own"
    if spec.degree("pipeline") > 1:
        return _CROSSES_A_CUT
    if spec.splits_activations:
        return "a gradient from part of the features or the sequence is not summed over the ranks"
    return f"a hook, a custom backward or the averaging acts otherwise under {_changes(spec)}"


def _is_output_without_weights(parted: str, reference: VerifyReport) -> bool:
    side, _, module = parted.partition(" of ")
    inside = "" if module == "the model" else f"{module}."
    return side == "output" and not any(n.startswith(inside) for n in reference["roundings"])


def _of_the_optimizer(spec: Spec, problem: Problem) -> str:
    if problem.quantity == "gradient norm":
        return "clipping measures other gradients than the whole model's"
    if problem.quantity == "rounded copy":
        return "the update of the fp32 master does not reach the model"
    lead = "given the same gradients, the optimizer takes another step"
    if problem.quantity == "weight decay":
        return f"{lead}; its weight decay differs"
    if spec.sharding.shards_parameters or spec.degree("tensor") > 1:
        return f"{lead}; one that works on whole matrices, such as Adafactor, sees only shards here"
    return f"{lead}; its rate, betas, epsilon or state differ under {_changes(spec)}"


def _changes(spec: Spec) -> str:
    """From the reference."""
    changed = {
        f"capture={spec.capture_mode.name}": spec.capture_mode is not EAGER,
        f"precision={spec.precision}": spec.number_format is not FP32,
        f"world_size={spec.world_size}": spec.world_size > 1,
        f"parallel={spec.sharding.name}": spec.sharding.name != spec.on_one_rank().sharding.name,
        f"checkpointing={str(spec.checkpointing).lower()}": spec.checkpointing,
        **dict.fromkeys(spec.kernel_settings, True),
        f"transform._target_={spec.transform.get('_target_')}": spec.transform,
    }
    return " or ".join(setting for setting, is_set in changed.items() if is_set)


def _common_factor(mine: Sketches, theirs: Sketches) -> float | None:
    ours, expected = ([v for name in theirs for v in each.get(name, ())] for each in (mine, theirs))
    if len(ours) != len(expected) or not any(expected):
        return None
    factor = median(a / b for a, b in zip(ours, expected, strict=True) if b)
    rest = math.dist(ours, [factor * value for value in expected])
    is_whole = rest < _STEADY * math.dist(ours, expected)
    return factor if is_whole else None


def _first_calls(report: VerifyReport) -> dict[tuple[str, str, tuple[int, ...]], list[float]]:
    found: dict[tuple[str, str, tuple[int, ...]], list[float]] = {}
    for what, micro_batch, shape, values in report["trace"]:
        found.setdefault((what, micro_batch, tuple(shape)), values)
    return found
