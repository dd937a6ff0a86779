"""The graphs of one function of a batch: which fits, when to record another, and when to doubt."""

import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.runtime.backend.failures import is_out_of_memory
from orchestrator.runtime.backend.trees import PLAIN, Tree
from orchestrator.runtime.capture.graphs.devices import Function, Graphs, uncompiled
from orchestrator.runtime.capture.graphs.tracing import trace_early_guards
from orchestrator.runtime.capture.recording.changes import Changes
from orchestrator.runtime.capture.recording.hazards import Hazard, lacks_fixed_memory
from orchestrator.runtime.capture.recording.recording import Fixed, Recording, difference
from orchestrator.runtime.capture.recording.rehearsal import Rehearsal
from orchestrator.runtime.capture.recording.undo import Undo
from orchestrator.runtime.capture.recording.watch import Slot

# For one shape of batch.
MOST_OUTCOMES = 16
# The least recently recorded make way for more.
MOST_SHAPES = 1024
_MANY_SHAPES = 128
NEW_SHAPES = (
    "Most batches have a shape of their own; pad them to fewer shapes, or use "
    "capture=compile_harvest"
)
# A graph is recorded again by then, or when the number of calls has doubled if that is sooner.
MOST_UNCHECKED_REPLAYS = 4096
# So many calls in a row that record again are worth a warning.
_RESTLESS = 4


class Writes(NamedTuple):
    """Buffers that a function leaves results in, and never reads."""

    outboxes: Callable[[], Sequence[Tensor]] = list
    # Sees each new recording. False if it has made other buffers for it, so that none is valid.
    adopt: Callable[[Recording], bool] = lambda recording: True
    adds: bool = False


_NO_WRITES = Writes()


@dataclass(eq=False)
class _Graph:
    recording: Recording
    # What has to be put back if a guard fails after the replay.
    undone: list[Fixed]
    replay: Function
    early_operands: Function | None
    # By their position, the batch's Python values that it may depend on.
    values: dict[int, Hashable]
    # The call from which it is due for a check, and the replays since the last.
    due: int = 0
    replays: int = 0
    # Watched state has changed since, so it must be recorded again.
    stale: bool = False
    # The step itself has changed such state since, as by filling a cache.
    excused: bool = False


@dataclass
class _Shape:
    buffers: list[Tensor]
    graphs: list[_Graph] = field(default_factory=list)


class Replays:
    """Calls `function(batch)` by replaying a graph. Raises `Hazard` if there can be none."""

    def __init__(self, graphs: Graphs, roots: Mapping[str, Any]) -> None:
        """`roots` are what the function may read, by name."""
        self._graphs, self.changes = graphs, Changes(roots)
        self._shapes: dict[Hashable, _Shape] = {}
        self._memory: dict[Hashable, Tensor] = {}
        self._checked_operators: set[Hashable] = set()
        self._first_values: dict[Hashable, Hashable] = {}
        self._calls = self._restless = 0
        self.captures = 0
        # Whether graphs are recorded again from time to time.
        self.checks = True

    def follow(self) -> bool:
        """Once a step. Returns whether any state has changed."""
        changed, beyond_modes = self.changes.look()
        if beyond_modes:  # each set of modes has graphs of its own
            for graph in self._every_graph():
                graph.stale = True
        else:
            self._restless = 0
        return changed

    def clear(self) -> None:
        for shape in self._shapes.values():
            shape.graphs.clear()

    def doubt(self) -> None:
        """Has each graph checked against a new recording before its next replay."""
        for graph in self._every_graph():
            graph.due = 0

    def run(
        self,
        function: Callable[[Any], Any],
        batch: Tree,
        key: Hashable = None,
        writes: Writes = _NO_WRITES,
    ) -> tuple[Tree, Sequence[Tensor]]:
        """The form of the result, and its tensors, which the next call may overwrite.

        `key` is whatever else the function depends on.
        """
        self._calls += 1
        shape = self._shape_of(batch, (key, writes.adds))
        for buffer, tensor in zip(shape.buffers, batch.tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        for graph in shape.graphs:
            usable = self._is_trusted(graph) and _fits(graph, batch)
            if usable and (outputs := self._replay(graph)) is not None:
                if graph is not shape.graphs[0]:  # the usual outcome is soon tried first
                    shape.graphs.insert(0, shape.graphs.pop(shape.graphs.index(graph)))
                return graph.recording.result, outputs
        with self._graphs.recording():
            new = self._record(function, shape, batch, writes)
        if new is None:
            return self.run(function, batch, key, writes)
        graph = new
        # The recording took eager's branches for this very step, unless a GPU draws otherwise.
        if self._graphs.device.type == "cpu":
            graph.replays += 1
            return graph.recording.result, _split(graph.recording, graph.replay())[0]
        if (outputs := self._replay(graph)) is None:
            guard = next(guard for guard in graph.recording.guards if not guard.early)
            raise Hazard(
                "it branches on a value that its replay computes otherwise", guard.location
            )
        return graph.recording.result, outputs

    def _record(
        self, function: Callable[[Any], Any], shape: _Shape, batch: Tree, writes: Writes
    ) -> _Graph | None:
        """None if it was only a check, and had to be given up."""
        try:
            while True:
                outboxes = writes.outboxes()
                rehearsal = Rehearsal(function, batch, shape.buffers, outboxes, self._graphs.device)
                if graph := self._graph_for(rehearsal, shape, batch, writes):
                    return graph
        except Exception as error:
            is_check = self.checks and any(not graph.stale for graph in shape.graphs)
            if not (is_check and is_out_of_memory(error)):
                raise
        self.checks = False
        self._graphs.note(
            "has no memory to record the step again beside its graph, so a change of Python state "
            "that it cannot watch will go unnoticed"
        )
        return None

    def _is_trusted(self, graph: _Graph) -> bool:
        overdue = self._calls >= graph.due or graph.replays >= MOST_UNCHECKED_REPLAYS
        return not (graph.stale or (overdue and self.checks))

    def _replay(self, graph: _Graph) -> Sequence[Tensor] | None:
        """None, with nothing changed, if a guard fails."""
        recording = graph.recording
        graph.replays += 1
        late = [guard for guard in recording.guards if not guard.early]
        if not late:
            return graph.replay()
        undo = Undo(self._graphs.device, graph.undone, may_spill=False)
        # Past a guard that fails, an index may be out of range. A real error comes up again.
        with suppress(IndexError, RuntimeError):
            outputs, operands = _split(recording, graph.replay())
            if all(guard.holds(operands) for guard in late):
                return outputs
        undo.restore()
        return None

    def _graph_for(
        self, rehearsal: Rehearsal, shape: _Shape, batch: Tree, writes: Writes
    ) -> _Graph | None:
        try:
            recording = rehearsal.record(self.changes.everything())
            twin = next((g for g in shape.graphs if _is_twin(g, recording, batch)), None)
            if twin and not difference(twin.recording, recording):
                self._acquit(twin, rehearsal, recording)
                self._follow_the_step(rehearsal)
                return self._trusted(twin)
            if twin or recording.operators not in self._checked_operators:
                recording = rehearsal.repeatable(recording, self.changes.everything)
                self._checked_operators.add(recording.operators)
                self._ignore_writes(rehearsal.always_writes)
            if twin:
                shape.graphs.remove(twin)
                self._replace(twin, rehearsal, recording)
            self.changes.suspects = []
            self._follow_the_step(rehearsal)
            if not writes.adopt(recording):
                self.clear()
                return None
            self._check_outcomes(shape, recording, batch)
            graph = self._capture(rehearsal, recording, batch, writes)
            shape.graphs.append(graph)
            return self._trusted(graph)
        finally:
            self.changes.renew()

    def _capture(
        self, rehearsal: Rehearsal, recording: Recording, batch: Tree, writes: Writes
    ) -> _Graph:
        values = dict(enumerate(map(_key_of, batch.values)))
        for position, key in list(values.items()):
            varies = self._first_values.setdefault((batch.structure, position), key) != key
            if varies and rehearsal.never_reads(position, recording):
                del values[position]
        early = None
        if any(guard.early for guard in recording.guards):
            early = uncompiled(trace_early_guards(recording, self._graphs.device))
        self.captures += 1
        undone = recording.written if writes.adds else rehearsal.state_written_in(recording)
        return _Graph(recording, undone, self._replay_of(recording, rehearsal), early, values)

    def _replay_of(self, recording: Recording, rehearsal: Rehearsal) -> Function:
        """It returns what `run` will, and then the operands of the guards that are not early."""
        return self._graphs.capture(recording, rehearsal.run)

    def _trusted(self, graph: _Graph) -> _Graph:
        graph.stale = graph.excused = False
        graph.due, graph.replays = 2 * self._calls, 0
        return graph

    def _ignore_writes(self, written: list[Slot]) -> None:
        """What the step writes each time is no input of it, and a replay does not write it."""
        if written:
            self.changes.ignore(written)
            self._graphs.note(f"runs no Python in a replay, so `{written[0].name}` is not updated")

    def _follow_the_step(self, rehearsal: Rehearsal) -> None:
        """The step has set a flag, which other graphs must follow, or has only filled a cache."""
        changed = self.changes.watched(rehearsal.changed)
        flags = [slot for slot in changed if slot.structural or isinstance(slot.read(), PLAIN)]
        self.changes.suspects = flags
        for graph in self._every_graph() if changed else ():
            graph.excused, graph.stale = True, graph.stale or bool(flags)

    def _acquit(self, graph: _Graph, rehearsal: Rehearsal, recording: Recording) -> None:
        if graph.stale and (slot := self.changes.acquit(partial(rehearsal.looks_ahead, recording))):
            self._note_recording_anew(f"`{slot.name}`")

    def _replace(self, old: _Graph, rehearsal: Rehearsal, recording: Recording) -> None:
        hazard = difference(old.recording, recording, by_value=True)
        own_doing = bool(self.changes.watched(rehearsal.changed))
        if hazard and not (old.stale or old.excused or own_doing):
            self.clear()
            raise Hazard(
                f"Python state that it cannot watch has changed, and up to {old.replays - 1} "
                f"earlier replays ran without that change: {hazard}"
            )
        if own_doing and not hazard:  # it has rebuilt a cache
            self._acquit(old, rehearsal, recording)
            return
        self._restless += 1
        if self._restless == _RESTLESS:
            suspects = self.changes.suspects
            self._note_recording_anew(f"`{suspects[0].name}`" if suspects else "a tensor's address")
        # The others are unlikely to have come through, and they keep old memory alive.
        for shape in self._shapes.values():
            shape.graphs[:] = [graph for graph in shape.graphs if not graph.stale]

    def _note_recording_anew(self, cause: str) -> None:
        self._graphs.note(
            f"records the step anew each time, which is slower than eager, because {cause} keeps "
            "changing; keep the value in a tensor, and update that in place"
        )

    def _check_outcomes(self, shape: _Shape, recording: Recording, batch: Tree) -> None:
        if len(shape.graphs) == MOST_OUTCOMES:
            shape.graphs[:] = [graph for graph in shape.graphs if not graph.stale]
        if len(shape.graphs) < MOST_OUTCOMES:
            return
        cause = f"more than {MOST_OUTCOMES} different ways for one shape of batch"
        for graph in reversed(shape.graphs):
            for guard, other in zip(recording.guards, graph.recording.guards, strict=False):
                if guard.value != other.value:
                    raise Hazard(
                        f"a value that it reads on the host comes out in {cause}", guard.location
                    )
        values = shape.graphs[-1].values.items()
        odd = next(batch.values[i] for i, key in values if _key_of(batch.values[i]) != key)
        raise Hazard(f"it reads a {type(odd).__name__} in the batch, which comes in {cause}")

    def _shape_of(self, batch: Tree, key: Hashable) -> _Shape:
        forms = tuple((t.shape, t.dtype, t.requires_grad) for t in batch.tensors)
        kind = self._graphs.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        signature = batch.structure, forms, key, self.changes.modes, autocast
        if (shape := self._shapes.get(signature)) is None:
            if len(self._shapes) == MOST_SHAPES:
                del self._shapes[next(iter(self._shapes))]
            if len(self._shapes) > max(_MANY_SHAPES, self._calls // 2):
                self._graphs.note(
                    f"records most steps anew, which is slower than eager. {NEW_SHAPES}"
                )
            buffers = [self._buffer(*pair) for pair in enumerate(batch.tensors)]
            shape = self._shapes[signature] = _Shape(buffers)
        return shape

    def _buffer(self, position: int, like: Tensor) -> Tensor:
        """Batches of all shapes take turns in the same memory."""
        if cause := lacks_fixed_memory(like):
            raise Hazard(cause)
        memory = self._memory.get((position, like.dtype))
        if memory is None or len(memory) < like.numel():
            size = max(like.numel(), 0 if memory is None else 2 * len(memory))
            memory = torch.empty(size, dtype=like.dtype, device=self._graphs.device)
            self._memory[position, like.dtype] = memory
        return memory.as_strided(like.shape, torch.empty_like(like, device="meta").stride()).data

    def _every_graph(self) -> list[_Graph]:
        return [graph for shape in self._shapes.values() for graph in shape.graphs]


def _split(
    recording: Recording, results: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Iterator[Tensor]]:
    end = len(results) - sum(len(guard.operands) for guard in recording.guards if not guard.early)
    return results[:end], iter(results[end:])


def _fits(graph: _Graph, batch: Tree) -> bool:
    if not _same_values(graph, batch):
        return False
    if graph.early_operands is None:
        return True
    try:
        operands = iter(graph.early_operands())
    except (IndexError, RuntimeError):  # past a guard that fails, an index may be out of range
        return False
    return all(guard.holds(operands) for guard in graph.recording.guards if guard.early)


def _is_twin(graph: _Graph, recording: Recording, batch: Tree) -> bool:
    """Whether the two should be the same, since no guard and no value of the batch parts them."""
    guards = zip(graph.recording.guards, recording.guards, strict=False)
    return _same_values(graph, batch) and all(old.value == new.value for old, new in guards)


def _same_values(graph: _Graph, batch: Tree) -> bool:
    return all(_key_of(batch.values[position]) == key for position, key in graph.values.items())


def _key_of(value: Any) -> Hashable:
    if isinstance(value, PLAIN):
        return repr(value)
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return _Same(value)


class _Same:
    """Equal to another for the very same object."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)
