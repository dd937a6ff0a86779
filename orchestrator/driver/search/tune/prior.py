"""What `plan` predicts of a space's places, and how much each prediction rests on each rate."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from orchestrator.core.hardware import Hardware
from orchestrator.core.options import PRECISIONS
from orchestrator.core.space import Place
from orchestrator.core.spec import Spec
from orchestrator.core.study import Objective
from orchestrator.driver.plan.step import PlannedStep

_MOST_PLACES = 512
# The factor by which a rate may well be off.
_DOUBT_OF_A_GPU, _DOUBT_OF_A_CPU = 1.3, 2.0
# The powers of the samples in a step, and of the ranks, in each metric that goes by speed.
_POWERS = {
    "samples_per_s": (1, 0),
    "samples_per_s_per_device": (1, -1),
    "cost_per_million_samples": (1, -1),
    "step_time_s": (0, 0),
}


class Forecast(NamedTuple):
    # The logarithm of the score, but for a constant.
    value: float
    # How far that moves if a rate is as far off as it may be, for each rate.
    shifts: list[float]


def can_forecast(goals: list[Objective]) -> bool:
    return len(goals) == 1 and goals[0].follows_step_time and goals[0].metric in _POWERS


def forecasts(
    steps: Mapping[Place, tuple[Spec, PlannedStep]], hardware: Hardware, goal: Objective
) -> dict[Place, Forecast]:
    """Of the most promising places."""
    of_samples, of_ranks = _POWERS[goal.metric]

    def value(place: Place, on: Hardware) -> float:
        spec, step = steps[place]
        samples = step.trace["samples"] * spec.accumulation * spec.replicas
        return math.log(samples**of_samples * spec.world_size**of_ranks / sum(step.time(on)))

    values = {place: value(place, hardware) for place in steps}
    kept = sorted(values, key=values.__getitem__)[-_MOST_PLACES:]
    others = list(_otherwise(hardware))
    return {
        place: Forecast(values[place], [(value(place, a) - value(place, b)) / 2 for a, b in others])
        for place in kept
    }


def _otherwise(hardware: Hardware) -> Iterator[tuple[Hardware, Hardware]]:
    """With one rate higher, and with it lower."""
    doubt = _DOUBT_OF_A_GPU if hardware.is_gpu else _DOUBT_OF_A_CPU
    constants = hardware.constants

    def moved(names: tuple[str, ...], factor: float) -> Hardware:
        changes = {name: factor * getattr(constants, name) for name in names}
        return replace(hardware, constants=replace(constants, **changes))

    def in_16_bits(factor: float) -> Hardware:
        rates = hardware.tflops.items()
        return replace(hardware, tflops={k: v * factor ** PRECISIONS[k].is_low for k, v in rates})

    for names in (
        ("launch_s",),
        ("replay_s", "kernel_s"),
        ("product_efficiency", "convolution_efficiency", "attention_efficiency"),
        ("memory_efficiency",),
        ("link_efficiency", "network_efficiency"),
    ):
        yield moved(names, doubt), moved(names, 1 / doubt)
    # A CPU may have units for them, or else emulate them.
    yield in_16_bits(doubt**2), in_16_bits(doubt**-2)
