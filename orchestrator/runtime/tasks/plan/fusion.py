"""What a compiler makes of traced operators.

It fuses each run of memory-bound ones into a kernel, and in backward it computes their results
again where their inputs take less room.
"""

from dataclasses import replace
from itertools import groupby

from orchestrator.core.trace import MEMORY, Kernel
from orchestrator.runtime.tasks.plan.lives import Lives
from orchestrator.runtime.tasks.plan.tracer import Buffer, Op


def fuse(ops: list[Op]) -> tuple[list[Op], Lives]:
    working = _reading_what_is_kept([op for op in ops if op.writes or op.message])
    groups = []
    for (*_, can_fuse), run in groupby(working, lambda op: (op.call, op.is_backward, op.can_fuse)):
        together = list(run)
        groups += [together] if can_fuse else [[op] for op in together]
    last_read = {b: n for n, group in enumerate(groups) for op in group for b in op.reads}
    fused, lives = [], Lives()
    for number, group in enumerate(groups):
        op = _as_one(group, number, last_read) if group[0].can_fuse else group[0]
        fused.append(op)
        for buffer in op.writes:
            if buffer.born is not None and buffer not in lives:
                end = len(groups) if buffer.died is None else last_read.get(buffer, number) + 1
                lives[buffer] = number, max(end, number + 1)
    return fused, lives


def _reading_what_is_kept(ops: list[Op]) -> list[Op]:
    sources: dict[Buffer, set[Buffer]] = {}
    made_in: dict[Buffer, int] = {}
    for op in (op for op in ops if not op.is_backward):
        read = [sources.get(b, {b}) if made_in.get(b) == op.call else {b} for b in op.reads]
        for buffer in op.writes:
            made_in[buffer] = op.call
            sources[buffer] = set().union(*read) if op.can_fuse and not op.draws else {buffer}
    kept = {b for op in ops if op.is_backward and not op.can_fuse for b in op.reads}
    rewritten = []
    for op in ops:
        reads = dict(op.reads)
        for buffer in op.reads if op.is_backward and op.can_fuse else ():
            if buffer in kept or made_in.get(buffer) != op.call:
                continue
            further = [b for b in sources[buffer] - kept if b.born is not None]
            # An input usually serves several results, so a tie goes to it.
            if sum(b.size for b in further) <= buffer.size:
                del reads[buffer]
                reads |= {source: source.size for source in sources[buffer]}
            kept.update(reads)
        rewritten.append(replace(op, reads=reads))
    return rewritten


def _as_one(group: list[Op], number: int, last_read: dict[Buffer, int]) -> Op:
    reads: dict[Buffer, int] = {}
    writes: dict[Buffer, int] = {}
    for op in group:
        for buffer, size in op.reads.items():
            if buffer not in writes:
                reads[buffer] = max(size, reads.get(buffer, 0))
        writes |= op.writes
    writes = {
        buffer: size
        for buffer, size in writes.items()
        if buffer.died is None or last_read.get(buffer, number) > number
    }
    traffic = sum(reads.values()) + sum(writes.values())
    kernel = Kernel(MEMORY, "", 0, traffic) if any(op.kernel for op in group) else None
    return Op(group[0].call, group[0].is_backward, reads, writes, kernel)
