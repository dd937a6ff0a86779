"""What the driver asks of a cluster, and what comes back."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from orchestrator.core.spec import Spec

Status = Literal["ok", "invalid", "oom", "mismatch", "timeout", "unschedulable", "lost", "error"]


@dataclass(frozen=True)
class Task:
    """One run: a gang of fresh processes.

    `measure` times steps, and analyses the model as well when `repeat` is 0. The other kinds take
    the steps that verification compares: `probe` in the trial's own mode, `reference` in
    eager fp32, and `noise` in eager fp32 from weights jittered by a rounding error of `jitter`.
    `plan` is one process that runs a step on fake tensors.
    """

    kind: Literal["measure", "probe", "reference", "noise", "plan"]
    spec: Spec
    repeat: int = 0
    # Turn dropout off, and draw other random numbers as eager does.
    derandomize: bool = False
    jitter: str | None = None
    # What a plan is about, if `spec` only says where to make it.
    subject: Spec | None = None

    @property
    def name(self) -> str:
        return f"{(self.subject or self.spec).id}-{self.kind}-{self.jitter or self.repeat}"


@dataclass(frozen=True)
class Failure:
    status: Status
    message: str
    rank: int | None = None
    # A collective broke because another rank failed first.
    secondary: bool = False
    # A node or an agent died, which says nothing about the trial.
    retry: bool = False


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


@dataclass(frozen=True)
class Placed:
    task: Task


@dataclass(frozen=True)
class Waiting:
    task: Task
    reason: str


@dataclass(frozen=True)
class Finished:
    task: Task
    outcome: Outcome


class Cluster(Protocol):
    """Where tasks run. Each started task is answered by one `Finished`."""

    machines: list[dict[str, Any]]
    # The CPUs and GPUs of each kind of node that is there, or that an autoscaler may add.
    shapes: list[tuple[float, float]]
    # More CPUs are handed out than there are cores.
    oversubscribed: bool

    def start(self, task: Task) -> None: ...

    def next_event(self) -> Placed | Waiting | Finished: ...
