"""The settings that change how a step computes, against the plain step."""

import copy
from itertools import combinations, pairwise

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import orchestrator
from orchestrator.core.errors import ConfigError, InvalidTrial
from orchestrator.core.partitioning import balanced
from orchestrator.core.rules import checked_checkpointing
from orchestrator.runtime.model.chunked_loss import ChunkedLoss, output_layer
from orchestrator.runtime.model.feed import Loaded
from orchestrator.runtime.model.prefetch import Prefetched
from orchestrator.runtime.model.recompute import chosen, recompute

CLASSES = 11
WEIGHTS = torch.linspace(0.5, 2, CLASSES)
LOSSES = {
    "view": lambda z, y: F.cross_entropy(z.view(-1, z.size(-1)), y.view(-1)),
    "shifted": lambda z, y: F.cross_entropy(z[..., :-1, :].flatten(0, 1), y[:, 1:].flatten()),
    "transposed": lambda z, y: nn.CrossEntropyLoss(label_smoothing=0.1)(z.transpose(1, 2), y),
    "capped": lambda z, y: F.cross_entropy(torch.tanh(z / 3).float().permute(0, 2, 1) * 3, y),
    "weighted": lambda z, y: F.cross_entropy(z.reshape(-1, CLASSES), y.flatten(), WEIGHTS),
    "masked": lambda z, y: F.cross_entropy(z[y > 3], y[y > 3], reduction="sum"),
    "each": lambda z, y: F.cross_entropy(z.transpose(-1, -2), y, reduction="none")[0].sum(),
}


def outcome(model, loss, batch):
    torch.manual_seed(1)
    result = loss(model, batch)
    return result, torch.autograd.grad(result, list(model.parameters()))


def language_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(CLASSES, 8), nn.Tanh(), nn.Linear(8, CLASSES))
    words, labels = torch.randint(CLASSES, (2, 3, 7))
    return model, (words, labels.index_fill(1, torch.tensor(2), -100))


@pytest.mark.parametrize("name", LOSSES)
@given(tokens=st.integers(1, 25))
def test_a_chunked_loss_has_the_same_gradients(name, tokens):
    def loss(model, batch):
        return LOSSES[name](model(batch[0]), batch[1])

    model, batch = language_model()
    expected, logits = outcome(model, loss, batch), model(batch[0])
    chunked = ChunkedLoss(loss, output_layer(model), tokens)
    torch.testing.assert_close(outcome(model, chunked, batch), expected)
    torch.testing.assert_close(model(batch[0]), logits)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda z: z.argmax(-1), "asked for `argmax`"),
        (lambda z: F.log_softmax(z, -1), "passed to `log_softmax`"),
        (lambda z: z[..., :3], "indexed by class"),
        (lambda z: z.view(-1), "reshaped across"),
        (lambda z: z + 1, "added to"),
        (lambda z: torch.zeros(()), "has no effect"),
    ],
)
def test_other_uses_of_chunked_logits_are_refused_by_name(use, words):
    model, batch = language_model()
    with pytest.raises(InvalidTrial, match=f"kernels.loss_chunk .*{words}"):
        ChunkedLoss(lambda model, batch: use(model(batch[0])), model[2], 4)(model, batch)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "bert"])
def test_the_loss_of_a_transformers_model_is_chunked(kind):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 40}
    config = transformers.AutoConfig.for_model(
        kind, num_attention_heads=4, num_key_value_heads=4, **sizes
    )
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    model, words = auto.from_config(config), torch.arange(14).view(2, 7)

    def loss(model, words):
        return model(words, labels=words).loss

    expected = outcome(model, loss, words)
    chunked = ChunkedLoss(loss, output_layer(model), 5)
    torch.testing.assert_close(outcome(model, chunked, words), expected)


class Block(nn.Module):
    """It draws inside attention and after it, and overwrites a product's result."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        heads = self.first(x)[:, None]
        x = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2)[:, 0]
        return F.dropout(self.second(x).mul_(2).sin(), 0.2)


def test_selective_checkpointing_has_the_same_gradients():
    plain, x = nn.Sequential(Block(), Block()), torch.randn(2, 5, 8)
    ours = copy.deepcopy(plain)
    for block in ours:
        recompute(block, selective=True)
    outcomes = [outcome(model, lambda model, x: model(x).sum(), x) for model in (ours, plain)]
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "blocks_again"), [("selective", 0), (0.5, 2), (True, 4)])
def test_the_products_that_are_computed_again(kind, blocks_again):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
    for block in chosen(list(model), kind):
        recompute(block, selective=kind == "selective")
    count = orchestrator.count_flops(lambda: model(torch.ones(3, 8)).sum().backward())
    assert count.executed - count.model == blocks_again * 2 * 3 * 8 * 8


def test_the_values_of_checkpointing():
    given = [True, "yes", 1, "False", 0, "0.25", "Selective"]
    assert repr([*map(checked_checkpointing, given)]) == repr(
        [True, True, True, False, False, 0.25, "selective"]
    )
    for wrong in (1.5, -0.1, "some", None):
        with pytest.raises(ConfigError, match=f"checkpointing={wrong}: expected"):
            checked_checkpointing(wrong)


def test_prefetching_gives_each_step_its_own_batches_and_reads_one_ahead():
    read = []

    def batches():
        for number in range(9):
            read.append(number)
            yield torch.tensor(number), 10 + number

    feed = Prefetched(Loaded(batches(), 2), torch.device("cpu"))
    for step in range(3):
        assert [int(batch) for batch in feed.take(step)] == [2 * step, 2 * step + 1]
        assert (feed.samples, len(read)) == ([10 + 2 * step, 11 + 2 * step], 2 * step + 4)


@given(st.lists(st.integers(1, 50), min_size=2, max_size=8), st.data())
def test_no_other_cuts_make_the_costliest_stage_cheaper(costs, data):
    possible = sorted(data.draw(st.sets(st.integers(1, len(costs) - 1), min_size=1)))
    stages = data.draw(st.integers(2, len(possible) + 1))

    def costliest(edges):
        return max(sum(costs[start:end]) for start, end in pairwise([0, *edges, len(costs)]))

    edges = balanced(costs, possible, stages)
    assert edges in combinations(possible, stages - 1)
    assert costliest(edges) == min(map(costliest, combinations(possible, stages - 1)))
