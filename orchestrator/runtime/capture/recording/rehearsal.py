"""Records a function of one batch, as often as it takes to know that a replay would be right."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.recording.draws import refusing_host_draws
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.capture.recording.recorder import record
from orchestrator.runtime.capture.recording.recording import Fixed, Recording, difference
from orchestrator.runtime.capture.recording.undo import Undo, leaving_no_trace
from orchestrator.runtime.capture.recording.watch import Slot, Watch

# Past any warm-up, and a multiple of most periods that people choose.
_FAR_AHEAD = 720_720_000_000


class Rehearsal:
    """Tensors and torch's generators are left as they were. Python's state cannot be."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        batch: Tree,
        buffers: list[Tensor],
        outboxes: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self._function, self._batch, self._buffers = function, batch, buffers
        self._outboxes, self._device = outboxes, device
        self._writes: list[tuple[Slot, Any]] = []
        self._first_effects: Undo | None = None
        # The state that any run has changed, and what the function changes in every run.
        self.changed: list[Slot] = []
        self.always_writes: list[Slot] = []

    def run(self, values: Sequence[Any] | None = None) -> Any:
        """On a new copy of the batch's containers, since a loss may take them apart."""
        pairs = zip(self._buffers, self._batch.tensors, strict=True)
        tensors = [buffer.data.requires_grad_(given.requires_grad) for buffer, given in pairs]
        values = self._batch.values if values is None else values
        own = [copy.copy(value) if type(value) in (dict, list) else value for value in values]
        return self._function(self._batch.rebuilt(tensors, own))

    def record(self, watch: Watch) -> Recording:
        """`watch` is new, and tells what the run changes."""
        with refusing_host_draws(watch.generators):
            recording = self._record()
        self._writes = watch.changes()
        self.changed += [slot for slot, _ in self._writes]
        return recording

    def repeatable(self, first: Recording, new_watch: Callable[[], Watch]) -> Recording:
        """A recording that the next run repeats exactly. `first` may have filled caches."""
        effects, recording = self._first_effects, self.record(new_watch())
        if difference(first, recording):
            # What only the first run wrote is an initialisation, which no later run would redo.
            once = {v.memory for v in first.written} - {v.memory for v in recording.written}
            if once and effects:
                effects.restore_memory(only=once)
                recording = self.record(new_watch())
            if hazard := difference(recording, self.record(new_watch())):
                raise hazard
        writes = self._writes
        self._check_counters(recording, writes)
        self._check_logging(recording, writes)
        if any(call.draw is not None for call in recording.calls):
            self._check_seeding()
        self.always_writes = [slot for slot, _ in writes]
        return recording

    def never_reads(self, position: int, recording: Recording) -> bool:
        """Whether the function does the same with one of the batch's Python values taken away."""
        values = list(self._batch.values)
        values[position] = stand_in = _Untouchable(type(values[position]))
        try:
            same = difference(recording, self._record(values)) is None
        except Exception:
            return False
        return same and not stand_in.touched

    def looks_ahead(self, recording: Recording, slot: Slot) -> bool:
        """Whether the function will do something else when a count that the loop keeps is high."""
        is_own = any(slot.identity == written.identity for written in self.changed)
        return _is_count(slot) and not is_own and self._far_ahead(recording, slot, 0) is not None

    def state_written_in(self, recording: Recording) -> list[Fixed]:
        apart = {outbox.data_ptr() for outbox in self._outboxes}
        return [view for view in recording.written if view.storage.data_ptr() not in apart]

    def _record(self, values: Sequence[Any] | None = None) -> Recording:
        with leaving_no_trace(self._device) as undo:
            recording = record(
                lambda: self.run(values),
                undo,
                self._device,
                batch=self._buffers,
                outboxes=self._outboxes,
            )
            if self._first_effects is None:
                self._first_effects = Undo(self._device, self.state_written_in(recording))
        return recording

    def _check_counters(self, recording: Recording, writes: list[tuple[Slot, Any]]) -> None:
        """A replay does not count, so the step must not depend on how far it has counted."""
        for slot, old in writes:
            stride = slot.read() - old if _is_count(slot) and type(old) is int else 0
            if stride and (hazard := self._far_ahead(recording, slot, stride)):
                raise Hazard(f"it counts its calls in `{slot.name}`, and later {hazard}")

    def _far_ahead(self, recording: Recording, slot: Slot, stride: int) -> Hazard | None:
        """How the step would differ once a count has grown. It adds `stride` to it itself."""
        now = slot.read()
        try:
            for count in dict.fromkeys((_FAR_AHEAD - stride, _FAR_AHEAD)):
                slot.write(count)
                if hazard := difference(recording, self._record()):
                    return hazard
        except LookupError:
            return Hazard("it looks a value up by that count")
        except Hazard as hazard:
            return hazard
        finally:
            slot.write(now)
        return None

    def _check_logging(self, recording: Recording, writes: list[tuple[Slot, Any]]) -> None:
        numbers = [guard for guard in recording.guards if not isinstance(guard.value, bool)]
        kept = [slot for slot, _ in writes if not isinstance(slot.read(), Tensor)]
        if numbers and kept:
            cause = f"it reads a number on the host and writes to `{kept[0].name}` in every step"
            raise Hazard(cause, numbers[0].location)

    def _check_seeding(self) -> None:
        """A step that seeds a generator looks innocent if it is given the same seed."""
        generators = seeds.generators(self._device)
        if not all(map(seeds.has_drawn, generators)):
            with leaving_no_trace(self._device):
                for generator in generators:
                    generator.manual_seed(seeds.derive(generator.initial_seed()))
                self._record()


def _is_count(slot: Slot) -> bool:
    return slot.key is not None and type(slot.read()) is int


class _Untouchable:
    """Passes for an instance of some type, and notices any other use."""

    def __init__(self, kind: type) -> None:
        self._kind, self.touched = kind, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _touch(self, *arguments: Any) -> Any:
        self.touched = True
        raise TypeError("the value is read")

    # Any other operation fails by itself.
    __getattr__ = __eq__ = __ne__ = __hash__ = __bool__ = __repr__ = __format__ = _touch
    __len__ = __iter__ = __getitem__ = __index__ = __float__ = _touch
