"""The model of torch's CUDA allocator, against its documented rules worked by hand."""

import random

import pytest

from orchestrator.driver.plan.allocator import Allocator

MIB = 2**20


def reserved_after(script, capacity=2**20, **options):
    """A size in MiB, or with its stream, makes a tensor. Its negative frees the oldest such."""
    allocator, alive = Allocator(capacity * MIB, **options), {}
    for request in script:
        size, stream = request if isinstance(request, tuple) else (request, "main")
        if size > 0:
            alive.setdefault(size, []).append(allocator.allocate(size * MIB, stream))
        else:
            allocator.free(alive[-size].pop(0))
    return allocator.most_reserved / MIB


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        pytest.param([3, 8, 9], 20, id="small ones share a segment"),
        pytest.param([9, 9, 9], 40, id="until it is full"),
        pytest.param([10.5, 31], 12 + 32, id="large ones are rounded to 2 MiB"),
        pytest.param([100, -100, 60, 40], 100, id="a free block is split"),
        pytest.param([100, -100, 60, 40, -60, -40, 100], 100, id="and joined again"),
        pytest.param([50, 50, -50, -50, 100], 200, id="segments are never joined"),
        pytest.param([100, 40, -100, -40, 30, 100], 140, id="the smallest that fits is taken"),
        pytest.param([100, -100, 30, 20, -30, 60], 160, id="a hole that is too small"),
        pytest.param([100, -100, (100, "side")], 200, id="streams share nothing"),
    ],
)
def test_the_rules(script, expected):
    assert reserved_after(script) == expected


def test_a_full_device_gets_back_only_segments_that_are_all_free():
    assert reserved_after([50, 50, -50, -50, 100], capacity=120) == 100
    assert reserved_after([100, -100, 20, 90], capacity=120) == 190


def test_an_expandable_segment_grows_by_pages_and_joins_what_is_free():
    assert reserved_after([50, 50, -50, -50, 100], is_expandable=True) == 100
    assert reserved_after([50, -50, 70], is_expandable=True) == 80
    holed = [60, 20, -60, 100]
    assert reserved_after(holed, is_expandable=True) == 180
    assert reserved_after(holed, capacity=140, is_expandable=True) == 140


@pytest.mark.parametrize("is_expandable", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_blocks_never_overlap_and_all_memory_comes_back(seed, is_expandable):
    rng, allocator, alive = random.Random(seed), Allocator(is_expandable=is_expandable), []
    first = allocator.allocate(4096 * MIB, "main")
    allocator.free(first)
    for _ in range(300):
        if len(alive) > rng.randrange(30):
            allocator.free(alive.pop(rng.randrange(len(alive))))
        else:
            size = rng.randrange(MIB + 1, 64 * MIB)
            block = allocator.allocate(size, "main")
            assert size <= block.size < size + MIB + 512
            ends = block.address + block.size
            assert all(b.address + b.size <= block.address or ends <= b.address for b in alive)
            alive.append(block)
    for block in alive:
        allocator.free(block)
    assert allocator.allocate(4096 * MIB, "main") == first
    assert allocator.most_reserved < (4096 + 20) * MIB
