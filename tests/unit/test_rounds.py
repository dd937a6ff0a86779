"""The stopping rule, by seeded simulation on a cluster with a clock of its own."""

import math
import random
import re
from collections import Counter
from functools import cache, partial
from itertools import count, cycle, pairwise

import pytest

from benchmarks.harness.replay import Replay, grid_of, run_campaign
from orchestrator.core import stats
from orchestrator.driver.search import grid, remeasure, rounds

AMPLE = "measure.budget_seconds=1000"
# Step times by seed. The first is the baseline.
APART = (1.5, 1.3, 1.0, 1.2, 2.0, 3.0)
CLOSE = (1.5, 1.02, 1.0, 1.05, 2.0, 3.0)
EQUAL = (1.0,) * 6


@cache
def points(*overrides):
    return grid_of("seed=range(6)", "measure.warmup=0", *overrides).points


@pytest.fixture
def sweep(monkeypatch):
    def run(step_time, *overrides, folder=None):
        cluster, six = Replay(step_time), points(*overrides)
        for module in (grid, remeasure, rounds):
            monkeypatch.setattr(module, "time", cluster)
        return run_campaign(cluster, lambda c: grid.run_sweep(six, c), folder=folder), cluster

    return run


def machine(truths, noise, rng, drift=0.0):
    """Its speed wanders by `drift`, and forgets where it was in about ten runs."""
    speed = rng.gauss(0, drift)

    def step_time(spec):
        nonlocal speed
        speed = 0.9 * speed + rng.gauss(0, drift * math.sqrt(1 - 0.9**2))
        return truths[spec.seed] * math.exp(speed + rng.gauss(0, noise))

    return step_time


def coverage(sweep, tries, truths, noise, *overrides, drift=0.0):
    """How often the intervals of the winner's step time, and of its speed-up, hold the truth."""
    rng, times, speedups = random.Random(str((truths, noise, overrides))), 0, 0
    for _ in range(tries):
        results, _ = sweep(machine(truths, noise, rng, drift), *overrides)
        best, gain = results.best, results.speedup(results.best)
        truth = truths[best.config["seed"]]
        times += best.metrics["step_time_low_s"] <= truth <= best.metrics["step_time_high_s"]
        speedups += best is results.baseline or gain.low <= truths[0] / truth <= gain.high
    return times / tries, speedups / tries


def at_least_95(tries):
    """Less two standard errors of the simulation."""
    return 0.95 - 2 * math.sqrt(0.95 * 0.05 / tries)


def test_intervals_cover_95_percent_under_the_stopping_rule(sweep):
    assert min(coverage(sweep, 200, CLOSE, 0.04, AMPLE)) >= at_least_95(200)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [(), (AMPLE,)], ids=["default", "ample"])
@pytest.mark.parametrize("noise", [0.02, 0.06])
@pytest.mark.parametrize("truths", [APART, EQUAL], ids=["apart", "equal"])
def test_they_do_whatever_the_field_the_noise_and_the_budget(sweep, truths, noise, budget):
    assert min(coverage(sweep, 500, truths, noise, *budget)) >= at_least_95(500)


@pytest.mark.parametrize("truths", [CLOSE, pytest.param(EQUAL, marks=pytest.mark.slow)])
def test_they_do_under_the_tie_break_of_tune(sweep, monkeypatch, truths):
    breaking = partial(remeasure.remeasure_leaders, break_ties=True)
    monkeypatch.setattr(grid, "remeasure_leaders", breaking)
    assert min(coverage(sweep, 200, truths, 0.04, AMPLE)) >= at_least_95(200)


def test_a_finalist_with_two_speeds_is_ranked_by_both(sweep):
    """By its median, the first would win, though it is slower on the whole."""
    two_speeds = cycle([0.9, 1.3, 0.9, 0.9, 1.3])
    results, _ = sweep(
        lambda spec: next(two_speeds) if spec.seed == 0 else (0.95, 2, 2, 2, 2)[spec.seed - 1],
        AMPLE,
    )
    assert results.best.config["seed"] == 1
    assert stats.of_series([0.9, 1.3, 0.9, 0.9, 1.3]).value == pytest.approx(1.053 ** (1 / 3))
    assert stats.of_series([0.9, 1.3, 0.9, 0.9]).value == 0.9


def test_a_steady_machine_is_covered_though_its_speed_wanders_a_little(sweep):
    assert min(coverage(sweep, 200, APART, 0.005, drift=0.01)) >= at_least_95(200)


@pytest.mark.slow
def test_a_speed_up_is_covered_while_the_machine_drifts(sweep):
    assert coverage(sweep, 500, APART, 0.03, AMPLE, drift=0.06)[1] >= at_least_95(500)


def test_pairs_cancel_a_drifting_machine(sweep):
    slowing = (1.01**number for number in count())
    results, cluster = sweep(
        lambda spec: APART[spec.seed] * next(slowing), "measure.budget_seconds=60"
    )
    gain = results.speedup(results.best)
    assert gain.low <= 1.5 <= gain.high
    assert gain.reach <= math.sqrt(2) * 0.05 < results.best.reach
    # Each round has both, alone, and the order turns round.
    later = [(task.spec.seed, others) for task, others in cluster.history[18:]]
    assert later[:6] == [(0, 0), (2, 0), (2, 0), (0, 0), (0, 0), (2, 0)]


def test_runs_go_to_the_open_places_until_the_winner_is_within_the_precision(sweep):
    reaches = []
    for precision in (0.05, 0.02):
        step_time = machine(CLOSE, 0.04, random.Random(0))
        results, cluster = sweep(step_time, AMPLE, f"measure.precision={precision}")
        runs = Counter(task.spec.seed for task, _ in cluster.history)
        assert (runs[4], runs[5]) == (3, 3)
        assert results.why_unsure is None
        reaches.append(results.best.reach)
    assert reaches[1] <= 0.02 < reaches[0] <= 0.05


def test_a_lucky_loser_leaves_the_rounds_early(sweep):
    rng, seen = random.Random(0), Counter()

    def step_time(spec):
        seen[spec.seed] += 1
        is_lucky = spec.seed == 4 and seen[4] <= 3
        return (1.05 if is_lucky else APART[spec.seed]) * math.exp(rng.gauss(0, 0.03))

    results, _ = sweep(step_time, AMPLE, "measure.precision=0.015")
    (lucky,) = [trial for trial in results if trial.config["seed"] == 4]
    assert lucky.stage == "final"
    assert 3 <= len(lucky.runs) <= 4 < 10 < len(results.best.runs)


@pytest.mark.parametrize("truths", [APART, CLOSE, EQUAL], ids=["apart", "close", "equal"])
def test_by_default_it_takes_at_most_twice_the_time_of_fixed_finals_and_says_why(sweep, truths):
    rng, seconds = random.Random(0), Counter()
    for _ in range(10):
        seconds["fixed"] += sweep(machine(truths, 0.2, rng), "measure.repeats=3")[1].monotonic()
        results, cluster = sweep(machine(truths, 0.2, rng))
        seconds["default"] += cluster.monotonic()
        assert "the time for more ran out; try measure.budget_seconds=" in results.why_unsure
    assert seconds["fixed"] < seconds["default"] <= 2 * seconds["fixed"]


@pytest.mark.parametrize("budget", [1, 4, 8, 15, 40])
@pytest.mark.parametrize("truths", [CLOSE, EQUAL], ids=["close", "equal"])
def test_a_budget_is_overrun_by_at_most_one_run(sweep, truths, budget):
    for seed in range(3):
        step_time, took = machine(truths, 0.1, random.Random(seed)), []
        results, _ = sweep(
            lambda spec: took.append(step_time(spec)) or took[-1],  # noqa: B023
            f"measure.budget_seconds={budget}",
        )
        assert budget - 4 * max(took) <= sum(took[18:]) <= budget + max(took[18:], default=0)
        if results.best.reach > 0.05:
            assert int(re.search(r"budget_seconds=(\d+)", results.why_unsure)[1]) > budget


def test_a_larger_budget_goes_on_in_the_same_folder_and_the_same_one_does_not(sweep, tmp_path):
    step_time = machine(APART, 0.08, random.Random(0))
    done = [sweep(step_time, *more, folder=tmp_path) for more in ([], [], [AMPLE], [AMPLE])]
    assert [bool(cluster.history) for _, cluster in done] == [True, False, True, False]
    assert [results.why_unsure is None for results, _ in done] == [False, False, True, True]
    assert all({t.id for t in a} == {t.id for t in b} for (a, _), (b, _) in pairwise(done))


@pytest.mark.parametrize(
    ("given", "seconds", "is_adaptive"),
    [
        ([], 0.25, True),
        (["measure.steps=20"], 0, True),
        (["measure.repeats=3"], 0.25, False),
        (["measure={steps:20,repeats:3}"], 0, False),
        (["measure.steps=7", "measure.min_seconds=2"], 2, True),
        (["measure.repeats=5", "measure.precision=0.1"], 0.25, True),
    ],
)
def test_a_count_that_is_given_is_exact_even_at_its_default(given, seconds, is_adaptive):
    spec = points("device=cpu", *given)[0].spec
    assert (spec.min_timed_seconds, spec.measure.is_adaptive) == (seconds, is_adaptive)
