"""Intervals, ties and finals, by seeded simulation."""

import copy
import math
import random
from dataclasses import replace
from itertools import chain, cycle
from statistics import fmean

import pytest
from helpers import measured
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from benchmarks.harness.replay import Replay, grid_of, run_campaign
from orchestrator import Results
from orchestrator.core import stats
from orchestrator.core.reports import CommandReport
from orchestrator.core.spec import Measure, Point, Spec
from orchestrator.core.study import Study
from orchestrator.core.task import Failure, Outcome
from orchestrator.driver.search.grid import run_sweep
from orchestrator.driver.trial.aggregate import Evidence, aggregate, remeasured
from orchestrator.report.formats import document_of

TRIES = 3000


def a_run(rng, spread=0.03):
    """The mean of 20 steps whose noise is correlated, in a process with an offset of its own."""
    offset, wander, steps = rng.gauss(0, spread), rng.gauss(0, 0.04), []
    for _ in range(20):
        wander = 0.8 * wander + rng.gauss(0, 0.024)
        steps.append(math.exp(offset + wander))
    disturbed = rng.random() < 0.05
    return fmean(steps) * (1 + disturbed * rng.uniform(0.05, 0.3))


@pytest.fixture(scope="module")
def runs():
    rng = random.Random(0)
    return [[a_run(rng, spread) for _ in range(20_000)] for spread in (0.03, 0.05)]


@pytest.mark.parametrize("repeats", [2, 3, 5, 7, 15])
def test_95_percent_intervals_cover_the_truth_93_to_97_times_in_100(runs, repeats):
    rng, (steady, rough) = random.Random(repeats), runs
    truths = [sorted(one)[len(one) // 2] for one in runs]
    alone = together = 0
    for _ in range(TRIES):
        first, second = rng.sample(steady, repeats), [2 * t for t in rng.sample(rough, repeats)]
        estimate, ratio = stats.typical(first), stats.ratio(second, first)
        alone += estimate.low <= truths[0] <= estimate.high
        together += ratio.low <= 2 * truths[1] / truths[0] <= ratio.high
    assert 0.93 <= alone / TRIES <= 0.97
    assert 0.93 <= together / TRIES <= 0.97


def test_intervals_against_a_textbook():
    logs = [0.0, 0.1, 0.2]  # a standard deviation of 0.1
    _, low, high = stats.typical([math.exp(value) for value in logs])
    reach = 4.303 * 0.1 / math.sqrt(3)
    assert (math.log(low), math.log(high)) == pytest.approx((0.1 - reach, 0.1 + reach))
    assert [stats.t_95(n) for n in (11, 20, 60)] == pytest.approx([2.201, 2.086, 2.0], abs=0.002)
    assert stats.typical([2.0]) == (2.0, None, None)
    assert [stats.percentile(range(1, 101), share) for share in (0.5, 0.99)] == [50, 99]


@given(*[st.lists(st.floats(0.01, 100), min_size=2, max_size=9)] * 2)
def test_an_interval_holds_its_estimate_and_turns_over_with_it(first, second):
    forth, back = stats.ratio(first, second), stats.ratio(second, first)
    assert forth.low <= forth.value <= forth.high
    assert (forth.low * back.high, forth.value * back.value) == pytest.approx((1, 1))


def sweep(cluster, *overrides, folder=None):
    points = grid_of(*overrides).points
    return run_campaign(cluster, lambda campaign: run_sweep(points, campaign), folder=folder)


def test_repeats_take_turns_and_finalists_run_again_alone():
    cluster = Replay(lambda spec: {1: 2.0, 2: 1.0, 3: 1.05, 4: 3.0}[spec.seed])
    results = sweep(cluster, "seed=1,2,3,4", "measure.repeats=3")
    order = [(task.repeat, task.spec.seed) for task, _ in cluster.history]
    assert {seed for _, seed in order[:4]} == {1, 2, 3, 4}
    assert order[12:] == [(3, 2), (3, 3), (3, 1), (4, 1), (4, 3), (4, 2), (5, 2), (5, 3), (5, 1)]
    assert [others for _, others in cluster.history[12:]] == [0] * 9
    assert [(t.config["seed"], t.stage, len(t.runs), len(t.earlier_runs)) for t in results] == [
        (2, "final", 3, 3),
        (3, "final", 3, 3),
        (1, "final", 3, 3),
        (4, "full", 3, 0),
    ]
    assert results.baseline.config["seed"] == 1
    assert results.speedup(results.best) == pytest.approx((2, 2, 2))


@pytest.mark.parametrize("given", [[], ["measure.repeats=3"]])
def test_the_luckiest_sample_does_not_win(given):
    times = {0: chain([1.0] * 3, cycle([2.0])), 1: cycle([1.5]), 2: cycle([1.6])}
    results = sweep(Replay(lambda spec: next(times[spec.seed])), "seed=0,1,2", *given)
    assert [(t.config["seed"], t.metrics["step_time_s"]) for t in results][::2] == [
        (1, 1.5),
        (0, 2),
    ]
    assert results.best.stage == "final"


def test_payback_follows_the_eager_row_when_only_that_is_measured_again(tmp_path):
    eager = iter([3.0] * 3 + [1.5] * 3)
    times = {"graph": 2.0, "fused": 1.0}
    cluster = Replay(lambda spec: times.get(spec.capture["name"]) or next(eager))
    sweep(cluster, "capture=eager,graph,fused", folder=tmp_path)
    fused, _, graph = orchestrator.load(tmp_path)
    assert fused.metrics["payback_steps"] == 10 / (1.5 - 1.0)
    assert (graph.capture_used, graph.stage) == ("graph", "full")
    assert graph.metrics["payback_steps"] is None  # 2.0 saves nothing against 1.5


def test_payback_comes_from_one_eager_run_if_the_sweep_has_none():
    cluster = Replay(lambda spec: 5.0 if spec.capture["name"] == "eager" else 2.0)
    (trial,) = sweep(cluster, "capture=graph")
    assert (trial.metrics["payback_steps"], len(cluster.history)) == (4, 3 + 1)


def test_a_finalist_that_fails_is_out():
    times = iter([1.0, 1.0, 1.0, "oom"])
    results = sweep(Replay(lambda spec: 2.0 if spec.seed else next(times)), "seed=0,1")
    assert [(t.status, "samples_per_s" in t.metrics) for t in results] == [
        ("ok", True),
        ("oom", False),
    ]


def test_a_quick_look_and_a_finished_sweep_run_nothing_again(tmp_path):
    quick, first, again = (Replay(lambda spec: 1.0 + spec.seed) for _ in range(3))
    sweep(quick, "seed=0,1", "measure.repeats=1")
    before, after = (sweep(cluster, "seed=0,1", folder=tmp_path) for cluster in (first, again))
    assert (len(quick.history), again.history) == (2, [])
    assert list(before) == list(after)


@pytest.mark.parametrize(
    ("steps_by_run", "word"),
    [
        ([[1.0] * 12, [1.02] * 12], None),
        ([[1.0] * 12, [1.3] * 12], "noisy"),
        ([[1.5] * 4 + [1.0] * 8] * 2, "still warming up"),
    ],
)
def test_noisy_and_warming_runs_are_flagged(steps_by_run, word):
    trial = aggregate(PROGRAM, Evidence(timed=list(map(timed_run, steps_by_run))))
    assert [note.partition(":")[0] for note in trial.notes] == ([word] if word else [])


def test_a_program_says_that_it_has_no_minimum_time():
    point = Point(replace(PROGRAM.spec, measure=Measure(min_seconds=5)), {})
    (note,) = aggregate(point, Evidence(timed=[timed_run([1.0])])).notes
    assert note.startswith("measure.min_seconds has no effect")


def test_a_row_is_a_pure_function_of_its_runs_and_a_failed_one_has_no_speed():
    evidence = Evidence(timed=[timed_run([0.5, 1.5]), timed_run([1.0])])
    untouched = copy.deepcopy(evidence)
    trial = aggregate(PROGRAM, evidence)
    assert (trial, evidence) == (aggregate(PROGRAM, evidence), untouched)
    assert trial.metrics["samples_per_s"] == 8
    failed = remeasured(trial, PROGRAM.spec, Evidence(failure=Failure("lost", "gone")))
    assert (failed.status, failed.runs, failed.metrics) == ("lost", [], {"samples_per_step": 8})
    assert trial == aggregate(PROGRAM, evidence)


def test_a_reported_metric_is_not_taken_for_a_speed_by_its_spelling():
    trials = [measured(id_, 1.0, 1.3, 0.8) for id_ in "ab"]
    for trial, reward in zip(trials, (8.5, 10), strict=True):
        trial.metrics["reported"] = {"reward_per_step": reward}
    results = Results(trials, study=Study(objectives=["max:reward_per_step"]))
    assert (results.best.id, results.ties) == ("b", [])


PROGRAM = Point(Spec(workload={"_target_": "orchestrator.core.program.Program"}), {})


def timed_run(steps):
    report = CommandReport(
        step_times_s=steps,
        losses=[],
        metrics={},
        reported={},
        environment={},
        notes=[],
        silence=None,
    )
    return Outcome({0: report})


def row(id_, seconds, verified=None, verify=True, **verification):
    trial = measured(id_, seconds, verify=verify, labels={"name": id_})
    return replace(trial, capture_used="eager", verified=verified, verification=verification)


ROWS = {
    "failed": row("failed", 1, reason="it differs", failed=True),
    "old": row("old", 2, reason="it draws random numbers, which differ between precisions"),
    "doubted": row("doubted", 3, reason="the reference run ended as oom"),
    "unasked": row("unasked", 4, verify=False),
    "verified": row("verified", 5, True, reason=None),
    "reference": row("reference", 6),
}
STANDING = {
    "unasked": "not verified (verify=false).",
    "verified": "is verified against eager fp32.",
    "reference": "since it is eager fp32 itself.",
    "doubted": "but it could not be verified.",
}


@given(st.lists(st.sampled_from(list(ROWS)), min_size=1, unique=True))
def test_a_doubted_row_wins_only_by_default_and_a_failed_one_never(names):
    results = Results(ROWS[name] for name in names)
    winner = next((name for name in STANDING if name in names), None)
    assert (results.best and results.best.id) == winner
    assert winner in (None, results[0].id)
    assert document_of(results).sentence.endswith(STANDING.get(winner, "the notes say why."))


def test_a_reported_metric_is_not_taken_for_a_timing_by_its_name():
    trials = [measured(id_, 1.0, 1.5, 2.0) for id_ in "ab"]
    for trial, reward in zip(trials, (10, 8.5), strict=True):
        trial.metrics["reported"] = {"reward_per_step": reward}
    results = Results(trials, study=Study(objectives=["max:reward_per_step"]))
    assert (results.best.id, results.ties) == ("a", [])
