"""When each traced buffer is made and freed, and how much is alive meanwhile."""

from itertools import accumulate
from typing import NamedTuple

from orchestrator.runtime.tasks.plan.tracer import Buffer, Op

# The operator that makes each buffer, and the first that runs without it.
Lives = dict[Buffer, tuple[int, int]]


def lives_of(ops: list[Op]) -> Lives:
    lives = {
        buffer: (buffer.born, len(ops) if buffer.died is None else buffer.died)
        for op in ops
        for buffer in op.writes
        if buffer.born is not None
    }
    # Autograd sums in place, except while a mode such as the tracer's is on.
    for index, op in enumerate(ops):
        for first in list(op.reads)[: op.sums_gradients]:
            if first in lives and first.died == index + 1 and first.size in op.writes.values():
                lives[first] = lives[first][0], index
    return lives


class Levels:
    """The bytes that are alive."""

    def __init__(self, lives: Lives, length: int) -> None:
        changes, self._made = [0] * (length + 1), [0] * (length + 1)
        for buffer, (born, died) in lives.items():
            changes[born] += buffer.size
            changes[max(died, born + 1)] -= buffer.size
            self._made[born] += buffer.size
        self._during = list(accumulate(changes))

    def change(self, span: range) -> int:
        return self._before(span.stop) - self._before(span.start)

    def peak(self, span: range) -> int:
        start = self._before(span.start)
        return max(self._during[span.start : span.stop], default=start) - start

    def _before(self, index: int) -> int:
        return self._during[index] - self._made[index]


class Event(NamedTuple):
    # A buffer is made before its operator runs, and freed after it.
    operator: int
    frees: bool
    buffer: Buffer

    @property
    def size(self) -> float:
        return -self.buffer.size if self.frees else self.buffer.size


def events_of(lives: Lives, length: int) -> list[list[Event]]:
    """For each operator. The weights' gradients are not freed."""
    events: list[list[Event]] = [[] for _ in range(length)]
    for buffer, (born, _) in lives.items():
        events[born].append(Event(born, False, buffer))
    for buffer, (born, died) in lives.items():
        if died < length and not buffer.is_gradient:
            last = max(born, died - 1)
            events[last].append(Event(last, True, buffer))
    return events
