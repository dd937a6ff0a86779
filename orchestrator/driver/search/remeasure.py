"""The best of many noisy measurements is partly the luckiest, so it is measured again."""

import math
import time
from collections.abc import Sequence

from orchestrator.core import units
from orchestrator.core.results import Ranked
from orchestrator.core.script import has_a_real_run
from orchestrator.core.spec import USUAL_PRECISION
from orchestrator.core.trial import Trial
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.search.rounds import RESOLUTION, Goal, Rounds, leaders
from orchestrator.driver.trial import timing
from orchestrator.driver.trial.lifecycle import eager_twin, measure_again

_MOST_FINALS = 3
# With a fixed count of runs, a tie-break takes at most so many times that.
_LONGEST_TIE_BREAK = 5


def remeasure_leaders(
    campaign: Campaign,
    also: Sequence[Trial] = (),
    *,
    break_ties: bool = False,
    started: float | None = None,
    deadline: float | None = None,
) -> None:
    """The times are of `time.monotonic`. No run is begun that is expected to pass `deadline`."""
    if not campaign.study.goals[0].follows_step_time:
        return
    ranked = campaign.ranked()
    if not all(campaign.specs[trial.id].measure.is_adaptive for trial in ranked.contenders):
        _repeat(campaign, also, break_ties, math.inf if deadline is None else deadline)
    elif _is_open(campaign, ranked):
        goal = Goal.of(campaign, time.monotonic() if started is None else started, deadline)
        campaign.observer.say(f"Measuring the leaders again, alone, to ±{100 * goal.precision:g}%")
        campaign.observer.ends_by(goal.ends)
        (rows,) = campaign.run([Rounds(campaign, goal, also, break_ties=break_ties).run()])
        campaign.trials |= rows
        _record_again(campaign, rows)


def _is_open(campaign: Campaign, ranked: Ranked) -> bool:
    """A command that has finished runs nothing when it is given again."""
    if (best := ranked.best) is None or has_a_real_run(spec := campaign.specs[best.id]):
        return False
    asked, before = spec.measure, best.config["measure"]
    is_new = any(getattr(asked, key) != before.get(key) for key in ("precision", "budget_seconds"))
    is_wide = best.reach is None or best.reach > (asked.precision or USUAL_PRECISION)
    if asked.asks_for_precision and (best.stage == "full" or (is_new and is_wide)):
        return True
    if len(ranked.contenders) < 2:
        return False
    close = [*leaders(ranked), *filter(None, [ranked.baseline])]
    return best.stage == "full" or any(t is not campaign.stored.get(t.id) for t in close)


def _repeat(campaign: Campaign, also: Sequence[Trial], break_ties: bool, deadline: float) -> None:
    """Each finalist gets `measure.repeats` new runs."""
    for _ in range(_MOST_FINALS):
        ranked = campaign.ranked()
        if len(ranked.contenders) < 2:
            return
        due = {
            trial.id: trial
            for trial in [*leaders(ranked), ranked.baseline, *also]
            if trial and campaign.trials[trial.id].stage == "full" and len(trial.runs) > 1
        }
        # A script's real run has left checkpoints, from which another run might resume.
        due = {id_: t for id_, t in due.items() if not has_a_real_run(campaign.specs[id_])}
        if not due:
            return
        finalists = [(campaign.specs[id_], trial) for id_, trial in due.items()]
        factors = _tie_break(ranked) if break_ties else {}
        runs = {t.id: spec.measure.repeats * factors.get(t.id, 1) for spec, t in finalists}
        seconds = sum(runs[t.id] * timing.seconds_of_a_run(spec, t) for spec, t in finalists)
        if time.monotonic() + seconds > deadline:
            campaign.observer.say("There is no time left to measure the finalists again")
            return
        campaign.observer.say(f"Measuring {units.several(len(due), 'finalist')} again, alone")
        campaign.observer.ends_by(time.monotonic() + seconds)
        (again,) = campaign.run([measure_again(finalists, runs)])
        campaign.trials |= {trial.id: trial for trial in again}
        _record_again(campaign, due)
        also = ()


def _tie_break(ranked: Ranked) -> dict[str, int]:
    """How many times their runs the tied trials get.

    It is fixed beforehand, since running until a gap shows would find gaps where there are none.
    """
    doubt = max(((ranked.against_best(trial).high or 1) - 1 for trial in ranked.ties), default=0)
    factor = min(math.ceil((doubt / RESOLUTION) ** 2), _LONGEST_TIE_BREAK)
    tied = [*ranked.contenders[:1], *ranked.ties] if doubt > RESOLUTION else []
    return {trial.id: factor for trial in tied}


def _record_again(campaign: Campaign, finalists: dict[str, Trial]) -> None:
    """Also the rows whose payback is reckoned against one of them."""
    for id_, spec in campaign.specs.items():
        twin, trial = eager_twin(spec), campaign.trials[id_]
        if id_ in finalists or (trial.runs and twin and twin.id in finalists):
            campaign.record(spec, trial, announce=False)
