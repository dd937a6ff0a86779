"""The steps that lay one replica's model out over its ranks. builder.py puts them in order."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.options import ACTIVATION_AXES, AUTO
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.torch_private import BATCH_NORMS, local, move_own_tensors
from orchestrator.runtime.capture.recording import peers
from orchestrator.runtime.capture.step import mean
from orchestrator.runtime.model import assembly, kernels
from orchestrator.runtime.model.blocks import find_blocks, members
from orchestrator.runtime.model.chunked_loss import ChunkedLoss, output_layer
from orchestrator.runtime.model.feed import sample_batch, to_device
from orchestrator.runtime.model.materialize import Materializer
from orchestrator.runtime.model.precision import computing_in
from orchestrator.runtime.parallel.collectives import AxisGroup, all_reduce
from orchestrator.runtime.parallel.context import SplitAttention, intercept_attention
from orchestrator.runtime.parallel.cuts import Cut, choose_cuts
from orchestrator.runtime.parallel.dropout import SplitMasks, intercept_dropout
from orchestrator.runtime.parallel.fsdp import Fsdp
from orchestrator.runtime.parallel.mesh import ParallelDims
from orchestrator.runtime.parallel.pipeline import Pipeline, StageChannel
from orchestrator.runtime.parallel.splitting import Splitting
from orchestrator.runtime.parallel.stage import Stage
from orchestrator.runtime.parallel.survey.flow import Flow
from orchestrator.runtime.parallel.survey.run import survey
from orchestrator.runtime.parallel.tensor import TensorParallel
from orchestrator.runtime.parallel.vocabulary import intercept_cross_entropy

_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original$")


class Region(NamedTuple):
    """Where this rank's part of a tensor lies in the whole."""

    whole_shape: torch.Size
    slices: tuple[slice, ...]
    # The dimension that tensor parallelism splits, and the ranks among which FSDP splits rows.
    tensor_dim: int | None
    fsdp_ranks: int

    @property
    def is_split(self) -> bool:
        return self.tensor_dim is not None or self.fsdp_ranks > 1


_LAID_OUT: "WeakSet[nn.Module]" = WeakSet()


def is_laid_out(model: nn.Module) -> bool:
    """Whether it has been split, or its blocks wrapped, which cannot be done twice."""
    return model in _LAID_OUT


def intercept_functions(spec: Spec) -> None:
    """Best done before the user's code is imported, which may keep the functions."""
    if spec.splits_activations:
        if spec.compiles:
            inductor.list_torchs_functions()
        intercept_dropout()
    if spec.degree("context") > 1:
        intercept_attention()
    if spec.parallel_options.vocab:
        intercept_cross_entropy()


class Layout:
    """Each `apply_` does nothing unless the spec asks for it."""

    def __init__(
        self, spec: Spec, workload: Workload, dims: ParallelDims, device: torch.device
    ) -> None:
        self.spec, self.workload, self.dims, self.device = spec, workload, dims, device
        self.model = model = workload.model
        # Of the whole model, before anything is split or cut.
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.trained_names = [name for name, p in model.named_parameters() if p.requires_grad]
        self.notes = assembly.settle_training_mode(model) if spec.mode == "train" else []
        self.notes += workload.notes
        # Replicated over "tensor", but seeing only part of the features, sequence or batch.
        self.partial_names: set[str] = set()
        # The experts that only one rank of "tensor" holds.
        self.unshared_names: set[str] = set()
        # Whether the data-parallel ranks may get gradients for different parameters.
        self.routes = False
        self.tensor: TensorParallel | None = None
        self.fsdp: Fsdp | None = None
        self.attention: SplitAttention | None = None
        self.pipeline: Pipeline | None = None
        self._masks: SplitMasks | None = None
        self._options = spec.parallel_options
        self._materializer = Materializer(model, workload.init, spec.seed, device)
        self._forward = assembly.forward_of(workload, spec)
        self.returns_loss = self._forward is workload.loss
        self.loss = self._whole_result if spec.sharded else self._forward
        # The output layer, if its logits are computed in chunks.
        self._head = None
        if tokens := spec.kernels.loss_chunk:
            self._head = output_layer(model)
            self.loss = ChunkedLoss(self.loss, self._head, tokens)
        self._flows: dict[tuple[nn.Module, ...], Flow] = {}
        # This stage's.
        self.blocks = [block for block in self._blocks() if self._head not in set(block.modules())]
        self._check_kernels()
        # What has to be known of the whole model is found out before any of it is split.
        self._cuts = self.cuts(count) if (count := spec.degree("pipeline")) > 1 else None
        if spec.sharding.shards_parameters:
            flow = self._flow(self.blocks)
            self.fsdp = Fsdp(spec, dims, model, self.blocks, flow, self.original_name)
            self.fsdp.choose_type(partial(self._survey, self.blocks))
            self.notes += self.fsdp.notes

    def apply_tensor_parallel(self) -> None:
        splitting = Splitting(self.spec, self.workload, self.dims, self.device, self._head)
        flow = partial(self._flow, self.blocks)
        splitting.apply(flow, self.loss, has_values=not self._materializer.needed)
        self.tensor, self.partial_names = splitting.tensor, splitting.partial_names
        self.unshared_names = splitting.experts.unshared if splitting.experts else set()
        self.notes += splitting.notes

    def apply_context_parallel(self) -> None:
        if self.spec.degree("context") > 1:
            self.attention = SplitAttention(AxisGroup.of(self.dims.whole, "context"))
            self.attention.split_between(self.blocks)

    def apply_sequence_parallel(self) -> None:
        if self.tensor and self._options.sequence and self._options.tensor > 1:
            self.partial_names |= self.tensor.split_sequence(self.blocks)

    def cuts(self, stages: int) -> tuple[Flow, list[Cut]]:
        flow, blocks = self.flow_between_stages(stages, f"parallel.pipeline={stages}")
        return flow, choose_cuts(flow, blocks, stages)

    def flow_between_stages(self, stages: int, key: str) -> tuple[Flow, set[nn.Module]]:
        """Also the blocks that a stage may begin with."""
        named = self.workload.stages or self.workload.blocks
        blocks = find_blocks(self.model, named, "parallel.pipeline")
        inside = {module for block in blocks for module in block.modules()}
        # A later stage would feed them placeholders, and spoil its copy of their statistics.
        norms = [m for m in self.model.modules() if isinstance(m, BATCH_NORMS) and m not in inside]
        flow = self._flow([*blocks, *norms])
        if flow.conditional:  # they stay with the code around them
            steady = [unit for unit in (*blocks, *norms) if unit not in flow.conditional]
            if len(steady) < stages:
                raise InvalidTrial(
                    f"{key} cannot divide blocks that the weights or a random draw may skip"
                )
            flow = self._flow(steady)
        return flow, set(blocks)

    def apply_pipeline(self) -> None:
        if self._cuts is None:
            return
        stage = Stage(*self._cuts, self.dims.position["pipeline"], self.device)
        group = self.dims.whole.get_group("pipeline")
        self.pipeline = Pipeline(stage, StageChannel(group), self._options.schedule)
        gone = {module for unit in stage.foreign for module in unit.modules()}
        self.blocks = [block for block in self.blocks if block not in gone]

    def materialize_outside_blocks(self) -> None:
        """And inside them too, if the model stays whole."""
        self._flows, self._cuts = {}, None  # they hold the whole weights
        if not self.spec.sharded:
            self._materializer.fill(self.model.modules())
            self.model.to(self.device)
            self._format(self.model.modules())
            return
        inside = {module for block in self.blocks for module in block.modules()}
        self._place([module for module in self.model.modules() if module not in inside])

    def materialize(self, block: nn.Module) -> None:
        if self.spec.sharded:
            self._place(list(block.modules()))

    def finish(self) -> None:
        spec = self.spec
        if (
            spec.sharded
            or spec.checkpointing
            or spec.master_weights
            or spec.capture_options.blocks
            or self._head
        ):
            _LAID_OUT.add(self.model)
        if axes := [axis for axis in ACTIVATION_AXES if spec.degree(axis) > 1]:
            groups = [self.dims.whole.get_group(axis) for axis in axes]
            self._masks = SplitMasks(groups, replayed=spec.capture_mode.replays_whole_step)
        if spec.capture_mode.replays_whole_step and self.tensor:
            peers.IN_STEP.add(self.tensor.axis.group)
        if spec.capture_mode.replays_whole_step and self.fsdp:
            peers.APART.add(self.dims.shard_axis.group)
            # NCCL cannot set a group up inside a capture.
            all_reduce(torch.zeros(1, device=self.device), self.dims.shard_axis, 0)
        if self.pipeline:  # a stage leaves the root's forward half way, so FSDP cannot take it
            self.pipeline.stage.listen()
            if self.fsdp:
                self.fsdp.prefetch_in_order(self.pipeline.stage.own)
        elif self.fsdp:
            self.fsdp.before_checkpointing(self.model)
            self.fsdp.after_compiling(self.model)

    def run(self, step: Callable[..., Any], batches: Sequence[Any]) -> Any:
        """The step's mean loss, on every rank of the replica; or else its outputs."""
        with (
            self.attention.in_step() if self.attention else nullcontext(),
            self._masks.in_step() if self._masks else nullcontext(),
            kernels.running(self.spec),
        ):
            result = step(*batches)
        if self.spec.mode == "train" or not self.returns_loss:
            return result
        if self.pipeline and not self.pipeline.stage.is_last:
            return self.pipeline.from_last_stage(torch.zeros((), device=self.device))
        loss = mean(result) if len(batches) > 1 else result
        return self.pipeline.from_last_stage(loss.float().clone()) if self.pipeline else loss

    def original_name(self, name: str) -> str:
        """Of a tensor of the model: one that is gathered where it is used has been renamed."""
        plain = _PARAMETRIZED.sub(r"\1", name)
        return plain if self.tensor and plain in self.tensor.split_dims else name

    def region(self, name: str, tensor: Tensor) -> Region:
        """Of one of the model's parameters or buffers, by its original name."""
        shape, offsets = list(tensor.shape), [0] * tensor.dim()
        is_shard = self.fsdp is not None and name in self.fsdp.rows
        ranks, before = 1, 0
        if self.fsdp and (is_shard or isinstance(tensor, DTensor)):
            shape[0] = rows = self.fsdp.rows.get(name, shape[0])
            ranks = self.dims.shard_axis.size
            before = min(self.dims.shard_axis.position * -(-rows // ranks), rows)
        dim = self.tensor.split_dims.get(name) if self.tensor else None
        if dim is not None:
            offsets[dim] = self.dims.position["tensor"] * shape[dim]
            shape[dim] *= self.dims.sizes["tensor"]
        if before:
            offsets[0] += before
        own = zip(offsets, local(tensor).shape, strict=True)
        return Region(torch.Size(shape), tuple(slice(at, at + n) for at, n in own), dim, ranks)

    def _whole_result(self, model: nn.Module, batch: Any) -> Any:
        result = self._forward(model, batch)
        return result.full_tensor() if isinstance(result, DTensor) else result

    def _blocks(self) -> list[nn.Module]:
        spec = self.spec
        needs = {
            f"checkpointing={str(spec.checkpointing).lower()}": spec.checkpointing
            and spec.mode == "train",
            "capture.blocks=true": spec.capture_options.blocks,
            "parallel.sequence=true": self._options.sequence and self._options.tensor > 1,
            "parallel.context": spec.degree("context") > 1,
        }
        for key in (key for key, needed in needs.items() if needed):
            return find_blocks(self.model, self.workload.blocks, key)
        return list(self.workload.blocks or members(self.model))

    def _check_kernels(self) -> None:
        """A row may not claim a setting that had no effect."""
        spec, modules = self.spec, list(self.model.modules())
        if spec.kernels.channels_last and not kernels.convolutions_in(modules):
            raise InvalidTrial("kernels.channels_last=true has no effect: there is no nn.Conv2d")
        is_convolution = (name.startswith("aten::convolution") for name in self._operators())
        if spec.kernels.cudnn_benchmark and not any(is_convolution):
            raise InvalidTrial(
                "kernels.cudnn_benchmark=true has no effect: there is no convolution"
            )
        if spec.attention != AUTO and not any(map(kernels.is_attention, self._operators())):
            raise InvalidTrial(
                f"attention={spec.attention} has no effect: the model never calls "
                "scaled_dot_product_attention"
            )

    def _operators(self) -> Iterator[str]:
        yield from self._flow(self.blocks).operators

    def _flow(self, blocks: Sequence[nn.Module]) -> Flow:
        if (key := tuple(blocks)) not in self._flows:
            self._flows[key] = self._survey(blocks, {})
            self.routes |= self._flows[key].routes
        return self._flows[key]

    def _survey(self, blocks: Sequence[nn.Module], types: dict[Tensor, torch.dtype]) -> Flow:
        spec, device = self.spec, self.device
        # A rank may have no room for whole activations.
        size = min(spec.batch_size, 2) if spec.splits_activations else spec.batch_size

        def batch() -> Any:
            return to_device(sample_batch(self.workload, size), device)

        with computing_in(spec.number_format, device, cache_casts=False), kernels.running(spec):
            trains = spec.mode == "train"
            return survey(
                self.model, self._forward, batch, blocks, device, trains=trains, types=types
            )

    def _place(self, modules: list[nn.Module]) -> None:
        if self._materializer.needed:
            self._materializer.fill(modules)
            self._materializer.forget()
        for module in modules:
            move_own_tensors(module, self.device)
        if self.tensor and self._materializer.needed:
            self.tensor.slice(modules)
        self._format(modules)

    def _format(self, modules: Iterable[nn.Module]) -> None:
        if self.spec.kernels.channels_last:
            kernels.to_channels_last(modules)
