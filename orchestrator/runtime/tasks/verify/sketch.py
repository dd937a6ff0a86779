"""A few numbers that stand for a tensor in a comparison, and gradients that any layout can make.

A tensor is read as a matrix, and each number is its sum under fixed random signs of rows and
columns. That is linear, so shards' sketches add up to the whole's, and the distance between two
sketches estimates the distance between their tensors. All work is done in small pieces.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

LENGTH = 32
_TABLE = 4096
_MOST_ELEMENTS, _MOST_LINES = 2**19, 2**14
_MOST_KEPT_ELEMENTS, _MOST_KEPT_LINES = 2**18, 2**10


class Part(NamedTuple):
    """A tensor, and where it lies in the whole of which it is a shard."""

    tensor: Tensor
    whole_shape: tuple[int, ...]
    starts: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Part":
        return cls(tensor, tuple(tensor.shape), (0,) * tensor.dim())


def sketch(part: Part) -> list[float]:
    """After the sketch comes the sum of the squares, which adds up over shards too."""
    # In fp64, since a small update is found as the difference of two weights' sketches.
    total = torch.zeros(LENGTH + 1, dtype=torch.float64, device=part.tensor.device)
    for block, row_signs, column_signs in _blocks(part):
        values = block.double()
        total[:-1] += (values @ column_signs * row_signs).sum(0) / math.sqrt(LENGTH)
        total[-1] += values.square().sum()
    return total.tolist()


def prescribe(part: Part, seed: int, size: float) -> None:
    """Fills it with values that depend only on their place in the whole.

    With a power of two for `size`, they are exact in bf16. Rows differ in size by up to 4,096
    times, so that an optimizer's epsilon matters.
    """
    for piece, rows, columns in _pieces(part):
        row_signs = _signs(rows + seed % 2**20, 0).float()
        blocks = [row_signs @ _signs(own, 1).float().T for own in columns.split(_MOST_LINES)]
        sizes = size / 16 ** (rows % 4).float()
        piece.copy_(torch.cat(blocks, 1).add_(1).mul_(sizes[:, None]).view(piece.shape))


def _blocks(part: Part) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Matrices, each with the signs of its rows and of its columns."""
    tensor = part.tensor.detach()
    is_small = 0 < tensor.numel() <= _MOST_KEPT_ELEMENTS
    if is_small and not (tensor.is_sparse or tensor.is_complex()):
        place = tuple(tensor.shape), tuple(part.whole_shape), tuple(part.starts)
        if signs := _kept_signs(*place, tensor.device):
            yield tensor.reshape(len(signs[0]), len(signs[1])), *signs
            return
    for piece, rows, columns in _pieces(part):
        matrix, row_signs = piece.reshape(len(rows), len(columns)), _signs(rows, 0)
        for block, own in zip(
            matrix.split(_MOST_LINES, 1), columns.split(_MOST_LINES), strict=True
        ):
            yield block, row_signs, _signs(own, 1)


@lru_cache(64)
def _kept_signs(
    shape: tuple[int, ...], whole: tuple[int, ...], starts: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """Finding a small tensor's signs takes far longer than using them."""
    (_, rows, columns), *more = _pieces(Part(torch.empty(shape, device=device), whole, starts))
    if more or len(rows) + len(columns) > _MOST_KEPT_LINES:
        return None
    return _signs(rows, 0), _signs(columns, 1)


def _pieces(part: Part) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Views along dimension 0, each with the numbers of its rows and columns in the whole."""
    tensor, shape, starts = part.tensor.detach(), part.whole_shape, part.starts
    first = None
    if tensor.is_sparse:  # an embedding's gradient, which has some of the rows
        first, tensor = tensor.indices()[0], tensor.values()
    if tensor.is_complex():
        tensor, shape, starts = torch.view_as_real(tensor), (*shape, 2), (*starts, 0)
    if not tensor.dim():
        tensor, shape, starts = tensor[None], (1,), (0,)
    if not tensor.numel():
        return
    places = [
        torch.arange(at, at + n, device=tensor.device)
        for at, n in zip(starts, tensor.shape, strict=True)
    ]
    places[0] = places[0] if first is None else first
    cut = min(range(1, len(shape) + 1), key=lambda k: math.prod(shape[:k]) + math.prod(shape[k:]))
    columns = _flat(places[cut:], shape[cut:], tensor.device)
    rows_each = math.prod(tensor.shape[1:cut])
    count = max(1, min(_MOST_LINES // rows_each, _MOST_ELEMENTS // (rows_each * len(columns))))
    for piece, own in zip(tensor.split(count), places[0].split(count), strict=True):
        yield piece, _flat([own, *places[1:cut]], shape[:cut], tensor.device), columns


def _flat(places: list[Tensor], shape: tuple[int, ...], device: torch.device) -> Tensor:
    flat = places[0] if places else torch.zeros(1, dtype=torch.long, device=device)
    for own, size in zip(places[1:], shape[1:], strict=True):
        flat = (flat[:, None] * size + own).flatten()
    return flat


def _signs(numbers: Tensor, side: int) -> Tensor:
    low, high = _tables(side, numbers.device)
    return (low[numbers % _TABLE] * high[numbers // _TABLE % _TABLE]).double()


@cache
def _tables(side: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(side)
    bits = torch.randint(
        2, (2, _TABLE, LENGTH), generator=generator, dtype=torch.int8, device="cpu"
    )
    return (bits * 2 - 1).to(device)
