"""What a verification has found."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.task import Failure


@dataclass
class Verdict:
    verified: bool | None
    reason: str | None = None
    # The largest relative error of each quantity.
    errors: dict[str, float] = field(default_factory=dict)
    # Further keys of a row's `verification`, and notes for the row.
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class NoVerdict(Exception):
    def __init__(self, who: str, failure: Failure) -> None:
        super().__init__(f"{who} ended as {failure.status}: {failure.message.splitlines()[0]}")
        self.status = failure.status
