"""The real `CudaGraphs` on a CPU, against a stand-in that forbids what a CUDA capture does."""

import contextlib
import copy
import gc
from types import SimpleNamespace

import pytest
import torch
from helpers import line_of
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import orchestrator
from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.capture.graphs import devices
from orchestrator.runtime.capture.modes import harvest, replayed
from orchestrator.runtime.capture.recording import hazards

ATEN = torch.ops.aten


class Tape(TorchDispatchMode):
    """A capture changes nothing, and a replay runs the same kernels on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.collected = [], [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        waits = torch.Tag.data_dependent_output in op.tags or op is ATEN.nonzero.default
        if waits or op is ATEN.lift_fresh.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.collected |= gc.isenabled()
        if op._schema.is_mutable:
            given = [t for t in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(t)]
            self.overwritten += [(s := t.untyped_storage(), s.clone()) for t in given]
        result = op(*args, **kwargs)
        if not op.is_view:
            self.calls.append((op, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            new = op(*args, **kwargs)
            for old, value in zip(*map(pytree.tree_leaves, (result, new)), strict=True):
                if torch.is_tensor(old) and old is not value:
                    old.data.copy_(value)


@pytest.fixture
def tapes(monkeypatch):
    made, stream = [], SimpleNamespace(wait_stream=lambda other: None)

    @contextlib.contextmanager
    def capturing(tape, pool, stream, capture_error_mode):
        made.append(tape)
        state = torch.get_rng_state()
        with tape:
            yield
        torch.set_rng_state(state)
        for storage, content in reversed(tape.overwritten):
            storage.copy_(content)

    cuda = {"CUDAGraph": Tape, "graph": capturing, "graph_pool_handle": object}
    cuda |= {"Stream": lambda device: stream, "current_stream": lambda: stream}
    for name, value in (cuda | {"stream": contextlib.nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    for module in (replayed, harvest):
        monkeypatch.setattr(module, "graphs_for", devices.CudaGraphs)
    return made


def plain(model, x):
    return model(x).square().mean()


def with_constants(model, x):
    scale = torch.arange(4).sum().item() * torch.tensor([0.1, 0.2, 0.3, 0.4], device=x.device)
    return (model(x) * scale)[:, (torch.arange(4) % 2).nonzero()[:, 0]].square().mean()


def with_a_branch(model, x):
    return plain(model, x) if (x[0, 0] > 0).item() else model(x).abs().mean()


@pytest.mark.parametrize("capture", ["graph", "harvest"])
@pytest.mark.parametrize("loss", [plain, with_constants, with_a_branch])
def test_replays_on_the_stand_in_train_as_eager_does(tapes, capture, loss):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 4)
    )
    batches, outcomes = torch.randn(8, 5, 8), []
    for mode, own in (("eager", copy.deepcopy(model)), (capture, model)):
        optimizer = torch.optim.AdamW(own.parameters(), 0.01)
        step = orchestrator.capture_step(own, loss, optimizer, capture=mode, clip_grad_norm=0.5)
        torch.manual_seed(1)
        outcomes.append(([step(batch) for batch in batches], list(own.parameters())))
    torch.testing.assert_close(*outcomes)
    assert tapes
    assert not any(tape.collected for tape in tapes)


def test_a_refusal_by_the_stand_in_has_the_users_line(tapes):
    def loss(model, x):
        hidden = torch.empty(5, 4)  # as a kernel of an extension would fill it
        return (model(x) + 0 * hidden.nan_to_num()).sum() * torch.tensor([2.0]).sum()

    model = nn.Linear(8, 4)
    step = orchestrator.capture_step(
        model, loss, torch.optim.SGD(model.parameters()), capture="graph"
    )
    line = line_of("unit/test_cuda_graphs.py", "hidden.nan_to_" + "num")
    with pytest.raises(InvalidTrial, match=f"CUDA refused it .*{line}"):
        step(torch.randn(5, 8))
    assert gc.isenabled()


def test_copies_from_the_host_are_told_from_other_operators():
    host, elsewhere = torch.zeros(2, dtype=torch.long), torch.zeros(2, device="meta")
    copies = hazards.copies_from_the_host
    assert copies(ATEN._to_copy.default, (host,), {"device": elsewhere.device})
    assert copies(ATEN.index.Tensor, (elsewhere, [host]), {})
    assert copies(ATEN.copy_.default, (elsewhere, host), {})
    assert not copies(ATEN._to_copy.default, (host,), {"dtype": torch.float32})
    assert not copies(ATEN.mul.Tensor, (elsewhere, host[0]), {})
