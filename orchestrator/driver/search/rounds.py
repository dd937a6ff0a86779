"""Measuring the leaders until it is sure which is best, and how fast it is.

In a round, the best trial and those whose place is still open each have one run, alone. Two trials
are compared within rounds, so that the machine's drift cancels.
"""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from orchestrator.core import stats, units
from orchestrator.core.results import NOT_SURE, Ranked
from orchestrator.core.script import has_a_real_run
from orchestrator.core.spec import USUAL_PRECISION
from orchestrator.core.stats import Estimate
from orchestrator.core.trial import Trial
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.scheduler import Script
from orchestrator.driver.trial import aggregate, timing
from orchestrator.driver.trial.aggregate import Evidence
from orchestrator.driver.trial.lifecycle import run_again

MOST_FINALISTS = 4
# A trial this close to the best is a finalist, however steady its runs were.
_CLOSE = 0.1
# The runs that a finalist gets, unless the user has set a time that does not allow them.
_FEWEST_RUNS = 3
# Fewer runs than this may agree by chance, so their interval has to be twice as narrow.
_FEWEST_TO_TRUST = 8
# A new leader may join in the rounds before this one, even if the budget is spent.
_LAST_ENTRY = 7
_MOST_ROUNDS = 200
# Looking after every round would find gaps where there are none, unless they have to be this many
# times their interval.
_CLEAR = 1.5
# A tie-break aims to rule out a rival that is this much better.
RESOLUTION = 0.03


def leaders(ranked: Ranked) -> list[Trial]:
    best, *others = ranked.contenders[:MOST_FINALISTS]
    top, tied = ranked.study.scores(best.metrics)[0], {trial.id for trial in ranked.ties}
    close = top - _CLOSE * abs(top)
    return [best] + [
        t for t in others if t.id in tied or ranked.study.scores(t.metrics)[0] >= close
    ]


@dataclass(frozen=True)
class Goal:
    """When to stop. The times are of `time.monotonic`."""

    precision: float
    # After this, only the runs that every finalist gets are made.
    budget_ends: float
    # After this, none is.
    deadline: float

    @classmethod
    def of(cls, campaign: Campaign, started: float, deadline: float | None) -> "Goal":
        measures, now = [spec.measure for spec in campaign.specs.values()], time.monotonic()
        precision = min((m.precision for m in measures if m.precision), default=USUAL_PRECISION)
        last = math.inf if deadline is None else deadline
        if budget := max(m.budget_seconds or 0.0 for m in measures):
            return cls(precision, now + budget, min(now + budget, last))
        if deadline is not None:
            return cls(precision, math.inf, deadline)
        # The finalists' first runs, and then as long again as the sweep has taken.
        ranked = campaign.ranked()
        finalists = {t.id: t for t in [*leaders(ranked), ranked.baseline] if t}
        a_round = sum(timing.seconds_of_a_run(campaign.specs[i], t) for i, t in finalists.items())
        return cls(precision, now + _FEWEST_RUNS * a_round + (now - started), math.inf)

    @property
    def ends(self) -> float:
        return min(self.budget_ends, self.deadline)


class Rounds:
    def __init__(
        self, campaign: Campaign, goal: Goal, also: Sequence[Trial], *, break_ties: bool
    ) -> None:
        """The speed-ups of `also` are wanted too."""
        self._break_ties = break_ties
        self._campaign, self._goal, self._also = campaign, goal, [trial.id for trial in also]
        self._name, self._started = uuid.uuid4().hex[:6], time.monotonic()
        self._fresh: dict[str, Evidence] = {}
        # The rows that are made of new runs.
        self._rows: dict[str, Trial] = {}
        self._latest_seconds: dict[str, float] = {}
        self._number = 0

    def run(self) -> Script[dict[str, Trial]]:
        """Returns the rows that have changed."""
        while (wanted := self._due()) and (due := self._affordable(wanted)):
            self._number += 1
            for id_ in sorted(due, key=self._position, reverse=self._number % 2 == 0):
                yield from self._run_once(id_)
            self._show_progress()
        # A deadline may have ended a finalist's first runs.
        for id_ in (id_ for id_, evidence in self._fresh.items() if len(evidence.timed) > 1):
            self._update(id_)
        best = self._ranked().best
        if wanted and best and (best.reach is None or best.reach > self._goal.precision):
            note = f"{NOT_SURE}{100 * self._goal.precision:g}%: {self._cause(best)}"
            self._rows[best.id] = aggregate.noted(aggregate.without_doubt(best), note)
        return self._rows

    def _run_once(self, id_: str) -> Script[None]:
        spec, began = self._campaign.specs[id_], time.monotonic()
        sources = self._campaign.trials[id_].sources
        evidence = self._fresh.setdefault(id_, Evidence(sources=sources))
        yield from run_again(spec, spec.measure.repeats + len(evidence.timed), evidence)
        evidence.rounds.append(f"{self._name}-{self._number}")
        self._latest_seconds[id_] = time.monotonic() - began
        if evidence.failure or not self._is_owed_runs(id_):
            self._update(id_)

    def _update(self, id_: str) -> None:
        spec, before = self._campaign.specs[id_], self._campaign.trials[id_]
        before = replace(before, config=before.config | {"measure": asdict(spec.measure)})
        self._rows[id_] = aggregate.remeasured(before, spec, self._fresh[id_])

    def _ranked(self) -> Ranked:
        return Ranked((self._campaign.trials | self._rows).values(), study=self._campaign.study)

    def _position(self, id_: str) -> int:
        return self._campaign.trials[id_].position

    def _runs(self, id_: str) -> int:
        return len(self._fresh[id_].timed) if id_ in self._fresh else 0

    def _is_owed_runs(self, id_: str) -> bool:
        return self._runs(id_) < max(_FEWEST_RUNS, self._campaign.specs[id_].measure.repeats)

    def _due(self) -> list[str]:
        """The next round's trials, the best first."""
        ranked = self._ranked()
        if (best := ranked.best) is None:
            return []
        rows = {trial.id: trial for trial in ranked if trial.runs and trial.stage != "cut"}
        due = [id_ for id_ in self._fresh if id_ in rows and self._is_owed_runs(id_)]
        due += [t.id for t in leaders(ranked)[1:] if self._may_be_best(t, ranked)]
        for trial in (rows[id_] for id_ in (best.id, *self._also) if id_ in rows):
            # One that was cut short has not been verified.
            base = rows.get((ranked.baseline or trial).id, trial)
            if base is not trial and not self._is_known(ranked.speedup(trial), trial, base):
                due += [trial.id, base.id]
        if not due and self._is_within(self._goal.precision, best.reach or 0.0, best):
            return []
        specs = self._campaign.specs
        # A script's real run has left checkpoints, from which another run might resume.
        return [id_ for id_ in dict.fromkeys([best.id, *due]) if not has_a_real_run(specs[id_])]

    def _may_be_best(self, trial: Trial, ranked: Ranked) -> bool:
        if self._is_owed_runs(trial.id):
            return True
        gap = ranked.against_best(trial)
        if gap.low and gap.high and (gap.low * gap.high) ** 0.5 * (1 + gap.reach) ** _CLEAR < 1:
            return False
        if self._break_ties and gap.high and gap.high > 1 + RESOLUTION:
            return True
        return not self._is_known(gap, trial, ranked.contenders[0])

    def _is_known(self, ratio: Estimate | None, *pair: Trial) -> bool:
        """As well as it would be from two figures that each have the precision."""
        reach = ratio.reach if ratio else 0.0
        return self._is_within(math.sqrt(2) * self._goal.precision, reach, *pair)

    def _is_within(self, precision: float, reach: float, *trials: Trial) -> bool:
        if any(self._is_owed_runs(trial.id) for trial in trials):
            return False
        are_few = min(self._runs(trial.id) for trial in trials) < _FEWEST_TO_TRUST
        return reach <= (precision / 2 if are_few else precision)

    def _affordable(self, due: list[str]) -> list[str]:
        """Those of them for which there is time."""

        def end(ids: list[str]) -> float:
            # One run gives no interval, and a finalist's first runs replace its earlier ones.
            runs = {id_: max(1, _FEWEST_RUNS - self._runs(id_)) for id_ in ids}
            return time.monotonic() + sum(n * self._expected_seconds(i) for i, n in runs.items())

        if self._number >= _MOST_ROUNDS:
            return []
        has_new_best = due[0] not in self._fresh and self._number < _LAST_ENTRY
        entered = [id_ for id_ in due if id_ in self._fresh]
        for count in range(len(due), 0, -1):
            admitted = list(dict.fromkeys(due[:count] + entered))
            if end(admitted) <= (self._goal.deadline if has_new_best else self._goal.ends):
                return admitted
        if end(entered) <= self._goal.ends:
            return entered
        owed = [id_ for id_ in entered if self._is_owed_runs(id_)]
        return owed if end(owed) <= self._goal.deadline else []

    def _expected_seconds(self, id_: str) -> float:
        if id_ in self._latest_seconds:
            return self._latest_seconds[id_]
        return timing.seconds_of_a_run(self._campaign.specs[id_], self._campaign.trials[id_])

    def _cause(self, best: Trial) -> str:
        times = [run["step_time_s"] for run in best.runs]
        if len(times) < 2:
            return "there was no time for a second run"
        low, high = units.seconds(min(times)), units.seconds(max(times))
        noise = f"its {len(times)} runs range from {low} to {high} a step"
        if best.stage == "final" and stats.drifts(times):
            noise += " as the machine's speed drifts"
        if self._number >= _MOST_ROUNDS:
            return f"{noise}, and no more are made; measure.min_seconds makes each run longer"
        if self._goal.deadline < self._goal.budget_ends:
            return f"{noise}, and tune.seconds left no time for more"
        spent = time.monotonic() - self._started
        a_round = max(spent / len(times), self._expected_seconds(best.id))
        needed = a_round * max(stats.runs_for(times, self._goal.precision), _FEWEST_TO_TRUST)
        enough = math.ceil(float(f"{max(needed, 2 * spent):.2g}"))
        return f"{noise}, and the time for more ran out; try measure.budget_seconds={enough}"

    def _show_progress(self) -> None:
        if (best := self._ranked().best) and best.id in self._rows and best.reach is not None:
            state = f"round {self._number}, the best is within ±{best.reach:.1%}"
            self._campaign.observer.measuring_on(state)
