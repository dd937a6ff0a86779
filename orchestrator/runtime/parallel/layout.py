"""The steps that lay one replica's model out over its ranks. builder.py puts them in order."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.options import ACTIVATION_AXES
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend import inductor, seeds
from orchestrator.runtime.backend.torch_private import local, move_own_tensors, tensors_in
from orchestrator.runtime.capture.step import mean
from orchestrator.runtime.model import assembly
from orchestrator.runtime.model.blocks import find_blocks, members
from orchestrator.runtime.model.feed import sample_batch, to_device
from orchestrator.runtime.model.materialize import Materializer
from orchestrator.runtime.parallel.collectives import AxisGroup
from orchestrator.runtime.parallel.context import SplitAttention, intercept_attention
from orchestrator.runtime.parallel.dropout import SplitMasks, intercept_dropout
from orchestrator.runtime.parallel.mesh import ParallelDims, unsharded
from orchestrator.runtime.parallel.pipeline import Pipeline, StageChannel
from orchestrator.runtime.parallel.rules import split_dims
from orchestrator.runtime.parallel.stage import Stage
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
        # Replicated over "tensor", but seeing only part of the sequence or the batch.
        self.partial_names: set[str] = set()
        self.tensor: TensorParallel | None = None
        self.attention: SplitAttention | None = None
        self.pipeline: Pipeline | None = None
        self._masks: SplitMasks | None = None
        self._options = spec.parallel_options
        self._materializer = Materializer(model, workload.init, spec.seed)
        self._forward = assembly.forward_of(workload, spec)
        self.returns_loss = self._forward is workload.loss
        self.loss = self._whole_result if spec.sharded else self._forward
        # The output layer, if its logits stay split.
        self._head: str | None = None
        # This stage's.
        self.blocks = self._blocks()

    def apply_tensor_parallel(self) -> None:
        self.tensor = tensor = self._tensor_parallel()
        if tensor is None:
            return
        own_rules, has_values = self._options.rules, not self._materializer.needed
        if hasattr(self.model, "split_over") and not own_rules:
            self.partial_names = tensor.let_the_model_split()
        if has_values:
            tensor.slice(list(self.model.modules()))
        for pattern in tensor.pair_up(self._trial_gradients if own_rules and has_values else None):
            self.notes.append(
                f"outputs are gathered before {pattern}: the code in between does not work "
                "on a slice of the features"
            )
        if self._head is not None:
            tensor.keep_logits_split(self._head)

    def apply_context_parallel(self) -> None:
        if self.spec.degree("context") > 1:
            self.attention = SplitAttention(AxisGroup.of(self.dims.whole, "context"))
            self.attention.split_between(self.blocks)

    def apply_sequence_parallel(self) -> None:
        if self.tensor and self._options.sequence:
            self.partial_names |= self.tensor.split_sequence(self.blocks)

    def pipeline_units(self) -> list[nn.Module]:
        named = self.workload.stages or self.workload.blocks
        return find_blocks(self.model, named, "parallel.pipeline")

    def apply_pipeline(self, channel: Callable[[Any], StageChannel]) -> None:
        if (count := self.spec.degree("pipeline")) == 1:
            return
        stage = Stage(self.model, self.pipeline_units(), self.dims.position["pipeline"], count)
        group = self.dims.whole.get_group("pipeline")
        self.pipeline = Pipeline(stage, channel(group), self._options.schedule)
        kept = {module for unit in stage.own for module in unit.modules()}
        self.blocks = [block for block in self.blocks if block in kept]

    def materialize_outside_blocks(self) -> None:
        """And inside them too, if the model stays whole."""
        if not self.spec.sharded:
            self._materializer.fill(self.model.modules())
            self.model.to(self.device)
            return
        inside = {module for block in self.blocks for module in block.modules()}
        self._place([module for module in self.model.modules() if module not in inside])

    def materialize(self, block: nn.Module) -> None:
        if self.spec.sharded:
            self._place(list(block.modules()))

    def apply_fsdp(self, module: nn.Module) -> None:
        if self.spec.sharding.shards_parameters:
            scalars = {parameter for parameter in module.parameters() if parameter.dim() == 0}
            fully_shard(module, mesh=self.dims.for_fsdp, ignored_params=scalars)

    def finish(self) -> None:
        spec = self.spec
        if spec.sharded or spec.checkpointing or spec.master_weights or spec.capture_options.blocks:
            _LAID_OUT.add(self.model)
        if axes := [axis for axis in ACTIVATION_AXES if spec.degree(axis) > 1]:
            self._masks = SplitMasks([self.dims.whole.get_group(axis) for axis in axes])
        if self.pipeline:  # a stage leaves the root's forward half way, so FSDP cannot take it
            self.pipeline.stage.listen()
        else:
            self.apply_fsdp(self.model)

    def run(self, step: Callable[..., Any], batches: Sequence[Any]) -> Any:
        """The step's mean loss, on every rank of the replica; or else its outputs."""
        with (
            self.attention.in_step() if self.attention else nullcontext(),
            self._masks.in_step() if self._masks else nullcontext(),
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
        dim = self.tensor.split_dims.get(name) if self.tensor else None
        if dim is not None:
            offsets[dim] = self.dims.position["tensor"] * shape[dim]
            shape[dim] *= self.dims.sizes["tensor"]
        ranks = 1
        if isinstance(tensor, DTensor):
            group = tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)
            ranks = group.size()
            offsets[0] += min(group.rank() * -(-len(tensor) // ranks), len(tensor))
        own = zip(offsets, local(tensor).shape, strict=True)
        return Region(torch.Size(shape), tuple(slice(at, at + n) for at, n in own), dim, ranks)

    def _whole_result(self, model: nn.Module, batch: Any) -> Any:
        result = self._forward(model, batch)
        return result.full_tensor() if isinstance(result, DTensor) else result

    def _blocks(self) -> list[nn.Module]:
        spec = self.spec
        needs = {
            "checkpointing=true": spec.checkpointing and spec.mode == "train",
            "capture.blocks=true": spec.capture_options.blocks,
            "parallel.sequence=true": self._options.sequence and spec.degree("tensor") > 1,
            "parallel.context": spec.degree("context") > 1,
        }
        for key in (key for key, needed in needs.items() if needed):
            return find_blocks(self.model, self.workload.blocks, key)
        return list(self.workload.blocks or members(self.model))

    def _tensor_parallel(self) -> TensorParallel | None:
        spec, model = self.spec, self.model
        degree, heads = spec.degree("tensor"), self.workload.heads
        own_rules = self._options.rules
        sharing_heads = spec.degree("context") * (1 if own_rules else degree)
        if heads and heads % sharing_heads:
            raise InvalidTrial(
                f"parallel.tensor={degree} and parallel.context={spec.degree('context')} do not "
                f"divide the model's {heads} heads"
            )
        if degree == 1:
            split_dims(model, own_rules or [], 1)  # unused, but a mistake in them is a mistake
            return None
        rules = list(own_rules or self.workload.rules or [])
        linears = [path for path, module in model.named_modules() if type(module) is nn.Linear]
        if self._options.vocab and linears:
            self._head = linears[-1]
            rules.append({"match": f"{linears[-1]}.weight".lstrip("."), "spec": ["tensor"]})
        if not rules:
            if self.dims.asked_for:  # the workload shards itself
                return None
            raise InvalidTrial(
                f"parallel.tensor={degree} needs parallel.rules: this workload ships none that "
                "can be used"
            )
        return TensorParallel(model, split_dims(model, rules, degree), self.dims.whole)

    def _trial_gradients(self) -> list[Tensor]:
        """A small batch's result and gradients, with nothing changed and no dropout."""
        model = self.model.to(self.device)
        seeds.seed_host(0)
        batch = to_device(sample_batch(self.workload, min(self.spec.batch_size, 2)), self.device)
        with unsharded(), assembly.evaluating(model):
            result = torch.stack(
                [t.float().sum() for t in tensors_in(self.loss(model, batch))]
            ).sum()
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            return [result, *torch.autograd.grad(result, trained, materialize_grads=True)]

    def _place(self, modules: list[nn.Module]) -> None:
        if self._materializer.needed:
            self._materializer.fill(modules)
            self._materializer.forget()
        for module in modules:
            move_own_tensors(module, self.device)
        if self.tensor and self._materializer.needed:
            self.tensor.slice(modules)
