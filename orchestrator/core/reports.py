"""What a rank sends back, as JSON, for each kind of task."""

from typing import Any, NotRequired, TypedDict

from orchestrator.core.trace import Trace, Work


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
    # In a step of this rank's replica.
    samples: float
    tokens: float | None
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


class ScriptReport(MeasureReport):
    # The median time from one step to the next, which is no part of either.
    between_steps_s: float
    # What a Hydra job that ran to its end has returned.
    returned: NotRequired[Any]


# A few numbers for each tensor, by name. Two sketches are about as far apart as their tensors.
Sketches = dict[str, list[float]]


class State(TypedDict):
    """How far one replica's tensors have moved since the start, of those that have."""

    buffer: Sketches
    frozen: Sketches


class CheckedStep(TypedDict, total=False):
    # A digest of each micro-batch, by its place in the global batch.
    batches: dict[str, str]
    loss: float
    output: Sketches
    gradient: Sketches
    # What the optimizer made of the prescribed gradients: their norm, if it clips them; the change
    # of each weight; and the relative change of the weights' squared norm.
    norm: float
    update: Sketches
    decay: float
    # The weights that are not their fp32 masters, rounded.
    stale: list[str]
    # By replica.
    state: dict[str, State]


class VerifyReport(TypedDict):
    steps: list[CheckedStep]
    replica: int
    stage: int
    # The size of one rounding error of each weight and buffer.
    roundings: dict[str, float]
    # False for an optimizer that evaluates the loss itself, which gets the real gradients.
    prescribed: bool
    # Whether a step draws random numbers, and whether any were drawn otherwise than when timed.
    random: bool
    redrawn: bool
    # The parameters that forward changes, and the tensors that see only part of the batch.
    moving: list[str]
    partial: list[str]
    # Whether one rank would make the very same batches, as far as this one can tell.
    has_plain_data: bool
    # A digest of the model as it was built.
    first_weights: str
    # If they were asked for: that model's tensors and this replica's batches, pickled; and each
    # module's input and output.
    weights: str | None
    batches: str
    trace: list[tuple[str, str, list[int], list[float]]]


class CurveReport(TypedDict):
    # Of as many of the timed run's steps as can be compared.
    losses: list[float]


class Mask(TypedDict):
    step: int
    # Digests of the generators' state before the draw, and of what it was applied to.
    state: str
    input: str
    recomputed: bool
    line: str


class MasksReport(TypedDict):
    replica: int
    masks: list[Mask]


class PlanReport(TypedDict):
    # One for each batch size that was asked for, or else its `failure`.
    traces: list[Trace | dict[str, Any]]


class TimedWork(TypedDict):
    work: Work
    seconds: float


class RatesReport(TypedDict, total=False):
    """A rank that is alone gives all but the last."""

    device: str
    memory: int
    multiprocessors: int
    # Peaks: by precision, and of the memory.
    flops: dict[str, float]
    bandwidth: float
    # That of the kernels.
    precision: str
    kernels: list[TimedWork]
    # Bytes, and their seconds.
    all_reduce: list[tuple[int, float]]


Report = TimedReport | VerifyReport | CurveReport | MasksReport | PlanReport | RatesReport
