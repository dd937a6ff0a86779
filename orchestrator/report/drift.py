"""Tells slower code from a slower machine, by the pace that runs on a CPU record."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from orchestrator.core import stats

Runs = Sequence[dict[str, Any]]

# The power of each piece of fixed work's time that a step's time is expected to follow, and the
# doubt about it. The runs overrule this where the pace varied enough among them.
_EXPECTED = {"network_s": (0.7, 0.25), "chain_s": (0.1, 0.3), "evicted_s": (0.2, 0.2)}
# No fit is taken to be closer than this.
_LEAST_SCATTER = 0.005
# The standard error of two sweeps' ratio of paces that their runs do not show.
_BETWEEN_SWEEPS = 0.02
_FITS = 4
# Always taking the narrower of two intervals would favour the one that is narrow by luck.
_NARROWER = 0.7


class _Side(NamedTuple):
    """One row for each stretch of steps of one folder's runs."""

    run: np.ndarray
    steps: np.ndarray
    log_time: np.ndarray
    log_pace: np.ndarray


def ratio_at_equal_pace(new: Runs, base: Runs, threshold: float) -> stats.Estimate:
    """Of the step times: by the paced steps, unless the timed ones tell it better."""
    paced, timed = _ratio(new, base), _ratio(list(map(_as_timed, new)), list(map(_as_timed, base)))
    missed = stats.ratio(
        *([run["step_time_s"] / _mean(run, "step_time_s") for run in runs] for runs in (new, base))
    )
    # The paced steps lack the schedule, and give background work more time.
    only_timed_slowed = timed.centre > timed.reach and (missed.low or 0) > 1 + threshold
    centre, reach = timed if only_timed_slowed or timed.reach < _NARROWER * paced.reach else paced
    return stats.Estimate(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach))


def _mean(run: dict[str, Any], name: str) -> float:
    stretches = run["pace"]["stretches"]
    return fmean([one[name] for one in stretches], [one["steps"] for one in stretches])


def _as_timed(run: dict[str, Any]) -> dict[str, Any]:
    """The timed steps, as one stretch at the pace that was found just after them."""
    stretch = {"steps": 1, "step_time_s": run["step_time_s"]}
    stretch |= {name: _mean(run, name) for name in _EXPECTED}
    return {"pace": run["pace"] | {"stretches": [stretch]}}


def _ratio(new: Runs, base: Runs) -> stats.LogRatio:
    """By an analysis of covariance."""
    usual = np.vstack([_log_paces(run) for run in (*new, *base)]).mean(0)
    above, below = _side(new, usual), _side(base, usual)
    powers, doubt = _fit([above, below])
    centre, reach = stats.log_ratio(_corrected(above, powers), _corrected(below, powers))
    shift = above.log_pace.mean(0) - below.log_pace.mean(0)
    busy = fmean(run["pace"]["busy"] for run in (*new, *base))
    unseen = shift @ doubt @ shift + (_BETWEEN_SWEEPS * busy * powers.sum()) ** 2
    return stats.LogRatio(centre, math.hypot(reach, stats.NORMAL_95 * math.sqrt(unseen)))


def _log_paces(run: dict[str, Any]) -> np.ndarray:
    return np.log([[one[name] for name in _EXPECTED] for one in run["pace"]["stretches"]])


def _side(runs: Runs, usual: np.ndarray) -> _Side:
    rows = [(n, one) for n, run in enumerate(runs) for one in run["pace"]["stretches"]]
    # A step that sleeps or waits for a disk follows the pace only for the rest of its time.
    busy = fmean(run["pace"]["busy"] for run in runs)
    return _Side(
        np.array([n for n, _ in rows]),
        np.array([one["steps"] for _, one in rows]),
        np.log([one["step_time_s"] for _, one in rows]),
        busy * (np.vstack([_log_paces(run) for run in runs]) - usual),
    )


def _fit(sides: list[_Side]) -> tuple[np.ndarray, np.ndarray]:
    """The powers and their covariance, from what varies within each folder alone."""
    times = np.concatenate([side.log_time - side.log_time.mean() for side in sides])
    paces = np.vstack([side.log_pace - side.log_pace.mean(0) for side in sides])
    expected, spread = np.array(list(_EXPECTED.values())).T
    powers = expected
    for _ in range(_FITS):
        squares = ((times - paces @ powers) ** 2).sum()
        scatter = max(squares / (len(times) - len(sides)), _LEAST_SCATTER**2)
        doubt = np.linalg.inv(paces.T @ paces / scatter + np.diag(spread**-2))
        powers = doubt @ (paces.T @ times / scatter + expected / spread**2)
    return powers, doubt


def _corrected(side: _Side, powers: np.ndarray) -> list[float]:
    """Each run's mean step at the usual pace."""
    seconds = side.steps * np.exp(side.log_time - side.log_pace @ powers)
    return list(np.bincount(side.run, seconds) / np.bincount(side.run, side.steps))
