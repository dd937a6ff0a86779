"""A cluster whose runs take no time: a function gives each one's step time, or its failure."""

import heapq
import itertools
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from orchestrator.cluster.local import local_planner
from orchestrator.config.composer import composer
from orchestrator.config.grid import build_grid
from orchestrator.core.reports import Analysis, Capture, MeasureReport, Peak
from orchestrator.core.study import Study
from orchestrator.core.task import Failure, Finished, Outcome, Placed
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.store import results_folder
from orchestrator.report.progress import showing_progress
from orchestrator.report.results import Results


class Replay:
    oversubscribed = False

    def __init__(
        self, step_time, *, slots=2, memory=lambda spec: 1000, planned=None, lacks_bf16=False
    ):
        self.machines = [{"memory_bytes": 10**12, "gpu": None, "cpu_lacks_bf16": lacks_bf16}]
        self.shapes = [(slots, 0)]
        self._step_time, self._slots, self._memory, self._planned = (
            step_time,
            slots,
            memory,
            planned,
        )
        self._now, self._waiting, self._running = 0.0, [], []
        self._order = itertools.count()
        # Each timed run's task, and how many runs it found running.
        self.history = []

    def monotonic(self):
        """Its own clock, on which a run lasts one step."""
        return self._now

    def start(self, task):
        self._waiting.append(task)

    def next_event(self):
        if self._waiting and len(self._running) < self._slots:
            task = self._waiting.pop(0)
            if task.kind == "measure":
                self.history.append((task, len(self._running)))
            seconds, outcome = self._run(task)
            heapq.heappush(self._running, (self._now + seconds, next(self._order), task, outcome))
            return Placed(task)
        self._now, _, task, outcome = heapq.heappop(self._running)
        return Finished(task, outcome)

    def _run(self, task):
        if task.kind == "plan":
            refused = Outcome(failure=Failure("error", "as the test asked"))
            return 0.0, self._planned(task) if self._planned else refused
        seconds = self._step_time(task.spec)
        if isinstance(seconds, str):
            return 0.0, Outcome(
                failure=Failure(seconds, "as the test asked"), sources={"f": "written"}
            )
        capture_s = 0.0 if task.spec.capture["name"] == "eager" else 10.0
        analysis = Analysis(
            samples=task.spec.batch_size * task.spec.accumulation,
            tokens=None,
            flops=None,
            memory={"peak_memory_bytes": self._memory(task.spec)},
            peak=Peak(flops=1.0, bandwidth=1.0, source="stated"),
            profile=None,
        )
        report = MeasureReport(
            step_times_s=[seconds],
            setup_s=0.0,
            input_wait_s=0.0,
            capture=Capture(name=task.spec.capture["name"], seconds=capture_s, cache=None),
            reported={"score": task.spec.labels.get("score", 0.0)},
            analysis=None if task.repeat else analysis,
            losses=[],
            metrics={},
            environment={},
            notes=[],
            pace=None,
            phases={},
        )
        return seconds, Outcome({0: report}, sources={"f": "written"})


@contextmanager
def real_traces():
    """For `Replay(planned=...)`. Each trace is made once, whatever the seed."""
    outcomes = {}

    def traced(task):
        name = replace(task, subject=replace(task.subject, seed=0)).name
        if name not in outcomes:
            planner.start(task)
            while not isinstance(event := planner.next_event(), Finished):
                pass
            outcomes[name] = event.outcome
        return outcomes[name]

    with local_planner([]) as planner:
        yield traced


def grid_of(*overrides, search=False):
    with composer() as source:
        return build_grid(source, ["verify=false", *overrides], search=search)


def run_campaign(cluster, strategy, study=None, folder=None):
    """`strategy(campaign)` on that cluster, with a real store."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        results_folder.writing(Path(folder or scratch)) as writer,
        showing_progress(quiet=True) as progress,
    ):
        strategy(campaign := Campaign(cluster, writer, progress, study or Study()))
        return Results(campaign.trials.values(), folder, campaign.study)
