"""A module replayed behind one autograd node, and a replayed update, against plain autograd."""

import copy
from collections import UserDict, deque
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator import OrchestratorError
from orchestrator.runtime.capture.graphs.devices import graphs_for
from orchestrator.runtime.capture.graphs.halves import Halves
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.script import captured
from orchestrator.runtime.script.captured import CapturedModule
from orchestrator.runtime.script.tail import Tail


def replayed(module, device="cpu", compiled=False):
    where = torch.empty(0, device=device).device
    stand_in = CapturedModule(module, module, graphs_for(where, "graph", compiled=compiled))
    return lambda *args, **kwargs: stand_in(args, kwargs, checks=True)


def assert_as_plain(build, loop, device="cpu", compiled=False):
    """`loop(call, model, step)` does a step's forward and backward passes."""
    seen = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        model = build().to(device)
        call, found = replayed(model, device, compiled) if is_ours else model, []
        for step in range(5):
            model.zero_grad()
            with torch.device(device):
                found.append(loop(call, model, step))
            found.append({name: copy.deepcopy(p.grad) for name, p in model.named_parameters()})
            with torch.no_grad():
                for weight in (weight for weight in model.parameters() if weight.grad is not None):
                    weight -= 0.1 * weight.grad
        seen.append([found, model.state_dict()])
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)


class Heads(nn.Module):
    """The third output is NaN, and so would its gradients be."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.3))
        self.heads = nn.ModuleList(nn.Linear(6, 2) for _ in range(3))

    def forward(self, x):
        hidden = self.body(x).tanh()
        a, b, c = (head(hidden) for head in self.heads)
        return {"a": a, "b": b.t(), "c": (-c.square() - 1).sqrt(), "picked": a.argmax(1)}


@settings(max_examples=8)
@given(st.lists(st.sets(st.sampled_from("ab"), min_size=1), min_size=5, max_size=5))
def test_only_the_outputs_that_are_used_give_gradients(used):
    def loop(call, model, step):
        outputs = call(torch.randn(5, 4))
        sum(outputs[name].sin().sum() for name in sorted(used[step])).backward()
        return outputs["picked"]

    assert_as_plain(Heads, loop)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_several_calls_may_come_before_their_backward_passes(device, compiled):
    def loop(call, model, step):
        inputs = [torch.randn(3 + step % 2, 4, requires_grad=True) for _ in range(3)]
        first, second, third = (call(x)["a"] for x in inputs)
        third /= 2
        (first.sum() * second.mean()).backward(retain_graph=True)
        (second.square().sum() + third.sum()).backward()
        return [x.grad for x in inputs]

    assert_as_plain(Heads, loop, device, compiled)


class Writing(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 4)
        self.write = write

    def forward(self, x, held):
        return self.write(held, super().forward(x))


def into_a_dict(held, y):
    held["x"], held["new"] = held["x"] * y, y.sin() + held.pop("gone")
    return held


def into_an_object(held, y):
    held.x, held.new = held.x * y, y.sin() + held.gone
    del held.gone


def into_a_nested_list(held, y):
    held["inner"].append(held["inner"].pop(0) * y)
    return y.sum()


# How to hold two tensors, what the module does to that, and what the script reads from it.
WRITES = {
    "dict": (dict, into_a_dict, dict),
    "tokenizer's": (UserDict, into_a_dict, dict),
    "object": (SimpleNamespace, into_an_object, vars),
    "list": (
        lambda x, gone: {"inner": [x, gone]},
        into_a_nested_list,
        lambda held: dict(enumerate(held["inner"])),
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_what_a_module_writes_into_its_inputs_reaches_the_script(name):
    hold, write, read = WRITES[name]

    def loop(call, model, step):
        held = hold(x=torch.randn(3, 4), gone=torch.randn(3, 4))
        call(torch.randn(3, 4), held=held)
        sum(tensor.square().mean() for tensor in read(held).values()).backward()
        return read(held)

    assert_as_plain(lambda: Writing(write), loop)


@pytest.mark.parametrize(
    ("held", "cause"),
    [([], "puts a tensor into a container"), (deque([torch.ones(1)]), "changes the deque")],
)
def test_a_write_that_cannot_be_repeated_is_refused(held, cause):
    with pytest.raises(Hazard, match=cause):
        replayed(Writing(lambda held, y: held.append(y)))(torch.randn(3, 4), held)


class Repeated(nn.Module):
    """It saves many tensors of one shape, with views and masks among them, and some alike in all
    but type or layout.
    """

    def __init__(self, is_strided):
        super().__init__()
        self.layers, self.is_strided = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), is_strided

    def forward(self, x):
        for layer in self.layers:
            hidden = layer(x).relu_()
            turned = hidden.as_strided((4, 4), (1, 4), 0) if self.is_strided else hidden.t()
            x = torch.where(x > 0, turned.sin(), F.dropout(hidden, 0.2).double().tanh().float())
        return x


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_saved_tensors_that_go_as_one_give_the_same_gradients(monkeypatch, compiled, is_strided):
    made = []

    def halves(*args, stacks):
        made.append(Halves(*args, stacks=True))
        return made[-1]

    def loop(call, model, step):
        (call(torch.randn(4, 4)) * call(torch.randn(4, 4))).sum().backward()

    monkeypatch.setattr(captured, "Halves", halves)
    assert_as_plain(lambda: Repeated(is_strided), loop, compiled=compiled)
    results = made[-1].forward.graph.output_node().args[0]
    assert any(node.target is torch.ops.aten.stack.default for node in results) != is_strided


def test_a_weights_hook_runs_once():
    def build():
        model = nn.Linear(4, 2)
        model.weight.register_hook(lambda gradient: 3 * gradient)
        return model

    assert_as_plain(build, lambda call, *_: call(torch.randn(3, 4)).square().sum().backward())


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_recomputed_dropout_keeps_its_mask():
    def build():
        return Recomputed(nn.Linear(4, 9), nn.Dropout(0.5), nn.Linear(9, 1))

    assert_as_plain(build, lambda call, *_: call(torch.randn(3, 4)).square().sum().backward())


def test_the_scripts_own_autocast_follows_the_weights():
    def loop(call, model, step):
        with torch.autocast("cpu", torch.bfloat16):
            loss = call(torch.randn(3, 4)).square().mean()
        loss.backward()
        return loss.detach()

    assert_as_plain(lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), loop)


class Stashing(nn.Linear):
    def forward(self, x):
        self.penalty = self.weight.square().sum()
        return super().forward(x)


class Remembering(nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.earlier


def remembering():
    model = Remembering(4, 2)
    model.earlier = model.bias * 2
    return model


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Stashing(4, 2), "writes to `model.penalty`|writes to `model`"),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), "input in place"),
        (remembering, "computed before the call"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(build, cause):
    with pytest.raises(Hazard, match=cause):
        replayed(build())(torch.randn(3, 4))


def test_a_gradient_penalty_is_refused():
    x = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(OrchestratorError, match="create_graph=True"):
        torch.autograd.grad(replayed(nn.Linear(4, 2))(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("idle_from", [3, 99])
def test_the_replayed_update_is_the_optimizers_own(kind, idle_from):
    seen = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = kind(model.parameters(), 0.01, weight_decay=0.1)
        tail = Tail(optimizer, graphs_for(torch.device("cpu"), "harvest", compiled=False))
        for step in range(7):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.8
            F.silu(model[: 1 if step >= idle_from else 2](torch.randn(3, 4))).sum().backward()
            gradients = [weight.grad for weight in model.parameters()]
            tail.step(optimizer.step) if is_ours else optimizer.step()
            assert all(w.grad is g for w, g in zip(model.parameters(), gradients, strict=True))
        seen.append([model.state_dict(), optimizer.state_dict()["state"]])
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-6)
