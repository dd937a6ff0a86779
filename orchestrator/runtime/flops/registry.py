"""Which operators have a formula, and which of the rest are too heavy to pass over in silence."""

import re
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch.utils.flop_counter import flop_registry

from orchestrator.runtime.backend.torch_private import OpOverload, arguments_by_name, name_of

# Takes the operator's arguments by name, and its result as `.result`.
Formula = Callable[[Any], int]

_OURS: dict[str, Formula] = {}
_USERS: dict[str, Callable[..., int]] = {}
_HEAVY = re.compile(
    r"(?<![ua])mm(_|$)|conv(?!ert)|attention|rnn|lstm|_gru$|matmul|(^|_)linear(_backward|$)"
    r"|[cp]dist|euclidean|fft|linalg_(?!vector_norm|cross|check)|cholesky|solve|geqrf|ormqr"
)
_LIGHT = re.compile(r"reorder|flatten_weight|fused_(lstm|gru)_cell")
_BUILT_IN_NAMESPACES = re.compile(r"aten|prims?|profiler|fsdp|_?dtensor|.*c10d.*")


def formula(*names: str) -> Callable[[Formula], Formula]:
    """Registers a built-in formula for ATen operators and their in-place forms."""

    def register(function: Formula) -> Formula:
        for name in names:
            _OURS[f"aten::{name}"] = _OURS[f"aten::{name}_"] = function
        return function

    return register


def register_flops(op: Any, count: Callable[..., int]) -> None:
    """Teaches `count_flops` an operator, given as `torch.ops.mylib.op` or "mylib::op".

    `count` is called with the operator's own arguments and returns its FLOPs.
    """
    name = getattr(op, "_qualname", None) or str(op)  # the first is a custom_op's
    parts = name.replace("::", ".").split(".")
    if len(parts) < 2 or not all(map(str.isidentifier, parts)):
        raise TypeError(f"register_flops takes torch.ops.NAMESPACE.NAME, not {op!r}")
    _USERS["::".join(parts[:2])] = count


def has_formula(op: OpOverload) -> bool:
    return name_of(op) in _USERS or name_of(op) in _OURS or op.overloadpacket in flop_registry


def flops_of(op: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if count := _USERS.get(name_of(op)):
        return int(count(*args, **kwargs))
    if name_of(op) not in _OURS:  # someone has called torch's `register_flop_formula`
        return int(flop_registry[op.overloadpacket](*args, **kwargs, out_val=result))
    named = arguments_by_name(op, args, kwargs)
    return int(_OURS[name_of(op)](SimpleNamespace(**named, result=result, first=args[0])))


@cache
def is_heavy(op: OpOverload) -> bool:
    """Any extension's operator may be: nothing says what is inside."""
    if not _BUILT_IN_NAMESPACES.fullmatch(op.namespace):
        return True
    name = name_of(op).partition("::")[2]
    return op.namespace == "aten" and bool(_HEAVY.search(name)) and not _LIGHT.search(name)
