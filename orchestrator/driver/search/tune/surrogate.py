"""A Gaussian process over a space's places, for guessing the ones that were not measured.

Settings mostly multiply a step's speed, so in logarithms their effects mostly add up. The kernel
says so: each setting's own effect weighs most, those of pairs less, and so on.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from orchestrator.core.options import CAPTURES
from orchestrator.core.space import Place, Settings
from orchestrator.driver.search.tune.prior import Forecast

_INTERACTIONS = (0.1, 0.3, 1.0)
# Never less: a model that trusts each figure lets one slow run rule out its neighbours.
_NOISES = (0.05, 0.2)
# As a share of a numeric setting's range.
_SMOOTH_OVER = 0.6
# How alike two capture modes are that both compile, or both do not.
_SAME_KERNELS = 0.8
# In logarithms: how far forecasts err by setting and all together, and one run's noise.
_SPREADS, _LEVEL, _RUN_NOISES = (0.3, 0.6), 1.0, (0.05, 0.1)
# What no neighbour tells of a place, such as that its tensors just fit a cache.
_OWN_ERROR = 0.1


class Surrogate:
    def __init__(
        self, dimensions: list[list[Settings]], places: Sequence[Place], values: Sequence[float]
    ) -> None:
        self._likenesses = list(map(_likeness, dimensions))
        self._places = np.array(places)
        self._centre, self._scale = float(np.mean(values)), float(np.std(values)) or 1.0
        self._values = (np.array(values) - self._centre) / self._scale
        self._interaction, self._noise = max(product(_INTERACTIONS, _NOISES), key=self._evidence)

    def predict(self, places: Sequence[Place]) -> tuple[Any, Any]:
        """Means and standard deviations."""
        known = self._covariance(self._interaction, self._noise)
        across = self._kernel(np.array(places), self._interaction)
        weights = np.linalg.solve(known, across.T).T
        amplitude = self._values @ np.linalg.solve(known, self._values) / len(known)
        variance = max(amplitude, 1.0) * np.maximum(1 - (weights * across).sum(1), 1e-9)
        return self._centre + self._scale * weights @ self._values, self._scale * np.sqrt(variance)

    def assume(self, places: Sequence[Place]) -> None:
        """Takes places that are still running to come out as guessed, so no twin is tried."""
        if places:
            guesses = (self.predict(places)[0] - self._centre) / self._scale
            self._places = np.vstack([self._places, places])
            self._values = np.concatenate([self._values, guesses])

    def promise(self, places: Sequence[Place]) -> Any:
        """The expected improvement on the best so far."""
        return _improvement(*self.predict(places), self._centre + self._scale * self._values.max())

    def _kernel(self, places: Any, interaction: float) -> Any:
        return _kernel(self._likenesses, places, self._places, interaction)

    def _covariance(self, interaction: float, noise: float) -> Any:
        # With little interaction the kernel is nearly constant, and the noise is scaled to match.
        share = interaction / (1 + interaction)
        return self._kernel(self._places, interaction) + share * noise * np.eye(len(self._places))

    def _evidence(self, choice: tuple[float, float]) -> float:
        known = self._covariance(*choice)
        fit = self._values @ np.linalg.solve(known, self._values)
        return -len(known) * math.log(fit + 1e-12) - np.linalg.slogdet(known)[1]


class Corrected:
    """Starts from the forecasts, and learns where they err: in the rates, and by setting."""

    def __init__(
        self,
        dimensions: list[list[Settings]],
        forecasts: Mapping[Place, Forecast],
        values: Mapping[Place, float],
        running: Sequence[Place],
    ) -> None:
        self._likenesses, self._forecasts = list(map(_likeness, dimensions)), forecasts
        self._places, self._best = list(values), max(values.values())
        self._errors = np.array([value - forecasts[place].value for place, value in values.items()])
        self._centre = self._errors.mean()
        self._errors -= self._centre
        choices = product(_SPREADS, _INTERACTIONS[1:], _RUN_NOISES)
        self._choice = max(choices, key=self._evidence)
        if running:  # taken to come out as guessed, so that no twin is tried
            guesses = self._across(running) @ np.linalg.solve(
                self._known(self._choice), self._errors
            )
            self._places, self._errors = [*self._places, *running], np.append(self._errors, guesses)

    def promise(self, places: Sequence[Place]) -> Any:
        across = self._across(places)
        weights = np.linalg.solve(self._known(self._choice), across.T).T
        values = np.array([self._forecasts[place].value for place in places])
        before = self._choice[0] ** 2 + _LEVEL**2 + _OWN_ERROR**2
        before = before + (self._shifts(places) ** 2).sum(1)
        variance = np.maximum(before - (weights * across).sum(1), 1e-9)
        mean = values + self._centre + weights @ self._errors
        return _improvement(mean, np.sqrt(variance), self._best)

    def _shifts(self, places: Sequence[Place]) -> Any:
        return np.array([self._forecasts[place].shifts for place in places])

    def _across(self, places: Sequence[Place], choice: Sequence[float] = ()) -> Any:
        spread, interaction, _ = choice or self._choice
        alike = _kernel(self._likenesses, np.array(places), np.array(self._places), interaction)
        return spread**2 * alike + self._shifts(places) @ self._shifts(self._places).T + _LEVEL**2

    def _known(self, choice: Sequence[float]) -> Any:
        alone = choice[2] ** 2 + _OWN_ERROR**2
        return self._across(self._places, choice) + alone * np.eye(len(self._places))

    def _evidence(self, choice: Sequence[float]) -> float:
        known = self._known(choice)
        return -self._errors @ np.linalg.solve(known, self._errors) - np.linalg.slogdet(known)[1]


def _improvement(mean: Any, deviation: Any, best: float) -> Any:
    gain = (mean - best) / deviation
    chance = 0.5 * np.vectorize(math.erfc)(-gain / math.sqrt(2))
    return deviation * (gain * chance + np.exp(-(gain**2) / 2) / math.sqrt(2 * math.pi))


def _kernel(likenesses: list[Any], places: Any, others: Any, interaction: float) -> Any:
    kernel = np.ones((len(places), len(others)))
    for axis, likeness in enumerate(likenesses):
        alike = likeness[places[:, axis, None], others[None, :, axis]]
        kernel *= (1 + interaction * alike) / (1 + interaction)
    return kernel


def _likeness(levels: list[Settings]) -> Any:
    """Of each level to each, from 0 to 1. Numbers are the more alike the fewer lie between them."""
    values, same = [next(iter(level.values())) for level in levels], np.eye(len(levels))
    if all(list(level) == ["capture"] and level["capture"] in list(CAPTURES) for level in levels):
        compiles = np.array([CAPTURES[name].compiles for name in values])
        return _SAME_KERNELS * (compiles[:, None] == compiles) + (1 - _SAME_KERNELS) * same
    if (ranks := _ranks(levels)) is None:
        return same
    along = ranks / (len(values) - 1) / _SMOOTH_OVER
    return 0.9 * np.exp(-((along[:, None] - along) ** 2) / 2) + 0.1 * same


def neighbours(levels: list[Settings], index: int) -> list[int]:
    """Of a number, the next smaller and the next larger. Of any other level, all the rest."""
    ranks = _ranks(levels)
    others = (other for other in range(len(levels)) if other != index)
    return [other for other in others if ranks is None or abs(ranks[other] - ranks[index]) == 1]


def _ranks(levels: list[Settings]) -> Any:
    """By size, if they are three numbers or more."""
    values = [next(iter(level.values())) for level in levels]
    if len(values) < 3 or not all(type(value) in (int, float) for value in values):
        return None
    return np.argsort(np.argsort(values))
