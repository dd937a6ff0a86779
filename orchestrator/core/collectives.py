"""A rank's collectives in one step: calls, bytes and sent bytes, by kind."""

Collectives = dict[str, dict[str, int]]


def sent_share(kind: str, ranks: int) -> float:
    """Of a collective's buffer, what a ring makes each rank send."""
    others = (ranks - 1) / ranks
    return {"all_reduce": 2 * others, "broadcast": 1, "send": 1, "receive": 0}.get(kind, others)


def add_collective(to: Collectives, kind: str, size: float, ranks: int, calls: int = 1) -> None:
    """`size` is that of all the `calls` together."""
    totals = to.setdefault(kind, {"calls": 0, "bytes": 0, "sent_bytes": 0})
    totals["calls"] += calls
    totals["bytes"] += round(size)
    totals["sent_bytes"] += round(size * sent_share(kind, ranks))


def sent_bytes(collectives: Collectives) -> int:
    return sum(totals["sent_bytes"] for totals in collectives.values())


def busiest(by_rank: list[Collectives]) -> Collectives:
    return max(by_rank, key=sent_bytes)
