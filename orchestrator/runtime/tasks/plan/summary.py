"""From a step's operators to each block's work and memory, with and without checkpointing."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.core.trace import (
    FULLY,
    PLAIN,
    SELECTIVELY,
    Footprint,
    Passes,
    Requests,
    Unit,
    Work,
)
from orchestrator.runtime.tasks.plan.fusion import fuse
from orchestrator.runtime.tasks.plan.lives import Event, Levels, Lives, events_of, lives_of
from orchestrator.runtime.tasks.plan.tracer import Buffer, Op


def units_of(ops: list[Op], calls: int, first_block: int) -> list[Unit]:
    """One for each call. What is made before `first_block` crosses no cut: each stage makes it."""
    eager, fused = Timeline(ops, lives_of(ops)), Timeline(*fuse(ops))
    return [
        Unit(
            eager=eager.passes(call),
            fused=fused.passes(call),
            forward_flops=sum(op.flops for op in eager.forward(call)),
            recomputed_flops={
                keeps: sum(op.flops for op in eager.recomputed(call, keeps))
                for keeps in (PLAIN, SELECTIVELY, FULLY)
            },
            crossing=[buffer.size for buffer in eager.crossing(call, first_block)],
            casts=sum(buffer.size for buffer in eager.made_in(call) if buffer.is_cast_weight),
        )
        for call in range(calls)
    ]


def work_of(ops: Iterable[Op]) -> Work:
    work = Work(kernels=[], messages=[], views=0)
    for op in ops:
        if op.kernel:
            work["kernels"].append(op.kernel)
        elif op.message:
            work["messages"].append(op.message)
        else:
            work["views"] += 1
    return work


class _Checkpointed(NamedTuple):
    """A block's buffers."""

    made_again: set[Buffer]
    # Those that it keeps no longer for backward, and those that it keeps only now.
    dropped: list[Buffer]
    extra: list[Buffer]


class Timeline:
    def __init__(self, ops: list[Op], lives: Lives) -> None:
        self._ops, self._lives = ops, lives
        self._spans: dict[tuple[int, bool], range] = defaultdict(lambda: range(0))
        self._made: dict[int, list[Buffer]] = defaultdict(list)
        # The last call that reads each in forward, and all that each call reads in backward.
        self._last_reader: dict[Buffer, int] = {}
        self._saved: dict[int, set[Buffer]] = defaultdict(set)
        for index, op in enumerate(ops):
            key = op.call, op.is_backward
            self._spans[key] = range(
                self._spans[key].start if key in self._spans else index, index + 1
            )
            if op.is_backward:
                self._saved[op.call].update(op.reads)
            else:
                self._last_reader.update(dict.fromkeys(op.reads, op.call))
        for buffer, (born, _) in lives.items():
            if not ops[born].is_backward:
                self._made[ops[born].call].append(buffer)
        self._at = events_of(lives, len(ops))
        self._turn = next((n for n, op in enumerate(ops) if op.is_backward), len(ops))
        self._carried = [
            (ops[born].call, self._last_reader[buffer], buffer)
            for buffer, (born, _) in lives.items()
            if self._last_reader.get(buffer, -1) > ops[born].call and not buffer.is_cast_weight
        ]
        passing = {b: (born, born + 1) for b, (born, _) in lives.items() if b.is_gradient}
        self._first, self._later = Levels(lives, len(ops)), Levels(lives | passing, len(ops))

    def forward(self, call: int) -> list[Op]:
        return [self._ops[index] for index in self._spans[call, False]]

    def made_in(self, call: int) -> list[Buffer]:
        return self._made[call]

    def crossing(self, call: int, since: int) -> list[Buffer]:
        return [buffer for made, read, buffer in self._carried if since <= made < call <= read]

    def recomputed(self, call: int, keeps: str) -> list[Op]:
        """Torch stops a block's second run once it has all that backward reads."""
        ops = self.forward(call) if keeps != PLAIN else []
        while ops and self._saved[call].isdisjoint(ops[-1].writes):
            ops.pop()
        return [op for op in ops if keeps == FULLY or not op.is_costly]

    def passes(self, call: int) -> Passes:
        ways = (PLAIN, SELECTIVELY, FULLY)
        return Passes(
            forward=work_of(self.forward(call)),
            backward=work_of(self._ops[index] for index in self._spans[call, True]),
            recomputed={keeps: work_of(self.recomputed(call, keeps)) for keeps in ways},
            memory={keeps: self._footprint(call, keeps) for keeps in ways},
            requests={keeps: self._requests(call, keeps) for keeps in ways},
        )

    def _footprint(self, call: int, keeps: str) -> Footprint:
        forward, backward = self._spans[call, False], self._spans[call, True]
        kept, forward_peak = self._later.change(forward), self._later.peak(forward)
        released = -self._later.change(backward)
        peaks = [levels.peak(backward) for levels in (self._later, self._first)]
        if keeps == PLAIN or not backward:
            return Footprint(kept, forward_peak, released, *peaks)
        change = self._checkpointed(call, keeps)
        extra, dropped = (sum(b.size for b in each) for each in (change.extra, change.dropped))
        # The second run has the first one's temporaries.
        second_run = dropped + max(0, forward_peak - kept)
        return Footprint(
            kept - dropped + extra,
            forward_peak - dropped // 2 + extra,
            released - dropped + extra,
            *(max(second_run, dropped + peak) for peak in peaks),
        )

    def _checkpointed(self, call: int, keeps: str) -> _Checkpointed:
        costly = {b for op in self.forward(call) if op.is_costly for b in op.writes}
        own = [b for b in self._made[call] if self._last_reader.get(b, call) == call]
        held = [buffer for buffer in own if buffer in costly and keeps == SELECTIVELY]
        inputs = [b for _, read, b in self._carried if read == call]
        again = set(own) - set(held)
        return _Checkpointed(
            again,
            dropped=[b for b in own if b in again and self._lives[b][1] > self._turn],
            extra=[b for b in held + inputs if self._lives[b][1] <= self._turn],
        )

    def _requests(self, call: int, keeps: str) -> Requests:
        forward, backward = (self._events(self._spans[call, way]) for way in (False, True))
        if keeps != PLAIN and backward:
            again, dropped, extra = self._checkpointed(call, keeps)
            second_run = [event for event in forward if event.buffer in again]
            backward = second_run + backward + [Event(0, True, buffer) for buffer in extra]
            used = {b: n for n in self._spans[call, False] for b in self._ops[n].reads}
            forward = [event for event in forward if not (event.frees and event.buffer in extra)]
            forward += [Event(used.get(b, self._lives[b][0]), True, b) for b in dropped]
            forward.sort(key=lambda event: event[:2])
        return Requests(
            [event.size for event in forward],
            [event.size for event in backward],
            [place for place, event in enumerate(backward) if event.buffer.is_gradient],
        )

    def _events(self, span: range) -> list[Event]:
        return [event for index in span for event in self._at[index]]
