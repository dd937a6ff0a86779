"""From a step's operators to each block's work and memory, with and without checkpointing."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

from orchestrator.core.trace import FULLY, PLAIN, SELECTIVELY, Footprint, Passes, Unit, Work
from orchestrator.runtime.tasks.plan.fusion import Lives, fuse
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
        )

    def _footprint(self, call: int, keeps: str) -> Footprint:
        forward, backward = self._spans[call, False], self._spans[call, True]
        kept, forward_peak = self._later.change(forward), self._later.peak(forward)
        released = -self._later.change(backward)
        peaks = [levels.peak(backward) for levels in (self._later, self._first)]
        if keeps == PLAIN or not backward:
            return Footprint(kept, forward_peak, released, *peaks)
        costly = {b for op in self.forward(call) if op.is_costly for b in op.writes}
        own = [b for b in self._made[call] if self._last_reader.get(b, call) == call]
        held = {buffer for buffer in own if buffer in costly and keeps == SELECTIVELY}
        saved = {buffer for buffer in own if self._lives[buffer][1] > self._turn}
        inputs = {b for _, read, b in self._carried if read == call}
        extra = sum(b.size for b in held | inputs if self._lives[b][1] <= self._turn)
        dropped = sum(buffer.size for buffer in saved - held)
        # The second run has the first one's temporaries.
        second_run = dropped + max(0, forward_peak - kept)
        return Footprint(
            kept - dropped + extra,
            forward_peak - dropped // 2 + extra,
            released - dropped + extra,
            *(max(second_run, dropped + peak) for peak in peaks),
        )
