"""What torch's CUDA allocator holds for some requests, by its own rules.

It takes segments from the device and keeps them. A request gets the smallest free block of its
stream that is large enough, and the rest of that block stays free.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

_MIB = 2**20
# Requests up to this are packed closely in a pool of their own. No smaller rest is split off.
SMALL = _MIB
_ROUNDING, _SEGMENT_ROUNDING = 512, 2 * _MIB
# Requests under the first share segments of the second, by which expandable ones also grow.
_SHARING, _PAGE = 10 * _MIB, 20 * _MIB
# From one segment's address to the next, so that no two touch.
_APART = 2**48


class Block(NamedTuple):
    stream: str
    address: int
    size: int


class _Pool:
    """One stream's free blocks."""

    def __init__(self) -> None:
        self.by_size: list[tuple[int, int]] = []
        self.size_at: dict[int, int] = {}
        self.ending_at: dict[int, int] = {}
        # Their sizes, by address.
        self.segments: dict[int, int] = {}

    def add(self, address: int, size: int) -> None:
        if address in self.ending_at:
            address = self.ending_at[address]
            size += self.take(address)
        if address + size in self.size_at:
            size += self.take(address + size)
        insort(self.by_size, (size, address))
        self.size_at[address], self.ending_at[address + size] = size, address

    def take(self, address: int) -> int:
        size = self.size_at.pop(address)
        del self.ending_at[address + size], self.by_size[bisect_left(self.by_size, (size, address))]
        return size

    def smallest(self, size: int, besides: int | None = None) -> int | None:
        first = bisect_left(self.by_size, (size, 0))
        return next((at for _, at in self.by_size[first : first + 2] if at != besides), None)


class Allocator:
    def __init__(self, capacity: float = math.inf, *, is_expandable: bool = False) -> None:
        """At `capacity` it gives back what it can, and goes beyond where a GPU would fail."""
        self._capacity, self._is_expandable = capacity, is_expandable
        self._pools = defaultdict[str, _Pool](_Pool)
        self._segments = self._allocated = self._reserved = 0
        self.most_allocated = self.most_reserved = 0

    def allocate(self, size: float, stream: str) -> Block:
        pool, size = self._pools[stream], _rounded(size, _ROUNDING)
        address = self._expanded(pool, size) if self._is_expandable else self._found(pool, size)
        if (rest := pool.take(address) - size) > SMALL or (rest and self._is_expandable):
            pool.add(address + size, rest)
        else:
            size += rest
        self._allocated += size
        self.most_allocated = max(self.most_allocated, self._allocated)
        # Any free page of an expandable segment can be given back.
        most = max(self._capacity, self._allocated) if self._is_expandable else math.inf
        self.most_reserved = max(self.most_reserved, round(min(self._reserved, most)))
        return Block(stream, address, size)

    def free(self, block: Block) -> None:
        self._allocated -= block.size
        self._pools[block.stream].add(block.address, block.size)

    def empty_cache(self) -> None:
        """Only a segment that is all free can be given back."""
        for pool in self._pools.values():
            for address in pool.size_at.keys() & pool.segments.keys():
                if pool.size_at[address] == pool.segments[address]:
                    self._reserved -= pool.take(address)
                    del pool.segments[address]

    def _found(self, pool: _Pool, size: int) -> int:
        if (address := pool.smallest(size)) is not None:
            return address
        size = _PAGE if size < _SHARING else _rounded(size, _SEGMENT_ROUNDING)
        if self._reserved + size > self._capacity:
            self.empty_cache()
        self._segments += 1
        self._grow(pool, address := self._segments * _APART, size)
        return address

    def _expanded(self, pool: _Pool, size: int) -> int:
        """A stream has one segment, whose end is used last."""
        end = pool.segments.get(0, 0)
        last = pool.ending_at.get(end, end)
        if (address := pool.smallest(size, besides=last)) is not None:
            return address
        if last + size > end:
            self._grow(pool, 0, _rounded(last + size - end, _PAGE))
        return last

    def _grow(self, pool: _Pool, segment: int, size: int) -> None:
        had = pool.segments.get(segment, 0)
        pool.segments[segment] = had + size
        pool.add(segment + had, size)
        self._reserved += size


def _rounded(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
