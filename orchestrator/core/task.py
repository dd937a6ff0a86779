"""What the driver asks of a cluster, and what comes back."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

from orchestrator.core.settings import digest
from orchestrator.core.spec import Spec

Status = Literal["ok", "invalid", "oom", "mismatch", "timeout", "unschedulable", "lost", "error"]


@dataclass(frozen=True)
class Check:
    """How one side of a verification runs, beyond its spec."""

    # Which dropout is on. Attention and recurrent kernels draw their own masks on a GPU.
    dropout: Literal["all", "outside kernels", "none"] = "all"
    # The step whose modules' inputs and outputs are wanted too.
    traced_step: int | None = None

    # For the trial: to draw random numbers as eager fp32 does, and to send its inputs back.
    draws_as_reference: bool = False
    sends_batches: bool = False
    sends_weights: bool = False

    # For the reference, which stands for so many replicas and draws as so many stages would.
    replicas: int = 1
    stages: int = 1
    # The reference stands in on a CPU for a trial on a GPU.
    on_another_device: bool = False
    # Whether each replica keeps its buffers, where DDP would hand it the first one's.
    own_buffers: bool = False
    # The parameters that forward changes, of which each replica needs a copy.
    moving: tuple[str, ...] = ()
    # Pickled, in place of the workload's: the first weights, and each replica's batches.
    weights: str | None = None
    batches: tuple[str, ...] = ()
    # A precision by whose rounding error the weights are jittered, and a seed for that.
    jitter: tuple[str, int] | None = None


@dataclass(frozen=True)
class Tracing:
    """What a plan is to find out."""

    batch_sizes: tuple[int, ...] = ()
    # Where a pipeline could cut the model, which takes one more pass.
    finds_cuts: bool = False


@dataclass(frozen=True)
class Task:
    """One run: a gang of fresh processes.

    `measure` times steps, and analyses the model as well when `repeat` is 0. `probe` takes the
    steps that verification compares, and `reference` takes them in eager fp32. `curve` takes the
    timed steps in eager fp32, and `masks` lists a trial's dropout masks. `plan` is one process
    that traces a step on hollow tensors. `rates` measures the device itself, for `doctor`.
    """

    kind: Literal["measure", "probe", "reference", "curve", "masks", "plan", "rates"]
    spec: Spec
    repeat: int = 0
    check: Check = Check()
    # What a plan is about, if `spec` only says where to make it.
    subject: Spec | None = None
    # What went wrong after an earlier run's timing. This one then takes no eager pass.
    analysis_failed: str | None = None
    tracing: Tracing = Tracing()

    @cached_property
    def name(self) -> str:
        variant = self.repeat if self.check == Check() else digest(asdict(self.check))[:8]
        variant = digest(asdict(self.tracing))[:8] if self.kind == "plan" else variant
        variant = "lean" if self.analysis_failed else variant
        return f"{(self.subject or self.spec).id}-{self.kind}-{variant}"


@dataclass(frozen=True)
class Failure:
    status: Status
    message: str
    rank: int | None = None
    # A collective broke because another rank failed first.
    secondary: bool = False
    # A node died or ran out of memory, which may not be this trial's doing.
    retry: bool = False
    # The steps ran, and counting or profiling them failed.
    in_analysis: bool = False


@dataclass
class Outcome:
    """`reports` are by rank, of the task's type in reports.py, and whole without a failure."""

    reports: dict[int, Any] = field(default_factory=dict)
    failure: Failure | None = None
    logs: dict[int, str] = field(default_factory=dict)
    machines: list[dict[str, Any]] = field(default_factory=list)
    shared_cores: bool = False
    retries: int = 0
    # The trials that ran on the same nodes meanwhile.
    neighbours: list[str] = field(default_factory=list)
    # The user's files that the ranks imported, each with a hash of its content.
    sources: dict[str, str] = field(default_factory=dict)

    @property
    def by_rank(self) -> list[Any]:
        return [self.reports[rank] for rank in sorted(self.reports)]


@dataclass(frozen=True)
class Launch:
    """Everything that one rank's process is started with."""

    task: Task
    folder: str
    import_paths: list[str]
    env: dict[str, str]
    cores: list[int]
    # A folder that the run's ranks on this node share, and that is removed after it.
    scratch: str | None = None


@dataclass(frozen=True)
class Placed:
    task: Task


@dataclass(frozen=True)
class Waiting:
    task: Task
    reason: str
    # An autoscaler has been asked, so it is worth asking it for the next tasks too.
    may_grow: bool = False


@dataclass(frozen=True)
class Finished:
    task: Task
    outcome: Outcome


class Cluster(Protocol):
    """Where tasks run. Each started task is answered by one `Finished`."""

    machines: list[dict[str, Any]]
    # The CPUs and GPUs of each node that was there at the start.
    shapes: list[tuple[float, float]]
    # An autoscaler may add nodes, so `shapes` is no limit.
    grows: bool
    # More CPUs are handed out than there are cores.
    oversubscribed: bool

    def start(self, task: Task) -> None: ...

    def next_event(self) -> Placed | Waiting | Finished: ...
