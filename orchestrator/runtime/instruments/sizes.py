"""Metrics that the workload itself tells."""

from orchestrator.runtime.instruments.timing import Timing
from orchestrator.runtime.trainer import Trainer


def parameters(trainer: Trainer, timing: Timing) -> int:
    return sum(shape.numel() for shape in trainer.layout.shapes.values())
