"""Finds a script's modules, optimizers and loaders, and routes their calls through us.

Nothing is left on them that a copy or a checkpoint would keep.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader

from orchestrator.host.patching import replaced
from orchestrator.runtime.backend.torch_private import (
    LOADER_ITERATOR,
    call_module,
    route_calls,
    route_of,
    running_backward_node,
)
from orchestrator.runtime.script.settings import Settings

_CALL = nn.Module.__call__
# Each optimizer's steps during which modules are still looked for.
_STEPS_OF_DISCOVERY = 2
_LIGHTNING = ("lightning", "pytorch_lightning")


class Source(NamedTuple):
    """Of a loader, which may be gone while its iterator is in use."""

    dataset: int
    batch_size: int | None
    # Of the iterator. Training and evaluation may read one dataset.
    number: int


class Observer:
    """Is told what the script's loop does. Each `run` has to be called once."""

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Of an outermost module that has parameters."""
        return run(*args, **kwargs)

    def fetch(self, source: Source, run: Callable[[], Any], *, is_batch: bool) -> Any:
        """Of a loader's next batch, or else of its iterator."""
        return run()

    def before_update(self, optimizer: Optimizer) -> None:
        """Its gradients are ready."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def after_step(self) -> None:
        """A step ends with each update of the optimizer that was the first to make one."""


class Loop:
    is_installed = False

    def __init__(self, settings: Settings, observer: Observer | None = None) -> None:
        self.settings, self.observer = settings, observer
        self._in_call = self._in_update = self._leader_is_known = False
        self._updates = WeakKeyDictionary[Optimizer, int]()
        self._leader: ref[Optimizer] | None = None
        self._sources = WeakKeyDictionary[Any, Source]()

    def install(self) -> None:
        """For the rest of the process."""
        Loop.is_installed = True
        self._discover(True)
        self._patch_optimizers()
        if self.observer or self.settings.spec.loader_settings:
            self._patch_loaders()

    def _discover(self, wanted: bool) -> None:
        """Only for a while, since it slows every module's call."""

        def discovering(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._in_call or not _is_a_model(module):
                return _CALL(module, *args, **kwargs)
            if not hasattr(route_of(module), "is_routed") and running_backward_node() is None:
                route_calls(module, self._route_for(module))
            # Out of the way, for a compiler that traces the call.
            with replaced(nn.Module, __call__=_CALL):
                return _CALL(module, *args, **kwargs)

        nn.Module.__call__ = discovering if wanted else _CALL  # type: ignore[method-assign]

    def _route_for(self, module: nn.Module) -> Callable[..., Any]:
        """One function, since each that a step runs finds the caches cold and adds to its time."""
        plain, own = route_of(module) or partial(call_module, module), vars(module)
        applied = self.settings.for_module(module, plain)

        def routed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._in_call or running_backward_node():
                return plain(*args, **kwargs)
            if "forward" in own and _is_redirected(module):
                return plain(*args, **kwargs)
            self._in_call = True
            try:
                if self.observer is None:
                    return applied.run(*args, **kwargs)
                return self.observer.call(module, applied.run, args, kwargs)
            finally:
                self._in_call = False

        routed.is_routed = True  # type: ignore[attr-defined]
        return routed

    def _patch_optimizers(self) -> None:
        init = Optimizer.__init__

        @functools.wraps(init)
        def watched(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            kind = type(optimizer)
            # The class's, and ahead of any scheduler, which keeps the function that it finds.
            if not getattr(vars(kind).get("step"), "is_routed", False):
                kind.step = self._routed(kind.step)  # type: ignore[method-assign]
            if not self._in_update:
                self._discover(True)

        Optimizer.__init__ = watched  # type: ignore[method-assign, assignment]

    def _routed(self, step: Callable[..., Any]) -> Callable[..., Any]:
        takes_closure = "closure" in inspect.signature(step).parameters

        @functools.wraps(step)
        def routed(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if self._in_update or torch.compiler.is_compiling():
                return step(optimizer, *args, **kwargs)
            closure = kwargs.pop("closure", None)
            if takes_closure and args and (args[0] is None or callable(args[0])):
                closure, *args = args  # type: ignore[assignment]
            observer, plain = self.observer or _NO_ONE, partial(step, optimizer, *args, **kwargs)
            self._in_update = True
            try:
                if closure is None:
                    observer.before_update(optimizer)
                else:
                    closure = partial(_observed, closure, observer, optimizer)
                result = self.settings.update(optimizer, plain, closure)
                observer.after_update(optimizer)
            finally:
                self._in_update = False
            self._count(optimizer)
            return result

        routed.is_routed = True  # type: ignore[attr-defined]
        return routed

    def _count(self, optimizer: Optimizer) -> None:
        if self._leader is None or self._leader() is None:
            self._leader, self._leader_is_known = ref(optimizer), False
        leads = self._leader() is optimizer
        if not (leads and self._leader_is_known):
            count = self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
            if count == _STEPS_OF_DISCOVERY:
                self._discover(False)
            self._leader_is_known |= leads and count >= _STEPS_OF_DISCOVERY
        if leads:
            self.settings.after_step()
            if self.observer:
                self.observer.after_step()

    def _patch_loaders(self) -> None:
        start, take = DataLoader.__iter__, LOADER_ITERATOR.__next__
        numbers = itertools.count()

        def started(loader: DataLoader[Any]) -> Any:
            self.settings.apply_to_loader(loader)
            observer = self.observer or _NO_ONE
            source = Source(id(loader.dataset), _batch_size_of(loader), next(numbers))
            iterator = observer.fetch(source, partial(start, loader), is_batch=False)
            self._sources[iterator] = source
            return iterator

        def taken(iterator: Any) -> Any:
            if self.observer is None or (source := self._sources.get(iterator)) is None:
                return take(iterator)
            return self.observer.fetch(source, partial(take, iterator), is_batch=True)

        DataLoader.__iter__ = started  # type: ignore[method-assign]
        LOADER_ITERATOR.__next__ = taken  # type: ignore[method-assign, assignment]


_NO_ONE = Observer()


def _observed(closure: Callable[[], Any], observer: Observer, optimizer: Optimizer) -> Any:
    loss = closure()
    observer.before_update(optimizer)
    return loss


def _batch_size_of(loader: DataLoader[Any]) -> int | None:
    """Accelerate builds a new loader around the batch sampler, which then alone has the size."""
    sampler = loader.batch_sampler
    size = getattr(sampler, "batch_size", None) if isinstance(sampler, BatchSampler) else None
    return size if isinstance(size, int) else loader.batch_size


def _is_a_model(module: nn.Module) -> bool:
    """DDP's own work has to stay outside a graph, so the module inside it counts."""
    is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel) or _is_redirected(module)
    return not is_wrapper and next(module.parameters(), None) is not None


def _is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning has a module's forward run its whole `training_step`, with its logs."""
    forward = vars(module).get("forward")
    return inspect.isfunction(forward) and forward.__module__.partition(".")[0] in _LIGHTNING
