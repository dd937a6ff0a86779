"""A captured step follows what its loop changes, or stops it."""

import copy
import os
import tempfile
from types import SimpleNamespace

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from loops import Loop, assert_trains_as_plain, classify, net, points, step_of, train
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from orchestrator import OrchestratorError, capture_step

pytestmark = pytest.mark.filterwarnings("ignore:capture=")
MODES = ["eager", "harvest", "graph", pytest.param("fused", marks=pytest.mark.slow)]
SETTINGS = SimpleNamespace(smoothing=0.0)


def halve_gradient(parameter):
    parameter.grad = parameter.grad / 2


def clamp_weights(optimizer, *_):
    for weight in optimizer.param_groups[0]["params"]:
        weight.detach().clamp_(-0.2, 0.2)


def centre_gradients(optimizer, *_):
    for weight in optimizer.param_groups[0]["params"]:
        if weight.grad is not None:
            weight.grad.sub_(weight.grad.mean() / 2)


def step_by_hand(model, optimizer):
    step_of(None, model, classify, optimizer)(points(99))


def replace_head(model, optimizer):
    model[-1] = nn.Linear(8, 3)
    optimizer.add_param_group({"params": list(model[-1].parameters())})


def reload(model, optimizer):
    with tempfile.NamedTemporaryFile() as file:
        save_file(model.state_dict(), file.name)
        model.load_state_dict(load_file(file.name))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def reset_a_moment(model, optimizer):
    for state in list(optimizer.state.values())[:1]:
        for key in state.keys() & {"exp_avg", "momentum_buffer"}:
            state[key] = torch.zeros_like(state[key])


def evaluate(model, optimizer):
    modes = {module: module.training for module in model.modules()}
    model.eval()(points(0)[0])
    for module, training in modes.items():
        module.training = training


# Each takes a model of `layered` and its optimizer.
CHANGES = {
    "freeze": lambda m, o: m[0].requires_grad_(False),
    "thaw": lambda m, o: m.requires_grad_(),
    "stop the statistics": lambda m, o: m[1].eval(),
    "stop dropout": lambda m, o: m[2].eval(),
    "more dropout": lambda m, o: setattr(m[2], "p", 0.6),
    "new data": lambda m, o: setattr(m[0].weight, "data", m[0].weight.data * 0.9),
    "new buffer": lambda m, o: setattr(m[1], "running_var", torch.full((8,), 2.0)),
    "new activation": lambda m, o: m.__setitem__(3, nn.Softsign()),
    "new head": replace_head,
    "forward hook": lambda m, o: m[3].register_forward_hook(lambda _, x, y: y * 0.5) and None,
    "gradient hook": lambda m, o: m[-1].weight.register_hook(torch.tril),
    "accumulate hook": lambda m, o: m[-1].bias.register_post_accumulate_grad_hook(halve_gradient),
    "hook after the update": lambda m, o: o.register_step_post_hook(clamp_weights),
    "hook before the update": lambda m, o: o.register_step_pre_hook(centre_gradients),
    "decay": lambda m, o: o.param_groups[0].update(weight_decay=0.5),
    "rate": lambda m, o: o.param_groups[0].update(lr=0.005),
    "clear the state": lambda m, o: o.state.clear(),
    "reset a moment": reset_a_moment,
    "zero_grad": lambda m, o: m[-1].zero_grad(),
    "step by hand": step_by_hand,
    "reload": reload,
    "evaluate": evaluate,
    "setting of the loss": lambda m, o: setattr(SETTINGS, "smoothing", 0.3),
}


def layered(changes, recompute=False, momentum=None):
    """`changes` are names, by the step after which each is made."""
    SETTINGS.smoothing = 0.0
    model = net(nn.BatchNorm1d(8), nn.Dropout(0.3))
    model[0].bias = None  # its gradient would be pure rounding error
    model[1].bias.requires_grad_(False)
    optimizer = momentum and torch.optim.SGD(model.parameters(), 0.1, momentum)

    def loss(model, batch):
        hidden, rest = model[:2](batch[0]), model[2:]
        logits = checkpoint(rest, hidden, use_reentrant=False) if recompute else rest(hidden)
        return F.cross_entropy(logits, batch[1], label_smoothing=SETTINGS.smoothing)

    loop = Loop(model, optimizer, loss)
    loop.between = lambda n: n in changes and CHANGES[changes[n]](model, loop.optimizer)
    return loop


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed_from_the_next_step(name, mode):
    # After step 4, since the fourth and the eighth are recorded again anyway.
    assert_trains_as_plain(lambda: layered({4: name}), mode, steps=7, clip=0.5)


@hypothesis.settings(max_examples=12)
@given(
    changes=st.dictionaries(st.integers(0, 8), st.sampled_from(list(CHANGES)), max_size=4),
    mode=st.sampled_from(["graph", "harvest"]),
    recompute=st.booleans(),
    momentum=st.sampled_from([None, 0.9]),
    accumulation=st.integers(1, 3),
    clip=st.sampled_from([None, 0.5]),
)
def test_any_mixture_of_changes_trains_as_plain_pytorch(
    changes, mode, recompute, momentum, accumulation, clip
):
    assert_trains_as_plain(
        lambda: layered(changes, recompute, momentum), mode, accumulation=accumulation, clip=clip
    )


@pytest.mark.parametrize("mode", ["graph", pytest.param("fused", marks=pytest.mark.slow)])
def test_a_recomputed_block_reuses_its_mask_and_the_generator_moves_on(mode):
    assert_trains_as_plain(lambda: layered({}, recompute=True), mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["compile", "compile_harvest"])
@pytest.mark.parametrize("name", ["freeze", "thaw", "forward hook", "new data", "new head"])
def test_compiled_models_follow_changes_too(name, mode):
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True):
        assert_trains_as_plain(lambda: layered({4: name}), mode, steps=7, clip=0.5)


def one_cycle():
    loop = Loop(net())
    schedule = torch.optim.lr_scheduler.OneCycleLR(loop.optimizer, 0.05, total_steps=11)
    loop.between = lambda number: schedule.step()
    return loop


def annealed():
    weight = 0.0

    def between(number):
        nonlocal weight
        weight = number / 10

    def loss(model, batch):
        return classify(model, batch) + weight * model[0].weight.square().sum()

    return Loop(net(), loss=loss, between=between)


def pruned_twice():
    loop = Loop(net())
    prune.l1_unstructured(loop.model[0], "weight", 0.3)
    loop.between = lambda n: n == 4 and prune.l1_unstructured(loop.model[0], "weight", 0.3)
    return loop


def outside_teacher():
    teacher = copy.deepcopy(student := net()).requires_grad_(False)

    def between(number):
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data = (slow.data + fast.data) / 2

    def loss(model, batch):
        return classify(model, batch) + F.mse_loss(model(batch[0]), teacher(batch[0]))

    return Loop(student, loss=loss, between=between)


def second_optimizer():
    model = net()
    other = torch.optim.SGD(model[0].parameters(), 0.5)

    def between(number):
        other.step()
        other.zero_grad()

    return Loop(model, torch.optim.AdamW(model[-1].parameters()), between=between)


def computed_batch():
    model = nn.ModuleDict({"encoder": nn.Linear(8, 8), "head": net()})
    return Loop(
        model,
        torch.optim.SGD(model["head"].parameters(), 0.1),
        lambda model, batch: classify(model["head"], batch),
        lambda number: model["encoder"].weight.data.sub_(model["encoder"].weight.grad),
        lambda number: (model["encoder"](points(number)[0]), points(number)[1]),
    )


def late_term():
    progress = SimpleNamespace(step=0)

    def loss(model, batch):
        return classify(model, batch) * (2 if progress.step >= 9 else 1)

    return Loop(net(), loss=loss, between=lambda number: setattr(progress, "step", number + 1))


def flag_set_by_the_step():
    def loss(model, batch):
        if len(batch[0]) == 5:
            model.damping = 0.5
        return classify(model, batch) * getattr(model, "damping", 1.0)

    return Loop(net(), loss=loss, batch=lambda number: points(number, 5 if number == 4 else 6))


class Bouncing(torch.optim.SGD):
    """Counts in Python, and does something else every seventh step."""

    count = 0

    def step(self):
        super().step()
        self.count += 1
        for weight in self.param_groups[0]["params"] if self.count % 7 == 0 else ():
            weight.detach().mul_(0.5)


def counting_optimizer():
    return Loop(model := net(), Bouncing(model.parameters(), 0.1))


def muon():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))
    return Loop(model, torch.optim.Muon(model.parameters(), 0.02))


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(
    "build",
    [
        one_cycle,
        annealed,
        pruned_twice,
        outside_teacher,
        second_optimizer,
        computed_batch,
        late_term,
        counting_optimizer,
        flag_set_by_the_step,
    ],
)
def test_common_loops(build, mode):
    assert_trains_as_plain(build, mode)


@pytest.mark.parametrize("mode", ["harvest", "graph"])
@pytest.mark.parametrize("build", [muon, lambda: Loop(net(nn.BatchNorm1d(8)))])
def test_loops_that_magnify_rounding_get_eagers_very_bits(build, mode):
    torch.testing.assert_close(train(build, mode)[0], train(build, None)[0], rtol=0, atol=0)


def test_a_cache_for_the_latest_length_does_not_keep_the_step_recording():
    def loss(model, batch):
        if model.length != len(batch[0]):
            model.length, model.table = len(batch[0]), torch.arange(len(batch[0]))[:, None]
        return classify(model, (batch[0] + model.table, batch[1]))

    def build():
        (model := net()).length, model.table = 0, None
        return Loop(model, loss=loss, batch=lambda number: points(number, 4 + number % 3))

    assert assert_trains_as_plain(build, "graph", steps=100).captures < 30


def test_an_autocast_around_the_step_is_not_applied_twice():
    def loss(model, batch):
        hidden = model[:-1](batch[0])
        with torch.autocast("cpu", enabled=False):
            return F.cross_entropy(model[-1](hidden.float()), batch[1])

    with torch.autocast("cpu", cache_enabled=False):
        assert_trains_as_plain(lambda: Loop(net(), loss=loss), "graph")


def test_recording_at_every_step_is_warned_of():
    with pytest.warns(UserWarning, match="slower than eager, because `weight` keeps changing"):
        train(annealed, "graph")


def test_a_variable_that_changes_to_no_effect_is_not_recorded_for_ever():
    progress, calls = {"step": 0}, []

    def loss(model, batch):
        calls.append(progress)
        return classify(model, batch)

    train(lambda: Loop(net(), loss=loss, between=lambda n: progress.update(step=n)), "graph", 200)
    assert len(calls) < 20


@pytest.mark.parametrize("changed_at", [2, 9, 70])
def test_state_that_cannot_be_watched_stops_the_loop_before_its_steps_double(
    changed_at, monkeypatch
):
    def loss(model, batch):
        return classify(model, batch) * float(os.getenv("TEST_WEIGHT", "1"))

    def between(number):
        taken.append(number)
        if len(taken) == changed_at:
            monkeypatch.setenv("TEST_WEIGHT", "2")

    taken = []
    with pytest.raises(OrchestratorError, match=r"cannot watch.*\(1.0, then 2.0\).*test_own_loop"):
        train(lambda: Loop(net(), loss=loss, between=between), "graph", 200)
    assert changed_at <= len(taken) < 2 * changed_at


def gan(mode):
    torch.manual_seed(0)
    nets = nn.ModuleDict({"maker": nn.Linear(8, 8), "critic": net()})

    def critic_loss(critic, x):
        fake = nets["maker"](torch.randn_like(x)).detach()
        return F.softplus(-critic(x)).mean() + F.softplus(critic(fake)).mean()

    def maker_loss(maker, x):
        return F.softplus(-nets["critic"](maker(torch.randn_like(x)))).mean()

    return nets, [
        step_of(mode, nets[name], loss, torch.optim.Adam(nets[name].parameters(), 0.02))
        for name, loss in (("critic", critic_loss), ("maker", maker_loss))
    ]


def two_heads(mode, one_optimizer):
    torch.manual_seed(0)
    nets = nn.ModuleList([nn.Linear(8, 8), net(), net()])
    whole, steps = torch.optim.Adam(nets.parameters(), 0.02), []
    for head in nets[1:]:
        model = nn.Sequential(nets[0], head)
        optimizer = whole if one_optimizer else torch.optim.Adam(model.parameters(), 0.02)
        steps.append(step_of(mode, model, lambda m, x: m(x).square().mean(), optimizer))
    return nets, steps


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(
    "build", [gan, lambda mode: two_heads(mode, False), lambda mode: two_heads(mode, True)]
)
def test_several_steps_over_shared_modules(build, mode):
    states = []
    for capture in (None, mode):
        nets, steps = build(capture)
        for number in range(12):
            for step in steps:
                step(points(number)[0])
        states.append(nets.state_dict())
    torch.testing.assert_close(states[1], states[0], rtol=1e-4, atol=2e-5)
    assert sum(step.captures for step in steps) < 8


@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("same_optimizer", [True, False])
def test_a_trainer_cannot_apply_the_gradients_a_second_time(mode, same_optimizer):
    model = net()
    ours = torch.optim.SGD(model.parameters(), 0.1)
    trainers = ours if same_optimizer else torch.optim.AdamW(model.parameters())
    capture_step(model, classify, ours, capture=mode)(points(0))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    once = copy.deepcopy(model.state_dict())
    with pytest.raises(OrchestratorError, match="applied already"):
        trainers.step()
    model.zero_grad()
    trainers.step()
    torch.testing.assert_close(model.state_dict(), once, rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES[:3])
def test_a_weight_that_is_thawed_gets_a_master(mode):
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 2**-12)
    step = capture_step(
        model, lambda m, x: m(x), optimizer, capture=mode, precision="bf16", master_weights=True
    )
    step(torch.ones(1))
    model.weight.requires_grad_()
    for _ in range(64):
        step(torch.ones(1))
    assert model.weight.item() == 1 - 2**-6


def thawed_and_hooked(mode, batches_of, **settings):
    torch.manual_seed(0)
    model = net()
    model[0].requires_grad_(False)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    model[-1].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    step = capture_step(model, classify, optimizer, capture=mode, **settings)
    for number in range(6):
        step(*batches_of(number))
        model[0].requires_grad_(number >= 2)
    return model.state_dict(), seen


def on_two_ranks(rank, file):
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    expected, _ = thawed_and_hooked("eager", lambda n: [points(2 * n), points(2 * n + 1)])
    seen = {}
    for mode in ("eager", "harvest", "graph"):
        state, seen[mode] = thawed_and_hooked(
            mode, lambda n: [points(2 * n + rank)], group=torch.distributed.group.WORLD
        )
        torch.testing.assert_close(state, expected)
    torch.testing.assert_close(seen["graph"], seen["eager"])


@pytest.mark.slow
def test_ranks_average_a_weight_that_is_thawed_and_hooks_see_their_own_gradient(tmp_path):
    torch.multiprocessing.spawn(on_two_ranks, (tmp_path / "store",), nprocs=2)
