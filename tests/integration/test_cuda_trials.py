"""Whole trials on a CPU, with a GPU's conditions planted."""

import pytest
from helpers import model, run_cases

CROWDED = "crowded.no_room_for_an_eager_pass"


@pytest.fixture(scope="module")
def trials(module_folder):
    cases = {
        "alone": {"workload": model(CROWDED), "capture": "graph"},
        "one_of_two": {"workload": model(CROWDED, rank=1), "capture": "graph", "world_size": 2},
        "tf32": {"workload": model("crowded.asks_for_tf32")},
    }
    return run_cases(cases, "profile=true", "verify=false", "ray.num_cpus=2")


@pytest.mark.parametrize(("name", "ranks"), [("alone", 1), ("one_of_two", 2)])
def test_a_timed_trial_keeps_its_row_and_its_mfu_without_room_for_an_eager_pass(
    trials, name, ranks
):
    trial = trials[name]
    assert (trial.status, trial.profile) == ("ok", {}), trial.error
    assert trial.metrics["model_flops_per_step"] == ranks * 2 * (2 * 8 * 16 * 4)
    assert trial.metrics["mfu"] > 0
    notes = "\n".join(trial.notes)
    assert f"analysing its step failed (rank {ranks - 1}: OutOfMemoryError" in notes
    assert "no memory to record the step again" in notes


def test_a_workload_that_asks_for_tf32_gets_fp32_and_a_note(trials):
    assert set(trials["tf32"].losses) == {0.0}
    assert any("sweep precision=tf32" in note for note in trials["tf32"].notes)
