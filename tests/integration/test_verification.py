"""The gate, end to end: it catches planted faults and passes correct trials."""

from pathlib import Path

import pytest
from helpers import line_of, model, run_cases


def planted(fault, **settings):
    return {"workload": model("planted.build", fault=fault), **settings}


DROPOUT = ("gpt", {"dropout": 0.1})
EVERYTHING = {"clip_grad_norm": 0.5, "accumulation": 2, "schedule": "exponential"}
FAULTY = {
    "rate": planted("rate", capture="graph"),
    "harvested_rate": planted("rate", capture="harvest"),
    "rate_in_bf16": planted("rate", capture="graph", precision="bf16"),
    "stale": planted("stale", capture="graph"),
    "stale_inference": planted("stale", capture="graph", mode="infer"),
    "gradient": planted("gradient", world_size=2),
    "gradient_in_bf16": planted("gradient", world_size=2, precision="bf16"),
}
SLOW_IN_PYTHON = model("known.slow_in_python")
CORRECT = {
    "shared_a": planted("none", precision="bf16", world_size=2),
    "shared_b": planted("none", world_size=2),
    "random": planted("dropout", capture="graph", world_size=2),
    "advised": planted("sync", capture="harvest"),
    "harvest": {"workload": "gpt", "capture": "harvest", "world_size": 2, **EVERYTHING},
    "graph": {"workload": "gpt", "capture": "graph", "world_size": 2, **EVERYTHING},
    "recomputed": {"workload": "gpt", "capture": "graph", "checkpointing": True},
    "recomputed_dropout": {"workload": DROPOUT, "capture": "graph", "checkpointing": True},
    "padded": {"workload": model("brought.padded"), "capture": "graph", "world_size": 2},
    "lazy": {"workload": model("brought.lazy"), "capture": "graph", "world_size": 2},
    "complex": {"workload": model("brought.fourier"), "capture": "graph", "clip_grad_norm": 0.1},
    "fp16": {"workload": "mlp", "capture": "graph", "precision": "fp16", "world_size": 2},
    "fp16_eager": {"workload": "mlp", "precision": "fp16", "clip_grad_norm": 0.5},
    "masters": {
        "workload": "gpt",
        "capture": "harvest",
        "precision": "bf16",
        "master_weights": True,
        "world_size": 2,
    },
    "outputs": {
        "workload": model("known.with_outputs"),
        "mode": "infer",
        "capture": "graph",
        "world_size": 2,
    },
    "fused": {"workload": SLOW_IN_PYTHON, "capture": "fused", "measure": {"repeats": 2}},
    "compile": {"workload": "mlp", "capture": "compile", "world_size": 2},
}


@pytest.fixture(scope="module")
def trials(module_folder):
    others = {
        "sync": planted("sync", capture="graph"),
        "too_big": planted("too_big", world_size=2),
        "big_batch": planted("big_batch", world_size=2),
        "big_and_wrong": planted("big_and_wrong", world_size=2),
        "plain_dropout": {"workload": DROPOUT},
        "plain_padded": {**CORRECT["padded"], "capture": "eager", "measure": {"warmup": 2}},
        "ever_new": {"workload": model("brought.ever_new_shapes"), "capture": "graph"},
        "plain": {"workload": SLOW_IN_PYTHON, "measure": {"repeats": 2}},
    }
    return run_cases(others | FAULTY | CORRECT, "ray.num_cpus=2")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rate", "step 1: the update size"),
        ("harvested_rate", "step 1: the update size"),
        ("rate_in_bf16", "step 1: the update size"),
        ("stale", "step 1: the loss"),
        ("stale_inference", "step 1: the loss"),
        ("gradient_in_bf16", "in fp32, step 0: the gradient of first.bias"),
        ("gradient", "step 0: the gradient of first.bias"),
    ],
)
def test_a_planted_fault_is_a_mismatch_and_cannot_rank(trials, name, words):
    trial = trials[name]
    assert (trial.status, trial.verified) == ("mismatch", False), trial.error
    assert words in trial.error
    assert "samples_per_s" not in trial.metrics


def test_wrong_gradients_hide_behind_a_right_loss(trials):
    assert trials["gradient"].verification["errors"]["loss"] < 1e-4


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_trial_is_verified(trials, name):
    assert (trials[name].status, trials[name].verified) == ("ok", True), trials[name].error


@pytest.mark.parametrize(
    ("name", "plain"), [("recomputed_dropout", "plain_dropout"), ("padded", "plain_padded")]
)
def test_the_timed_steps_are_eagers_with_dropout_on(trials, name, plain):
    assert trials[name].losses[:5] == pytest.approx(trials[plain].losses[:5], rel=1e-5)
    flops = (trials[each].metrics["model_flops_per_step"] for each in (name, plain))
    assert len(set(flops)) == 1


def test_capturing_new_lengths_is_no_part_of_the_step_time(trials):
    trial = trials["padded"]
    assert trial.metrics["capture_time_s"] > 5 * trial.metrics["step_time_s"]


def test_shapes_that_never_recur_are_invalid(trials):
    assert trials["ever_new"].status == "invalid"
    assert "use capture=compile_harvest" in trials["ever_new"].error


def test_the_reference_is_computed_once_for_all_that_share_it(trials):
    # On one rank: the reference, and its curve of losses.
    assert Path("builds.txt").read_text().splitlines().count("none 1") == 2


def test_a_reference_that_does_not_fit_leaves_the_row_unverified(trials):
    trial = trials["too_big"]
    assert (trial.status, trial.verified) == ("ok", None)
    assert "unverified: the reference run ended as oom" in trial.notes[0]


def test_a_reference_that_fits_at_a_smaller_batch_judges_there(trials):
    trial = trials["big_batch"]
    assert (trial.verified, trial.metrics["samples_per_step"]) == (True, 16)
    assert "verified at batch_size=2: plain fp32 on one rank ran out of memory" in trial.notes
    assert trials["big_and_wrong"].status == "mismatch"


def test_a_hazard_is_invalid_with_the_users_line(trials):
    assert trials["sync"].status == "invalid"
    assert line_of("models/planted.py", ".item()") in trials["sync"].error


def test_capture_time_is_reported_apart_and_the_cache_is_kept(trials):
    trial, eager = trials["fused"], trials["plain"]
    first, second = (run["capture_time_s"] for run in trial.earlier_runs or trial.runs)
    assert trial.capture_used == "fused"
    # Compiled code is no input: clearing the cache must not outdate the row.
    assert trial.sources == eager.sources
    assert trial.metrics["capture_time_s"] == first > 100 * trial.metrics["step_time_s"]
    assert second > 0
    assert trial.losses[:5] == pytest.approx(eager.losses[:5], abs=1e-5)
    # Against a run of its own eager twin, which "plain" is not: that has another label.
    assert trial.metrics["payback_steps"] > 0
    assert (eager.verified, eager.metrics["capture_time_s"]) == (None, 0)


@pytest.mark.slow
def test_ten_batch_sizes_are_all_compiled_and_a_second_sweep_is_warm(folder):
    cases = {
        f"size{n}": {"workload": "mlp", "capture": "compile", "batch_size": n} for n in range(1, 11)
    }
    for trial in run_cases(cases, "verify=false").values():
        assert (trial.status, trial.capture_used) == ("ok", "compile")
        assert trial.metrics["capture_time_s"] > 100 * trial.metrics["step_time_s"]
    again = run_cases({"size3": cases["size3"]}, "verify=false")
    assert again["size3"].metrics["capture_cache"] == "warm"


@pytest.mark.slow
def test_routing_is_verified_on_two_ranks_under_the_advised_mode(folder):
    case = {"workload": model("brought.routed"), "capture": "compile_harvest", "world_size": 2}
    trial = run_cases({"routed": case | {"parallel": {"find_unused": True}}})["routed"]
    assert (trial.status, trial.verified) == ("ok", True), trial.error


@pytest.mark.slow
def test_verifying_compiles_nothing_that_measuring_has_compiled(folder, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := folder / ".compiled"))
    fused = {"workload": ("gpt", {"layers": 1, "dropout": 0.1}), "capture": "fused"}
    cases, built = {"fused": fused, "compile": {"workload": "mlp", "capture": "compile"}}, []
    for verify in (False, True):
        trials = run_cases(cases, f"verify={verify}", "batch_size=2", "clip_grad_norm=1")
        built.append({*cache.glob("fxgraph/*/*/*"), *cache.glob("*/*.so")})
    assert [trial.verified for trial in trials.values()] == [True, True]
    assert built[1] == built[0] != set()
