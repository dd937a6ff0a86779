"""Which configuration to try next.

The sampler is ours. Optuna's Gaussian process needs torch, which the driver never imports, and its
TPE does not see that settings' effects multiply.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from orchestrator.core.space import Place, Settings
from orchestrator.driver.search.tune.prior import Forecast
from orchestrator.driver.search.tune.surrogate import Corrected, Surrogate, neighbours

Admit = Callable[[Place], bool]
_MOST_CANDIDATES = 4096
_FEWEST_FOR_A_MODEL = 4


class Proposer:
    """Scores are larger when better. A place that cannot win is told none."""

    def __init__(self, dimensions: list[list[Settings]], seed: int, admit: Admit) -> None:
        self._dimensions, self._random, self._admit = dimensions, random.Random(seed), admit
        # In the order asked. None while a place is running.
        self._tried: dict[Place, list[float] | None] = {}
        # While one of these places is left, the search goes by them.
        self.forecasts: dict[Place, Forecast] = {}

    def ask(self, wanted: Place | None = None, *, near_best: bool = False) -> Place | None:
        """`wanted`, or the most promising place. None if none is left that `admit` takes."""
        place = wanted
        if place is None and near_best and (near := self._next_to_the_best()):
            place = self._most_promising(lambda place: place in near and self._admit(place))
        if place is None:
            place = self._most_promising(self._admit)
        if place is not None:
            self._tried[place] = None
        return place

    def tell(self, place: Place, scores: Sequence[float]) -> None:
        self._tried[place] = list(scores)

    def _next_to_the_best(self) -> set[Place]:
        """One setting away, and a number by one value. With two objectives no place is best."""
        scored = {place: one[0] for place, one in self._tried.items() if one and len(one) == 1}
        if not scored:
            return set()
        best = max(scored, key=scored.__getitem__)
        return {
            (*best[:axis], index, *best[axis + 1 :])
            for axis, levels in enumerate(self._dimensions)
            for index in neighbours(levels, best[axis])
        }

    def _most_promising(self, admit: Admit) -> Place | None:
        place = self._by_forecast(admit)
        return self._choose(admit) if place is None else place

    def _by_forecast(self, admit: Admit) -> Place | None:
        forecasts = self.forecasts
        tried = {place: scores for place, scores in self._tried.items() if place in forecasts}
        if not (candidates := [place for place in forecasts if place not in tried]):
            return None
        values = {place: scores[0] for place, scores in tried.items() if scores}
        promise = np.array([forecasts[place].value for place in candidates])
        if values and len(self._tried) > 1:  # the predicted best comes right after the baseline
            values = dict(zip(values, in_logarithms(list(values.values())), strict=True))
            # A place that failed counts as the one that did worst for its forecast.
            worst = min(value - forecasts[place].value for place, value in values.items())
            floor = min(values.values())
            for place in (place for place, scores in tried.items() if scores == []):
                values[place] = min(floor, forecasts[place].value + worst)
            running = [place for place, scores in tried.items() if scores is None]
            promise = Corrected(self._dimensions, forecasts, values, running).promise(candidates)
        return _first(admit, candidates, promise)

    def _choose(self, admit: Admit) -> Place | None:
        tried = self._tried
        scored = {place: scores for place, scores in tried.items() if scores}
        candidates = [place for place in self._candidates(scored) if place not in tried]
        if not candidates:
            return None
        self._random.shuffle(candidates)
        if len(scored) < _FEWEST_FOR_A_MODEL:
            promise = self._novelty(candidates, list(tried))
        else:
            values = dict(zip(scored, self._as_one(list(scored.values())), strict=True))
            failed = [place for place, scores in tried.items() if scores == []]
            values |= dict.fromkeys(failed, min(values.values()))
            model = Surrogate(self._dimensions, list(values), list(values.values()))
            model.assume([place for place in tried if place not in values])
            promise = model.promise(candidates)
        return _first(admit, candidates, promise)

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


def _first(admit: Admit, candidates: list[Place], promise: Any) -> Place | None:
    ranked = (candidates[index] for index in np.argsort(-promise, kind="stable"))
    return next(filter(admit, ranked), None)


def in_logarithms(scores: Sequence[float]) -> list[float]:
    """In the same order. Scores of both signs are left as they are."""
    if min(scores) > 0:
        return [math.log(score) for score in scores]
    return [-math.log(-score) for score in scores] if max(scores) < 0 else list(scores)
