"""Trials, ranked."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import overload

from orchestrator.core import stats, units
from orchestrator.core.spec import USUAL_PRECISION
from orchestrator.core.stats import Estimate
from orchestrator.core.study import Study
from orchestrator.core.trial import Trial

# Two processes that run the same code differ by this much, for good, through memory layout alone.
_TOO_SMALL_TO_MATTER = 0.01
_FEWEST_PAIRS = 3
# How the note of a best row begins if measuring ended before its interval was narrow enough.
NOT_SURE = "not within ±"


class Ranked(Sequence[Trial]):
    """Trials, best first: those that can win by the first objective, then the rest."""

    def __init__(
        self, trials: Iterable[Trial], output: Path | str | None = None, study: Study | None = None
    ) -> None:
        self.output, self.study = output, study or Study()
        trials = list(trials)
        self._scores = {
            t.id: self.study.scores(t.metrics) for t in trials if t.status == "ok" and t.runs
        }
        self._trials = sorted(trials, key=self._rank)

    @overload
    def __getitem__(self, index: int) -> Trial: ...
    @overload
    def __getitem__(self, index: slice) -> list[Trial]: ...
    def __getitem__(self, index: int | slice) -> Trial | list[Trial]:
        return self._trials[index]

    def __len__(self) -> int:
        return len(self._trials)

    def __repr__(self) -> str:
        succeeded = sum(trial.status == "ok" for trial in self)
        return f"<Results: {succeeded} of {len(self)} trials ok, in {self.output}>"

    @cached_property
    def contenders(self) -> list[Trial]:
        """The trials that were measured in full and meet the limits, and may be trusted."""
        able = [t for t in self if self._scores.get(t.id) and t.stage != "cut"]
        able = [trial for trial in able if not trial.failed_comparison]
        return [trial for trial in able if not trial.is_in_doubt] or able

    @property
    def best(self) -> Trial | None:
        return self.contenders[0] if self.contenders else None

    @cached_property
    def ties(self) -> list[Trial]:
        """The other trials that cannot be told apart from the best."""
        return [trial for trial in self.contenders[1:] if self._ties(trial)]

    @cached_property
    def front(self) -> list[Trial]:
        """With two objectives, the trials that no other beats in both."""
        front: list[Trial] = []
        for trial in self.contenders if len(self.study.objectives) > 1 else []:
            if not front or self._scores[trial.id][1] > self._scores[front[-1].id][1]:
                front.append(trial)
        return front

    @cached_property
    def baseline(self) -> Trial | None:
        """The measured trial that comes first in the grid."""
        measured = (trial for trial in self if trial.id in self._scores)
        return min(measured, key=lambda t: (t.position, t.finished_at or ""), default=None)

    def speedup(self, trial: Trial) -> Estimate | None:
        """Its samples a second over the baseline's, with a 95% interval."""
        base = self.baseline
        if base is None or trial.id not in self._scores:
            return None
        mine, theirs = (t.metrics.get("samples_per_s") for t in (trial, base))
        if not (mine and theirs):
            return None
        if trial is base:
            return Estimate(1.0)
        return _ratio(trial, mine, base, theirs)

    @property
    def why_unsure(self) -> str | None:
        """Why the best trial's step time is not known to the precision that was asked for."""
        if (best := self.best) is None or not self.study.goals[0].follows_step_time:
            return None
        for note in (note for note in best.notes if note.startswith(NOT_SURE)):
            return note.partition(": ")[2]
        precision = best.config.get("measure", {}).get("precision") or USUAL_PRECISION
        if best.reach is not None and best.reach <= precision:
            return None
        runs = units.several(len(best.runs), "run")
        return f"it had only {runs}; measure.precision={precision:g} asks for as many as it needs"

    @property
    def exit_status(self) -> int:
        statuses = {trial.status for trial in self if not trial.may_be_left_out}
        return 0 if "ok" in statuses and statuses <= {"ok", "invalid", "oom"} else 1

    def against_best(self, trial: Trial) -> Estimate:
        """How many times as good as the best a contender is, by an objective that is timed."""
        sign = self.study.goals[0].sign
        best = self.contenders[0]
        mine, theirs = (abs(self._scores[t.id][0]) ** sign for t in (trial, best))
        return _ratio(trial, mine, best, theirs)

    def _ties(self, trial: Trial) -> bool:
        if not self.study.goals[0].follows_step_time:
            return self._scores[trial.id][0] == self._scores[self.contenders[0].id][0]
        gap = self.against_best(trial)
        return gap.low is not None and (not gap.is_not_one or gap.value > 1 - _TOO_SMALL_TO_MATTER)

    def _rank(self, trial: Trial) -> tuple[tuple[bool, ...], list[float]]:
        scores = self._scores.get(trial.id)
        order = scores or [trial.metrics.get("samples_per_s") or 0.0]
        flaws = trial.failed_comparison, trial.stage == "cut", trial.is_in_doubt
        return (trial.status != "ok", not scores, *flaws), [-score for score in order]


def _ratio(trial: Trial, rate: float, other: Trial, other_rate: float) -> Estimate:
    """Of two rates. Its interval is from the rounds that both ran in, if there are enough."""
    mine, theirs = trial.by_run(rate), other.by_run(other_rate)
    by_round = {run.get("round"): value for run, value in zip(other.runs, theirs, strict=True)}
    pairs = [
        value / by_round[run["round"]]
        for run, value in zip(trial.runs, mine, strict=True)
        if "round" in run and run["round"] in by_round
    ]
    if len(pairs) < _FEWEST_PAIRS:
        return stats.ratio(mine, theirs)
    return stats.of_series(pairs).holding(rate / other_rate)
