"""Models that bring no rules, and do what a layout might not expect."""

from functools import partial

import torch
import torch.nn.functional as F
from split import regression
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator import Workload


def dense(dropout=0.1):
    return nn.Sequential(nn.Linear(16, 16), nn.Dropout(dropout), nn.Tanh())


class U(nn.Module):
    """Its blocks run in another order than they are listed, with skip connections between them."""

    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.ModuleList(dense() for _ in range(2)) for _ in "ud")
        self.stem = nn.Linear(16, 16)

    def forward(self, x):
        skips = [x := self.stem(x)]
        for block in self.down:
            skips.append((x := block(x)).T)
        x = F.dropout(x, 0.1)
        for block in self.up:
            x = block(x + skips.pop().T)
        return x + skips.pop() + self.down[0][0].bias


def skips() -> Workload:
    return regression(U())


def transposed() -> Workload:
    """What crosses the cut lies in memory in another order, and the next block drops from it."""
    first, second = nn.Sequential(nn.Linear(16, 16)), nn.Sequential(nn.Dropout(), nn.Linear(16, 16))
    first.register_forward_hook(lambda _, args, output: output.mT)
    return regression(nn.Sequential(first, second), (16, 16))


def checkpointed() -> Workload:
    model = nn.Sequential(dense(), dense())
    model[0].forward = partial(checkpoint, model[0].forward, use_reentrant=False)
    return regression(model)


class Blend(nn.Linear):
    def forward(self, x):
        return torch.lerp(x, super().forward(x).float(), self.bias.sigmoid())


def blended() -> Workload:
    """Autocast leaves `lerp` alone, and that wants one type throughout."""
    return regression(nn.Sequential(Blend(16, 16), Blend(16, 16)))


def lopsided() -> Workload:
    """The last of its four blocks costs more than the other three together."""
    costly = nn.Sequential(nn.Linear(16, 256), nn.Linear(256, 16))
    return regression(nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)), costly))


class Attention(nn.Module):
    """It stores its number of heads, norms each head, and is gated shut at first."""

    def __init__(self, fused):
        super().__init__()
        self.n_heads, self.fused, self.norm = 4, fused, nn.LayerNorm(4)
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.qkv, self.gate = nn.Linear(16, 48), nn.Parameter(torch.zeros(16))

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(2, (self.n_heads, 4)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(self.norm(q), k, v)
        return x + self.gate * self.out(mixed.transpose(1, 2).flatten(2))


def attention(fused: bool = False) -> Workload:
    return regression(nn.Sequential(Attention(fused), Attention(fused)), (4, 16))


class Mixture(nn.Module):
    """Top-1 routing of few tokens, so that some experts are idle."""

    def __init__(self, dropout):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(dense(dropout) for _ in range(4))

    def forward(self, x):
        share, choice = self.router(x).softmax(-1).max(-1)
        self.load, out = share.mean(), x.clone()
        for number in choice.unique().tolist():
            rows = choice == number
            out[rows] += share[rows, None] * self.experts[number](x[rows])
        return out


def mixture(balanced: bool = False, dropout: float = 0.1) -> Workload:
    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1]) + (model[0].load if balanced else 0)

    return regression(nn.Sequential(Mixture(dropout), Mixture(dropout)), loss=loss)


class Skipping(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = x if torch.rand(()) < 0.3 else x + block(x)
        return x


def layer_drop() -> Workload:
    model = nn.Module()
    model.blocks, model.head = Skipping(dense() for _ in range(3)), nn.Linear(16, 16)
    model.forward = lambda x: model.head(model.blocks(x))
    return regression(model)


def penalised(of: str) -> Workload:
    """By a weight's size, or by the gradient of the input. The loss counts its calls."""
    calls = [0]

    def loss(model, batch):
        calls[0] += 1
        x = batch[0].clone().requires_grad_()
        error = F.mse_loss(model(x), batch[1]) / calls[0]
        if of == "weight":
            return error + 0.01 * model[0][0].weight.abs().sum()
        return error + torch.autograd.grad(error, x, create_graph=True)[0].square().sum()

    return regression(nn.Sequential(dense(), dense()), loss=loss)


def convolutions(viewed: bool = False) -> Workload:
    def loss(model, batch):
        output = model(batch[0])
        output = output + 0.1 * torch.randn_like(output)
        return (output.view(len(output), -1) if viewed else output).square().mean()

    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, 4, 3)
    return regression(nn.Sequential(*layers), (3, 8, 8), loss=loss)
