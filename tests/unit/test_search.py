"""`tune` and `largest`, on a cluster whose answers are known."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.harness.replay import Replay, grid_of, real_traces, run_campaign
from orchestrator import ConfigError
from orchestrator.core.hardware import of_cpu
from orchestrator.core.spec import Spec
from orchestrator.core.study import Study
from orchestrator.driver.plan.estimate import Target
from orchestrator.driver.plan.planner import Planner
from orchestrator.driver.plan.search import LayoutSearch
from orchestrator.driver.scheduler import Scheduler
from orchestrator.driver.search.largest import Largest
from orchestrator.driver.search.tune.prior import Forecast
from orchestrator.driver.search.tune.proposer import Proposer
from orchestrator.driver.search.tune.search import Search
from orchestrator.driver.search.tune.surrogate import Corrected, Surrogate
from orchestrator.report.formats import as_table

SPACE = ["batch_size=1,2,4,8,16,32", "precision=fp32,bf16", "checkpointing=false,true"]
SPACE += ["capture=eager,harvest,graph,fused"]


def step_time(spec):
    """Best at batch_size=16, in bf16, fused and without checkpointing."""
    overhead = {"eager": 8, "compile": 7, "harvest": 6, "graph": 5, "fused": 1}[
        spec.capture["name"]
    ]
    work = spec.batch_size * (1.5 if spec.batch_size > 16 else 1) * (1 + spec.checkpointing / 3)
    return (overhead + work * (0.6 if spec.precision == "bf16" else 1)) / 1000


def tune(cluster, *overrides, budget=None, seconds=None, folder=None, **study):
    (space,) = grid_of(*overrides, search=True).spaces
    return run_campaign(
        cluster, lambda c: Search(space, c, budget, seconds).run(), Study(**study), folder
    )


@pytest.fixture(scope="module")
def traced():
    with real_traces() as function:
        yield function


def ran(cluster):
    return {task.spec.id: task.spec for task, _ in cluster.history}


@pytest.mark.parametrize("seed", range(3))
def test_a_quarter_of_the_space_finds_the_best_and_losers_are_cut_short(seed):
    cluster = Replay(step_time)
    results = tune(cluster, *SPACE, f"seed={seed}", budget=24)
    assert len(results) == len(ran(cluster)) == 24
    assert results.best.metrics["samples_per_s"] == pytest.approx(16 / 0.0106)
    assert (results.best.stage, results.baseline.config["batch_size"]) == ("final", 1)
    cut = [trial for trial in results if trial.stage == "cut"]
    assert cut and all(len(trial.runs) == 1 for trial in cut)
    # No slot waits for a batch of trials to end.
    firsts = [others for task, others in cluster.history if task.repeat == 0]
    assert firsts[1:] == [1] * 23


@pytest.mark.parametrize(
    ("spread", "seconds", "runs"), [(0.001, None, 3), (0.2, None, 15), (0.2, 1e6, 3)]
)
def test_a_tie_gets_more_runs_only_if_it_may_hide_a_gap(spread, seconds, runs):
    def noisy(spec):
        repeat = cluster.history[-1][0].repeat
        return 1 + spread * (repeat % 3 - 1)

    cluster = Replay(noisy)
    results = tune(cluster, "labels.copy=a,b", "measure.repeats=3", seconds=seconds)
    assert [(trial.stage, len(trial.runs)) for trial in results] == [("final", runs)] * 2


def test_by_default_too_a_tie_is_measured_until_no_better_rival_can_hide():
    """The two differ by 4%, which a gap that is known to ±7% does not show."""
    rng, wins = random.Random(0), 0
    for _ in range(20):
        cluster = Replay(lambda spec: (1 + 0.04 * spec.seed) * math.exp(rng.gauss(0, 0.06)))
        results = tune(cluster, "seed=1,0", "measure.budget_seconds=1e6")
        assert results.against_best(results[1]).high <= 1.03
        wins += results.best.config["seed"] == 0
    assert wins >= 19


@pytest.mark.parametrize("seed", range(5))
def test_the_last_sixth_of_the_budget_goes_to_the_neighbours_of_the_best(seed):
    cluster = Replay(step_time, slots=1)
    tune(cluster, *SPACE, f"seed={seed}", "measure.repeats=1", budget=12)
    specs = list(ran(cluster).values())
    keys = ("batch_size", "precision", "checkpointing", "capture")
    for count in (10, 11):
        # It was asked for while the one before it was still running.
        best = max(specs[: count - 1], key=lambda spec: spec.batch_size / step_time(spec))
        assert sum(getattr(best, key) != getattr(specs[count], key) for key in keys) == 1
        assert specs[count].batch_size / best.batch_size in (0.5, 1, 2)


def test_with_no_neighbour_left_the_search_goes_on_elsewhere():
    sizes = [[{"batch_size": size} for size in (8, 1, 16, 4, 2)]]
    proposer = Proposer(sizes, 0, admit=lambda place: place != (2,))
    proposer.tell(proposer.ask((0,)), [1.0])
    assert proposer.ask(near_best=True) == (3,)
    assert proposer.ask(near_best=True) in ((1,), (4,))


def test_each_setting_gets_its_share_and_changes_to_training_are_named():
    results = tune(
        Replay(step_time), "batch_size=4,16", "capture=eager,fused", "precision=fp32,bf16"
    )
    factors = {next(iter(e["settings"])): e["factor"] for e in results.study.search["effects"]}
    assert factors == pytest.approx(
        {"capture": 17.6 / 10.6, "precision": 17 / 10.6, "batch_size": 4 * 3.4 / 10.6}
    )
    text = " ".join(as_table(results).split())
    assert "learns: precision=bf16; a global batch of 16, not 4." in text


def test_it_resumes_and_a_larger_budget_goes_on(tmp_path):
    space = [*SPACE, "optimizer.lr=tag(log,interval(1e-4,1e-1))"]
    clusters = [Replay(step_time) for _ in range(3)]
    found = [
        tune(cluster, *space, "measure.repeats=1", budget=budget, folder=tmp_path)
        for cluster, budget in zip(clusters, (6, 6, 9), strict=True)
    ]
    assert [len(cluster.history) for cluster in clusters] == [6, 0, 3]
    assert [len(results) for results in found] == [6, 6, 9]
    assert all(1e-4 <= trial.config["optimizer"]["lr"] <= 1e-1 for trial in found[2])


def test_a_budget_in_time_ends_it():
    assert 1 <= len(tune(Replay(step_time, slots=1), *SPACE, seconds=1e-9)) <= 2


def test_what_cannot_fit_is_not_run():
    sizes = "batch_size=" + ",".join(str(2**n) for n in range(10))
    cluster = Replay(lambda spec: "oom" if spec.batch_size > 16 else 1.0, slots=1)
    results = tune(cluster, sizes)
    failed = [spec.batch_size for spec in ran(cluster).values() if spec.batch_size > 16]
    assert failed == sorted(failed, reverse=True)
    assert results.best.config["batch_size"] == 16


def test_what_its_plan_says_cannot_fit_is_not_run(traced):
    # Its hidden layer takes 4 MB for each thousand samples, and its weights far less.
    cluster, wide = (
        Replay(lambda spec: 1.0, planned=traced),
        ["workload.width=1024", "workload.depth=1"],
    )
    results = tune(cluster, "batch_size=10,100,10000,100000", "max_memory=30MB", *wide)
    assert sorted(spec.batch_size for spec in ran(cluster).values()) == [10, 100]
    assert sum(results.study.search["skipped"].values()) == 2


def test_the_predicted_best_comes_right_after_the_baseline(traced):
    """For a small model that is one rank, whose launches are replayed, and no recomputation."""
    cluster = Replay(step_time, planned=traced)
    tune(cluster, "batch_size=8", budget=3)
    baseline, first, _ = ran(cluster).values()
    assert baseline.capture["name"] == "eager"
    assert (first.capture["name"], first.world_size, first.checkpointing) == ("fused", 1, False)


@pytest.mark.parametrize(("lacks_bf16", "first"), [(False, "bf16"), (True, "fp32")])
def test_bf16_is_not_the_first_guess_on_a_cpu_that_lacks_it(traced, lacks_bf16, first):
    cluster = Replay(step_time, planned=traced, lacks_bf16=lacks_bf16)
    space = ["workload.width=1024", "batch_size=64,512", "precision=fp32,bf16"]
    tune(cluster, *space, "master_weights=true,false", budget=2)
    assert list(ran(cluster).values())[1].precision == first


@pytest.mark.slow
def test_a_large_model_gets_splits_that_keep_its_global_batch(traced):
    cluster = Replay(lambda spec: 1 / spec.ranks_per_replica, slots=4, planned=traced)
    shape = ["workload=gpt", "workload.width=512", "workload.layers=4"]
    results = tune(cluster, *shape, "batch_size=8", "precision=fp32", "capture=eager")
    specs = ran(cluster).values()
    assert {spec.samples_per_step for spec in specs} == {8}
    assert not any(spec.illegal() for spec in specs)
    assert Spec.from_config(results.best.config).ranks_per_replica > 1


def test_a_layout_search_traces_each_form_once_with_its_cuts(traced):
    """A split needs its precision's whole model too, which may still be being traced."""
    tasks = []
    cluster = Replay(step_time, slots=8, planned=lambda task: tasks.append(task) or traced(task))
    cpu = of_cpu(1e12, 2)
    run = Scheduler(cluster, lambda event: None).run
    planner = Planner(run, lambda text: None, Target(None, cpu, has_gpus=False))
    (point,) = grid_of("workload=gpt", "world_size=2", "global_batch=2").points
    found = LayoutSearch(planner, planner.settle(point).spec, {"global_batch"}, cpu).run()
    assert len({task.subject.id for task in tasks}) == len(tasks)
    stages = {(each.spec.precision, each.spec.degree("pipeline")) for each in found.candidates}
    assert stages == {("fp32", 1), ("fp32", 2), ("bf16", 1), ("bf16", 2)}
    assert all(each.confirm().samples_per_s > 0 for each in found.candidates)


def test_limits_and_a_fixed_global_batch():
    cluster = Replay(step_time, memory=lambda spec: spec.batch_size * 100)
    results = tune(
        cluster, "batch_size=1,2,3,4,8", "global_batch=8", limits={"peak_memory_bytes": 400}
    )
    assert {(s.batch_size, s.accumulation) for s in ran(cluster).values()} == {
        (1, 8),
        (2, 4),
        (4, 2),
        (8, 1),
    }
    assert results.best.config["batch_size"] != 8
    assert "cannot win: its peak_memory_bytes is over the limit of 400" in as_table(results)


@pytest.mark.parametrize(
    ("objective", "winner"),
    [
        ("throughput", (8, 2)),
        ("throughput_per_device", (8, 1)),
        ("cost", (8, 1)),
        ("latency", (1, 1)),
        ("memory", (1, 2)),
    ],
)
def test_objectives(objective, winner):
    cluster = Replay(
        lambda spec: (8 + spec.batch_size + spec.world_size) / 1000,
        memory=lambda spec: 100 * spec.batch_size // spec.world_size,
    )
    best = tune(
        cluster, "batch_size=1,8", "world_size=1,2", "price=3.6", objectives=[objective]
    ).best
    assert (best.config["batch_size"], best.config["world_size"]) == winner
    samples, seconds = math.prod(winner), (8 + sum(winner)) / 1000
    expected = 1e6 / samples * seconds * winner[1] * 0.001
    assert best.metrics["cost_per_million_samples"] == pytest.approx(expected)


def test_a_reported_metric_can_be_the_objective_and_nan_never_wins():
    cluster = Replay(lambda spec: 1.0)
    best = tune(cluster, "labels.score=nan,-2.0,0.5,inf", objectives=["max:score"]).best
    assert best.metrics["reported"] == {"score": 0.5}
    with pytest.raises(ConfigError, match="no metric 'scor'; did you mean 'score'"):
        tune(cluster, "seed=0,1", objectives=["max:scor"])


def test_two_objectives_give_a_pareto_front():
    cluster = Replay(step_time, memory=lambda spec: 100 * spec.batch_size)
    results = tune(cluster, *SPACE[::3], objectives=["throughput", "memory"])
    front = [(t.config["batch_size"], t.capture_used) for t in results.front]
    assert front == [(size, "fused") for size in (16, 8, 4, 2, 1)]


def test_a_space_is_derived_and_a_given_batch_size_holds_the_global_batch():
    free, held = Replay(step_time), Replay(step_time)
    results = tune(free, "precision=fp32")
    assert {spec.precision for spec in ran(free).values()} == {"fp32"}
    assert min(spec.samples_per_step for spec in ran(free).values()) == 8
    assert results.best.metrics["samples_per_step"] > 8
    assert "At the baseline's global batch, the best is" in as_table(results)
    assert tune(held, "batch_size=4").best.capture_used == "fused"
    assert {spec.samples_per_step for spec in ran(held).values()} == {4}
    assert {spec.world_size for spec in ran(held).values()} == {1, 2}


def test_a_space_with_nothing_to_run_says_why():
    with pytest.raises(ConfigError, match="2: needs more CPUs"):
        tune(Replay(step_time), "world_size=8,16")


@settings(max_examples=15)
@given(st.integers(0, 300), st.integers(1, 40), st.sampled_from([1, 8]))
def test_the_largest_that_fits_is_found_in_few_runs(limit, start, step):
    cluster = Replay(lambda spec: "oom" if spec.batch_size > limit else 1.0)
    spaces, largest = grid_of(f"batch_size={start}").spaces, Largest("batch_size", step, 256)
    results = run_campaign(cluster, lambda campaign: largest.find(spaces, campaign))
    expected = min(limit, 256) // step * step
    found = [t for t in results if "largest_that_fits" in t.metrics]
    assert [(t.config["batch_size"], len(t.runs)) for t in found] == [(expected, 3)] * bool(
        expected
    )
    assert len(results) <= 17


def test_an_error_at_a_larger_value_keeps_the_largest_that_ran():
    cluster = Replay(lambda spec: "error" if spec.batch_size > 21 else 1.0)
    spaces, largest = grid_of("batch_size=4").spaces, Largest("batch_size", 1, 256)
    results = run_campaign(cluster, lambda campaign: largest.find(spaces, campaign))
    (found,) = [t for t in results if "largest_that_fits" in t.metrics]
    assert "batch_size=21 is the largest that ran; 22 ended as error, not as oom" in found.notes


def test_a_mode_that_is_slow_speaks_against_the_modes_with_its_kernels():
    modes = ["eager", "harvest", "graph", "fused", "compile"]
    model = Surrogate([[{"capture": mode} for mode in modes]], [(2,), (3,)], [0.0, 1.0])
    eager, harvest, compiled = model.predict([(0,), (1,), (4,)])[0]
    assert eager == harvest < 0.3 and compiled > 0.7


def test_a_place_between_two_tried_ones_may_still_be_better():
    """Off by a tenth either way, its expected gain is 0.1 / sqrt(2 pi)."""
    sizes = [[{"batch_size": size} for size in range(1, 34)]]
    forecasts = {(n,): Forecast(0.0, [0.0]) for n in range(33)}
    values = {(n,): 0.0 for n in range(33) if n != 16}
    assert Corrected(sizes, forecasts, values, []).promise([(16,)])[0] > 0.04
