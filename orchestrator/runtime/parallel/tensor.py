"""Tensor parallelism by rule.

A sharded parameter becomes a plain tensor that holds this rank's slice, so DDP, FSDP, the
compiler and every optimizer take it as it is. Linear layers and embeddings compute on their
slices. Any other parameter is gathered where it is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.utils import parametrize

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.parallel import collectives as c
from orchestrator.runtime.parallel.collectives import AxisGroup, with_backward
from orchestrator.runtime.parallel.hidden import change_input, change_output
from orchestrator.runtime.parallel.pairs import Pair
from orchestrator.runtime.parallel.peers import AxisPeers
from orchestrator.runtime.parallel.survey.run import is_linear

SEQUENCE_DIM = 1


@dataclass
class _Column:
    """A layer split by outputs."""

    layer: nn.Linear
    axis: AxisGroup
    split_bias: bool
    # Its outputs stay split until a layer that is split by inputs takes them.
    local: bool = False
    # "whole", "sequence" (split along it), or "ready" (its parent has gathered it).
    input: str = "whole"
    # If set, the outputs are logits, which stay split on it.
    logits_on: DeviceMesh | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.input == "whole":
            x = with_backward(x, c.identity, c.all_reduce, self.axis)
        elif self.input == "sequence":
            x = gather_sequence(x, self.axis)
        bias: Tensor | None = self.layer.bias
        if bias is not None and not self.split_bias:
            bias = with_backward(bias, c.split, c.all_gather, self.axis)
        y = F.linear(x, _weight_of(self.layer), bias)
        if self.logits_on is not None:
            return DTensor.from_local(y, self.logits_on, [Shard(y.dim() - 1)])
        return y if self.local else with_backward(y, c.all_gather, c.split, self.axis, -1)


@dataclass
class _Row:
    """A layer split by inputs."""

    layer: nn.Linear
    axis: AxisGroup
    splits_sequence: bool = False

    def forward(self, x: Tensor) -> Tensor:
        weight = _weight_of(self.layer)
        if x.shape[-1] != weight.shape[1]:
            x = with_backward(x, c.split, c.all_gather, self.axis, -1)
        y = F.linear(x, weight)
        if self.splits_sequence:
            y = with_backward(y, c.reduce_scatter, c.all_gather, self.axis, SEQUENCE_DIM)
        else:
            y = with_backward(y, c.all_reduce, c.identity, self.axis)
        return y if self.layer.bias is None else y + self.layer.bias.to(y.dtype)


def _weight_of(layer: Any) -> Tensor:
    """By outputs and inputs."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()


class _Gathered(nn.Module):
    def __init__(self, axis: AxisGroup, dim: int) -> None:
        super().__init__()
        self.axis, self.dim = axis, dim

    def forward(self, shard: Tensor) -> Tensor:
        return with_backward(shard, c.all_gather, c.split, self.axis, self.dim)


def gather_sequence(x: Tensor, axis: AxisGroup) -> Tensor:
    return with_backward(x, c.all_gather, c.reduce_scatter, axis, SEQUENCE_DIM)


def _look_up_own_rows(layer: nn.Embedding, axis: AxisGroup, tokens: Tensor) -> Tensor:
    rows = len(layer.weight)
    own = tokens - axis.position * rows
    found = F.embedding(own.clamp(0, rows - 1), layer.weight)
    if layer.padding_idx is not None:  # its row gets no gradient
        found = torch.where((tokens == layer.padding_idx)[..., None], found.detach(), found)
    return with_backward(
        found * ((own >= 0) & (own < rows))[..., None], c.all_reduce, c.identity, axis
    )


class TensorParallel:
    def __init__(self, model: nn.Module, dims: dict[str, int], mesh: DeviceMesh) -> None:
        """`dims` gives the split dimension for every name of each sharded parameter."""
        self._model, self.split_dims, self._mesh = model, dims, mesh
        self.axis = AxisGroup.of(mesh, "tensor")
        self._sliced: set[Tensor] = set()
        self._layers: dict[str, _Column | _Row] = {}
        self._others: list[tuple[nn.Module, str, int]] = []
        for path, module in model.named_modules():
            own = module.named_parameters(recurse=False)
            split = {name: dims[key] for name, _ in own if (key := _join(path, name)) in dims}
            self._take_over(path, module, split)

    def neighbours(self) -> list[Pair]:
        """Each layer that is split by inputs, with those split by outputs that precede it."""
        pairs, waiting = [], list[str]()
        for path, layer in self._layers.items():
            if isinstance(layer, _Column):
                waiting.append(path)
            elif waiting:
                pairs.append(Pair(waiting, path, set()))
                waiting = []
        return pairs

    def leave_split(self, columns: Sequence[str], local: bool) -> None:
        for path in columns:
            cast(_Column, self._layers[path]).local = local

    def input_width(self, row: str) -> int:
        """Before it was split."""
        return self.axis.size * _weight_of(self._layers[row].layer).shape[1]

    def slice(self, modules: Sequence[nn.Module]) -> None:
        """Keeps this rank's part of these modules' own parameters, which have values by now."""
        paths = {module: path for path, module in self._model.named_modules()}
        for module in modules:
            for name, parameter in module.named_parameters(recurse=False):
                dim = self.split_dims.get(_join(paths[module], name))
                if dim is not None and parameter not in self._sliced:
                    parameter.data = c.split(parameter.detach(), self.axis, dim)
                    self._sliced.add(parameter)
        for module, name, dim in self._others:
            if module in modules:
                parametrize.register_parametrization(
                    module, name, _Gathered(self.axis, dim), unsafe=True
                )

    def let_the_model_split(self) -> set[str]:
        """For a model with `split_over`. Returns the tensors that see part of the batch."""
        model: Any = self._model
        self._others = [entry for entry in self._others if entry[0] is not model]
        parts = model.split_over(AxisPeers(self.axis))
        seeing_part = {t for part in parts for t in (*part.parameters(), *part.buffers())}
        named = [*model.named_parameters(), *model.named_buffers()]
        return {name for name, tensor in named if tensor in seeing_part}

    def keep_logits_split(self, head: str) -> None:
        if isinstance(layer := self._layers.get(head), _Column):
            layer.logits_on = self._mesh["tensor"] if self._mesh.ndim > 1 else self._mesh

    def split_sequence(self, blocks: Sequence[nn.Module]) -> set[str]:
        """Returns the replicated parameters that then see only part of the sequence."""
        split = partial(
            with_backward, forward=c.split, backward=c.all_gather, axis=self.axis, dim=SEQUENCE_DIM
        )
        change_input(blocks[0], split)
        change_output(blocks[-1], partial(split, forward=c.all_gather, backward=c.split))
        inside = {module for block in blocks for module in block.modules()}
        complete: set[str] = set()
        gathering: set[nn.Module] = set()
        for path, layer in self._layers.items():
            if layer.layer not in inside:
                continue
            if isinstance(layer, _Row):
                layer.splits_sequence = True
                continue
            if not layer.local:
                raise InvalidTrial(
                    f"parallel.sequence=true needs {path} to feed a layer split by inputs"
                )
            complete.add(_join(path, "bias"))
            # An attention module may read the length before it projects, so it gathers first.
            parent = self._model.get_submodule(path.rpartition(".")[0])
            layer.input = "ready" if self._only_split_layers(parent) else "sequence"
            if layer.input == "ready" and parent not in gathering:
                gathering.add(parent)
                change_input(parent, partial(gather_sequence, axis=self.axis))
        return (
            {
                name
                for path, module in self._model.named_modules()
                if module in inside
                for name, _ in module.named_parameters(path, recurse=False)
            }
            - complete
            - self.split_dims.keys()
        )

    def _only_split_layers(self, module: nn.Module) -> bool:
        split = {p for layer in self._layers.values() for p in layer.layer.parameters()}
        rows = [layer for layer in self._layers.values() if isinstance(layer, _Row)]
        children = set(module.children())
        return set(module.parameters()) <= split and sum(r.layer in children for r in rows) == 1

    def _take_over(self, path: str, module: Any, split: dict[str, int]) -> None:
        kind = type(module)
        if is_linear(module) and "weight" in split:
            if split.pop("weight") == (0 if kind is nn.Linear else 1):
                self._layers[path] = _Column(module, self.axis, split.pop("bias", None) is not None)
            else:
                self._layers[path] = _Row(module, self.axis)
            module.forward = self._layers[path].forward
        elif kind is nn.Embedding and split.get("weight") == 0 and not module.max_norm:
            module.forward = partial(_look_up_own_rows, module, self.axis)
            del split["weight"]
        self._others += [(module, name, dim) for name, dim in split.items()]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
