"""Which of the watched variables are worth a new recording when they change."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from orchestrator.runtime.capture.recording.watch import Slot, Watch

# A variable that changes so often to no effect, each time within so many steps, is given up.
_MOST_IDLE_CHANGES, _SOON = 4, 16


class Changes:
    """Keeps a `Watch` current, less the variables that would have every step recorded in vain."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._ignored: dict[Hashable, Slot] = {}
        # For each variable, its run of idle changes and the step of the last.
        self._idle: dict[Hashable, tuple[int, int]] = {}
        self._steps = 0
        # What has changed since the last recording.
        self.suspects: list[Slot] = []
        self.renew()

    def renew(self) -> None:
        self.watch = Watch(self._roots, self._ignored)
        self.modes = bytes(bool(module.training) for module in self.watch.modules)

    def everything(self) -> Watch:
        return Watch(self._roots)

    def look(self) -> tuple[bool, bool]:
        """Once a step: whether anything has changed, and whether more than modules' modes has."""
        self._steps += 1
        if self.watch.unchanged():
            return False, False
        self.suspects = [slot for slot, _ in self.watch.changes() if not slot.is_mode]
        beyond_modes = bool(self.suspects) or self.watch.tensors_changed()
        self.renew()
        return True, beyond_modes

    def watched(self, slots: list[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot.identity not in self._ignored]

    def ignore(self, slots: list[Slot]) -> None:
        self._ignored |= {slot.identity: slot for slot in slots}

    def acquit(self, matters_later: Callable[[Slot], bool]) -> Slot | None:
        """The suspects changed nothing. Returns one that keeps changing but cannot be given up."""
        kept = None
        for slot in (slot for slot in self.suspects if not slot.structural):
            count, last = self._idle.get(slot.identity, (0, self._steps))
            count = count + 1 if self._steps - last <= _SOON else 1
            self._idle[slot.identity] = count % _MOST_IDLE_CHANGES, self._steps
            if count == _MOST_IDLE_CHANGES and matters_later(slot):
                kept = slot
            elif count == _MOST_IDLE_CHANGES:
                self.ignore([slot])
        self.suspects = []
        return kept
