"""The capture modes by name."""

from collections.abc import Callable
from functools import partial

from orchestrator.runtime.capture.modes.compile import CompiledStep
from orchestrator.runtime.capture.modes.eager import EagerStep
from orchestrator.runtime.capture.modes.graph import replayed_step
from orchestrator.runtime.capture.modes.harvest import HarvestedStep
from orchestrator.runtime.capture.step import Step
from orchestrator.runtime.model.recipe import Recipe

_MODES: dict[str, Callable[[Recipe], Step]] = {
    "eager": EagerStep,
    "compile": CompiledStep,
    "harvest": partial(HarvestedStep, mode="harvest"),
    "compile_harvest": partial(HarvestedStep, mode="compile_harvest"),
    "graph": partial(replayed_step, mode="graph"),
    "fused": partial(replayed_step, mode="fused"),
}


def build_step(mode: str, recipe: Recipe) -> Step:
    return _MODES[mode](recipe)
