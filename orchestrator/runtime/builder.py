"""From a workload and a spec to a step. Sweeps, verification, plans and users all come here."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from orchestrator.core.options import SELECTIVE
from orchestrator.core.spec import Spec
from orchestrator.runtime.capture.modes.compile import compile_in_place
from orchestrator.runtime.capture.step import Step, step_for
from orchestrator.runtime.model import assembly
from orchestrator.runtime.model.optimization import Optimization
from orchestrator.runtime.model.precision import apply_precision
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.model.recompute import chosen, recompute
from orchestrator.runtime.parallel.layout import Layout, intercept_functions
from orchestrator.runtime.parallel.mesh import ParallelDims
from orchestrator.runtime.parallel.shards import ShardedWeights


@dataclass
class Built:
    step: Step
    layout: Layout
    # None where each rank holds and updates a whole model.
    shards: ShardedWeights | None
    optimization: Optimization


def build(
    spec: Spec,
    dims: ParallelDims,
    device: torch.device,
    source: assembly.Source | None = None,
    *,
    use_ddp: bool = True,
) -> Built:
    """`source` stands for `spec.workload`. `use_ddp` is off for plans, whose ranks are fake."""
    intercept_functions(spec)
    workload = assembly.build_workload(spec, source)
    notes = apply_precision(spec.number_format, workload.model, device)
    if spec.kernels.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True
    layout = Layout(spec, workload, dims, device)
    model, mode = layout.model, spec.capture_options.mode

    layout.apply_tensor_parallel()
    layout.apply_context_parallel()
    layout.apply_sequence_parallel()
    layout.apply_pipeline()

    # A block at a time, so that a model built on `meta` is never whole on a rank.
    layout.materialize_outside_blocks()
    compiled = _modules_to_compile(spec, layout)
    # A split dropout breaks the graph, and Dynamo gives up on a checkpoint with a break inside.
    compiles_first = spec.splits_activations
    recomputed = chosen(layout.blocks, spec.mode == "train" and spec.checkpointing)
    for block in layout.blocks:
        layout.materialize(block)
        if layout.fsdp:
            layout.fsdp.before_checkpointing(block)
        if block in compiled and compiles_first:
            compile_in_place(block, mode)
        if block in recomputed:
            recompute(block, selective=spec.checkpointing == SELECTIVE)
        if block in compiled and not compiles_first:
            compile_in_place(block, mode)
        if layout.fsdp:
            layout.fsdp.after_compiling(block)
    if model in compiled and model not in layout.blocks:
        compile_in_place(model, mode)
    layout.finish()

    use_ddp &= not spec.capture_mode.replays_whole_step
    shards = ShardedWeights(layout, use_ddp=use_ddp) if spec.sharded else None
    optimization = Optimization(spec, layout.workload, shards.stand_ins if shards else None)
    layout.notes += notes + optimization.notes
    recipe = Recipe(
        model=model,
        loss=layout.loss,
        optimizer=optimization.optimizer,
        precision=spec.number_format,
        clip_grad_norm=spec.clip_grad_norm,
        master_weights=spec.master_weights and shards is None,
        group=_ddp_group(spec, shards),
        capture=spec.capture_options,
        parallel=spec.parallel_options,
        shards=shards,
        has_compiled_modules=bool(compiled),
    )
    return Built(step_for(recipe), layout, shards, optimization)


def _modules_to_compile(spec: Spec, layout: Layout) -> list[torch.nn.Module]:
    """None where the step can compile the model together with its loss."""
    by_blocks = spec.capture_options.blocks
    if spec.capture_mode.replays_whole_step or not (spec.compiles and (by_blocks or spec.sharded)):
        return []
    # ZeRO alone leaves the forward untouched, so it can be compiled whole.
    untouched = spec.ranks_per_replica == 1 and not spec.sharding.shards_parameters
    return layout.blocks if by_blocks or (layout.blocks and not untouched) else [layout.model]


def _ddp_group(spec: Spec, shards: ShardedWeights | None) -> dist.ProcessGroup | None:
    if shards:
        return shards.data_parallel if shards.uses_ddp else None
    return dist.group.WORLD if spec.replicas > 1 else None
