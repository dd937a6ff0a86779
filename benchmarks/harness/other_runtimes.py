"""A transformer that launches the kernels of another runtime, for `plan` to trace.

Only shapes matter in a trace. So where a runtime has a hand-fused kernel, this has one operator
that reads, writes and saves as much.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.fused_kernels import (
    CausalSoftmax,
    DropoutAdd,
    Launches,
    RotaryInPlace,
    SplitCrossEntropy,
)
from orchestrator import Workload

MEGATRON, ENGINE, NANOTRON, TITAN, TRANSFORMERS = RUNTIMES = (
    "Megatron",
    "TransformerEngine",
    "nanotron",
    "torchtitan",
    "transformers",
)
RULES = (
    {"match": "tokens.weight", "spec": ["tensor"]},
    {"match": "blocks.*.qkv.*", "spec": ["tensor"]},
    {"match": "blocks.*.up.*", "spec": ["tensor"]},
    {"match": "blocks.*.out.weight", "spec": [None, "tensor"]},
    {"match": "blocks.*.down.weight", "spec": [None, "tensor"]},
)


def norm(shape):
    if shape.runtime == TITAN:
        return nn.RMSNorm(shape.hidden)
    return nn.LayerNorm(shape.hidden, bias=shape.arch != "llama")


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, hidden, is_llama = shape, shape.hidden, shape.arch == "llama"
        self.size, self.group = hidden // shape.heads, shape.heads // shape.kv_heads
        self.attention_norm, self.mlp_norm = norm(shape), norm(shape)
        self.qkv = nn.Linear(hidden, hidden + 2 * shape.kv_heads * self.size, bias=not is_llama)
        self.out = nn.Linear(hidden, hidden, bias=not is_llama)
        self.up = nn.Linear(hidden, shape.ffn * (1 + is_llama), bias=not is_llama)
        self.down = nn.Linear(shape.ffn, hidden, bias=not is_llama)

    def forward(self, x):
        shape = self.shape
        joined = self.widened(self.qkv, self.attention_norm(x))
        count, length, _ = joined.shape
        # Ranks that share a sequence trade it for heads, so attention sees all of it.
        whole = (count, -1, length * shape.context, self.size)
        part = joined.numel() // (self.group + 2)
        parts = joined.view(-1).split([part * self.group, part, part])
        if shape.runtime == TITAN:
            parts = parts[0], *(each.repeat(self.group) for each in parts[1:])
        query, key, value = (each.view(whole) for each in parts)
        if shape.arch == "llama":
            mixed = self.fused_attention(self.rotated(query), self.rotated(key), value)
        elif shape.recomputes_attention:
            mixed = checkpoint(self.attention, query, key, value, use_reentrant=False)
        else:
            mixed = self.attention(query, key, value)
        if shape.arch != "llama":  # a fused kernel writes its result in the order that is wanted
            mixed = mixed.transpose(1, 2)
        x = self.added(x, self.out(mixed.reshape(count, length, -1)))
        hidden = self.activation(self.widened(self.up, self.mlp_norm(x)))
        return self.added(x, self.down(hidden))

    def added(self, x, branch):
        if self.shape.runtime == MEGATRON and self.shape.dropout:
            return DropoutAdd.apply(branch, x)
        return x + F.dropout(branch, self.shape.dropout)

    def widened(self, layer, x):
        """Megatron keeps only its part of a sequence, and gathers it again in backward."""
        if self.shape.splits_sequence and self.shape.runtime in (MEGATRON, ENGINE):
            return checkpoint(layer, x, use_reentrant=False)
        return layer(x)

    def rotated(self, x):
        angles = torch.ones(x.shape[-2:], dtype=x.dtype)
        return (x.float() * angles).type_as(x) if self.shape.runtime == TITAN else x * angles

    def fused_attention(self, query, key, value):
        if self.shape.runtime != TITAN:
            value = value.clone()  # or backward would keep the queries and keys twice
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    def attention(self, query, key, value):
        scores = query @ key.transpose(2, 3)
        if self.shape.runtime == TRANSFORMERS:  # Megatron's softmax scales and masks as it goes
            scores = scores / self.size**0.5 + torch.zeros(scores.shape[2:], dtype=scores.dtype)
        is_causal = (self.shape.runtime, self.shape.arch) == (MEGATRON, "gpt2")
        weights = CausalSoftmax.apply(scores) if is_causal else scores.softmax(-1)
        return F.dropout(weights, self.shape.dropout) @ value

    def activation(self, x):
        if self.shape.runtime == ENGINE:
            return F.glu(x)
        if self.shape.arch == "llama":
            gate, up = x.chunk(2, -1)
            return F.silu(gate) * up
        if (self.shape.runtime, self.shape.arch) == (TRANSFORMERS, "gpt2"):  # spelt out there
            return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))
        return F.gelu(x)


class NanotronBlock(Block):
    """As its Llama was in December 2024, with as many heads of keys as of queries."""

    def forward(self, x):
        joined = self.qkv(self.normed(self.attention_norm, x))
        count, length, _ = joined.shape
        joined = joined.view(count, length, 3, -1, self.size).permute(2, 0, 1, 3, 4)
        query, key, value = joined.contiguous()
        pair = torch.cat([key[None], value[None]]).permute(1, 2, 0, 3, 4).contiguous()
        key, value = pair.unbind(2)
        query, key = RotaryInPlace.apply(query), RotaryInPlace.apply(key)
        # For queries and for keys, the offsets of the sequences: zeros, a sum and a running sum.
        query = Launches.apply(query, 6, 0)
        heads = (each.transpose(1, 2) for each in (query, key, value))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
        x = x + self.out(mixed.reshape(count, length, -1))
        return x + self.down(self.activation(self.up(self.normed(self.mlp_norm, x))))

    def normed(self, norm, x):
        """In backward, a norm sums its weight's gradient and casts it. And a product that waits
        for a gather is made in up to three parts: the one after a norm, and in backward the next.
        """
        parts = min(3, self.shape.tensor) - 1
        return Launches.apply(norm(x), parts, parts + 2)


class Transformer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.hidden)
        block = NanotronBlock if shape.runtime == NANOTRON else Block
        self.blocks = nn.Sequential(*(block(shape) for _ in range(shape.layers)))
        self.norm = norm(shape)
        self.head = nn.Linear(shape.hidden, shape.vocab, bias=False)
        if shape.tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens))))


def build(**values):
    shape = SimpleNamespace(**values)

    def batch(count, rng):
        return tuple(torch.randint(shape.vocab, (2, count, shape.seq_len), generator=rng))

    @torch.autocast("cpu", enabled=False)  # they compute in the type of their weights
    def loss(model, batch):
        logits = model(batch[0]).flatten(0, 1)
        if shape.runtime in (MEGATRON, NANOTRON):
            group = logits.device_mesh.get_group("tensor") if shape.tensor > 1 else None
            own = logits if group is None else logits.to_local()
            return SplitCrossEntropy.apply(own.float(), group).mean()
        wide = logits if shape.runtime == ENGINE else logits.float()
        return F.cross_entropy(wide, batch[1].flatten())

    model = Transformer(shape)
    return Workload(
        model, batch, loss, tokens_per_sample=shape.seq_len, rules=RULES, heads=shape.kv_heads
    )
