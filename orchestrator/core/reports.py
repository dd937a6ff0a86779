"""What a rank sends back, as JSON, for each kind of task."""

from typing import Any, TypedDict


class TimedReport(TypedDict):
    """Of a timed run, whatever its workload."""

    step_times_s: list[float]
    losses: list[float]
    # Rows of `METRICS`, and the workload's own numbers. A model gives both in its first run only.
    metrics: dict[str, Any]
    reported: dict[str, float]
    environment: dict[str, Any]
    notes: list[str]


class CommandReport(TimedReport):
    # Why this rank has no steps, which is an error if none has any.
    silence: str | None


class Capture(TypedDict):
    # The step's own name for its mode.
    name: str
    seconds: float
    cache: str | None


class Pace(TypedDict):
    busy: float
    stretches: list[dict[str, float]]


class Phase(TypedDict):
    seconds: float
    tokens: int


class Peak(TypedDict):
    flops: float
    bandwidth: float
    source: str


class Profile(TypedDict):
    operators: list[dict[str, Any]]
    launches_per_step: int
    # Compressed, in base 64. The driver saves it, and puts the file's name here.
    trace: str
    # Seconds by phase, for a few steps.
    steps: list[dict[str, float]]
    batch_s: float
    modules: dict[str, Any] | None


class Analysis(TypedDict):
    # "model", "executed" and "elementwise"; None if they could not be counted.
    flops: dict[str, int] | None
    memory: dict[str, Any]
    peak: Peak
    profile: Profile | None


class MeasureReport(TimedReport):
    """Of a model's timed run."""

    setup_s: float
    input_wait_s: float
    capture: Capture
    pace: Pace | None
    phases: dict[str, Phase]
    # In the first run only.
    analysis: Analysis | None


class VerifyReport(TypedDict):
    # By quantity: a number, or each tensor's sketch.
    steps: list[dict[str, Any]]
    # Whether the model has dropout, and whether it draws other random numbers.
    dropout: bool
    random: bool


class PlanReport(TypedDict):
    metrics: dict[str, Any]
    notes: list[str]


Report = TimedReport | VerifyReport | PlanReport
