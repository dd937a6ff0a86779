"""Makes runs that were forked from one server differ as separately started programs do."""

import ctypes
import random

_MOST_BLOCKS = 400


def shuffle() -> None:
    """Leaves some small holes in malloc's heap.

    The holes that a fork inherits decide how many pages each step gives back and faults in again.
    That can be a tenth of a step on a CPU, and would be the same in every run of a sweep.
    """
    libc, rng = ctypes.CDLL(None), random.Random()
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    sizes = [int(2 ** rng.uniform(4, 12)) for _ in range(rng.randrange(_MOST_BLOCKS))]
    blocks = [libc.malloc(size) for size in sizes]
    for block in rng.sample(blocks, len(blocks) // 2):
        libc.free(block)
