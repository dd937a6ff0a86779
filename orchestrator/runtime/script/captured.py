"""A module's forward and backward as two replayed graphs behind one autograd node.

The script's own loss, `backward`, clipping and DDP then work as ever, since the gradients reach the
parameters through autograd.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.host.patching import updated
from orchestrator.runtime.backend.autograd import leaves_in, nodes_behind
from orchestrator.runtime.backend.torch_private import (
    GRADIENT_HOOKS,
    backward_keeps_graph,
    next_node_number,
    node_number,
    write_count,
)
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.graphs.devices import Function, Graphs
from orchestrator.runtime.capture.graphs.halves import Halves
from orchestrator.runtime.capture.graphs.replays import Replays
from orchestrator.runtime.capture.graphs.tracing import trace
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.capture.recording.recording import Made, Recording
from orchestrator.runtime.capture.recording.rehearsal import Rehearsal
from orchestrator.runtime.capture.recording.watch import Slot
from orchestrator.runtime.script.input_writes import InputWrites, repeat_writes

_REQUIRES_GRAD = attrgetter("requires_grad")
# Weight norm, spectral norm and pruning compute an attribute anew from these before each call.
_SOURCES = ("_orig", "_g")


class _Layout(NamedTuple):
    """Of a recording's result."""

    outputs: int
    differentiable: tuple[int, ...]
    # Where gradients go: to weights by their number, then to the call's tensors by position.
    weights: tuple[int, ...]
    inputs: tuple[int, ...]


class CapturedModule:
    """Stands for `call`, which runs `module`. Raises `Hazard` if it cannot, changing nothing."""

    def __init__(self, module: nn.Module, call: Callable[..., Any], graphs: Graphs) -> None:
        self._module, self._call, self._graphs = module, call, graphs
        self._parameters = list(module.parameters())
        # A GAN's loop freezes and thaws its networks in turn, and each state keeps its graphs.
        self._by_frozen: dict[bytes, _Replays] = {}
        self._numbers: dict[Tensor, int] = {}
        self._replays: _Replays

    def __call__(self, args: Any, kwargs: dict[str, Any], *, checks: bool) -> Any:
        state = bytes(map(_REQUIRES_GRAD, self._parameters))
        if state not in self._by_frozen:
            self._by_frozen[state] = _Replays(self._graphs, self._module, self._numbers)
        self._replays = replays = self._by_frozen[state]
        replays.checks = checks
        replays.follow()
        given = Tree((args, kwargs))
        if any(tensor.device != self._graphs.device for tensor in given.tensors):
            raise Hazard("it is given a tensor on another device than its weights")
        with torch.no_grad():
            form, tensors = replays.run(self._both_passes, given)
        output, writes = replays.passes[form].joined_to_autograd(tensors, given.tensors)
        if writes:
            repeat_writes(writes, given)
        return output

    def _both_passes(self, call: Any) -> tuple[Any, list[Tensor], list[Tensor], _Layout]:
        given, kind = Tree(call), self._graphs.device.type
        with torch.enable_grad():
            start = next_node_number()
            # The next call refills the given ones, perhaps before this call's backward.
            copies = [tensor.clone() for tensor in given.tensors]
            args, kwargs = given.rebuilt(copies)
            writes = InputWrites(Tree((args, kwargs)))
            with _casting_anew(kind):
                output = self._call(*args, **kwargs), writes.found()
            if any(map(write_count, copies)):
                raise Hazard("it changes its input in place")
            outputs = Tree(output).tensors
            differentiable = [i for i, tensor in enumerate(outputs) if tensor.requires_grad]
            roots = [outputs[position] for position in differentiable]
            weights = self._weights_behind(roots, start)
            inputs = [i for i, tensor in enumerate(given.tensors) if tensor.requires_grad]
            leaves = [*weights, *(given.tensors[position] for position in inputs)]
            tangents = [root.detach().clone() for root in roots]
            with torch.autocast(kind, enabled=False), _without_hooks(weights):
                found = _gradients(roots, leaves, tangents) if roots and leaves else []
        reached = dict(zip(leaves, found, strict=False))
        layout = _Layout(
            len(outputs),
            tuple(differentiable),
            tuple(self._number_of(w) for w in weights if reached[w] is not None),
            tuple(i for i in inputs if reached.get(given.tensors[i]) is not None),
        )
        return output, tangents, [g.detach() for g in found if g is not None], layout

    def _weights_behind(self, roots: list[Tensor], start: int) -> list[Tensor]:
        nodes = nodes_behind(roots)
        if any(node_number(node) < start for node in nodes if not leaves_in([node])):
            raise Hazard("it uses a tensor that was computed before the call and needs a gradient")
        held = self._replays.changes.watch.has
        return [leaf for leaf in leaves_in(nodes) if isinstance(leaf, nn.Parameter) or held(leaf)]

    def _number_of(self, weight: Tensor) -> int:
        return self._numbers.setdefault(weight, len(self._numbers))

    @property
    def captures(self) -> int:
        return sum(replays.captures for replays in self._by_frozen.values())


class _Replays(Replays):
    def __init__(self, graphs: Graphs, module: nn.Module, numbers: dict[Tensor, int]) -> None:
        super().__init__(graphs, {"model": module})
        self._numbers = numbers
        self.passes = WeakKeyDictionary[Tree, _Passes]()

    def _replay_of(self, recording: Recording, rehearsal: Rehearsal) -> Function:
        # What is stacked depends on the sizes, so other shapes could not share the compiled code.
        stacks = self._graphs.compiled and len(self._shapes) == 1
        passes = _Passes(recording, self._graphs, list(self._numbers), stacks=stacks)
        self.passes[recording.result] = passes
        return passes.forward

    def _ignore_writes(self, written: list[Slot]) -> None:
        """The script may read it after the call, as it does an auxiliary loss."""
        for slot in written:
            own = slot.holder.get("_parameters", ()) if isinstance(slot.holder, dict) else ()
            if not any(f"{slot.key}{ending}" in own for ending in _SOURCES):
                raise Hazard(f"it writes to `{slot.name}` in every call, and a replay would not")
        self.changes.ignore(written)


class _Passes:
    def __init__(
        self, recording: Recording, graphs: Graphs, weights: list[Tensor], *, stacks: bool
    ) -> None:
        result, self._graphs, kind = recording.result, graphs, graphs.device.type
        self._layout: _Layout = result.values[-1]
        layout = self._layout
        _check_backward(recording, layout)
        self._form = Tree(result.rebuilt(result.tensors)[0])
        self._weights = [weights[number] for number in layout.weights]
        traced = trace(recording, graphs.device, to_compile=graphs.compiled)
        self._count = len(layout.weights) + len(layout.inputs)
        self._halves = Halves(
            traced, layout.outputs, len(layout.differentiable), self._count, stacks=stacks
        )
        self._tangents, self._written = self._halves.tangents, recording.written
        self._backwards: dict[tuple[bool, ...], tuple[Callable[..., Any], list[int]]] = {}
        with torch.autocast(kind, enabled=False):  # the recording has its casts already
            self.forward = graphs.capture_call(self._halves.forward, self._written)
        if torch.is_autocast_enabled(kind):
            self.forward = torch.autocast(kind, enabled=False)(self.forward)

    def joined_to_autograd(self, tensors: Sequence[Tensor], given: list[Tensor]) -> Any:
        layout = self._layout
        outputs = list(map(_laid_out_as, tensors, self._form.tensors))
        if self._count:
            own = [outputs[position] for position in layout.differentiable]
            inputs = [given[position] for position in layout.inputs]
            joined = _Node.apply((self, own, tensors[layout.outputs :]), *self._weights, *inputs)
            for position, tensor in zip(layout.differentiable, joined, strict=True):
                outputs[position] = tensor
        return self._form.rebuilt(outputs)

    def backward(self, saved: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> list[Any]:
        given, kind = tuple(t is not None for t in tangents), self._graphs.device.type
        pairs = zip(tangents, self._tangents, strict=True)
        arguments = [*saved, *(_as_recorded(t, like) for t, like in pairs if t is not None)]
        gradients: list[Tensor | None] = [None] * self._count
        if not any(given):
            return gradients
        casts = torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False) if casts else nullcontext():
            if given not in self._backwards:
                traced, live = self._halves.backward(saved, given)
                run = self._graphs.capture_call(traced, self._written, arguments)
                self._backwards[given] = run, live
            run, live = self._backwards[given]
            for position, gradient in zip(live, run(*arguments), strict=True):
                gradients[position] = gradient
        return gradients


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replayed: tuple[_Passes, Any, Any], *leaves: Tensor) -> Any:
        ctx.passes, outputs, ctx.saved = replayed
        ctx.set_materialize_grads(False)
        # No longer views, which autograd would let no one change in place.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise InvalidTrial(
                "a replayed backward pass cannot be differentiated, as create_graph=True asks. Use "
                "capture=harvest"
            )
        if (saved := ctx.saved) is None:
            raise RuntimeError("backward ran through this call before; it needs retain_graph=True")
        if not backward_keeps_graph():
            ctx.saved = None
        return None, *ctx.passes.backward(saved, tangents)


def _gradients(roots: list[Tensor], leaves: list[Tensor], tangents: list[Tensor]) -> Sequence[Any]:
    try:
        return torch.autograd.grad(roots, leaves, tangents, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise Hazard("it calls checkpoint without use_reentrant=False") from None


def _check_backward(recording: Recording, layout: _Layout) -> None:
    if not layout.differentiable:
        return
    first = recording.outputs[layout.outputs]
    assert isinstance(first, Made)
    for guard in (g for g in recording.guards if g.operands[0].call > first.call):
        raise Hazard("its backward pass reads a value on the host", guard.location)
    drawn = {None, *(call.draw for call in recording.calls[: first.call])}
    for call in (call for call in recording.calls[first.call :] if call.draw not in drawn):
        raise Hazard("its backward pass draws random numbers", call.location)


def _laid_out_as(tensor: Tensor, like: Tensor) -> Tensor:
    """Compiled code may choose another layout than the script's `view` relies on."""
    if tensor.is_contiguous() or not like.is_contiguous():
        return tensor
    return tensor.contiguous()


def _as_recorded(tangent: Tensor, like: Tensor) -> Tensor:
    if tangent.stride() == like.stride() and not tangent.storage_offset():
        return tangent
    return torch.empty_like(like, device=tangent.device).copy_(tangent)


@contextmanager
def _casting_anew(kind: str) -> Iterator[None]:
    """Autocast's cache would keep casts of old weights alive in the graph."""
    casts = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    with torch.autocast(kind, *casts, cache_enabled=False):
        torch.clear_autocast_cache()
        yield
        torch.clear_autocast_cache()


@contextmanager
def _without_hooks(weights: list[Tensor]) -> Iterator[None]:
    """Autograd runs them on the replayed gradients, so the recording must not."""
    with ExitStack() as stack:
        for hooks in filter(None, map(GRADIENT_HOOKS, weights)):
            stack.enter_context(updated(hooks, {}))
            hooks.clear()
        yield
