"""What a script's loop did and when, and which parts of that were training.

A step is the wait for its batches, and all from its first forward pass to the end of its update.
What comes between an update and the next forward pass, such as evaluation and logging, is not.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.device import Clock, device_at
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.model.batches import samples_in, texts_in_one_row
from orchestrator.runtime.script.loop import Observer, Source

# An output that backward reaches is nearly always among the first few.
_OUTPUTS_WATCHED = 4


@dataclass(slots=True)
class Event:
    kind: Literal["fetch", "call", "update"]
    # The source, the module, or the optimizer.
    subject: Any
    # Marks of the clock.
    start: int
    end: int
    # Of a call: whether backward came to it, whether the module was in eval mode, and its inputs.
    trains: bool = False
    evaluates: bool = False
    shapes: tuple[torch.Size, ...] = ()
    tokens: dict[str, Any] | None = None
    # Of a fetch.
    samples: int | None = None

    def reached(self, gradients: Any) -> None:
        self.trains = True


class Timeline(Observer):
    def __init__(self, after_step: Callable[[], None]) -> None:
        self._after_step = after_step
        self.steps: list[list[Event]] = [[]]
        # It is the first module's, so that the script alone chooses its GPU.
        self.device: torch.device | None = None
        self._clock: Clock | None = None
        self._mark: Callable[[], int] = lambda: 0
        self._update_began = 0
        self.readings: dict[int, Sequence[int]] = {}
        self.modules: dict[nn.Module, None] = {}
        # The modules whose input has the shape that a layer with batch_first=False gets.
        self.sequence_first: set[nn.Module] = set()
        self.optimizers: dict[Optimizer, None] = {}
        self._calls_since_backward: list[Event] = []
        # The modules that backward has reached when theirs was the only call since the last.
        self._trained_alone: set[nn.Module] = set()
        self._candidate: Event | None = None
        # Such a module's latest call, with its outputs' nodes, while it has no hooks.
        self._lone_call: tuple[Event, list[Any]] | None = None

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module not in self.modules:
            self._meet(module, (args, kwargs))
        # Before the call, which may add its outputs to a dict among its inputs.
        shapes, tokens = _inputs(args, kwargs) if torch.is_grad_enabled() else ((), None)
        start, output = self._mark(), run(*args, **kwargs)
        evaluates = not module.training
        event = Event("call", module, start, self._mark(), False, evaluates, shapes, tokens)
        self.steps[-1].append(event)
        if not torch.is_grad_enabled():
            return output
        if type(output) is Tensor:
            nodes = [output.grad_fn] if output.requires_grad else []
        else:
            # A module that returns nothing has put its outputs among its inputs.
            outputs = Tree((args, kwargs) if output is None else output).tensors
            nodes = [t.grad_fn for t in outputs if t.requires_grad][:_OUTPUTS_WATCHED]
        if nodes:
            # A hook costs a small model 2% of its step, so a lone call before backward gets none.
            if self._lone_call:
                self._hook_the_lone_call()
            self._lone_call = event, nodes
            if self._calls_since_backward or module not in self._trained_alone:
                self._hook_the_lone_call()
            self._calls_since_backward.append(event)
        return output

    def _meet(self, module: nn.Module, inputs: Any) -> None:
        if self._clock is None:
            self.device = next(module.parameters()).device
            self._clock = device_at(self.device).clock()
            self._mark = self._clock.mark
        self.modules[module] = None
        self._watch_sequence_first(module, inputs)

    def _hook_the_lone_call(self) -> None:
        if self._lone_call:
            (event, nodes), self._lone_call = self._lone_call, None
            for node in filter(None, nodes):
                node.register_prehook(event.reached)

    def before_backward(self) -> None:
        calls, self._calls_since_backward = self._calls_since_backward, []
        if self._lone_call:
            self._lone_call[0].trains, self._lone_call = True, None
        elif len(calls) == 1:
            self._candidate = calls[0]

    def fetch(self, source: Source, run: Callable[[], Any], *, is_batch: bool) -> Any:
        if self._clock is None:
            return run()
        start, batch = self._mark(), run()
        event = Event("fetch", source, start, self._mark())
        event.samples = _samples_of(batch, source.batch_size) if is_batch else None
        self.steps[-1].append(event)
        return batch

    def before_update(self, optimizer: Optimizer) -> None:
        self._update_began = self._mark()
        if self._lone_call:
            self._hook_the_lone_call()
        if self._candidate and self._candidate.trains:
            self._trained_alone.add(self._candidate.subject)

    def after_update(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer] = None
        self.steps[-1].append(Event("update", optimizer, self._update_began, self._mark()))

    def after_step(self) -> None:
        self.steps.append([])
        self._after_step()

    @contextmanager
    def metering(self, read: Callable[[], Sequence[int]]) -> Iterator[None]:
        """Each mark gets one of its readings, such as the FLOPs so far."""
        mark = self._mark

        def with_a_reading() -> int:
            number = mark()
            self.readings[number] = read()
            return number

        self._mark = with_a_reading
        yield
        self._mark = self._clock.mark if self._clock else mark

    def _watch_sequence_first(self, module: nn.Module, inputs: Any) -> None:
        def compare(layer: nn.Module, args: Any) -> None:
            handle.remove()
            given, first = Tree(args).tensors, Tree(inputs).tensors
            if given and first and given[0].shape[:2] == first[0].shape[:2]:
                self.sequence_first.add(module)

        layers = (each for each in module.modules() if getattr(each, "batch_first", None) is False)
        # A compiler would trace the hook.
        if not inductor.is_compiled(module):
            kinds = (nn.RNNBase, nn.MultiheadAttention)
            for layer in islice((each for each in layers if isinstance(each, kinds)), 1):
                handle = layer.register_forward_pre_hook(compare)

    def times(self) -> list[float]:
        return list(accumulate(self._clock.intervals() if self._clock else (), initial=0.0))


class Training:
    """Tells training from the rest, by what the loop does over all the `timed` steps."""

    def __init__(self, timed: list[list[Event]]) -> None:
        calls = [[event for event in step if event.kind == "call"] for step in timed]
        trained = {call.subject for step in calls for call in step if call.trains}
        # A GAN's generator is called before the last step's end, and differentiated after it.
        awaited = trained - {call.subject for call in calls[-1] if call.trains}
        for call in calls[-1]:
            call.trains |= call.subject in awaited and bool(call.shapes) and not call.evaluates
        others = [
            {c.subject for c in step if not (c.trains or (c.evaluates and c.subject in trained))}
            for step in calls
        ]
        # They run without gradients in every step, as a teacher or a GAN's generator does.
        self._helpers = set.intersection(*others)
        fetches, evaluated = Counter[Source](), Counter[Source]()
        for step in timed:
            first = next((event.subject for event in step if event.trains), None)
            for event, after in pairwise(step):
                if event.samples is not None:
                    fetches[event.subject] += 1
                    is_idle = after.kind == "call" and not (
                        after.trains or self._helps(after, first)
                    )
                    evaluated[event.subject] += is_idle
        self._data = {key for key, count in fetches.items() if 2 * evaluated[key] < count}

    def spans(self, step: list[Event]) -> Iterator[tuple[int, int]]:
        """From mark to mark."""
        segment: list[Event] = []
        for event in step:
            segment.append(event)
            if event.kind != "update":
                continue
            # An optimizer that follows another directly has no forward pass of its own.
            first = next((i for i, each in enumerate(segment) if each.trains), len(segment) - 1)
            for early in segment[:first]:
                if self.is_input(early) or self._helps(early, segment[first].subject):
                    yield early.start, early.end
            yield segment[first].start, event.end
            segment = []

    def is_input(self, event: Event) -> bool:
        return event.kind == "fetch" and event.subject in self._data

    def _helps(self, event: Event, trained: Any) -> bool:
        return event.kind == "call" and event.subject in self._helpers - {trained}


def _inputs(args: Any, kwargs: Any) -> tuple[tuple[torch.Size, ...], dict[str, Any] | None]:
    """Their shapes, and those that tell the tokens."""
    # The usual case first: a step leaves the caches cold, and all here is slow.
    if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
        return (args[0].shape,), None
    shapes = tuple(tensor.shape for tensor in Tree((args, kwargs)).tensors)
    return shapes, {key: kwargs[key] for key in ("input_ids", "attention_mask") if key in kwargs}


def _samples_of(batch: Any, size: int | None) -> int:
    """A batch may have its samples in any dimension, and an epoch's last may be short."""
    if size and any(size in tensor.shape for tensor in Tree(batch).tensors):
        return size
    counted = samples_in(batch)
    if size and counted == 1:
        counted = texts_in_one_row(batch) or 1
    if size and (not counted or counted > size):
        return size
    return counted or 0
