"""What must hold of dropout masks that cannot be those of the reference."""

from collections.abc import Iterator
from itertools import chain

from orchestrator.core.reports import Mask, MasksReport


def fault_in_masks(by_rank: list[MasksReport]) -> str | None:
    faults = chain(*map(_recomputed_otherwise, by_rank), _repeated(by_rank), _diverging(by_rank))
    return next(faults, None)


def _recomputed_otherwise(report: MasksReport) -> Iterator[str]:
    forward = {(mask["step"], mask["state"]) for mask in _forward(report)}
    for mask in report["masks"]:
        if (mask["step"], mask["state"]) not in forward:
            yield f"{_place(mask)} is recomputed with another mask than forward had"


def _repeated(by_rank: list[MasksReport]) -> Iterator[str]:
    first_uses: dict[str, tuple[int, Mask]] = {}
    for rank, report in enumerate(by_rank):
        for mask in _forward(report):
            other, first = first_uses.setdefault(mask["state"], (rank, mask))
            if first["step"] != mask["step"]:
                yield f"{_place(mask)} repeats a mask of step {first['step']}"
            elif by_rank[other]["replica"] != report["replica"] or first["input"] != mask["input"]:
                yield f"{_place(mask)} on rank {rank} repeats a mask of rank {other}"


def _diverging(by_rank: list[MasksReport]) -> Iterator[str]:
    """An activation that several ranks of a replica hold needs the same mask on all."""
    first_uses: dict[tuple[int, int, str, str], tuple[int, str]] = {}
    for rank, report in enumerate(by_rank):
        # An activation may be dropped from more than once, so only its last mask counts.
        last = {(report["replica"], m["step"], m["line"], m["input"]): m for m in _forward(report)}
        for key, mask in last.items():
            other, state = first_uses.setdefault(key, (rank, mask["state"]))
            if state != mask["state"]:
                yield f"{_place(mask)} gives one activation two masks, on ranks {other} and {rank}"


def _forward(report: MasksReport) -> list[Mask]:
    return [mask for mask in report["masks"] if not mask["recomputed"]]


def _place(mask: Mask) -> str:
    return f"step {mask['step']}: the dropout" + (mask["line"] and f" at {mask['line']}")
