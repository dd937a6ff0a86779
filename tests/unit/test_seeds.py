"""Noticing that Python's or NumPy's global generator has been drawn from."""

import random

import numpy
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.runtime.backend import seeds

DRAWS = [
    random.random,
    numpy.random.rand,
    numpy.random.randn,
    lambda: numpy.random.bytes(4 * 624),  # all of the state's words, so its position is as before
    lambda: numpy.random.permutation(5),
]


@given(st.integers(0, 2**63 - 1), st.sampled_from(DRAWS))
def test_any_draw_is_noticed(seed, draw):
    seeds.seed_libraries(seed)
    assert not seeds.libraries_have_drawn(seed)
    draw()
    assert seeds.libraries_have_drawn(seed)
