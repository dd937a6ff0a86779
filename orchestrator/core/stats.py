"""Small-sample statistics over independent runs.

Noise in a timing is relative, so all of it works on logarithms. From five runs on, the extreme
fifth at each end is trimmed (Yuen's method), so that one disturbed run does not hide a difference.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

# Two-sided 95% points of Student's t for 1 to 10 degrees of freedom.
_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
NORMAL_95 = 1.96


class Estimate(NamedTuple):
    """A value with its 95% interval, which one run cannot give."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def is_not_one(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high


class LogRatio(NamedTuple):
    """The middle of a ratio's interval and half its width, on logarithms."""

    centre: float
    reach: float


class _Summary(NamedTuple):
    centre: float
    squared_error: float
    degrees: int

    @property
    def reach(self) -> float:
        return t_95(self.degrees) * math.sqrt(self.squared_error)


def t_95(degrees: int) -> float:
    if degrees <= len(_T_95):
        return _T_95[degrees - 1]
    return NORMAL_95 + 2.373 / degrees + 3.06 / degrees**2  # within 0.001 from here on


def typical(values: Sequence[float]) -> Estimate:
    """The median of positive values."""
    if len(values) < 2:
        return Estimate(values[0])
    summary = _summarise(values)
    return _around(median(values), summary.centre, summary.reach)


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Of the two medians."""
    value = median(numerators) / median(denominators)
    if min(len(numerators), len(denominators)) < 2:
        return Estimate(value)
    return _around(value, *log_ratio(numerators, denominators))


def log_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> LogRatio:
    above, below = _summarise(numerators), _summarise(denominators)
    error = above.squared_error + below.squared_error
    # Welch's degrees of freedom. Rounding up offsets their caution in very small samples.
    shares = sum((side.squared_error / (error or 1)) ** 2 / side.degrees for side in (above, below))
    degrees = math.ceil(1 / shares - 1e-9) if shares else 1
    difference = _Summary(above.centre - below.centre, error, degrees)
    return LogRatio(difference.centre, difference.reach)


def percentile(values: Sequence[float], share: float) -> float:
    """The smallest value that this share of them do not exceed."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _summarise(values: Sequence[float]) -> _Summary:
    logs, cut = sorted(map(math.log, values)), len(values) // 5
    kept = logs[cut : len(logs) - cut]
    clamped = kept + [kept[0], kept[-1]] * cut
    middle = sum(clamped) / len(clamped)
    squares = sum((value - middle) ** 2 for value in clamped)
    return _Summary(sum(kept) / len(kept), squares / (len(kept) * (len(kept) - 1)), len(kept) - 1)


def _around(value: float, centre: float, reach: float) -> Estimate:
    low, high = math.exp(centre - reach), math.exp(centre + reach)
    return Estimate(value, min(low, value), max(high, value))
