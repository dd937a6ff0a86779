"""One configuration's result."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from orchestrator.core.task import Status

# Statuses that describe the configuration itself, so that running it again would not help.
FINDINGS = ("ok", "invalid", "oom", "mismatch")
# Rows from before `verification["failed"]` say it only in their reason.
_FAILED_IN_FORMAT_1 = "it draws random numbers"


@dataclass
class Trial:
    """docs/results.md describes every field."""

    id: str
    status: Status
    error: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)
    capture_used: str | None = None
    verified: bool | None = None
    verification: dict[str, Any] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    profile: dict[str, Any] = field(default_factory=dict)
    runs: list[dict[str, Any]] = field(default_factory=list)
    earlier_runs: list[dict[str, Any]] = field(default_factory=list)
    stage: Literal["cut", "full", "final"] = "full"
    position: int = 0
    environment: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    finished_at: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @property
    def is_in_doubt(self) -> bool:
        """Whether verification was tried, and came to no verdict."""
        return self.verified is None and bool(self.verification.get("reason"))

    @property
    def may_be_left_out(self) -> bool:
        return self.status == "unschedulable" and self.config.get("placement", {}).get("optional")

    @property
    def failed_comparison(self) -> bool:
        """It differs from the reference, though that proves no fault."""
        reason = self.verification.get("reason") or ""
        return bool(self.verification.get("failed")) or reason.startswith(_FAILED_IN_FORMAT_1)

    @property
    def reach(self) -> float | None:
        """Half the 95% interval of its step time, as a share of that time."""
        low, high = (self.metrics.get(f"step_time_{end}_s") for end in ("low", "high"))
        return (high / low) ** 0.5 - 1 if low and high else None

    def by_run(self, rate: float) -> list[float]:
        """What each run alone would have made of a rate that its step time gives."""
        return [rate * self.metrics["step_time_s"] / run["step_time_s"] for run in self.runs]
