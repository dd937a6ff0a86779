"""Which configuration to try next, through Optuna's ask and tell.

Optuna's own Gaussian-process sampler needs torch, which the driver never imports, and its TPE
does not see that settings' effects multiply. So the sampler is ours.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from orchestrator.core.space import Place, Settings
from orchestrator.driver.search.tune.surrogate import Surrogate

_MOST_CANDIDATES = 4096
_FEWEST_FOR_A_MODEL = 4


class Proposer:
    """Scores are larger when better. A place that cannot win is told none."""

    def __init__(
        self,
        dimensions: list[list[Settings]],
        objectives: int,
        seed: int,
        admit: Callable[[Place], bool] = lambda place: True,
    ) -> None:
        self._sampler = _Sampler(dimensions, seed, admit)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(
            directions=["maximize"] * objectives, sampler=self._sampler
        )
        optuna.logging.set_verbosity(verbosity)
        self._asked: dict[Place, optuna.Trial] = {}

    def ask(self, wanted: Place | None = None) -> Place | None:
        """`wanted`, or the most promising place. None if none is left that `admit` takes."""
        self._sampler.chosen = wanted if wanted is not None else self._sampler.choose(self._study)
        if (place := self._sampler.chosen) is not None:
            self._asked[place] = self._study.ask(self._sampler.distributions)
        return place

    def tell(self, place: Place, scores: Sequence[float]) -> None:
        state = TrialState.COMPLETE if scores else TrialState.FAIL
        self._study.tell(self._asked.pop(place), list(scores) or None, state)


class _Sampler(optuna.samplers.RandomSampler):
    def __init__(
        self, dimensions: list[list[Settings]], seed: int, admit: Callable[[Place], bool]
    ) -> None:
        super().__init__(seed % 2**32)
        self._dimensions, self._random, self._admit = dimensions, random.Random(seed), admit
        self.distributions: dict[str, BaseDistribution] = {
            str(axis): IntDistribution(0, len(levels) - 1) for axis, levels in enumerate(dimensions)
        }
        self.chosen: Place | None = None

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        return dict(zip(self.distributions, self.chosen or (), strict=True))

    def choose(self, study: optuna.Study) -> Place | None:
        trials = {self._place(trial): trial for trial in study.get_trials(deepcopy=False)}
        scored = {place: t.values for place, t in trials.items() if t.state == TrialState.COMPLETE}
        candidates = [place for place in self._candidates(scored) if place not in trials]
        if not candidates:
            return None
        self._random.shuffle(candidates)
        if len(scored) < _FEWEST_FOR_A_MODEL:
            promise = self._novelty(candidates, list(trials))
        else:
            values = dict(zip(scored, self._as_one(list(scored.values())), strict=True))
            failed = [place for place, trial in trials.items() if trial.state == TrialState.FAIL]
            values |= dict.fromkeys(failed, min(values.values()))
            model = Surrogate(self._dimensions, list(values), list(values.values()))
            model.assume([place for place in trials if place not in values])
            promise = model.promise(candidates)
        ranked = (candidates[index] for index in np.argsort(-promise, kind="stable"))
        return next(filter(self._admit, ranked), None)

    def _place(self, trial: FrozenTrial) -> Place:
        return tuple(trial.params[name] for name in self.distributions)

    def _candidates(self, scored: dict[Place, Any]) -> Iterator[Place]:
        """All of a small space. Of a large one, a sample, and the best place's neighbours."""
        sizes = list(map(len, self._dimensions))
        if math.prod(sizes) <= _MOST_CANDIDATES:
            return itertools.product(*map(range, sizes))
        found = {tuple(map(self._random.randrange, sizes)) for _ in range(_MOST_CANDIDATES)}
        if scored:
            best = max(scored, key=scored.__getitem__)
            for axis, size in enumerate(sizes):
                near = range(max(0, best[axis] - 16), min(size, best[axis] + 17))
                found |= {(*best[:axis], index, *best[axis + 1 :]) for index in near}
        return iter(sorted(found))

    def _novelty(self, candidates: list[Place], tried: list[Place]) -> Any:
        """At first, places that share the fewest levels with those tried."""
        if not tried:
            return np.zeros(len(candidates))
        return -(np.array(candidates)[:, None] == np.array(tried)[None]).sum((1, 2))

    def _as_one(self, scores: list[list[float]]) -> list[float]:
        """Two objectives are weighed anew each time, which spreads trials along their front."""
        columns = np.array([in_logarithms(column) for column in zip(*scores, strict=True)])
        if len(columns) == 1:
            return list(columns[0])
        spans = np.ptp(columns, axis=1, keepdims=True)
        behind = (columns - columns.max(1, keepdims=True)) / np.where(spans, spans, 1)
        share = self._random.random()
        weighed = behind * np.array([[share], [1 - share]])
        return list(weighed.min(0) + 0.05 * weighed.sum(0))


def in_logarithms(scores: Sequence[float]) -> list[float]:
    """In the same order. Scores of both signs are left as they are."""
    if min(scores) > 0:
        return [math.log(score) for score in scores]
    return [-math.log(-score) for score in scores] if max(scores) < 0 else list(scores)
