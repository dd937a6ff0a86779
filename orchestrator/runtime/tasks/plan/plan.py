"""Traces a workload's step on hollow tensors, as one rank of a group that does not exist."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.options import ACTIVATION_AXES
from orchestrator.core.reports import PlanReport
from orchestrator.core.spec import Spec
from orchestrator.core.task import Tracing
from orchestrator.core.trace import Trace, Update
from orchestrator.runtime.backend import failures
from orchestrator.runtime.backend.torch_private import join_fake_group
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.builder import Built, build
from orchestrator.runtime.capture.update.eager import needs_closure
from orchestrator.runtime.instruments.census import samples_and_tokens
from orchestrator.runtime.model import kernels
from orchestrator.runtime.model.feed import sample_batch
from orchestrator.runtime.parallel.cuts import obstacles_to_cuts
from orchestrator.runtime.parallel.experts import mixtures_in
from orchestrator.runtime.parallel.mesh import ParallelDims, set_current_dims
from orchestrator.runtime.tasks.plan.gpu_kernels import GpuKernels
from orchestrator.runtime.tasks.plan.hollow import Hollow
from orchestrator.runtime.tasks.plan.traced_step import TracedStep, trace_update


def plan(spec: Spec, tracing: Tracing) -> PlanReport:
    """`spec` is one eager replica with no pipeline. The driver works the rest out."""
    gc.disable()  # it would take a third of the time, and free tensors at chance moments
    join_fake_group(0, spec.world_size)
    set_current_dims(dims := ParallelDims(spec, "cpu"))
    with GpuKernels() if spec.on_gpus else nullcontext(), Hollow() as hollow:
        model = _Model(build(spec, dims, torch.device("cpu"), use_ddp=False), hollow)
        if tracing.finds_cuts:
            model.find_cuts()
        return {"traces": [_attempt(model, size) for size in tracing.batch_sizes]}


def _attempt(model: "_Model", batch_size: int) -> Trace | dict[str, Any]:
    """One size may fail alone, as a batch of one does in a batch norm."""
    try:
        return model.trace(batch_size)
    except Exception as error:
        return {"failure": asdict(failures.explain(error, 0))}


class _Model:
    def __init__(self, built: Built, hollow: Hollow) -> None:
        self._layout = layout = built.layout
        self._spec, self._recipe, self._hollow = layout.spec, built.step.recipe, hollow
        if needs_closure(optimizer := self._recipe.optimizer):
            name = type(optimizer).__name__
            raise InvalidTrial(f"{name} cannot be planned: it decides from values")
        if self._spec.on_gpus:
            kernels.stop_emulating_fp8(layout.model)
        self._held = built.shards.stand_ins if built.shards else self._recipe.masters
        axes = [axis for axis in ACTIVATION_AXES if self._spec.degree(axis) > 1]
        self._axes = {str(layout.dims.whole.get_group(axis).group_name): axis for axis in axes}
        self._cuts: set[nn.Module] = set()
        self._obstacle: str | None = None
        self._update: Update | None = None

    def find_cuts(self) -> None:
        try:
            flow, blocks = self._layout.flow_between_stages(2, "parallel.pipeline")
            obstacles = obstacles_to_cuts(flow, blocks, 2, "parallel.pipeline")
        except InvalidTrial as error:
            self._obstacle = str(error)
            return
        self._cuts = {flow.calls[call].block for call, cause in obstacles.items() if not cause}
        self._obstacle = next((f"parallel.pipeline {o}" for o in obstacles.values() if o), None)

    def trace(self, batch_size: int) -> Trace:
        layout, recipe, workload = self._layout, self._recipe, self._layout.workload
        batch = sample_batch(workload, batch_size)
        self._hollow.guesses.decided_at = None
        layout.model.zero_grad()
        step = TracedStep(list(layout.model.parameters()), self._axes)
        trains = recipe.optimizer is not None

        def run(batch: Any) -> Tensor:
            with torch.set_grad_enabled(trains), self._following(step), step.tracer.watching():
                result = recipe.forward(recipe.model, batch)
                step.tracer.is_backward = True
                if trains:
                    result.backward()
            return result

        samples, tokens = samples_and_tokens(workload, batch, batch_size)
        batch_bytes = sum(tensor.nbytes for tensor in Tree(batch).tensors)
        layout.run(run, [batch])
        step.end()
        weights: dict[Tensor, Tensor] = {p: self._held.get(p, p) for p in layout.model.parameters()}
        if recipe.optimizer is not None and self._update is None:
            for parameter, weight in weights.items():
                if parameter.grad is not None and weight is not parameter:
                    weight.grad = parameter.grad.to(weight.dtype)
            self._update = trace_update([recipe.optimizer], self._spec)
        named = layout.model.named_parameters()
        trace = step.trace(
            blocks=layout.blocks,
            held=weights,
            optimizers=[recipe.optimizer] if recipe.optimizer else [],
            partial={p for name, p in named if layout.original_name(name) in layout.partial_names},
            guessed_at=self._hollow.guesses.decided_at,
        )
        if workload.data is not None:
            trace["notes"].append("every batch is taken to be like the first of its data")
        untrue = [kernels.EMULATED] * self._spec.on_gpus
        trace["notes"] += [note for note in layout.notes if note not in untrue]
        return trace | {
            "buffer_bytes": sum(buffer.nbytes for buffer in layout.model.buffers()),
            "has_experts": any(mixtures_in(layout.model)),
            "batch_bytes": batch_bytes,
            "samples": samples,
            "tokens": tokens,
            "update": self._update,
            "obstacle": self._obstacle,
        }

    @contextmanager
    def _following(self, step: TracedStep) -> Iterator[None]:
        numbers = {block: number for number, block in enumerate(self._layout.blocks)}
        with ExitStack() as stack:
            for module in dict.fromkeys([*numbers, *self._cuts]):
                enter = partial(step.enter, numbers.get(module), module in self._cuts)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                if module in numbers:
                    stack.enter_context(module.register_forward_hook(step.leave))
            yield
