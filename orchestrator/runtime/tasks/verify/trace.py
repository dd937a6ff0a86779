"""Sketches of each module's input and output in one step, to find where two runs part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.flops.counter import is_recomputing, uncaptured
from orchestrator.runtime.tasks.verify.sketch import Part, sketch
from orchestrator.runtime.trainer import Trainer

# Which tensor it is, in which micro-batch; its shape; its sketch.
Entry = tuple[str, str, list[int], list[float]]


@contextmanager
def tracing(trainer: Trainer, entries: list[Entry]) -> Iterator[None]:
    """The step runs uncaptured, since a replay calls no hook."""
    has_placeholders = trainer.layout.pipeline is not None

    def note(what: str, value: Any) -> None:
        # In a dry run, and before its own blocks, a stage has no real activations.
        if is_recomputing() or (has_placeholders and not torch.is_grad_enabled()):
            return
        plain = (t for t in Tree(value).tensors if type(t) is torch.Tensor and not t.is_nested)
        for tensor in (t for t in plain if t.is_floating_point() and t.layout == torch.strided):
            values = sketch(Part.whole(tensor))[:-1]
            entries.append((what, str(trainer.micro_batch), list(tensor.shape), values))
            return

    def before(name: str, module: Any, args: Any) -> None:
        note(f"input of {name}", args)

    def after(name: str, module: Any, args: Any, output: Any) -> None:
        note(f"output of {name}", output)

    with ExitStack() as stack:
        for name, module in trainer.model.named_modules():
            name = name or "the model"
            stack.enter_context(module.register_forward_pre_hook(partial(before, name)))
            stack.enter_context(module.register_forward_hook(partial(after, name)))
        stack.enter_context(uncaptured())
        yield
