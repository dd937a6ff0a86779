"""The relative errors of one step, by quantity and tensor."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

from orchestrator.core.reports import CheckedStep, Sketches, VerifyReport

# In place of a tensor's name.
ALL = "all"
# A tensor far smaller than its peers is mostly rounding error; judge it on their scale.
_FLOOR = 0.05
# A change in a tensor is known only to within so many of its own rounding errors.
_ROUNDINGS = 4
# The weights' squared norm is known to within this, so a smaller decay is judged on its scale.
_SMALL_DECAY = 5e-4

Errors = dict[tuple[str, str], float]


def differences(probes: list[VerifyReport], reference: VerifyReport, index: int) -> Errors:
    """The largest over the ranks, in the order in which they are worth reporting."""
    expected, steps = reference["steps"][index], [probe["steps"][index] for probe in probes]
    found: Errors = {}
    if "output" in expected:
        outputs = {name: values for step in steps for name, values in step["output"].items()}
        return dict(_by_tensor("output", outputs, expected["output"]))
    # A loss can pass through zero, where relative error means nothing.
    loss = fmean(step["loss"] for step in steps)
    found["loss", ALL] = ratio(abs(loss - expected["loss"]), max(abs(expected["loss"]), 1e-2))
    if "gradient" not in expected:
        return found
    roundings, usual = _roundings([*probes, reference]), _usual_gradients(reference)
    # Backward reaches the last one first.
    gradients = dict(reversed(expected["gradient"].items()))
    for step in steps:
        _keep_largest(found, _by_tensor("gradient", step["gradient"], gradients, least=usual))
    for probe, step in zip(probes, steps, strict=True):
        # Each replica has its own values of these, and so its own decay.
        apart = reference["moving"] if probe["replica"] else []
        _keep_largest(found, _of_the_optimizer(step, expected, roundings, apart))
    _keep_largest(found, _of_the_state(probes, expected, index, roundings))
    return found


def ratio(difference: float, scale: float) -> float:
    if difference == 0:
        return 0.0
    return difference / scale if scale and not math.isnan(difference + scale) else math.inf


def _of_the_optimizer(
    got: CheckedStep, expected: CheckedStep, roundings: dict[str, float], apart: list[str]
) -> Iterator[tuple[tuple[str, str], float]]:
    if "norm" in expected:
        yield ("gradient norm", ALL), ratio(abs(got["norm"] - expected["norm"]), expected["norm"])
    mine, theirs = (
        {name: values for name, values in step["update"].items() if name not in apart}
        for step in (got, expected)
    )
    sizes = [
        math.hypot(*(math.hypot(*values) for values in each.values())) for each in (mine, theirs)
    ]
    slack = _ROUNDINGS * math.hypot(*(roundings.get(name, 0.0) for name in theirs))
    yield ("update size", ALL), ratio(_beyond(abs(sizes[0] - sizes[1]), slack), sizes[1])
    yield from _by_tensor("update", mine, theirs, roundings=roundings)
    # A pipeline knows nothing of the weights that get no gradient.
    if not apart and mine.keys() == theirs.keys():
        gap = abs(got["decay"] - expected["decay"])
        yield ("weight decay", ALL), ratio(gap, max(abs(expected["decay"]), _SMALL_DECAY))
    yield from ((("rounded copy", name), math.inf) for name in got["stale"])


def _of_the_state(
    probes: list[VerifyReport], expected: CheckedStep, index: int, roundings: dict[str, float]
) -> Iterator[tuple[tuple[str, str], float]]:
    """Each stage holds all that is outside the blocks, and the one that uses it counts."""
    by_stage: dict[tuple[str, int], Errors] = defaultdict(dict)
    for probe in probes:
        for replica, state in probe["steps"][index]["state"].items():
            both: Any = state, expected["state"][replica]
            for kind, quantity, floor in (
                ("buffer", "buffer", _FLOOR),
                ("frozen", "frozen weight", 0),
            ):
                mine, theirs = (
                    {name: v for name, v in each[kind].items() if name not in probe["partial"]}
                    for each in both
                )
                errors = _by_tensor(quantity, mine, theirs, roundings=roundings, floor=floor)
                _keep_largest(by_stage[replica, probe["stage"]], errors)
    agreed = [
        (key, min(each.get(key, 0.0) for (other, _), each in by_stage.items() if other == replica))
        for (replica, _), own in by_stage.items()
        for key in own
        if key[1] != ALL
    ]
    yield from agreed
    yield from (((quantity, ALL), error) for (quantity, _), error in agreed)


def _by_tensor(
    quantity: str,
    mine: Sketches,
    theirs: Sketches,
    *,
    least: dict[str, float] | None = None,
    roundings: dict[str, float] | None = None,
    floor: float = _FLOOR,
) -> Iterator[tuple[tuple[str, str], float]]:
    """`least` has the smallest scale on which to judge each."""
    distances = {
        name: _beyond(_distance(mine, theirs, name), _ROUNDINGS * (roundings or {}).get(name, 0.0))
        for name in theirs | mine
    }
    sizes = {name: math.hypot(*theirs.get(name, ())) for name in distances}
    whole = math.hypot(*sizes.values())
    typical = whole / math.sqrt(len(sizes) or 1)
    for name, distance in distances.items():
        scale = max(sizes[name], floor * typical, (least or {}).get(name, 0.0))
        yield (quantity, name), ratio(distance, scale)
    yield (quantity, ALL), ratio(math.hypot(*distances.values()), whole)


def _keep_largest(found: Errors, more: Iterator[tuple[tuple[str, str], float]]) -> None:
    for key, error in more:
        found[key] = max(found.get(key, 0.0), error)


def _roundings(reports: list[VerifyReport]) -> dict[str, float]:
    found: dict[str, float] = {}
    for report in reports:
        for name, size in report["roundings"].items():
            found[name] = max(found.get(name, 0.0), size)
    return found


def _usual_gradients(reference: VerifyReport) -> dict[str, float]:
    """A bias's gradient can cancel out on one batch, and its rounding error does not."""
    steps = [step["gradient"] for step in reference["steps"]]
    return {
        name: median(math.hypot(*step.get(name, ())) for step in steps)
        for name in set().union(*steps)
    }


def _distance(first: Sketches, second: Sketches, name: str) -> float:
    if name in first and name in second:
        return math.dist(first[name], second[name])
    return math.hypot(*first.get(name, ()), *second.get(name, ()))


def _beyond(distance: float, slack: float) -> float:
    return 0.0 if distance <= slack else distance - slack
