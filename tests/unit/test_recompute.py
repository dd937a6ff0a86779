"""A checkpointed model against the same model without checkpoints."""

import copy

import numpy
import pytest
import torch
import transformers
from torch import nn

from orchestrator.runtime.model.recompute import recompute


class Gain(nn.Module):
    def forward(self, x):
        return x * numpy.random.uniform(0.5, 1.5)


class Rebinding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale = 0.5 * self.scale + x.detach().abs().mean()
        return (x / self.scale).sin()


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(8),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "numpy": Gain,
    "rebinding": Rebinding,
}


@pytest.mark.parametrize("layer", LAYERS)
def test_gradients_and_buffers_are_those_without_checkpointing(layer):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), LAYERS[layer](), nn.Tanh()) for _ in range(2)]
    plain = nn.Sequential(*blocks)
    ours = copy.deepcopy(plain)
    for block in ours:
        recompute(block)
    batches = torch.randn(3, 5, 8)
    for model in (plain, ours):
        numpy.random.seed(0)
        for batch in batches:
            model(batch).square().sum().backward()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
    gradients = ([p.grad for p in model.parameters()] for model in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_decoder_with_its_cache_on_has_the_same_gradients():
    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    plain = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=True))
    ours = copy.deepcopy(plain)
    for block in ours.transformer.h:
        recompute(block)
    words = torch.arange(12).view(2, 6)
    for model in (plain, ours):
        torch.manual_seed(0)
        model(words, attention_mask=words.clamp(max=1), labels=words).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, plain)))
    with torch.no_grad():
        assert ours(words).past_key_values.get_seq_length() == 6
