"""The capture modes by name."""

from collections.abc import Callable
from functools import partial

from orchestrator.runtime.capture.compile import CompiledStep
from orchestrator.runtime.capture.eager import EagerStep
from orchestrator.runtime.capture.graph import replayed_step
from orchestrator.runtime.capture.harvest import HarvestedStep
from orchestrator.runtime.capture.recipe import Recipe
from orchestrator.runtime.capture.step import Step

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
