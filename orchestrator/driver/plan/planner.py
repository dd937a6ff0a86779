"""Traces what some points need, and makes their rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.core import units
from orchestrator.core.options import settled_device
from orchestrator.core.spec import Point, Spec
from orchestrator.core.trial import Trial
from orchestrator.driver.plan.estimate import Target, estimate, obstacle
from orchestrator.driver.plan.traces import Traces, unsplit
from orchestrator.driver.scheduler import Script
from orchestrator.host.redaction import redact


@dataclass
class Planner:
    run: Callable[[Iterable[Script[None]]], Iterable[None]]
    say: Callable[[str], None]
    target: Target
    traces: Traces = field(default_factory=Traces)

    def settle(self, point: Point) -> Point:
        spec = point.spec
        device = settled_device(spec.device, has_gpus=self.target.has_gpus)
        spec = replace(spec, device=device.name, cpus_per_rank=spec.cpus_per_rank or 1)
        return replace(point, spec=spec)

    def fetching(self, specs: Iterable[Spec], *, scale: bool = False) -> list[Script[None]]:
        legal = [spec for spec in specs if not obstacle(spec)]
        wanted = [*legal, *(unsplit(spec) for spec in legal if spec.splits_activations)]
        return list(self.traces.fetching(wanted, scale=scale))

    def trace(self, specs: Iterable[Spec]) -> None:
        if scripts := self.fetching(specs):
            self.say(f"Tracing {units.several(len(scripts), 'form')} of the step")
            list(self.run(scripts))

    def rows(self, points: Sequence[Point]) -> list[Trial]:
        by_id = {point.spec.id: point for point in map(self.settle, points)}
        self.trace(point.spec for point in by_id.values())
        trials = (estimate(point, self.traces, self.target) for point in by_id.values())
        return [Trial(**redact(trial.to_dict())) for trial in trials]
