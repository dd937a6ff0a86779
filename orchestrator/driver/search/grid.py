"""A sweep: every point of a grid that is not already stored."""

import time
from collections.abc import Sequence
from statistics import median

from orchestrator.core.spec import Point, Spec
from orchestrator.core.task import Task
from orchestrator.core.trial import Trial
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.scheduler import Request, Script
from orchestrator.driver.search.remeasure import remeasure_leaders
from orchestrator.driver.trial import aggregate, timing
from orchestrator.driver.trial.lifecycle import eager_twin, run_trial

# Trials whose repeats take turns. Stopping a sweep loses the runs of at most about this many.
_COHORT = 8


def run_sweep(points: Sequence[Point], campaign: Campaign) -> None:
    started = time.monotonic()
    by_id = {point.spec.id: point for point in map(campaign.settle, points)}
    to_run = {id_: point for id_, point in by_id.items() if not campaign.resume(point.spec)}
    campaign.observer.begin(list(by_id.values()), len(by_id) - len(to_run))
    twins = {twin.id for point in to_run.values() if (twin := eager_twin(point.spec))}

    def script(point: Point) -> Script[None]:
        trial = yield from run_trial(point, shared=point.spec.id in twins)
        twin = eager_twin(point.spec)
        if twin and trial.status == "ok":
            if (eager := campaign.trials.get(twin.id)) is None:
                # All its runs if the sweep makes them anyway; else one is enough.
                repeats = twin.measure.repeats if twin.id in to_run else 1
                trial = yield from _with_payback(trial, twin, repeats)
            elif not eager.runs:
                trial = aggregate.without_payback(trial, eager.status)
        campaign.record(point.spec, trial)

    campaign.run(map(script, to_run.values()), _COHORT)
    remeasure_leaders(campaign, started=started)


def _with_payback(trial: Trial, twin: Spec, repeats: int) -> Script[Trial]:
    times = []
    for repeat in range(repeats):
        outcome = yield Request(Task("measure", twin, repeat), keep=True)
        if outcome.failure:
            return aggregate.without_payback(trial, outcome.failure.status)
        times.append(timing.run_of(twin, outcome)["step_time_s"])
    return aggregate.with_payback(trial, median(times))
