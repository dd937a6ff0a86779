"""The best of many noisy measurements is partly the luckiest, so it is measured again."""

import math
from collections.abc import Sequence

from orchestrator.core import units
from orchestrator.core.results import Ranked
from orchestrator.core.script import has_a_real_run
from orchestrator.core.trial import Trial
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.trial.lifecycle import eager_twin, measure_again

_MOST_FINALISTS = 4
_MOST_ROUNDS = 3
# A trial this close to the best is a finalist, however steady its runs were.
_CLOSE = 0.1
# A tie-break aims to rule out a rival that is this much better, in at most so many times the runs.
_RESOLUTION, _LONGEST_TIE_BREAK = 0.03, 5


def remeasure_leaders(
    campaign: Campaign, also: Sequence[Trial] = (), *, break_ties: bool = False
) -> None:
    for _ in range(_MOST_ROUNDS):
        ranked = campaign.ranked()
        if len(ranked.contenders) < 2 or not campaign.study.goals[0].follows_step_time:
            return
        due = {
            trial.id: trial
            for trial in [*_leaders(ranked), ranked.baseline, *also]
            if trial and campaign.trials[trial.id].stage == "full" and len(trial.runs) > 1
        }
        # A script's real run has left checkpoints, from which another run might resume.
        due = {id_: t for id_, t in due.items() if not has_a_real_run(campaign.specs[id_])}
        if not due:
            return
        campaign.observer.say(f"Measuring {units.several(len(due), 'finalist')} again, alone")
        finalists = [(campaign.specs[id_], trial) for id_, trial in due.items()]
        factors = _tie_break(ranked) if break_ties else {}
        runs = {t.id: spec.measure.repeats * factors.get(t.id, 1) for spec, t in finalists}
        (again,) = campaign.run([measure_again(finalists, runs)])
        campaign.trials |= {trial.id: trial for trial in again}
        _record_again(campaign, due)
        also = ()


def _leaders(ranked: Ranked) -> list[Trial]:
    best, *others = ranked.contenders[:_MOST_FINALISTS]
    top, tied = ranked.study.scores(best.metrics)[0], {trial.id for trial in ranked.ties}
    close = top - _CLOSE * abs(top)
    return [best] + [
        t for t in others if t.id in tied or ranked.study.scores(t.metrics)[0] >= close
    ]


def _tie_break(ranked: Ranked) -> dict[str, int]:
    """How many times their runs the tied trials get.

    It is fixed beforehand, since running until a gap shows would find gaps where there are none.
    """
    doubt = max(((ranked.against_best(trial).high or 1) - 1 for trial in ranked.ties), default=0)
    factor = min(math.ceil((doubt / _RESOLUTION) ** 2), _LONGEST_TIE_BREAK)
    tied = [*ranked.contenders[:1], *ranked.ties] if doubt > _RESOLUTION else []
    return {trial.id: factor for trial in tied}


def _record_again(campaign: Campaign, finalists: dict[str, Trial]) -> None:
    """Also the rows whose payback is reckoned against one of them."""
    for id_, spec in campaign.specs.items():
        twin, trial = eager_twin(spec), campaign.trials[id_]
        if id_ in finalists or (trial.runs and twin and twin.id in finalists):
            campaign.record(spec, trial, announce=False)
