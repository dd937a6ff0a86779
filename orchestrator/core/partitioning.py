"""How work and weights are divided among ranks. Plans have to divide them as runs do."""

import heapq
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

# In elements. Matrix kernels slow down on weights that are not aligned.
FLAT_ALIGNMENT = 64
FLAT_ROW = 1024
# DDP's default.
BUCKET_MB = 25


def balanced(costs: Sequence[float], possible: Sequence[int], stages: int) -> tuple[int, ...]:
    """Where each stage but the first begins. Of equal choices, the earlier stages get more."""
    totals = [0, *accumulate(costs)]

    @cache
    def best(start: int, left: int) -> tuple[list[float], tuple[int, ...]]:
        if left == 1:
            return [totals[-1] - totals[start]], ()
        later = [edge for edge in possible if edge > start]
        options = []
        for edge in reversed(later[: len(later) - left + 2]):
            loads, edges = best(edge, left - 1)
            own = totals[edge] - totals[start]
            options.append((sorted([own, *loads], reverse=True), (edge, *edges)))
        return min(options, key=lambda option: option[0])

    return best(0, stages)[1]


def largest_first(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """ZeRO's partition, by index: whole tensors, each to the rank that has least."""
    parts: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, lightest = loads[0]
        parts[lightest].append(index)
        heapq.heapreplace(loads, (load + sizes[index], lightest))
    return parts


def flat_length(sizes: Sequence[int]) -> int:
    """Of one buffer that holds tensors of so many elements."""
    length = sum(size + -size % FLAT_ALIGNMENT for size in sizes)
    return length + -length % FLAT_ROW
