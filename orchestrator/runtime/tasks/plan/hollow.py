"""Hollow tensors: plain CPU tensors with a shape and no memory, on which operators are skipped.

Small tensors keep their values, so code that looks at a batch or a mask takes its real path. Fake
tensors would make libraries believe that they are being compiled, and are ten times slower.
"""

import mmap
import re
from collections.abc import Hashable
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.core.trace import HOLLOW
from orchestrator.runtime.backend import failures
from orchestrator.runtime.backend.torch_private import (
    OpOverload,
    TorchDispatchMode,
    fake_mode,
    has_values,
    is_faking,
    name_of,
    only_views,
    operands,
    pytree,
    written_by,
)
from orchestrator.runtime.flops import registry
from orchestrator.runtime.tasks.plan.guesses import Guesses

# Address space that is never touched, and so costs nothing.
_REGION_BYTES = 2**44
_MAP_NORESERVE = 0x4000
# The most elements of a result that is computed: floats, and indices or masks.
_MOST_FLOATS, _MOST_OTHERS = 2**16, 2**24
_IN_PLACE_ON_MANY = re.compile(r"aten::_(foreach|fused)_\w+_$")
# A loss scaler's, which is taken to find none.
_LOOKS_FOR_OVERFLOW = "aten::_amp_foreach_non_finite_check_and_unscale_"
_PLAIN = (Tensor, torch.nn.Parameter)
_SCALARS = (bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class Form(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool

    @property
    def is_small(self) -> bool:
        most = _MOST_FLOATS if self.dtype.is_floating_point else _MOST_OTHERS
        return self.shape.numel() <= most and not self.is_meta


class _Operand(NamedTuple):
    """A result that is one of the operator's own tensors."""

    position: int


class _Outcome(NamedTuple):
    leaves: list[Any]
    structure: Any
    is_cheap: bool
    is_discrete: bool


class Hollow(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, *, has_real_group: bool = False) -> None:
        """A script may set up a group of one rank, whose collectives have to run."""
        super().__init__()
        self._has_real_group = has_real_group
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        region = torch.frombuffer(mmap.mmap(-1, _REGION_BYTES, flags), dtype=torch.uint8)
        self._region, self._starts = region.untyped_storage(), count(0, 64)
        # None where the result's shape depends on values.
        self._outcomes: dict[Hashable, _Outcome | None] = {}
        self._fake = fake_mode()
        self.guesses = Guesses()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_faking():  # DTensor works its own shapes out so
            return op(*args, **kwargs)
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # the subclass runs it as plain operators, which come back here
        if isinstance(op, OpOverload) and only_views(op):
            return args[0] if name_of(op).endswith("wait_tensor") else op(*args, **kwargs)
        if self._has_real_group and _serves_a_group(op, kwargs):
            return op(*args, **kwargs)
        if op is torch.ops.aten.index.Tensor:
            args = (args[0], self.guesses.positions(args[1]))
        tensors = operands(args, kwargs)
        if (outcome := self._outcome(op, args, kwargs, tensors)) is None:
            return self.guesses.run(op, args, kwargs, tensors, decides=True)
        if outcome.is_cheap and all(map(has_values, tensors)):
            return self.guesses.follow(op, args, kwargs, tensors)
        if outcome.is_discrete and self.guesses.stands_in_for(op, tensors):
            return self.guesses.run(op, args, kwargs, tensors, decides=False)
        spoils = isinstance(op, OpOverload) and name_of(op) != _LOOKS_FOR_OVERFLOW
        for tensor in written_by(op, args, kwargs) if spoils else ():
            setattr(tensor.untyped_storage(), HOLLOW, True)
        leaves = [
            self._tensor(leaf)
            if isinstance(leaf, Form)
            else tensors[leaf.position]
            if isinstance(leaf, _Operand)
            else leaf
            for leaf in outcome.leaves
        ]
        return pytree.tree_unflatten(leaves, outcome.structure)

    def _outcome(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> _Outcome | None:
        if any(tensor.layout != torch.strided for tensor in tensors):
            return None
        if not isinstance(op, OpOverload):
            return self._work_out(op, args, kwargs)
        if _IN_PLACE_ON_MANY.match(name_of(op)):  # slow to fake, and it returns nothing
            is_cheap = all(_form(tensor).is_small for tensor in tensors)
            return _Outcome(*pytree.tree_flatten(None), is_cheap, is_discrete=False)
        key = op, _key(args), _key([*kwargs.items()]) if kwargs else ()
        if key not in self._outcomes:
            self._outcomes[key] = self._work_out(op, args, kwargs)
        return self._outcomes[key]

    def _work_out(self, op: Any, args: Any, kwargs: Any) -> _Outcome | None:
        try:
            with self._fake():
                args, kwargs = pytree.tree_map_only(Tensor, _fake_like, (args, kwargs))
                result = op(*args, **kwargs)
        except Exception as error:
            if failures.needs_values(error):
                return None
            raise
        positions = {id(tensor): n for n, tensor in enumerate(operands(args, kwargs))}
        leaves, structure = pytree.tree_flatten(result)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(tensor.layout != torch.strided for tensor in tensors):
            return None
        forms = list(map(_form, tensors or operands(args, kwargs)))
        is_small = all(form.is_small for form in forms)
        return _Outcome(
            [
                leaf
                if not isinstance(leaf, Tensor)
                else _Operand(positions[id(leaf)])
                if id(leaf) in positions
                else _form(leaf)
                for leaf in leaves
            ],
            structure,
            is_cheap=is_small and _computes_cheaply(op),
            is_discrete=any(not form.dtype.is_floating_point for form in forms),
        )

    def _tensor(self, form: Form) -> Tensor:
        shape, stride, dtype, is_meta = form
        if is_meta:
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        last = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        size = (last + 1) * dtype.itemsize if shape.numel() else 0
        start = next(self._starts)  # some code tells tensors apart by their addresses
        storage = self._region[start : start + size]
        setattr(storage, HOLLOW, True)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, stride)


def _computes_cheaply(op: Any) -> bool:
    """An empty tensor has no values to keep, and no other rank answers a collective."""
    if not isinstance(op, OpOverload) or registry.has_formula(op) or registry.is_heavy(op):
        return False
    return "c10d" not in op.namespace and name_of(op) != "aten::empty"


def _serves_a_group(op: Any, kwargs: dict[str, Any]) -> bool:
    """A collective, or making the integers in which ranks tell one another sizes."""
    if op is torch.ops.aten.empty.memory_format:
        return not (kwargs.get("dtype") or torch.float32).is_floating_point
    return "c10d" in op.namespace


def _form(tensor: Tensor) -> Form:
    return Form(tensor.shape, tensor.stride(), tensor.dtype, tensor.is_meta)


def _fake_like(tensor: Tensor) -> Tensor:
    shape, stride = tensor.shape, tensor.stride()
    return torch.empty_strided(shape, stride, dtype=tensor.dtype, device=tensor.device)


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return (type(value), value) if isinstance(value, _SCALARS) else type(value)
