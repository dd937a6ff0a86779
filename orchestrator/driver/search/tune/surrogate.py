"""A Gaussian process over a space's places, for guessing the ones that were not measured.

Settings mostly multiply a step's speed, so in logarithms their effects mostly add up. The kernel
says so: each setting's own effect weighs most, those of pairs less, and so on.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from orchestrator.core.space import Place, Settings

_INTERACTIONS = (0.1, 0.3, 1.0)
# Never less: a model that trusts each figure lets one slow run rule out its neighbours.
_NOISES = (0.05, 0.2)
# As a share of a numeric setting's range.
_SMOOTH_OVER = 0.6


class Surrogate:
    def __init__(
        self, dimensions: list[list[Settings]], places: Sequence[Place], values: Sequence[float]
    ) -> None:
        self._positions = list(map(_positions, dimensions))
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
        mean, deviation = self.predict(places)
        gain = (mean - self._centre - self._scale * self._values.max()) / deviation
        chance = 0.5 * np.vectorize(math.erfc)(-gain / math.sqrt(2))
        return deviation * (gain * chance + np.exp(-(gain**2) / 2) / math.sqrt(2 * math.pi))

    def _kernel(self, places: Any, interaction: float) -> Any:
        kernel = np.ones((len(places), len(self._places)))
        for axis, positions in enumerate(self._positions):
            mine, theirs = places[:, axis, None], self._places[None, :, axis]
            alike = mine == theirs
            if positions is not None:
                distance = (positions[mine] - positions[theirs]) / _SMOOTH_OVER
                alike = 0.9 * np.exp(-(distance**2) / 2) + 0.1 * alike
            kernel *= (1 + interaction * alike) / (1 + interaction)
        return kernel

    def _covariance(self, interaction: float, noise: float) -> Any:
        # With little interaction the kernel is nearly constant, and the noise is scaled to match.
        share = interaction / (1 + interaction)
        return self._kernel(self._places, interaction) + share * noise * np.eye(len(self._places))

    def _evidence(self, choice: tuple[float, float]) -> float:
        known = self._covariance(*choice)
        fit = self._values @ np.linalg.solve(known, self._values)
        return -len(known) * math.log(fit + 1e-12) - np.linalg.slogdet(known)[1]


def _positions(levels: list[Settings]) -> Any:
    """For numbers, each level's place among them from 0 to 1. Other levels have no order."""
    values = [next(iter(level.values())) for level in levels]
    if len(values) < 3 or not all(type(value) in (int, float) for value in values):
        return None
    return np.argsort(np.argsort(values)) / (len(values) - 1)
