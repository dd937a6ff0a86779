"""The user's data pipeline is what gets measured, and it is verified."""

import pytest
from helpers import model, run_cases


def case(name, world_size=2, **arguments):
    return {"workload": model(f"pipelines.{name}", **arguments), "world_size": world_size}


# Five steps of two batches of 8 are 80 of the 96 samples.
SHARED_OUT = {
    "jittered": case("jittered"),
    "workers": case("jittered", workers=1),
    **{
        name: case(name)
        for name in ("unseeded", "distributed_sampler", "own_dataset", "own_stream")
    },
}
GIVEN = "its batches depend on the rank or the run, so the reference was given the trial's"


@pytest.fixture(scope="module")
def trials(module_folder):
    others = {
        "alone": case("jittered", 1) | {"accumulation": 2},
        "whole_batches": case("whole_batches"),
        "buckets": case("buckets", 1),
        "fixed_size": case("fixed_size", 1),
        "token_mean": case("token_mean", 1) | {"accumulation": 2},
        "by_hand": case("token_mean", by_hand=True) | {"verify": False},
        "undivided": case("token_mean", 1),
        "by_rank": case("own_dataset")
        | {"parallel": {"tensor": 2, "rules": [{"match": "weight", "spec": ["tensor"]}]}},
    }
    return run_cases(SHARED_OUT | others, "ray.num_cpus=2")


@pytest.mark.parametrize("name", SHARED_OUT)
def test_two_ranks_are_verified_and_see_no_sample_twice(trials, name):
    trial = trials[name]
    assert (trial.status, trial.verified) == ("ok", True), trial.error or trial.notes
    assert trial.metrics["reported"]["distinct"] == 80
    assert (GIVEN in trial.notes) == (name not in ("jittered", "workers"))
    assert not any("mean over a count" in note for note in trial.notes)


def test_augmentation_does_not_depend_on_the_ranks_or_the_workers(trials):
    for name in ("jittered", "workers"):
        assert trials[name].losses == pytest.approx(trials["alone"].losses, rel=1e-5)


def test_a_stream_of_whole_batches_is_shared_out_and_counted(trials):
    trial = trials["whole_batches"]
    assert (trial.verified, trial.metrics["samples_per_step"]) == (True, 8)
    assert trial.metrics["reported"] == {"distinct": 40, "largest": 39}
    assert any("batch_size=8 was not applied" in note for note in trial.notes)


def test_real_samples_tokens_and_flops_are_counted(trials):
    metrics = trials["buckets"].metrics
    assert metrics["samples_per_step"] == (2 + 6) / 2
    assert metrics["samples_per_s"] == pytest.approx(4 / metrics["step_time_s"])
    assert metrics["tokens_per_sample"] == (2 * 9 + 6 * 2) / 8
    assert metrics["model_flops_per_step"] == 3 * 2 * 4 * 4 * (2 * 10 + 6 * 3) / 2
    assert trials["fixed_size"].metrics["samples_per_step"] == 5
    assert any("`batch` ignores its size" in note for note in trials["fixed_size"].notes)


@pytest.mark.parametrize("name", ["token_mean", "by_hand", "undivided"])
def test_a_mean_over_tokens_is_noted_where_the_batch_is_divided(trials, name):
    noted = any("mean over a count" in note for note in trials[name].notes)
    assert (trials[name].status, noted) == ("ok", name != "undivided")


def test_a_plan_has_the_pipelines_own_batches(module_folder):
    loaded = {"workload": model("known.loaded")}
    plans = run_cases({"buckets": case("buckets", 1), "loaded": loaded}, plan=True)
    flops = {name: trial.metrics.get("model_flops_per_step") for name, trial in plans.items()}
    assert flops == {"buckets": 3 * 2 * 4 * 4 * 2 * 10, "loaded": 2 * 2 * 8}


def test_the_ranks_of_one_replica_may_not_get_different_batches(trials):
    assert trials["by_rank"].status == "invalid"
    assert 'current_mesh()["data"]' in trials["by_rank"].error
