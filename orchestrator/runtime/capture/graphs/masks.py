"""Dropout's masks on a CPU: the very ones that eager draws, several times as fast.

Torch takes its Mersenne Twister's numbers one call at a time. This takes them a block at a time.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.backend import inductor
from orchestrator.runtime.capture.graphs.tracing import Draw

_SOURCE = """
#pragma GCC optimize("tree-loop-vectorize")
#include <algorithm>
#include <cstdint>

constexpr int N = 624, M = 397;
// The start of what Generator.get_state returns.
struct State { uint64_t seed; int32_t left, seeded; uint64_t next, words[N]; };

static inline uint32_t mix(uint32_t high, uint32_t low, uint32_t far) {
  return far ^ ((high & 0x80000000u) | (low & 0x7fffffffu)) >> 1 ^ (-(low & 1) & 0x9908b0dfu);
}

static inline uint32_t temper(uint32_t y) {
  y ^= y >> 11;
  y ^= y << 7 & 0x9d2c5680u;
  y ^= y << 15 & 0xefc60000u;
  return y ^ y >> 18;
}

extern "C" void fill(State* state, uint8_t* __restrict mask, int64_t count, uint64_t below) {
  uint32_t w[N], fresh[N + 1];
  std::copy_n(state->words, N, w);
  int used = state->left == 1 ? N : state->next, held = 0;
  const uint32_t top = below >> 32;
  while (count) {
    if (used == N) {
      for (int i = 0; i < N - M; i++) w[i] = mix(w[i], w[i + 1], w[i + M]);
      for (int i = N - M; i < N - 1; i++) w[i] = mix(w[i], w[i + 1], w[i + M - N]);
      w[N - 1] = mix(w[N - 1], w[0], w[M - 1]);
      used = 0;
    }
    // An element takes two numbers, which may lie in two blocks.
    int taken = std::min<int64_t>(N - used, 2 * count - held), pairs = (held + taken) / 2;
    for (int i = 0; i < taken; i++) fresh[held + i] = temper(w[used + i]);
    for (int64_t i = 0; i < pairs; i++) {
      uint32_t high = fresh[2 * i] & 0x1fffff, low = fresh[2 * i + 1];
      mask[i] = (high < top) | ((high == top) & (low < uint32_t(below)));
    }
    if ((held = (held + taken) % 2)) fresh[0] = fresh[2 * pairs];
    used += taken, mask += pairs, count -= pairs;
  }
  std::copy_n(w, N, state->words);
  state->next = used, state->left = N + 1 - used;
}
"""


def drawing(draws: Sequence[Draw]) -> Callable[[], list[Tensor]]:
    """Makes the draws in turn."""
    if any(draw.keep is not None for draw in draws) and (fill := _kernel()):
        return lambda: _draw_all(draws, fill, torch.default_generator)
    return lambda: [draw() for draw in draws]


def _draw_all(draws: Sequence[Draw], fill: Any, generator: torch.Generator) -> list[Tensor]:
    drawn, state = [], generator.get_state()
    for draw in draws:
        if draw.keep is None:
            generator.set_state(state)
            drawn.append(draw())
            state = generator.get_state()
        else:
            drawn.append(mask := draw.blank())
            _fill(fill, state, mask, draw.keep)
    generator.set_state(state)
    return drawn


def _fill(fill: Any, state: Tensor, mask: Tensor, keep: float) -> None:
    fill(state.data_ptr(), mask.data_ptr(), mask.numel(), math.ceil(keep * 2**53))


@cache
def _kernel() -> Any:
    """None if this build of torch draws its masks in another way, as it may through MKL."""
    fill = inductor.compile_library(_SOURCE).fill
    fill.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint64]
    generator = torch.Generator().manual_seed(0)
    for size in (1, 1000, 100_000):
        state = generator.get_state()
        ours = torch.empty(size, dtype=torch.bool, device="cpu")
        _fill(fill, state, ours, 0.7)
        theirs = torch.empty_like(ours).bernoulli_(0.7, generator=generator)
        if not (torch.equal(ours, theirs) and torch.equal(state, generator.get_state())):
            return None
        torch.rand(1, generator=generator, device="cpu")  # so that pairs straddle the blocks
    return fill
