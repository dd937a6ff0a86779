"""`profile_model`: parameters, FLOPs and time for each module of a model."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from orchestrator.core.module_tree import ModuleTree
from orchestrator.runtime.backend.device import is_accelerator, synchronize
from orchestrator.runtime.backend.torch_private import (
    next_node_number,
    node_number,
    running_backward_node,
    tensors_in,
)
from orchestrator.runtime.backend.trees import fresh
from orchestrator.runtime.flops.counter import Counter, is_recomputing

_TIMED_PASSES = 3


def profile_model(
    model: nn.Module,
    *inputs: Any,
    backward: bool = True,
    loss: Callable[..., Any] | None = None,
    **keyword_inputs: Any,
) -> ModuleTree:
    """Runs `model(*inputs)` a few times, and `print` of the result shows its module tree.

    Backward starts from the sum of the outputs, or from `loss(model, *inputs)` if that is given.
    The model's gradients and buffers are left as they were.
    """
    device = next(model.parameters(), torch.empty(0)).device
    tracker = _Tracker(model, device)

    def forward() -> torch.Tensor | None:
        with torch.set_grad_enabled(backward):
            output = loss(model, *fresh(inputs)) if loss else model(*inputs, **keyword_inputs)
            sums = [tensor.sum() for tensor in tensors_in(output) if tensor.requires_grad]
            return sum(sums[1:], sums[0]) if sums and backward else None

    with _restoring(model, device), tracker.following():
        counter = _ByModule(tracker)
        with counter.watching():
            if (total := forward()) is not None:
                total.backward()
        with torch.compiler.set_stance("force_eager"):
            passes = [tracker.time_one_pass(forward) for _ in range(_TIMED_PASSES)]
    # The quickest pass was the least disturbed.
    seconds = min(passes, key=lambda times: sum(times.values()))
    return _tree("", model, counter.flops | seconds, set())


class _Tracker:
    """Knows which module is running, or made the autograd node that is."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._stack = [""]
        self._maker: dict[int, str] = {}
        self._first_unclaimed = next_node_number()
        self._seconds: dict[tuple[str, str], float] | None = None
        self._since = 0.0
        self._doing = ("", "forward_s")

    @property
    def current(self) -> str:
        node = running_backward_node()
        if node is None or len(self._stack) > 1:
            return self._stack[-1]
        return self._maker.get(node_number(node), "")

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                    hooks.enter_context(module.register_forward_pre_hook(self._mover(name)))
                    hooks.enter_context(
                        module.register_forward_hook(self._mover(None), always_call=True)
                    )
            yield

    def time_one_pass(self, forward: Callable[[], Any]) -> dict[tuple[str, str], float]:
        self._seconds = seconds = defaultdict[Any, float](float)
        self._switch(("", "forward_s"), keep=False)
        total = forward()
        self._switch(("", "backward_s"))
        if total is not None:
            for node in _nodes(total.grad_fn):
                node.register_prehook(self._on_backward_node)
            self._switch(("", "backward_s"), keep=False)
            total.backward()
            self._switch(("", "backward_s"))
        self._seconds = None
        return dict(seconds)

    def _mover(self, entered: str | None) -> Callable[..., None]:
        def move(*_: Any) -> None:
            upto = next_node_number()
            self._maker |= dict.fromkeys(range(self._first_unclaimed, upto), self._stack[-1])
            self._first_unclaimed = upto
            if entered is None:
                self._stack.pop()
            else:
                self._stack.append(entered)
            self._switch((self.current, self._doing[1]))

        return move

    def _on_backward_node(self, gradients: Any) -> None:
        if running_backward_node().name() != "torch::autograd::AccumulateGrad":
            self._switch((self.current, "backward_s"))

    def _switch(self, doing: tuple[str, str], *, keep: bool = True) -> None:
        if self._seconds is None:
            return
        synchronize(self._device)
        if keep:
            self._seconds[self._doing] += time.perf_counter() - self._since
        self._doing, self._since = doing, time.perf_counter()


class _ByModule(Counter):
    def __init__(self, tracker: _Tracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.flops: dict[tuple[str, str], Any] = defaultdict(int)

    def add(self, flops: int, result: Any) -> None:
        super().add(flops, result)
        if not is_recomputing():
            kind = "forward_flops" if running_backward_node() is None else "backward_flops"
            self.flops[self._tracker.current, kind] += flops


def _nodes(root: Any) -> set[Any]:
    seen, frontier = set(), [root]
    while frontier:
        if (node := frontier.pop()) is not None and node not in seen:
            seen.add(node)
            frontier += [child for child, _ in node.next_functions]
    return seen


def _tree(
    path: str, module: nn.Module, own: dict[tuple[str, str], Any], shown: set[nn.Module]
) -> ModuleTree:
    """A module that is registered in two places is shown, with all its calls, in the first."""
    shown.add(module)
    children = [
        _tree(f"{path}.{name}" if path else name, child, own, shown)
        for name, child in module.named_children()
        if child not in shown
    ]
    totals = {
        kind: own.get((path, kind), 0) + sum(getattr(child, kind) for child in children)
        for kind in ("forward_flops", "backward_flops", "forward_s", "backward_s")
    }
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return ModuleTree(path, type(module).__name__, parameters, children=children, **totals)


@contextmanager
def _restoring(model: nn.Module, device: torch.device) -> Iterator[None]:
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}
    model.zero_grad()
    try:
        with torch.random.fork_rng([device] if is_accelerator(device) else []):
            yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer, content in buffers.items():
            buffer.detach().copy_(content)
