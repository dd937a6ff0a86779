"""Lays one replica's model out over its ranks.

The order: cut the pipeline; then, a block at a time, materialise, slice for tensor parallelism,
checkpoint, compile and apply FSDP. DDP comes last, in the step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.spec import Spec
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import move_own_tensors, tensors_in
from orchestrator.runtime.capture.modes.compile import compile_in_place
from orchestrator.runtime.model import assembly
from orchestrator.runtime.model.blocks import find_blocks, members, recompute
from orchestrator.runtime.model.feed import sample_batch, to_device
from orchestrator.runtime.model.materialize import Materializer
from orchestrator.runtime.parallel.context import SplitAttention
from orchestrator.runtime.parallel.mesh import ParallelDims
from orchestrator.runtime.parallel.pipeline import Pipeline, StageChannel
from orchestrator.runtime.parallel.rules import split_dims
from orchestrator.runtime.parallel.stage import Stage
from orchestrator.runtime.parallel.tensor import TensorParallel
from orchestrator.runtime.parallel.vocabulary import split_cross_entropy


class Layout:
    """Builds the workload too, since attention has to be split before its code is imported."""

    def __init__(
        self,
        spec: Spec,
        dims: ParallelDims,
        device: torch.device,
        channel: Callable[[Any], StageChannel] = StageChannel,
    ) -> None:
        self.spec, self.dims, self.device = spec, dims, device
        self.attention = SplitAttention(dims) if spec.degree("context") > 1 else None
        if spec.parallel.get("vocab"):
            split_cross_entropy()
        self.workload = workload = assembly.build_workload(spec)
        self.model = model = workload.model
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.notes: list[str] = []
        # Replicated over "tensor", but with a gradient from only part of the sequence or the batch.
        self.partial_names: set[str] = set()
        self.pipeline: Pipeline | None = None
        self._materializer = Materializer(model, workload.init, spec.seed)
        # The output layer, if its logits stay split.
        self._head: str | None = None
        self.tensor = self._tensor_parallel()
        if self.tensor and hasattr(model, "split_over") and not spec.parallel.get("rules"):
            self.partial_names = self.tensor.let_the_model_split()
        blocks = self._blocks()
        if self.tensor and not self._materializer.needed:
            self.tensor.slice(list(model.modules()))
        self._connect(blocks)
        if spec.degree("pipeline") > 1:
            kept = self._cut(channel)
            blocks = [block for block in blocks if block in kept]
        self._transform(blocks)
        if self.pipeline:
            self.pipeline.stage.listen()

    def loss(self, model: nn.Module, batch: Any) -> Any:
        result = assembly.forward_of(self.workload, self.spec)(model, batch)
        return result.full_tensor() if isinstance(result, DTensor) else result

    def _blocks(self) -> list[nn.Module]:
        spec, options = self.spec, self.spec.parallel | self.spec.capture
        needs = {
            "checkpointing=true": spec.checkpointing and spec.mode == "train",
            "capture.blocks=true": options.get("blocks"),
            "parallel.sequence=true": options.get("sequence") and self.tensor,
            "parallel.context": self.attention,
        }
        for key in (key for key, needed in needs.items() if needed):
            return find_blocks(self.model, self.workload.blocks, key)
        return list(self.workload.blocks or members(self.model))

    def _tensor_parallel(self) -> TensorParallel | None:
        spec, model = self.spec, self.model
        degree, heads = spec.degree("tensor"), self.workload.heads
        own_rules = spec.parallel.get("rules")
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
        if spec.parallel.get("vocab") and linears:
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

    def _connect(self, blocks: Sequence[nn.Module]) -> None:
        if self.tensor:
            trying = self.spec.parallel.get("rules") and not self._materializer.needed
            for pattern in self.tensor.pair_up(self._trial_gradients if trying else None):
                self.notes.append(
                    f"outputs are gathered before {pattern}: the code in between does not work "
                    "on a slice of the features"
                )
            if self._head is not None:
                self.tensor.keep_logits_split(self._head)
        if self.attention:
            self.attention.split_between(blocks)
        if self.tensor and self.spec.parallel.get("sequence"):
            self.partial_names |= self.tensor.split_sequence(blocks)

    def _trial_gradients(self) -> list[Tensor]:
        """A small batch's result and gradients, with nothing changed and no dropout."""
        model = self.model.to(self.device)
        seeds.seed_host(0)
        batch = to_device(sample_batch(self.workload, min(self.spec.batch_size, 2)), self.device)
        modes = {module: module.training for module in model.modules()}
        self.dims.unsharded = True
        try:
            model.eval()
            result = torch.stack(
                [t.float().sum() for t in tensors_in(self.loss(model, batch))]
            ).sum()
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            return [result, *torch.autograd.grad(result, trained, materialize_grads=True)]
        finally:
            self.dims.unsharded = False
            for module, training in modes.items():
                module.training = training

    def _cut(self, channel: Callable[[Any], StageChannel]) -> set[nn.Module]:
        """Returns the modules that stay on this stage."""
        named = self.workload.stages or self.workload.blocks
        units = find_blocks(self.model, named, "parallel.pipeline")
        position, count = self.dims.position["pipeline"], self.spec.degree("pipeline")
        stage = Stage(self.model, units, position, count)
        group = self.dims.whole.get_group("pipeline")
        self.pipeline = Pipeline(stage, channel(group), self.spec.parallel["schedule"])
        return {module for unit in stage.own for module in unit.modules()}

    def _transform(self, blocks: list[nn.Module]) -> None:
        spec, model = self.spec, self.model
        inside = {module for block in blocks for module in block.modules()}
        self._place([module for module in model.modules() if module not in inside])
        compiles = spec.capture["name"] == "compile"
        # ZeRO alone leaves the forward untouched, so it can be compiled whole.
        whole = not blocks or (
            spec.world_size == spec.replicas and spec.parallel["name"] == "zero1"
        )
        whole &= not spec.capture.get("blocks")
        for block in blocks:
            self._place(list(block.modules()))
            if spec.checkpointing and spec.mode == "train":
                recompute([block])
            if compiles and not whole:
                compile_in_place(block, spec.capture["mode"])
            self._fully_shard(block)
        if compiles and whole:
            compile_in_place(model, spec.capture["mode"])
        if not self.pipeline:  # a stage leaves the root's forward half way
            self._fully_shard(model)

    def _place(self, modules: list[nn.Module]) -> None:
        if self._materializer.needed:
            self._materializer.fill(modules)
            self._materializer.forget()
        for module in modules:
            move_own_tensors(module, self.device)
        if self.tensor and self._materializer.needed:
            self.tensor.slice(modules)

    def _fully_shard(self, module: nn.Module) -> None:
        if self.spec.parallel["name"] == "fsdp":
            scalars = {parameter for parameter in module.parameters() if parameter.dim() == 0}
            fully_shard(module, mesh=self.dims.for_fsdp, ignored_params=scalars)
