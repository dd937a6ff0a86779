"""What a report says. Sweeps, plans and comparisons each fill one in, and every format shows it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrator.core.stats import Estimate
from orchestrator.report.charts import Chart
from orchestrator.report.scaling import Series
from orchestrator.report.table import Table


@dataclass
class Command:
    purpose: str
    text: str
    language: str = "sh"


@dataclass
class Effect:
    """How many times better the winner is than the same with one setting put back."""

    setting: str
    instead_of: str
    factor: Estimate
    measured: bool = True

    def __str__(self) -> str:
        how = "" if self.measured else " (estimated from the other trials)"
        reach = f" (95% interval {span(self.factor)})" if self.factor.low else ""
        gain = f"{self.factor.value:.2f}x"
        return f"{self.setting} gives {gain} against {self.instead_of}{how}{reach}."


@dataclass
class Document:
    title: str
    # The whole answer in one sentence.
    sentence: str
    table: Table
    # Whether it is "good", "unsure" or "bad", and a few words.
    badge: tuple[str, str] | None = None
    details: list[str] = field(default_factory=list)
    # What to know before acting on the answer.
    warnings: list[str] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Only the formats that show them pay for them.
    scaling: Callable[[], list[Series]] = list
    charts: Callable[[], list[Chart]] = list
    environment: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)


def span(estimate: Estimate) -> str:
    return f"{estimate.low:.2f}x to {estimate.high:.2f}x"
