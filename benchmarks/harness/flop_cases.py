"""FLOP counts derived by hand. The tests and benchmarks/flops.py both read them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


@dataclass
class Case:
    flops: int
    # Returns a module and its inputs.
    make: Callable
    backward: bool = False
    executed: int | None = None

    def runner(self):
        module, *inputs = self.make()

        def run():
            with torch.set_grad_enabled(self.backward):
                output = module(*inputs)
            if self.backward:
                (output[0] if isinstance(output, tuple) else output).sum().backward()

        return run


class Op(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def x(*shape, grad=False):
    return torch.randn(shape, requires_grad=grad)


def op(function, *shapes, grad=False):
    return lambda: (Op(function), *(x(*shape, grad=grad) for shape in shapes))


def layer(make, *shapes, grad=False):
    return lambda: (make(), *(x(*shape, grad=grad) for shape in shapes))


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])


def sdpa_math(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def self_attention():
    attention = nn.MultiheadAttention(32, 4, batch_first=True)
    return Op(lambda m, t: m(t, t, t, need_weights=False), attention).eval()


def checkpointed(reentrant):
    def forward(first, second, t):
        for block in (first, second):
            t = checkpoint(block, t, use_reentrant=reentrant)
        return t

    return lambda: Op(forward, *(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)))


def grouped(a, b):
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    return torch._grouped_mm(a.bfloat16(), b.bfloat16(), offs=offsets)


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)


QKV = [(1, 12, 64, 64)] * 3
MM, BMM = [(4, 8), (8, 5)], [(3, 4, 8), (3, 8, 5)]
# Projections 2*8*32*128, scores and values 4*8*8*32, feed-forward 4*8*32*64.
ENCODER = 65_536 + 8_192 + 65_536

CASES = {
    "attention": Case(12_582_912, op(sdpa, *QKV)),
    "attention, backward": Case(37_748_736, op(sdpa, *QKV, grad=True), True),
    "attention, math kernel, backward": Case(37_748_736, op(sdpa_math, *QKV, grad=True), True),
    "attention, causal": Case(12_582_912, op(causal, *QKV)),
    "grouped-query attention": Case(65_536, op(sdpa, (1, 8, 16, 8), *[(1, 2, 16, 8)] * 2)),
    "MultiheadAttention, eval": Case(73_728, layer(self_attention, (1, 8, 32))),
    "encoder layer, eval": Case(ENCODER, layer(lambda: encoder().eval(), (1, 8, 32))),
    "encoder layer, backward": Case(3 * ENCODER, layer(encoder, (1, 8, 32), grad=True), True),
    "LSTM": Case(72_000, layer(lambda: nn.LSTM(10, 20), (5, 3, 10))),
    # Weights 72,000; the state's gradient for four of five steps, 4 * 3 * 2 * 80 * 20.
    "LSTM, backward": Case(182_400, layer(lambda: nn.LSTM(10, 20), (5, 3, 10)), True),
    "GRU": Case(54_000, layer(lambda: nn.GRU(10, 20), (5, 3, 10))),
    "RNN": Case(18_000, layer(lambda: nn.RNN(10, 20), (5, 3, 10))),
    "LSTMCell": Case(14_400, layer(lambda: nn.LSTMCell(10, 20), (3, 10))),
    "depthwise conv, backward": Case(
        27_648,
        layer(lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8), (1, 8, 8, 8), grad=True),
        True,
    ),
    "Conv1d": Case(2 * 2 * 6 * 8 * 4 * 3, layer(lambda: nn.Conv1d(4, 6, 3), (2, 4, 10))),
    "Conv3d": Case(2 * 3 * 27 * 2 * 8, layer(lambda: nn.Conv3d(2, 3, 2), (1, 2, 4, 4, 4))),
    "transposed grouped conv": Case(
        2 * 100 * 3 * 9, layer(lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (1, 4, 5, 5))
    ),
    "matrix @ vector": Case(64, op(torch.matmul, (4, 8), (8,))),
    "matrix @ vector, backward": Case(192, op(torch.matmul, (4, 8), (8,), grad=True), True),
    "vector @ vector": Case(16, op(torch.matmul, (8,), (8,))),
    "broadcast matmul": Case(1_920, op(torch.matmul, (2, 1, 4, 8), (3, 8, 5))),
    "grouped mm": Case(8_192, op(grouped, (16, 16), (2, 16, 16))),
    "Bilinear": Case(2 * 2 * 5 * (3 * 4 + 4), layer(lambda: nn.Bilinear(3, 4, 5), (2, 3), (2, 4))),
    "Bilinear, backward": Case(
        960, layer(lambda: nn.Bilinear(3, 4, 5), (2, 3), (2, 4), grad=True), True
    ),
    "checkpointed": Case(12_288, layer(checkpointed(False), (4, 16), grad=True), True, 16_384),
    "checkpointed, reentrant": Case(
        12_288, layer(checkpointed(True), (4, 16), grad=True), True, 16_384
    ),
    "one Linear, three calls": Case(
        60_000, layer(lambda: Op(lambda m, t: m(m(m(t))), nn.Linear(100, 100)), (1, 100))
    ),
    "first layer, backward": Case(4_096, layer(lambda: nn.Linear(16, 16), (4, 16)), True),
    "torch.mm": Case(320, op(lambda a, b: torch.mm(a, b), *MM)),
    "a.mm": Case(320, op(lambda a, b: a.mm(b), *MM)),
    "a @ b": Case(320, op(lambda a, b: a @ b, *MM)),
    "einsum": Case(320, op(lambda a, b: torch.einsum("ij,jk", a, b), *MM)),
    "addmm": Case(320, op(lambda c, a, b: torch.addmm(c, a, b), (4, 5), *MM)),
    "addmm_": Case(320, op(lambda c, a, b: c.addmm_(a, b), (4, 5), *MM)),
    "bmm": Case(960, op(lambda a, b: torch.bmm(a, b), *BMM)),
    "baddbmm_": Case(960, op(lambda c, a, b: c.baddbmm_(a, b), (3, 4, 5), *BMM)),
    "addbmm": Case(960, op(lambda c, a, b: torch.addbmm(c, a, b), (4, 5), *BMM)),
}
