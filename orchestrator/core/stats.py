"""Small-sample statistics over independent runs.

Noise in a timing is relative, so all of it works on logarithms. From five runs on, the extreme
fifth at each end is trimmed (Yuen's method), so that one disturbed run does not hide a difference.
"""

import math
from collections.abc import Sequence
from itertools import count, pairwise
from statistics import fmean, median
from typing import NamedTuple

# Two-sided 95% points of Student's t for 1 to 10 degrees of freedom.
_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
NORMAL_95 = 1.96
# The same for 97.5%.
_T_975 = (25.452, 6.205, 4.177, 3.495, 3.163, 2.969, 2.841, 2.752, 2.685, 2.634)
_NORMAL_975 = 2.241
_FEWEST_FOR_A_CORRELATION = 5
# Beyond this, a series is too short to tell the correlation from its own noise.
_MOST_CORRELATION = 0.8
# Even an idle machine's speed wanders by this share, too slowly for so few runs to show it.
_UNSEEN_DRIFT, _RUNS_THAT_SHARE_IT = 0.01, 8


class Estimate(NamedTuple):
    """A value with its 95% interval, which one run cannot give."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def is_not_one(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high

    @property
    def reach(self) -> float:
        """Half the interval, as a share of the value."""
        return math.sqrt(self.high / self.low) - 1 if self.low and self.high else math.inf

    def holding(self, value: float) -> "Estimate":
        """Another estimate of the same quantity, with this interval widened to hold it."""
        if self.low is None or self.high is None:
            return Estimate(value)
        return Estimate(value, min(self.low, value), max(self.high, value))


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


def of_series(values: Sequence[float]) -> Estimate:
    """The middle of runs that followed each other until their interval was narrow.

    Once runs are trimmed, that is the mean of the rest. The median is less sure than its interval
    says, so it could put one trial ahead while their interval favours the other.

    Such a series tends to stop when its spread happens to be small, and the best of several is
    likelier to have been lucky. A 97.5% interval then covers 95%. It is widened further by as much
    as each run resembles the one before it.
    """
    if len(values) < 2:
        return Estimate(values[0])
    centre, squared_error, degrees = _summarise(values)
    reach = _t_975(degrees) * math.sqrt(squared_error * _dependence(values))
    is_trimmed = degrees + 1 < len(values)
    return _around(math.exp(centre) if is_trimmed else median(values), centre, reach)


def in_the_long_run(times: Sequence[float]) -> Estimate:
    """`of_series`, for times. Unlike a ratio within rounds, they follow the machine's speed."""
    value, low, high = estimate = of_series(times)
    if low is None or high is None:
        return estimate
    reach = math.hypot(math.log(high / low) / 2, _drift_reach(len(times)))
    return _around(value, math.log(low * high) / 2, reach)


def drifts(values: Sequence[float]) -> bool:
    """Whether a series' runs resemble their neighbours more than chance would have it."""
    return _correlation(values) > NORMAL_95 / math.sqrt(len(values))


def runs_for(values: Sequence[float], precision: float) -> int:
    """About how long a series like this one has to be for an interval that narrow."""
    variance = _summarise(values).squared_error * _dependence(values) * len(values)
    fewest = max(2, int(variance * (_NORMAL_975 / math.log1p(precision)) ** 2))

    def reach(runs: int) -> float:
        return math.hypot(_t_975(runs - 1) * math.sqrt(variance / runs), _drift_reach(runs))

    return next(runs for runs in count(fewest) if reach(runs) <= math.log1p(precision))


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


def _t_975(degrees: int) -> float:
    if degrees <= len(_T_975):
        return _T_975[degrees - 1]
    return _NORMAL_975 + 3.375 / degrees + 5.5 / degrees**2  # within 0.002 from here on


def _correlation(values: Sequence[float]) -> float:
    """Of each run with the next, with the extremes clamped as in Yuen's method."""
    if len(values) < _FEWEST_FOR_A_CORRELATION:
        return 0.0
    ordered, cut = sorted(values), len(values) // 5
    logs = [math.log(min(max(value, ordered[cut]), ordered[-1 - cut])) for value in values]
    middle = fmean(logs)
    offsets = [value - middle for value in logs]
    squares = sum(offset**2 for offset in offsets)
    return sum(a * b for a, b in pairwise(offsets)) / squares if squares else 0.0


def _dependence(values: Sequence[float]) -> float:
    """How many runs of the series are worth one independent run."""
    if not (found := _correlation(values)):
        return 1.0
    unbiased = found + (1 + 3 * found) / len(values)
    correlation = min(max(unbiased, 0.0), _MOST_CORRELATION)
    return (1 + correlation) / (1 - correlation)


def _drift_reach(runs: int) -> float:
    return NORMAL_95 * _UNSEEN_DRIFT * math.sqrt(min(1.0, _RUNS_THAT_SHARE_IT / runs))


def _around(value: float, centre: float, reach: float) -> Estimate:
    return Estimate(value, math.exp(centre - reach), math.exp(centre + reach)).holding(value)
