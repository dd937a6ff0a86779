"""`capture_step` against values worked out by hand, and against a plain PyTorch loop."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import ConfigError, OrchestratorError, capture_step, count_flops

UNCOMPILED = ["eager", "harvest", "graph"]
FUSED_IN_FULL_RUN = [*UNCOMPILED, pytest.param("fused", marks=pytest.mark.slow)]


class Weight(nn.Module):
    def __init__(self, value=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([value]))

    def forward(self, x):
        return (self.weight * x).sum()


def call(model, batch):
    return model(batch)


def scalar_step(mode, device, value=0.0, lr=0.1, **settings):
    model = Weight(value).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    return model, optimizer, capture_step(model, call, optimizer, capture=mode, **settings)


class Mixed(nn.Module):
    """Batch norm, tied weights, a channels-last weight, and a parameter that is never used."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3, bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(3)
        self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)
        self.second.weight = self.first.weight
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.second(self.first(self.norm(self.conv(x)).flatten(1)).tanh())


def mixed_loss(model, batch):
    return F.mse_loss(model(batch["x"]), batch["y"])


def mixed_batches(count, device, size=4):
    rng = torch.Generator().manual_seed(1)
    shapes = {"x": (size, 2, 4, 4), "y": (size, 12)}
    return [
        {name: torch.randn(shape, generator=rng).to(device) for name, shape in shapes.items()}
        for _ in range(count)
    ]


def plain_step(model, optimizer, batches, clip=None):
    optimizer.zero_grad()
    losses = [mixed_loss(model, batch) for batch in batches]
    (loss := torch.stack(losses).mean()).backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return loss.detach()


def pair(device):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model = Mixed().to(device)
    return model, copy.deepcopy(model)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5, check_device=False)


@pytest.mark.parametrize("mode", [*UNCOMPILED, "fused"])
@pytest.mark.parametrize(("gamma", "expected"), [(0.5, -0.175), (1.0, -0.3)])
def test_three_steps_of_sgd_follow_the_schedule(mode, gamma, expected, device):
    model, optimizer, step = scalar_step(mode, device)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
    for _ in range(3):
        optimizer.zero_grad()  # a habit of users' loops, which must do no harm
        step(torch.ones(1, device=device))
        schedule.step()
    assert model.weight.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mode", "accumulation"),
    [
        *[(mode, count) for mode in UNCOMPILED for count in (1, 3)],
        ("fused", 1),
        pytest.param("fused", 3, marks=pytest.mark.slow),
        pytest.param("compile", 3, marks=pytest.mark.slow),
    ],
)
def test_five_steps_leave_what_a_plain_loop_leaves(mode, accumulation, device):
    ours, theirs = pair(device)

    def adamw(model):
        groups = [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.3},
            {"params": [p for p in model.parameters() if p.dim() == 1], "lr": 0.003},
        ]
        return torch.optim.AdamW(groups, lr=0.01)

    optimizer, plain = adamw(ours), adamw(theirs)
    step = capture_step(ours, mixed_loss, optimizer, capture=mode, clip_grad_norm=0.2)
    batches = mixed_batches(5 * accumulation, device)
    for start in range(0, len(batches), accumulation):
        some = batches[start : start + accumulation]
        close(step(*some), plain_step(theirs, plain, some, clip=0.2))
    close(ours.state_dict(), theirs.state_dict())
    close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    assert ours.norm.num_batches_tracked == 5 * accumulation
    assert optimizer.state[ours.first.weight]["step"] == 5
    assert ours.unused.grad is None


OPTIMIZERS = {
    "momentum": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampening": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, dampening=0.5),
    "amsgrad": lambda p: torch.optim.Adam(p, 0.01, amsgrad=True, weight_decay=0.1),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.001, momentum=0.5),
    "adamax": lambda p: torch.optim.Adamax(p, 0.01),
    "nadam": lambda p: torch.optim.NAdam(p, 0.01),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.01, lr_decay=0.1),
    "adadelta": lambda p: torch.optim.Adadelta(p, 1.0),
}


@pytest.mark.parametrize("mode", FUSED_IN_FULL_RUN[1:])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_and_their_schedules(mode, name, device):
    ours, theirs = pair(device)
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in (ours, theirs)]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in optimizers]
    step = capture_step(ours, mixed_loss, optimizers[0], capture=mode)
    for batch in mixed_batches(5, device):
        step(batch)
        plain_step(theirs, optimizers[1], [batch])
        for schedule in schedules:
            schedule.step()
    assert step.captures == 1
    close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("mode", ["harvest", "graph"])
def test_a_checkpoint_can_be_saved_and_loaded_in_mid_training(mode, device):
    ours, theirs = pair(device)
    optimizer, plain = (torch.optim.AdamW(model.parameters(), 0.01) for model in (ours, theirs))
    step = capture_step(ours, mixed_loss, optimizer, capture=mode)
    batches = mixed_batches(6, device)
    for batch in batches[:2]:
        step(batch)
    saved = io.BytesIO()
    torch.save([ours.state_dict(), optimizer.state_dict()], saved)
    step(batches[2])
    for model, its_optimizer in ((ours, optimizer), (theirs, plain)):
        weights, state = torch.load(io.BytesIO(saved.getvalue()))
        model.load_state_dict(weights)
        its_optimizer.load_state_dict(state)
    for batch in batches[3:]:
        close(step(batch), plain_step(theirs, plain, [batch]))
    close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("mode", FUSED_IN_FULL_RUN)
def test_kept_results_are_not_overwritten(mode, device):
    _, _, train = scalar_step(mode, device, value=2.0, lr=0.0)
    inputs = [torch.tensor([x], device=device) for x in (1.0, 2.0, 3.0)]
    assert [loss.item() for loss in [train(x) for x in inputs]] == [2, 4, 6]
    if mode != "harvest":
        infer = capture_step(Weight(2.0).to(device), lambda m, x: {"y": m(x), "x": x}, capture=mode)
        outputs = [infer(x) for x in inputs]
        assert [(out["x"].item(), out["y"].item()) for out in outputs] == [(1, 2), (2, 4), (3, 6)]


@pytest.mark.parametrize("mode", FUSED_IN_FULL_RUN[2:])
def test_dropout_masks_differ_between_replays(mode, device):
    model = Weight(1.0).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    step = capture_step(model, lambda m, x: m(F.dropout(x)), optimizer, capture=mode)
    x = torch.rand(512, device=device)
    assert len({step(x).item() for _ in range(4)}) == 4


def test_capturing_draws_no_random_numbers(device):
    losses = {}
    for mode in ("eager", "graph"):
        model = Weight(1.0).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        step = capture_step(model, lambda m, x: m(F.dropout(x)), optimizer, capture=mode)
        torch.manual_seed(0)
        losses[mode] = [step(torch.arange(64.0, device=device)).item() for _ in range(3)]
    assert losses["graph"] == losses["eager"]


def test_each_shape_is_captured_once(device):
    _, _, step = scalar_step("graph", device, value=1.0, lr=0.0)
    sizes = (*range(1, 30), *range(1, 30))
    assert [step(torch.ones(size, device=device)).item() for size in sizes] == list(sizes)
    assert step.captures == 29


def test_harvest_takes_any_shapes_and_host_syncs(device):
    model = Weight().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = capture_step(model, lambda m, x: m(x[x > x.min().item()]), optimizer, capture="harvest")
    for size in range(2, 9):
        step(torch.arange(float(size), device=device))
    assert model.weight.item() == -sum(n * (n - 1) / 2 for n in range(2, 9))
    assert step.captures == 1


@pytest.mark.parametrize("mode", FUSED_IN_FULL_RUN)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_an_infinite_gradient_skips_the_step_and_halves_the_scale(mode, kind, device):
    model = Weight(1.0).to(device)
    optimizer = kind(model.parameters(), lr=0.1)
    step = capture_step(model, call, optimizer, capture=mode, precision="fp16")
    good, bad = (torch.tensor([x], device=device) for x in (0.25, torch.inf))
    step(good)
    step(good)
    weight = model.weight.item()
    assert weight < 1
    assert step.loss_scale == 65536
    step(bad)
    assert (model.weight.item(), step.loss_scale) == (weight, 32768)
    assert optimizer.state[model.weight]["step"] == 2
    step(good)
    assert model.weight.item() < weight


@pytest.mark.parametrize("mode", FUSED_IN_FULL_RUN)
def test_master_weights_keep_updates_too_small_for_bf16(mode, device):
    model, optimizer, step = scalar_step(
        mode, device, value=1.0, lr=2**-12, precision="bf16", master_weights=True
    )
    for _ in range(64):
        step(torch.ones(1, device=device))
    (master,) = optimizer.param_groups[0]["params"]
    assert (model.weight.dtype, master.dtype) == (torch.bfloat16, torch.float32)
    assert model.weight.item() == master.item() == 1 - 2**-6


def test_a_changed_hyperparameter_is_followed_at_once_and_later_captured():
    model, optimizer, step = scalar_step("graph", "cpu", value=1.0)
    step(torch.zeros(1))
    optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.warns(UserWarning, match="its weight_decay changes"):
        step(torch.zeros(1))
    assert (model.weight.item(), step.captures) == (pytest.approx(0.95), 1)
    for _ in range(29):
        step(torch.zeros(1))
    assert model.weight.item() == pytest.approx(0.95**30)
    assert step.captures > 1


@pytest.mark.parametrize("mode", UNCOMPILED)
def test_flops_do_not_depend_on_the_mode(mode):
    model = nn.Linear(16, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    step = capture_step(model, lambda m, x: m(x).sum(), optimizer, capture=mode)
    for _ in range(2):  # before the step is captured, and after
        assert count_flops(lambda: step(torch.ones(4, 16))).model == 2 * (2 * 4 * 16 * 16)
        step(torch.ones(4, 16))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    for mode in ("compile", "fused"):
        with pytest.raises(OrchestratorError, match=r"needs a C\+\+ compiler.*/no/such/compiler"):
            scalar_step(mode, "cpu")


def test_wrong_arguments_are_named():
    with pytest.raises(ConfigError, match="did you mean 'fused'"):
        scalar_step("fuse", "cpu")
    with pytest.raises(ConfigError, match="master_weights"):
        scalar_step("graph", "cpu", master_weights=True)
