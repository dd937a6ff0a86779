"""The models that the benchmarks time."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, mse_loss, scaled_dot_product_attention

from orchestrator import Workload


class Residuals(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = x + 0.2 * gelu(layer(x))
        return x


def regression(model, width):
    return Workload(
        model,
        lambda size, rng: torch.randn(2, size, width, generator=rng).unbind(),
        lambda model, batch: mse_loss(model(batch[0]), batch[1]),
    )


def deep_mlp(width=64, depth=24):
    """Launch-bound at batch_size=8."""
    return regression(Residuals(nn.Linear(width, width) for _ in range(depth)), width)


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(gelu(self.up(x)))


def mlp_blocks(width, depth):
    """What tensor parallelism splits."""
    return regression(nn.Sequential(*(Mlp(width) for _ in range(depth))), width)


def wide_mlp():
    """Compute-bound at batch_size=512."""
    return deep_mlp(width=1024, depth=4)


class Decoder(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Positions(nn.Module):
    def __init__(self, length, width):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(length, width))

    def forward(self, x):
        return x + self.table


def tiny_gpt(width=64, length=32, vocab=256):
    """Launch-bound at batch_size=2."""
    model = nn.Sequential(
        nn.Embedding(vocab, width),
        Positions(length, width),
        Decoder(width, 4),
        Decoder(width, 4),
        nn.LayerNorm(width),
        nn.Linear(width, vocab, bias=False),
    )
    return Workload(
        model,
        lambda size, rng: torch.randint(vocab, (2, size, length), generator=rng).unbind(),
        lambda model, batch: cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()),
    )


def convnet():
    """Compute-bound at batch_size=32."""
    layers = []
    for ins, outs in ((3, 32), (32, 64), (64, 64), (64, 128)):
        layers += [nn.Conv2d(ins, outs, 3, padding=1, bias=False), nn.BatchNorm2d(outs), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * (ins != outs)
    return Workload(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 16, 10)),
        lambda size, rng: (
            torch.randn(size, 3, 32, 32, generator=rng),
            torch.randint(10, (size,), generator=rng),
        ),
        lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
    )
