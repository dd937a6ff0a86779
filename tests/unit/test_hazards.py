"""What a graph cannot replay is refused, with the line; what it can is not."""

import inspect
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import OrchestratorError, capture_step


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0
        self.register_buffer("average", torch.zeros(()))
        self.table = None


def item(model, x):
    return model(x).sum() / x.abs().max().item()


def tolist(model, x):
    return model(x).sum() * x[0].tolist()[0]


def to_numpy(model, x):
    return model(x).sum() * float(x.cpu().numpy().sum())


def boolean_mask(model, x):
    return model(x)[x > 0].sum()


def nonzero(model, x):
    return model(x).sum() + x.nonzero().sum()


def counter(model, x):
    model.calls += 1
    return model(x).sum() * model.calls


def counter_in_a_tensor(model, x):
    model.calls += 1
    return model(x).sum() * torch.tensor(model.calls)


def alternating(model, x):
    model.calls += 1
    return (model(x).relu() if model.calls % 2 else model(x).tanh()).sum()


def moving_address(model, x):
    model.average = 0.9 * model.average + x.mean()
    return model(x).sum()


def starts_late(model, x):
    model.calls += 1
    return model(x).sum() * (1 if model.calls < 1000 else 2)


def now_and_then(model, x):
    model.calls += 1
    return model(x).sum() * (1 if model.calls % 100 else 2)


def keeps_a_tally(model, x):
    model.calls += 1 + int((x > 0).sum())
    return model(x).sum()


def seeds_itself(model, x):
    torch.manual_seed(0)
    return model(F.dropout(x)).sum()


HAZARDS = {
    starts_late: ("counts its calls in `model.calls`", 2),
    now_and_then: ("counts its calls in `model.calls`", 2),
    keeps_a_tally: ("writes to `model.calls`", 1),
    seeds_itself: ("sets the state of torch's random generator", 2),
    item: ("on the host", 1),
    tolist: ("on the host", 1),
    to_numpy: ("on the host|on the CPU", 1),
    boolean_mask: ("shape depends on the data", 1),
    nonzero: ("shape depends on the data", 1),
    counter: (r"Python value changes from step to step \(2, then 3\)", 2),
    counter_in_a_tensor: ("Python value changes", 2),
    alternating: ("different operators", 2),
    moving_address: ("address changes", 1),
}


def step_for(loss, device="cpu", mode="graph", optimizer=torch.optim.AdamW):
    torch.manual_seed(0)
    model = Stateful().to(device)
    return model, capture_step(model, loss, optimizer(model.parameters()), capture=mode)


@pytest.mark.parametrize("loss", HAZARDS)
def test_a_hazard_is_refused_with_its_line_and_a_mode_that_works(loss, device):
    cause, offset = HAZARDS[loss]
    model, step = step_for(loss, device)
    before = model.weight.clone()
    with pytest.raises(OrchestratorError, match=cause) as refusal:
        step(torch.randn(3, 4, device=device))
    assert f"test_hazards.py:{inspect.getsourcelines(loss)[1] + offset}" in str(refusal.value)
    assert "capture=harvest" in str(refusal.value)
    assert torch.equal(model.weight, before)
    _, advised = step_for(loss, device, "harvest")
    assert all(advised(torch.randn(3, 4, device=device)).isfinite() for _ in range(3))


OWN_GENERATOR = numpy.random.default_rng(0)


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda: random.random(), "Python's `random`"),
        (lambda: numpy.random.rand(), "NumPy's generator"),
        (lambda: OWN_GENERATOR.random(), "NumPy's generator"),
    ],
)
def test_a_draw_on_the_host_is_refused_even_when_two_agree(draw, name):
    _, step = step_for(lambda model, x: model(x).sum() * (draw() < 2))
    with pytest.raises(OrchestratorError, match=name):
        step(torch.randn(3, 4))


def test_a_hazard_in_a_library_names_its_line_and_the_users():
    from torch_geometric.utils import remove_self_loops

    def loss(model, edges):
        return model.weight[remove_self_loops(edges)[0]].sum()

    lines = (
        r"torch_geometric/utils/loop\.py:\d+ \(.*\), called from .*test_hazards\.py:\d+ \(return"
    )
    with pytest.raises(OrchestratorError, match=lines):
        step_for(loss)[1](torch.randint(4, (2, 9)))


def test_a_second_derivative_is_not_sent_to_the_compiler():
    def loss(model, x):
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), model.bias, create_graph=True)
        return slope[slope > 0].sum()

    with pytest.raises(OrchestratorError, match="Use capture=harvest, or"):
        step_for(loss)[1](torch.randn(3, 4))
    assert step_for(loss, mode="harvest")[1](torch.randn(3, 4)) > 0


def test_a_lazy_parameter_is_named():
    model = nn.LazyLinear(2)
    with pytest.raises(OrchestratorError, match=r"size of weight.*call the model once"):
        capture_step(model, F.mse_loss, torch.optim.SGD(model.parameters()), capture="graph")


@pytest.mark.parametrize("mode", ["harvest", "graph", "fused"])
def test_lbfgs_is_refused(mode):
    with pytest.raises(OrchestratorError, match=r"LBFGS.*lbfgs\.py:\d+.*capture=eager"):
        step_for(lambda model, x: model(x).sum(), mode=mode, optimizer=torch.optim.LBFGS)


def test_an_optimizer_that_branches_on_its_step_is_refused():
    _, step = step_for(lambda model, x: model(x).sum(), optimizer=torch.optim.RAdam)
    step(torch.randn(3, 4))
    with pytest.raises(OrchestratorError, match=r"on the host.*radam\.py"):
        step(torch.randn(3, 4))


def test_a_kernel_that_the_dispatcher_cannot_see_is_refused():
    def loss(model, x):
        filled = torch.empty(4)
        filled.untyped_storage().data_ptr()  # where an extension would write
        return (model(x) * filled).sum()

    with pytest.raises(OrchestratorError, match="not registered as a torch operator"):
        step_for(loss)[1](torch.randn(3, 4))


def test_harvest_refuses_a_parameter_that_comes_and_goes():
    def loss(model, x):
        return F.linear(x, model.weight, model.bias if len(x) == 3 else None).sum()

    _, step = step_for(loss, mode="harvest")
    step(torch.randn(3, 4))
    with pytest.raises(OrchestratorError, match="bias gets one only in some"):
        step(torch.randn(2, 4))


def lazy_cache(model, x):
    if model.table is None:
        model.table = torch.arange(4.0)
    return (model(x) * model.table).sum()


def reads_a_constant(model, x):
    return model(x).sum() * torch.arange(len(x)).max().item()


def in_place_state(model, x):
    model.average.mul_(0.9).add_(x.mean())
    return model(x).sum() * model.average.clone()


def fills_and_labels(model, x):
    y = model(x)
    y[x > 1] = 0.5
    return (y * F.one_hot(x.argmax(1), 4) * torch.tensor([1.0, 2.0, 3.0, 4.0])).sum()


def changes_its_input(model, x):
    return model(x.mul_(2).data).sum()


def starts_from_the_data(model, x):
    if not model.calls:
        model.calls = 1
        model.bias.data.copy_(x.mean(0))
    return model(x).square().sum()


def same_noise_twice(model, x):
    state = torch.get_rng_state()
    first = F.dropout(x)
    torch.set_rng_state(state)
    return model(first).sum() * F.dropout(x + 1).sum()


@pytest.mark.parametrize(
    "loss",
    [
        starts_from_the_data,
        same_noise_twice,
        lazy_cache,
        reads_a_constant,
        in_place_state,
        fills_and_labels,
        changes_its_input,
    ],
)
def test_harmless_lookalikes_are_replayed_correctly(loss):
    losses = {}
    for mode in ("eager", "graph"):
        _, step = step_for(loss, mode=mode)
        losses[mode] = torch.stack([step(torch.randn(3, 4)) for _ in range(4)])
    torch.testing.assert_close(losses["graph"], losses["eager"])
