"""Runs the loss once, with one block at a time on the device, and leaves no trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import (
    has_values,
    packer_of_saved_tensors,
    slots_of,
    tables_of,
)
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.recording.watch import Watch
from orchestrator.runtime.flops.counter import Counter
from orchestrator.runtime.parallel.mesh import unsharded
from orchestrator.runtime.parallel.survey import places
from orchestrator.runtime.parallel.survey.flow import BlockCall, Flow, Scope
from orchestrator.runtime.parallel.survey.watcher import HostReads, Watcher


class _Differentiates(Exception):
    def __init__(self, derivatives: int) -> None:
        self.derivatives = derivatives


def is_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer whose weight is transposed."""
    kind = type(module)
    return kind is nn.Linear or (kind.__name__ == "Conv1D" and hasattr(module, "nf"))


def survey(
    model: nn.Module,
    loss: Callable[[Any, Any], Any],
    batch: Callable[[], Any],
    blocks: Sequence[nn.Module],
    device: torch.device,
    *,
    trains: bool,
    types: Mapping[Tensor, torch.dtype],
) -> Flow:
    """`types` are those that some weights are to have meanwhile."""
    watcher = Watcher(model, device, types)
    run = _Run(model, blocks, watcher, trains)
    with unsharded(), state_kept(model, loss, device):
        try:
            run.loss(partial(loss, model, batch()))
        except _Differentiates as error:
            return Flow(derivatives=error.derivatives)
        finally:
            watcher.undo_writes()
    return watcher.flow


@contextmanager
def state_kept(model: nn.Module, loss: Any, device: torch.device) -> Iterator[None]:
    """For a pass that is no step, and that draws alike on every rank.

    A count of calls must not move, and a cache made of stand-in weights must not stay.
    """
    # Hooks too: transformers installs some in the first call, and sets a flag that it has.
    tables = [t for module in model.modules() for t in (vars(module), *tables_of(module))]
    contents = list(map(dict, tables))
    watch = Watch({"model": model, "loss": loss}) if has_values(torch.empty(0)) else None
    states = [(each, each.get_state()) for each in watch.held(torch.Generator)] if watch else []
    try:
        with seeds.preserved(device, host_too=True):
            seeds.seed_libraries(0)
            for generator in seeds.generators(device):
                generator.manual_seed(0)
            yield
    finally:
        for slot, old in watch.changes() if watch else ():
            if slot.can_take(old):
                slot.write(old)
            elif slot.key is None:
                _shorten(slot.holder, old)
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for generator, state in states:
            generator.set_state(state)


def _shorten(container: Any, length: int) -> None:
    """A real step must not find this pass's tensors in a list of auxiliary losses."""
    while isinstance(container, list | dict) and len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


def _unpack(_: None) -> NoReturn:
    raise _Differentiates(2 if torch.is_grad_enabled() else 1)


class _Run:
    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], watcher: Watcher, trains: bool
    ) -> None:
        self._model, self._blocks, self._trains = model, dict.fromkeys(blocks), trains
        self._watcher, self._flow, self._counter = watcher, watcher.flow, Counter()
        self._siblings = {
            child: [other for other in parent.children() if other in self._blocks]
            for parent in model.modules()
            for child in parent.children()
            if child in self._blocks
        }
        self._scopes: list[tuple[nn.Module | Scope, Any]] = []
        self._resident, self._counted = ExitStack(), 0
        self._library_draws = b""

    def loss(self, call: Callable[[], Any]) -> None:
        inside = {module for block in self._blocks for module in block.modules()}
        with ExitStack() as stack:
            stack.enter_context(self._on_device(set(self._model.modules()) - inside))
            for handle in self._hooks():
                stack.callback(handle.remove)
            stack.enter_context(self._resident)
            stack.enter_context(torch.set_grad_enabled(self._trains))
            # Nothing is kept for backward.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, _unpack))
            self._watcher.packer = packer_of_saved_tensors()
            with self._counter.watching(), HostReads(self._watcher), self._watcher:
                result = self._outermost(call)
        self._flow.into_loss = self._watcher.read(Tree(result).tensors).upstream
        self._add_flops()
        self._find_idle_blocks()

    def _outermost(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):  # torch.func refuses them
                raise _Differentiates(1) from None
            raise

    def _hooks(self) -> Iterator[Any]:
        for path, module in self._model.named_modules():
            if is_linear(module):
                yield module.register_forward_hook(partial(self._after_linear, path))
            if module in self._blocks or module is self._model:
                yield module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True)
                yield module.register_forward_hook(self._leave)

    @contextmanager
    def _on_device(self, modules: set[nn.Module]) -> Iterator[None]:
        slots = [slot for module in modules for slot in slots_of(module, recurse=False)]
        held = [(table, key, table[key]) for _, table, key in slots]
        copies = {tensor: self._watcher.on_device(tensor) for _, _, tensor in held}
        for table, key, tensor in held:
            table[key] = copies[tensor]
        try:
            yield
        finally:
            for table, key, tensor in held:
                table[key] = tensor

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        watcher = self._watcher
        self._scopes.append((watcher.scope, watcher.packer))
        if isinstance(watcher.scope, nn.Module):
            return
        watcher.scope = module if module in self._blocks else Scope.MODEL
        watcher.packer = packer_of_saved_tensors()
        if module not in self._blocks:
            return
        self._note_branching(module)
        self._add_flops()
        call = BlockCall(module, {}, torch.is_grad_enabled() == self._trains)
        callers = places.callers_up_to(self._outermost.__code__)
        for place, tensor in places.all_tensors(places.arguments_of(args, kwargs) | callers):
            if activation := watcher.activation(tensor):
                call.places.setdefault(activation, []).append(place)
        self._flow.calls.append(call)
        watcher.time += 1
        self._resident.enter_context(self._on_device(set(module.modules())))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        watcher, (outer, packer) = self._watcher, self._scopes.pop()
        if watcher.scope is module and outer is not module:
            for tensor in Tree(output).tensors:
                like = watcher.read([tensor])
                like.carried_since = watcher.time  # a later stage has only a placeholder for it
                watcher.note(tensor, like).is_hidden = False
            self._resident.close()
            watcher.time += 1
            self._library_draws = seeds.libraries_state()
        watcher.scope, watcher.packer = outer, packer

    def _after_linear(self, path: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        self._flow.inputs[path] |= self._watcher.read(args[:1]).upstream
        if activation := self._watcher.activation(output):
            activation.upstream = frozenset([path])
        if (base := self._watcher.base_activation(output)) is not None:
            base.upstream = frozenset([path])

    def _note_branching(self, block: nn.Module) -> None:
        siblings, calls = self._siblings.get(block, [block]), self._flow.calls
        follows = bool(calls) and calls[-1].block in siblings
        if self._watcher.has_branched or (
            follows and self._library_draws != seeds.libraries_state()
        ):
            self._flow.conditional.update(siblings)
        self._watcher.has_branched = False

    def _add_flops(self) -> None:
        """Those before the first call count towards it."""
        if self._flow.calls:
            self._flow.calls[-1].flops += self._counter.count.executed - self._counted
            self._counted = self._counter.count.executed

    def _find_idle_blocks(self) -> None:
        called = {call.block for call in self._flow.calls}
        for block in self._blocks.keys() - called:
            siblings = self._siblings.get(block, [block])
            # Heads for several tasks take turns. A stack whose last layer is idle does not.
            take_turns = 2 * len(called.intersection(siblings)) <= len(siblings)
            self._flow.conditional.update(siblings if take_turns else [block])
        self._flow.routes |= bool(self._flow.conditional)
