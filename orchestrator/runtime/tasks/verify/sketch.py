"""A few numbers that stand for a tensor in a comparison.

A sketch sums the elements into buckets under fixed random signs. It is linear, every element
counts, and the distance between two sketches estimates the distance between their tensors.
"""

from functools import cache

import torch

BUCKETS = 32
_ROW = 4096


def sketch(tensor: torch.Tensor) -> list[float]:
    values = tensor.to_dense().detach()
    values = (torch.view_as_real(values) if values.is_complex() else values).flatten().float()
    if len(values) <= BUCKETS:
        return values.tolist()
    whole = len(values) // _ROW * _ROW
    rows = values[:whole].view(-1, _ROW)
    # Not a matrix product, which TF32 would round.
    folded = (rows * _signs(len(rows), 1).to(values.device)[:, None]).sum(0).cpu()
    folded[: len(values) - whole] += values[whole:].cpu()
    return (folded * _signs(_ROW, 2)).view(-1, BUCKETS).sum(0).tolist()


@cache
def _signs(count: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, (count,), generator=generator, dtype=torch.float32) * 2 - 1
