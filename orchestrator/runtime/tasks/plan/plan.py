"""A step on fake tensors, which have shapes but no memory, in a group of fake ranks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist

from orchestrator.core.collectives import Collectives, busiest
from orchestrator.core.errors import InvalidTrial
from orchestrator.core.options import AUTO, BF16, EAGER, CaptureMode
from orchestrator.core.reports import PlanReport
from orchestrator.core.spec import Spec
from orchestrator.runtime.backend import failures
from orchestrator.runtime.backend.isolation import in_a_fork
from orchestrator.runtime.backend.torch_private import fake_tensors, join_fake_group
from orchestrator.runtime.backend.trees import Tree, fresh
from orchestrator.runtime.builder import build
from orchestrator.runtime.capture import buckets
from orchestrator.runtime.capture.flat import Flat
from orchestrator.runtime.capture.update.eager import EagerUpdate, needs_closure
from orchestrator.runtime.flops.counter import FlopCount
from orchestrator.runtime.instruments.memory import split
from orchestrator.runtime.instruments.step_flops import count_micro_batch, uncounted_note
from orchestrator.runtime.instruments.traffic import Traffic
from orchestrator.runtime.model import kernels
from orchestrator.runtime.model.feed import sample_batch
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.parallel.layout import Layout
from orchestrator.runtime.parallel.mesh import ParallelDims, set_current_dims, unsharded
from orchestrator.runtime.parallel.pipeline import StageChannel, TensorMeta
from orchestrator.runtime.parallel.shards import ShardedWeights
from orchestrator.runtime.tasks.plan.fake_memory import Allocations, GpuKernels

_HOST = torch.device("cpu")


def plan(spec: Spec) -> PlanReport:
    # fp16 has bf16's sizes, and a loss scaler that looks at values.
    precision = BF16.name if spec.number_format.scales_loss else spec.precision
    eager = replace(spec.captured_as(EAGER), precision=precision)
    if spec.on_gpus and spec.attention not in (AUTO, "math"):  # the fused ones hold alike
        eager = replace(eager, attention=AUTO)
    stages, meta = [], None
    if spec.sharded:
        for rank in range(0, spec.world_size, spec.world_size // spec.degree("pipeline")):
            needs, meta = in_a_fork(partial(_stage, eager, rank, meta))
            stages.append(needs)
    count, parameters, whole = _whole(eager, spec.capture_mode)
    ranks = stages or [whole]
    micro_batches = spec.accumulation * spec.replicas
    metrics = {
        "samples_per_step": spec.samples_per_step,
        "parameters": parameters,
        "model_flops_per_step": micro_batches * count.model,
        "executed_flops_per_step": micro_batches * count.executed,
        "elementwise_flops_per_step": micro_batches * count.elementwise,
        **max(ranks, key=lambda rank: rank["peak_memory_bytes"]),
        "collectives": busiest([rank["collectives"] for rank in ranks]),
    }
    notes = uncounted_note(count.uncounted)
    return {"metrics": metrics, "notes": notes}


@contextmanager
def _as_rank(spec: Spec, rank: int) -> Iterator[tuple[ParallelDims, Allocations]]:
    join_fake_group(rank, spec.world_size)
    set_current_dims(dims := ParallelDims(spec, "cpu"))
    try:
        with (
            GpuKernels() if spec.on_gpus else nullcontext(),
            fake_tensors(),
            Allocations() as memory,
        ):
            yield dims, memory
    except Exception as error:
        if not failures.needs_values(error):
            raise
        cause = failures.explain(error, 0).message.removeprefix("rank 0: ")
        raise InvalidTrial(f"cannot be planned without its tensors' values: {cause}") from None


def _whole(spec: Spec, capture: CaptureMode) -> tuple[FlopCount, int, dict[str, Any]]:
    """One pass gives a micro-batch's FLOPs, the parameters, and a DDP rank's needs."""
    with _as_rank(spec, 0) as (dims, memory), unsharded():
        built = build(spec.on_one_rank(), dims, _HOST)
        workload, recipe = built.layout.workload, built.step.recipe
        _prepare_optimizer(spec, recipe)
        batch = sample_batch(workload, spec.batch_size)
        memory.note([*recipe.model.parameters(), *recipe.model.buffers(), Tree(batch).tensors])
        if spec.accumulation > 1 or spec.replicas > 1:  # gradients, or DDP's buckets, are there
            for parameter in recipe.trained():
                parameter.grad = torch.zeros_like(parameter)
        memory.restart()
        with kernels.running(spec):
            count = count_micro_batch(recipe, fresh(batch))
        peak, traffic = memory.restart(), Traffic()
        if recipe.optimizer is not None and not spec.sharded:
            cast(EagerUpdate, built.step.update).step()
            # From the second step on, the optimizer's state is there during backward too.
            peak = max(peak + _bytes(list(recipe.optimizer.state.values())), memory.restart())
            with traffic:
                _average_gradients(spec, recipe, capture)
    parameters = sum(parameter.numel() for parameter in recipe.model.parameters())
    return count, parameters, _needs(spec, recipe, peak, batch, traffic.by_kind)


def _average_gradients(spec: Spec, recipe: Recipe, capture: CaptureMode) -> None:
    """DDP's collectives: it cannot run on fake tensors itself."""
    world: Any = dist.group.WORLD
    gradients = [parameter.grad for parameter in recipe.trained() if parameter.grad is not None]
    if capture.replays_whole_step:
        dist.all_reduce(Flat(gradients).whole)
        return
    buckets.broadcast(list(recipe.model.buffers()), world, 0)
    buckets.average(gradients, world, spec.parallel_options)


class _PlannedChannel(StageChannel):
    """Stages are planned one after another, so a message is simply left for the next."""

    def __init__(self, meta: TensorMeta | None, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.meta = meta
        self.tied: set[str] = set()

    def send_meta(self, meta: TensorMeta) -> None:
        self.meta = meta

    def receive_meta(self) -> TensorMeta:
        return cast(TensorMeta, self.meta)

    def shared(self, used: set[str]) -> set[str]:
        return self.tied


def _stage(
    spec: Spec, rank: int, arriving: TensorMeta | None
) -> tuple[dict[str, Any], TensorMeta | None]:
    """Two steps, one micro-batch apart: the second has the peak, and the two give the traffic."""
    in_flight = spec.degree("pipeline") + 1
    keeps_all = spec.degree("pipeline") > 1 and spec.parallel_options.schedule == "gpipe"
    count = spec.accumulation if keeps_all else min(spec.accumulation, in_flight)
    with _as_rank(spec, rank) as (dims, memory):
        built = build(spec, dims, _HOST, channel=partial(_PlannedChannel, arriving), use_ddp=False)
        step, layout, weights = built.step, built.layout, cast(ShardedWeights, built.shards)
        if channel := cast(_PlannedChannel | None, layout.pipeline and layout.pipeline.channel):
            channel.tied = _tied(layout)
        _prepare_optimizer(spec, step.recipe)
        batch = sample_batch(layout.workload, spec.batch_size)
        memory.note([*layout.model.parameters(), *layout.model.buffers(), Tree(batch).tensors])
        under_ddp = spec.mode == "train" and weights.suits_ddp and weights.data_parallel is not None
        if layout.pipeline and spec.accumulation > count:  # stages tell each other their forms
            layout.run(step, [fresh(batch)])
        traffics = []
        for micro_batches in (max(1, count - 1), count):
            memory.restart()
            with Traffic() as traffic:
                if under_ddp and weights.data_parallel is not None:
                    buckets.broadcast(list(layout.model.buffers()), weights.data_parallel, 0)
                layout.run(step, fresh([batch] * micro_batches))
            traffics.append(traffic.by_kind)
        peak = memory.restart()
    fewer, collectives = traffics
    for kind, totals in collectives.items():
        for key in totals:
            totals[key] += (totals[key] - fewer[kind][key]) * (spec.accumulation - count)
    return _needs(spec, step.recipe, peak, batch, collectives), channel.meta if channel else None


def _tied(layout: Layout) -> set[str]:
    """Stands for the weights that several stages use, which one stage cannot see."""
    uses = Counter(p for _, p in layout.model.named_parameters(remove_duplicate=False))
    return {name for name, p in layout.model.named_parameters() if uses[p] > 1}


def _prepare_optimizer(spec: Spec, recipe: Recipe) -> None:
    optimizer = recipe.optimizer
    if needs_closure(optimizer):
        raise InvalidTrial(f"{type(optimizer).__name__} cannot be planned: it decides from values")
    for group in optimizer.param_groups if optimizer and spec.on_gpus else []:
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True  # torch's default there, with larger temporaries


def _needs(
    spec: Spec, recipe: Recipe, peak: int, batch: Any, collectives: Collectives
) -> dict[str, Any]:
    peak += (spec.accumulation - 1) * _bytes(batch)
    return {"peak_memory_bytes": peak, **split(recipe, peak), "collectives": collectives}


def _bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in Tree(value).tensors)
