"""Batches as they come: any container, any length, and values that steer the step."""

import dataclasses
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from loops import Loop, assert_trains_as_plain, classify, net, points, train
from models.brought import Routed
from torch import nn

from orchestrator import OrchestratorError, capture_step
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.capture.graphs import masks

pytestmark = pytest.mark.filterwarnings("ignore:capture=")
REPLAYED = ["graph", pytest.param("fused", marks=pytest.mark.slow)]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor


class Named(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


def encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x, "y": y})


def graph(x, y):
    from torch_geometric.data import Data

    return Data(x=x, y=y)


def with_names(x, y):
    return {"x": x, "y": y, "files": [f"{value}.png" for value in x[: int(y[0]) + 1, 0].tolist()]}


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Frozen, lambda b: (b.x, b.y)),
        (Named, lambda b: (b.x, b.y)),
        (graph, lambda b: (b.x, b.y)),
        (encoding, lambda b: (b["x"], b.pop("y"))),
        (lambda x, y: {"x": x, "y": y}, lambda b: (b["x"], b.pop("y"))),
        (with_names, lambda b: (b["x"], b["y"])),
    ],
)
def test_any_container_is_refilled(wrap, unwrap):
    def build():
        return Loop(
            net(), loss=lambda m, b: classify(m, unwrap(b)), batch=lambda n: wrap(*points(n))
        )

    assert assert_trains_as_plain(build, "graph", steps=20).captures <= 2


def test_a_string_that_is_read_picks_its_own_graph():
    def loss(model, batch):
        return classify(model, batch) * (3 if batch[2] == "rare" else 1)

    def batch(number):
        return *points(number), "rare" if number == 6 else f"task {number % 3}"

    assert_trains_as_plain(lambda: Loop(net(), loss=loss, batch=batch), "graph")


def test_one_tensor_in_two_places_is_not_assumed_of_the_next_batch():
    def batch(number):
        x = points(number)[0]
        return x, x if number % 3 == 0 else x.flip(0)

    def build():
        return Loop(nn.Linear(8, 8), loss=lambda m, b: F.mse_loss(m(b[0]), b[1]), batch=batch)

    assert_trains_as_plain(build, "graph")


def test_inference_returns_its_own_containers():
    model = net()
    step = capture_step(model, lambda m, b: Frozen(m(b.x), b.y), capture="graph")
    results = [step(Frozen(*points(number))) for number in range(3)]
    for number, result in enumerate(results):
        torch.testing.assert_close(result.x, model(points(number)[0]))


def on_the_batch(model, batch):
    return classify(model, batch) * (2 if batch[0].sum() > 0 else 1)


def on_an_activation(model, batch):
    hidden = model[:-1](batch[0])
    return F.cross_entropy(model[-1](hidden if hidden.sum() > 0 else -hidden), batch[1])


def on_a_draw(model, batch):
    return classify(model, (-batch[0] if torch.rand(()) < 0.5 else batch[0], batch[1]))


def on_a_count(model, batch):
    count = int((batch[1] == 0).sum()) + 1
    return classify(model, (batch[0][: count + 1], batch[1][: count + 1]))


def on_a_list(model, batch):
    return classify(model, batch) * (1 + sum(batch[1][:2].tolist()))


def to_another_layer(model, batch):
    if batch[0].sum() > 0:
        return classify(model, batch)
    return classify(model[-1], batch)


def then_overwritten(model, batch):
    sign = batch[0].sum() > 0
    factor = 2 if sign else 1
    return classify(model, batch) * (factor + sign.logical_not_())


@pytest.mark.parametrize("mode", REPLAYED)
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    "loss",
    [
        on_the_batch,
        on_an_activation,
        on_a_draw,
        on_a_count,
        on_a_list,
        to_another_layer,
        then_overwritten,
    ],
)
def test_a_branch_is_guarded_and_a_wrong_guess_leaves_no_trace(loss, accumulation, mode):
    def build():
        model = net(nn.BatchNorm1d(8), nn.Dropout(0.2))
        return Loop(model, torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.1), loss)

    step = assert_trains_as_plain(build, mode, steps=20, accumulation=accumulation, clip=1.0)
    assert 2 <= step.captures < 12


def test_a_range_check_still_raises_the_users_error():
    def loss(model, batch):
        if (batch[1] > 2).any():
            raise ValueError("no such class")
        return classify(model, batch)

    _, step = train(lambda: Loop(net(), loss=loss), "graph", steps=5)
    with pytest.raises(ValueError, match="no such class"):
        step((points(0)[0], torch.full((6,), 7)))


def test_a_read_with_too_many_outcomes_is_refused_with_its_line():
    def loss(model, batch):
        return classify(model, batch) * int((batch[0].abs() * 100).long().sum())

    with pytest.raises(OrchestratorError, match=r"more than 16 different ways.*test_batches\.py"):
        train(lambda: Loop(net(), loss=loss), "graph", steps=40)


def test_layers_that_are_skipped_at_random_are_refused():
    def loss(model, batch):
        return classify(model[-1] if torch.rand(()) < 0.3 else model, batch)

    with pytest.raises(OrchestratorError, match="a random draw decides which parameters"):
        train(lambda: Loop(net(), loss=loss), "graph", steps=20)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(4, 6, 2, batch_first=True), nn.Linear(6, 3)

    def forward(self, points):
        return self.out(self.lstm(points.view(-1, 2, 4))[0][:, -1])


def test_an_lstm_is_replayed_but_not_compiled():
    assert_trains_as_plain(lambda: Loop(Recurrent()), "graph")
    with pytest.raises(OrchestratorError, match=r"LSTM kernel\. Use capture=graph"):
        train(lambda: Loop(Recurrent()), "fused")


@pytest.mark.slow
def test_routing_is_refused_with_advice_that_works():
    with pytest.raises(OrchestratorError, match=r"shape depends.*Use capture=compile_harvest,"):
        train(lambda: Loop(Routed()), "graph")
    step = assert_trains_as_plain(lambda: Loop(Routed()), "compile_harvest", clip=0.5)
    assert any("only in some steps" in note for note in step.notes())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(20, 8), nn.Linear(8, 20)

    def forward(self, tokens):
        hidden = self.embed(tokens) + torch.arange(tokens.shape[1])[:, None] / 10
        scores = F.dropout((hidden @ hidden.mT * tokens.shape[1] ** -0.5).softmax(-1), 0.2)
        return F.cross_entropy(self.out(scores @ hidden).flatten(0, 1), tokens.flatten())


@pytest.mark.slow
def test_dozens_of_lengths_are_compiled_twice():
    def batch(number):
        rng = torch.Generator().manual_seed(number)
        return torch.randint(20, (2, 3 + number * 7 % 30), generator=rng)

    def build():
        return Loop(Attending(), loss=lambda model, tokens: model(tokens), batch=batch)

    before = inductor.graphs_given()
    assert assert_trains_as_plain(build, "fused", steps=40).captures == 30
    # The first length, all the others, and the tail.
    assert inductor.graphs_given() - before == 3


class Tied(nn.Module):
    """Its weights are large enough to have their gradients computed in place."""

    def __init__(self):
        super().__init__()
        self.embed, self.middle = nn.Embedding(512, 384, padding_idx=0), nn.Linear(384, 384)

    def forward(self, tokens):
        logits = F.linear(self.middle(self.embed(tokens)).tanh(), self.embed.weight)
        return F.cross_entropy(logits / 10, tokens.flip(0))


@pytest.mark.parametrize("accumulation", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_large_gradients_are_right_when_written_in_place(accumulation):
    def build():
        model = Tied()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return Loop(model, optimizer, lambda m, x: m(x), batch=lambda n: torch.arange(9) * n % 5)

    assert_trains_as_plain(build, "fused", steps=3, accumulation=accumulation)


class Biased(nn.Module):
    """Each form of `addmm`, and a lone number that is read and then written in place."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 6) / 3)
        shapes = [(), (6,), (4, 1), (4, 6)]
        self.biases = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.turned = nn.Parameter(torch.randn(6, 4))

    def forward(self, x):
        for bias in self.biases:
            x = torch.addmm(bias, x, self.weight).tanh()
        x = torch.addmm(self.turned.t(), x, self.weight).view(2, 12).relu_().view(4, 6)
        x = torch.addmm(x, x, self.weight, beta=0.5, alpha=2)
        scale = x.detach().abs().mean()
        shift = torch.ones(4, 6).mul_(scale)
        return (x * scale.add_(1) - shift).square().mean()


def test_biases_and_lone_numbers_compile_to_eagers_values():
    def build():
        model = Biased()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return Loop(model, optimizer, lambda m, x: m(x), batch=lambda n: torch.eye(4, 6) + n / 4)

    assert_trains_as_plain(build, "fused", steps=3)


@given(
    seed=st.integers(0, 2**32),
    skipped=st.integers(0, 700),
    size=st.integers(1, 2000),
    keep=st.floats(0, 1),
)
def test_quick_masks_are_torchs_own(seed, skipped, size, keep):
    if (fill := masks._kernel()) is None:
        pytest.skip("this build of torch draws its masks in another way")
    generator = torch.Generator().manual_seed(seed)
    torch.randint(9, (skipped,), generator=generator)
    state, ours = generator.get_state(), torch.empty(size, dtype=torch.bool)
    masks._fill(fill, state, ours, keep)
    assert torch.equal(ours, torch.empty(size).bernoulli_(keep, generator=generator).bool())
    assert torch.equal(state, generator.get_state())
