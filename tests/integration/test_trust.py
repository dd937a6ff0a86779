"""State and randomness raise no false alarm, and a fault is caught and explained."""

import pytest
from helpers import ROOT, model, run_cases

from benchmarks.faults import FAULTS


def case(name, world_size=2, **settings):
    return {"workload": model(f"stateful.{name}"), "world_size": world_size, **settings}


def planted(name, **settings):
    workload = model("benchmarks.faults.build", fault=name)
    return FAULTS[name].settings | {"workload": workload, **settings}


def dropping(**parallel):
    return {"workload": ("gpt", {"dropout": 0.1}), "world_size": 2, "parallel": parallel}


BF16, RECOMPUTED = {"precision": "bf16"}, {"checkpointing": True}
CORRECT = {
    **{
        name: case(name) for name in ("host_draws", "averaged", "renormed", "warming_up", "clamped")
    },
    "noisy": case("noisy", 1, **BF16, **RECOMPUTED),
    "noisy_stages": case("noisy", parallel={"pipeline": 2}, **BF16),
    "sparse": case("sparse", optimizer="sgd"),
    "unseeded": case("unseeded"),
    "spectral": case("spectral", **RECOMPUTED),
    "normed": case("normed", **RECOMPUTED),
    "normed_graph": case("normed", capture="graph", **RECOMPUTED),
    "centred": case("centred"),
    "centred_shards": case("centred", parallel="fsdp"),
    "context": dropping(context=2) | RECOMPUTED,
    "tensor": dropping(tensor=2),
}
# What the message has to say.
CAUGHT = {
    "skip_connection_cut": ["first to part is the input of norm", "skip connection"],
    "frozen_weight_stands_still": ["frozen weight of blocks.0.1.centre", "FSDP"],
    "gradients_summed": ["all gradients are 2"],
    "wrong_beta2": ["given the same gradients"],
    "no_weight_decay": ["given the same gradients"],
    "late_term_unseen": ["the timed loss", "later in training"],
    "recomputed_with_another_mask": ["backward first parts in blocks.3.0", "recomputed block"],
    "sequence_halves_share_masks": ["repeats a mask of rank 0"],
    "own_generator_starts_alike": ["all replicas train on the same batches"],
}


@pytest.fixture(scope="module")
def trials(module_folder):
    faulty = {name: planted(name, **BF16) for name in CAUGHT}
    noted = {name: case(name, 1) for name in ("evaluating", "criterion", "remarked")}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(ROOT)
        return run_cases(CORRECT | faulty | noted, "ray.num_cpus=2")


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_trial_is_verified(trials, name):
    trial = trials[name]
    assert (trial.status, trial.verified) == ("ok", True), trial.error or trial.notes
    has_curve = name not in ("host_draws", "unseeded", "noisy", "noisy_stages", "context", "tensor")
    assert trial.verification["curve_steps"] == (5 if has_curve else 0)


@pytest.mark.parametrize("name", CAUGHT)
def test_a_fault_is_caught_in_bf16_and_explained(trials, name):
    trial = trials[name]
    assert trial.status == "mismatch", trial.error or trial.notes
    assert [words for words in CAUGHT[name] if words not in trial.error] == [], trial.error


def test_recomputing_moves_statistics_once(trials):
    assert trials["normed"].metrics["reported"] == {"batches": 5}
    assert trials["normed_graph"].metrics["reported"] == {"batches": 6}  # it warms up for two


def test_a_workloads_own_notes_are_the_rows(trials):
    assert "its images are smaller than the real ones" in trials["remarked"].notes


def test_a_model_in_eval_mode_trains_so_and_says_so(trials):
    assert trials["evaluating"].metrics["reported"] == {"batches": 0}
    assert any("trains in eval() mode" in note for note in trials["evaluating"].notes)


def test_a_parameter_outside_the_model_is_noted(trials):
    noted = {name for name, t in trials.items() if "outside the model" in " ".join(t.notes)}
    assert noted == {"criterion"}


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_compiled_shards_draw_masks_of_their_own(folder, axis):
    compiled = dropping(**{axis: 2}) | RECOMPUTED | {"capture": "compile"}
    trial = run_cases({axis: compiled}, "ray.num_cpus=2")[axis]
    assert (trial.status, trial.verified) == ("ok", True), trial.error


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_fault_is_caught_in_fp32(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    found = run_cases({name: planted(name) for name in FAULTS}, "ray.num_cpus=2")
    assert {name for name, trial in found.items() if trial.status != "mismatch"} == set()
