"""A rough measure of the work that is not a product: one FLOP an element, more for norms."""

import re
from typing import Any

import torch

from orchestrator.runtime.backend.torch_private import OpOverload, name_of, operands

_COPIES = re.compile(r"clone|copy|fill")
_REDUCTIONS = re.compile(r"::(sum|mean|prod|a?max|a?min|var|std|cumsum|linalg_vector_norm|.*pool)")
# Mean, variance, subtract, scale and shift; or max, subtract, exponent, sum and divide.
_NORMS = re.compile(r"softmax|(layer|batch|group|rms)_norm")
_PER_NORMALISED_ELEMENT = 5


def elementwise_flops(op: OpOverload, args: Any, result: Any) -> int:
    name = name_of(op)
    if _NORMS.search(name):
        return _PER_NORMALISED_ELEMENT * _elements(args[:1])
    if _REDUCTIONS.search(name) or "_foreach_" in name:
        return _elements(args[:1])
    pointwise = torch.Tag.pointwise in op.tags and not _COPIES.search(name)
    return _elements(result) if pointwise else 0


def _elements(value: Any) -> int:
    return sum(tensor.numel() for tensor in operands([value]) if tensor.is_floating_point())
