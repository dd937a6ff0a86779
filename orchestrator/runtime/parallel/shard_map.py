"""`shard_map`: write one rank's part of a computation, with collectives by axis name.

Gradients follow JAX's rule. An output that is replicated over an axis counts as the mean of its
copies, `psum` is its own transpose, and a replicated input's gradient is summed over the ranks.

Frozen: it gets corrections, but no new features, and no layout builds on it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from orchestrator.core.errors import InvalidTrial, OrchestratorError, suggest
from orchestrator.runtime.backend.torch_private import (
    has_values,
    pytree,
    slots_of,
    tensors_in,
    write_count,
)
from orchestrator.runtime.parallel import collectives as c
from orchestrator.runtime.parallel.collectives import AxisGroup, with_backward
from orchestrator.runtime.parallel.rules import P, match_rules

AxisNames = str | Sequence[str]
_AXES: ContextVar[dict[str, AxisGroup]] = ContextVar("axes")


def shard_map(
    function: Callable[..., Any] | None = None,
    *,
    mesh: DeviceMesh,
    in_specs: Any,
    out_specs: Any,
    check_replicated: bool = False,
) -> Any:
    """Runs `function` on each rank's shards. Use it as a function or a decorator.

    Every rank passes the same whole arguments and gets the same whole results. Specs are `P`s in
    a pytree prefix of the arguments or results; a module's may also be a list of path rules or a
    dict from globs to `P`s. `check_replicated` compares what is declared replicated.
    """
    if function is None:
        settings = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
        return functools.partial(shard_map, **settings, check_replicated=check_replicated)
    if not mesh.mesh_dim_names:
        raise OrchestratorError("shard_map needs a mesh with mesh_dim_names")
    axes = {name: AxisGroup.of(mesh, name) for name in mesh.mesh_dim_names}

    def mapped(*arguments: Any) -> Any:
        with ExitStack() as stack:
            call = _Call(axes, stack, check_replicated)
            local = _map(call.enter, "in_specs", in_specs, arguments)
            stack.callback(_AXES.reset, _AXES.set(axes))
            results = function(*local)
            call.check_closed(results)
            return _map(call.leave, "out_specs", out_specs, results)

    return functools.wraps(function, updated=())(mapped)


def psum(x: Any, axis_name: AxisNames) -> Any:
    """The sum over the axis's ranks, of each tensor or number in `x`."""

    def add(value: Any, axis: AxisGroup) -> Any:
        is_tensor = isinstance(value, Tensor)
        return (
            with_backward(value, c.all_reduce, c.all_reduce, axis)
            if is_tensor
            else value * axis.size
        )

    return pytree.tree_map(lambda value: functools.reduce(add, _named(axis_name), value), x)


def pmean(x: Any, axis_name: AxisNames) -> Any:
    return pytree.tree_map(lambda total: total / psum(1, axis_name), psum(x, axis_name))


def all_gather(x: Tensor, axis_name: AxisNames, *, axis: int = 0, tiled: bool = False) -> Tensor:
    """Every rank's `x`, stacked along a new dimension `axis`, or concatenated if `tiled`."""
    x = x if tiled else x.unsqueeze(axis)
    for along in reversed(_named(axis_name)):
        x = with_backward(x, c.all_gather, c.reduce_scatter, along, axis)
    return x


def psum_scatter(
    x: Tensor, axis_name: AxisNames, *, scatter_dimension: int = 0, tiled: bool = False
) -> Tensor:
    """This rank's part of the sum. Unless `tiled`, the dimension has one entry a rank, and goes."""
    if not tiled and x.shape[scatter_dimension] != psum(1, axis_name):
        raise OrchestratorError(
            f"psum_scatter: dimension {scatter_dimension} of {tuple(x.shape)} is not the "
            f"{psum(1, axis_name)} ranks of {axis_name!r}; pass tiled=True to split it"
        )
    for along in _named(axis_name):
        x = with_backward(x, c.reduce_scatter, c.all_gather, along, scatter_dimension)
    return x if tiled else x.squeeze(scatter_dimension)


def axis_index(axis_name: AxisNames) -> int:
    return functools.reduce(
        lambda index, axis: index * axis.size + axis.position, _named(axis_name), 0
    )


def _named(names: AxisNames) -> list[AxisGroup]:
    if (axes := _AXES.get(None)) is None:
        raise OrchestratorError("collectives by axis name work only inside shard_map")
    for name in (names := [names] if isinstance(names, str) else names):
        if name not in axes:
            raise InvalidTrial(f"unknown axis '{name}'; {suggest(name, axes)}")
    return [axes[name] for name in names]


def _map(visit: Callable[[str, Any, Any], Any], where: str, specs: Any, values: Any) -> Any:
    """Pairs each leaf of `values` with the spec at or above it."""
    if isinstance(values, nn.Module):
        return visit(where, specs, values)
    if specs is None or isinstance(specs, P):
        return pytree.tree_map(lambda leaf: visit(where, specs or P(), leaf), values)
    if isinstance(specs, Mapping) and isinstance(values, Mapping) and specs.keys() == values.keys():
        return {k: _map(visit, f"{where}[{k!r}]", specs[k], value) for k, value in values.items()}
    if (
        isinstance(specs, tuple | list)
        and isinstance(values, tuple | list)
        and len(specs) == len(values)
    ):
        items = [_map(visit, f"{where}[{i}]", spec, values[i]) for i, spec in enumerate(specs)]
        return getattr(values, "_make", type(values))(items)
    count = f" of {len(values)}" if isinstance(values, tuple | list | Mapping) else ""
    raise OrchestratorError(
        f"{where} is {specs!r}, which does not fit a {type(values).__name__}{count}"
    )


class _Call:
    def __init__(self, axes: dict[str, AxisGroup], stack: ExitStack, check: bool) -> None:
        self._axes, self._stack, self._check = axes, stack, check
        self._sizes = {name: axis.size for name, axis in axes.items()}
        self._entrances: set[Any] = set()
        self._lent: set[nn.Module] = set()

    def enter(self, where: str, spec: Any, value: Any) -> Any:
        if isinstance(value, nn.Module) and value not in self._lent:
            self._lent.add(value)
            self._stack.enter_context(self._lend(where, spec, value))
        return self._shard(where, spec, value) if isinstance(value, Tensor) else value

    def leave(self, where: str, spec: P, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        spec.check(where, value.shape, self._sizes, whole=False)
        for axis in self._unused(spec):
            self._compare(where, value, axis)
            value = with_backward(value, c.identity, c.divide, axis)
        for dim, name in reversed(spec.splits):
            value = with_backward(value, c.all_gather, c.split, self._axes[name], dim)
        return value

    def check_closed(self, results: Any) -> None:
        """A tensor from a closure would get only this rank's share of its gradient."""
        seen = set(self._entrances)
        frontier = [tensor.grad_fn for tensor in tensors_in(results)]
        while frontier:
            if (node := frontier.pop()) is None or node in seen:
                continue
            if hasattr(node, "variable"):
                raise OrchestratorError(
                    f"the body uses a tensor of shape {tuple(node.variable.shape)} that needs a "
                    "gradient and is not one of shard_map's arguments; pass it, or its module, in"
                )
            seen.add(node)
            frontier += [child for child, _ in node.next_functions]

    def _shard(self, where: str, spec: P, value: Tensor) -> Tensor:
        value = value.full_tensor() if isinstance(value, DTensor) else value
        spec.check(where, value.shape, self._sizes)
        for dim, name in spec.splits:
            value = with_backward(value, c.split, c.all_gather, self._axes[name], dim)
        for axis in self._unused(spec):
            value = with_backward(value, c.identity, c.all_reduce, axis)
        value = value.clone()  # the body may change it in place
        self._entrances.add(value.grad_fn)
        return value

    @contextmanager
    def _lend(self, where: str, rules: Any, module: nn.Module) -> Iterator[None]:
        """Puts shards in the module's place, and afterwards carries their changes back."""
        slots = slots_of(module)
        if isinstance(rules, Mapping):
            rules = [{"match": pattern, "spec": spec} for pattern, spec in rules.items()]
        elif rules is None or isinstance(rules, P):
            rules = [{"match": "*", "spec": rules or P()}] if slots else []
        specs = match_rules(
            where, rules, ((path, table[k]) for path, table, k in slots), self._sizes
        )
        wholes = [table[key] for _, table, key in slots]
        shards = {
            whole: self._shard(where, specs.get(whole, P()), whole)
            for whole in dict.fromkeys(wholes)
        }
        writes = {whole: write_count(shard) for whole, shard in shards.items()}
        for (_, table, key), whole in zip(slots, wholes, strict=True):
            table[key] = shards[whole]
        try:
            yield
            for (path, table, key), whole in zip(slots, wholes, strict=True):
                # Batch norm's writes to its buffers are not counted.
                untouched = table[key] is shards[whole] and write_count(table[key]) == writes[whole]
                if not (untouched and isinstance(whole, nn.Parameter)):
                    self._write_back(f"{where}: {path}", specs.get(whole, P()), table[key], whole)
        finally:
            for (_, table, key), whole in zip(slots, wholes, strict=True):
                table[key] = whole

    @torch.no_grad()
    def _write_back(self, where: str, spec: P, shard: Tensor, whole: Tensor) -> None:
        """Copies that have drifted apart, such as running statistics, are averaged."""
        for axis in self._unused(spec):
            self._compare(where, shard, axis)
            if shard.is_floating_point() and axis.size > 1:
                shard = c.all_reduce(shard, axis, 0) / axis.size
        for dim, name in reversed(spec.splits):
            shard = c.all_gather(shard, self._axes[name], dim)
        whole.copy_(shard)

    def _compare(self, where: str, value: Tensor, axis: AxisGroup) -> None:
        if not (self._check and has_values(value)):
            return
        copies = c.all_gather(value.detach()[None], axis, 0)
        # Every rank of the mesh must reach the same verdict, or some would wait for the others.
        differs = (~torch.isclose(copies, copies[0], equal_nan=True)).any().float()
        for along in self._axes.values():
            differs = c.all_reduce(differs, along, 0)
        if differs:
            raise OrchestratorError(
                f"{where} is declared replicated over '{axis.name}', but differs between its "
                "ranks; apply psum or pmean, or name the axis in its spec"
            )

    def _unused(self, spec: P) -> list[AxisGroup]:
        used = {name for _, name in spec.splits}
        return [axis for name, axis in self._axes.items() if name not in used]
