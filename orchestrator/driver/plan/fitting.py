"""Fits some of the cost model's constants to measurements."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orchestrator.core.hardware import Constants

# In logarithms: the usual error of a row, beyond which a row weighs less.
_NOISE = 0.1
_NUDGE, _LONGEST_STEP, _SETTLED, _MOST_STEPS = 0.02, 1.0, 0.005, 25


class Fit(NamedTuple):
    constants: Constants
    # Each measurement's relative error, about as it would be had it been left out.
    errors: list[float]


def fit(
    start: Constants,
    names: Sequence[str],
    ratios: Callable[[Constants], Sequence[float]],
    *,
    doubt: float | Sequence[float],
    weights: Sequence[float] | None = None,
) -> Fit:
    """`ratios` are predicted over measured. `doubt` is the factor by which a constant may be off.

    Gauss-Newton steps in logarithms. A constant that no measurement depends on stays as it is.
    """

    def constants(shifts: np.ndarray) -> Constants:
        moved = {
            n: getattr(start, n) * float(np.exp(s)) for n, s in zip(names, shifts, strict=True)
        }
        return replace(start, **moved)

    def residuals(shifts: np.ndarray) -> np.ndarray:
        return np.log(ratios(constants(shifts)))

    given = 1.0 if weights is None else np.array(weights)
    shifts, pull = np.zeros(len(names)), (_NOISE / np.log(np.array(doubt))) ** 2

    def cost(shifts: np.ndarray, errors: np.ndarray) -> float:
        return float(
            np.sum(given * 2 * _NOISE * np.hypot(_NOISE, errors)) + (pull * shifts) @ shifts
        )

    errors = residuals(shifts)
    for _ in range(_MOST_STEPS):
        nudged = (residuals(shifts + _NUDGE * axis) for axis in np.eye(len(names)))
        slopes = np.array([(each - errors) / _NUDGE for each in nudged])
        weighed = slopes * given * _NOISE / np.hypot(_NOISE, errors)
        inverse = np.linalg.inv(weighed @ slopes.T + pull * np.eye(len(names)))
        step = -inverse @ (weighed @ errors + pull * shifts)
        step /= max(1.0, np.abs(step).max() / _LONGEST_STEP)
        while np.abs(step).max() > _SETTLED and cost(
            shifts + step, after := residuals(shifts + step)
        ) > cost(shifts, errors):
            step /= 2
        if np.abs(step).max() <= _SETTLED:
            break
        shifts, errors = shifts + step, after
    leverage = np.einsum("im,ij,jm->m", slopes, inverse, weighed)
    left_out = np.minimum(np.abs(errors / (1 - leverage)), np.log(np.max(doubt)))
    return Fit(constants(shifts), list(np.expm1(left_out)))
