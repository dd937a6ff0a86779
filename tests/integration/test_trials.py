"""What a trial measures, on real Ray and real process groups."""

import json
import math
import statistics
from pathlib import Path

import pytest
from helpers import model, run_cases

MIB = 2**20
LINEAR = model("known.linear")
HALVING = {"optimizer": ("sgd", {"lr": 0.1}), "schedule": ("exponential", {"gamma": 0.5})}
DROPOUT_GPT = ("gpt", {"dropout": 0.2})
CASES = {
    "first": {"workload": model("known.linear", name="first"), "cpus_per_rank": 2},
    "second": {
        "workload": model("known.linear", name="second"),
        "world_size": 2,
        "accumulation": 4,
        "batch_size": 4,
        "env": {"NCCL_DEBUG": "WARN"},
    },
    "halving": {"workload": model("known.slope"), **HALVING},
    "clipped": {"workload": model("known.slope"), "optimizer": "sgd", "clip_grad_norm": 0.5},
    "cosine": {
        "workload": model("known.slope"),
        "optimizer": ("sgd", {"lr": 1.0}),
        "schedule": ("cosine", {"T_max": 2}),
    },
    "lbfgs": {"workload": LINEAR, "optimizer": {"_target_": "torch.optim.LBFGS", "lr": 0.1}},
    "two_ranks": {"workload": DROPOUT_GPT, "world_size": 2},
    "two_micro_batches": {"workload": DROPOUT_GPT, "accumulation": 2},
    "other_seed": {"workload": DROPOUT_GPT, "accumulation": 2, "seed": 1},
    "sleepy": {"workload": model("known.sleepy"), "world_size": 2, "measure": {"repeats": 3}},
    "hungry": {"workload": model("known.hungry"), "optimizer": "sgd", "batch_size": 1},
    "syncs": {"workload": model("known.counts_syncs"), "world_size": 2, "accumulation": 3},
    "loader_two_ranks": {"workload": model("known.loaded"), "world_size": 2},
    "loader_one_rank": {"workload": model("known.loaded"), "accumulation": 2},
    "ragged": {"workload": model("known.ragged"), "measure": {"steps": 10}},
    "bypass": {"workload": model("known.skips_forward"), "world_size": 2},
    "infer": {"workload": LINEAR, "mode": "infer", "batch_size": 4},
    "recomputed": {"workload": "gpt", "checkpointing": True, "batch_size": 1},
    "text": {
        "workload": ("gpt", {"text": "data/text.txt"}),
        "optimizer": {"lr": 0.01},
        "measure": {"steps": 200},
    },
    "tf32": {"workload": LINEAR, "precision": "tf32"},
}


@pytest.fixture(scope="module")
def trials(module_folder):
    Path("data").mkdir()
    Path("data/text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 50)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "64")
        found = run_cases(CASES, "verify=false", "hydra.job.chdir=true", "ray.num_cpus=2")
    failed = {name: trial.error for name, trial in found.items() if trial.status != "ok"}
    assert failed.keys() == {"bypass", "tf32"}, failed
    return found


def seen(name):
    return json.loads(Path(f"{name}.json").read_text())


def test_ranks_get_torchruns_variables_and_a_process_group(trials):
    for rank in (0, 1):
        found = seen(f"second-{rank}")
        wanted = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        wanted |= {"GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1, "ROLE_RANK": rank, "ROLE_WORLD_SIZE": 2}
        assert {name: int(found["env"][name]) for name in wanted} == wanted
        assert found["env"]["TORCHELASTIC_RUN_ID"] == trials["second"].id
        assert (found["world"], found["env"]["NCCL_DEBUG"]) == (2, "WARN")
    assert trials["second"].environment["backend"] == "gloo"


def test_threads_follow_cpus_per_rank_and_settings_do_not_leak(trials):
    assert (seen("first-0")["threads"], seen("second-0")["threads"]) == (2, 1)
    assert seen("first-0")["matmul"] == seen("second-0")["matmul"] == "highest"


def test_the_models_output_goes_to_a_log(trials):
    (log,) = Path("runs").glob(f"*/logs/{trials['second'].id}-*rank1.log")
    assert log.read_text() == "hello from the model\n"


def test_samples_and_flops_are_global(trials):
    metrics = trials["second"].metrics
    assert (metrics["samples_per_step"], metrics["model_flops_per_step"]) == (32, 32_768)
    assert metrics["parameters"] == 16 * 17
    assert trials["infer"].metrics["model_flops_per_step"] == 2_048


def test_gpt_flops_match_the_formula_and_recomputation_is_apart(trials):
    tokens, width, layers, vocab = 32, 64, 2, 256
    blocks = layers * tokens * (24 * width**2 + 4 * tokens * width)
    metrics = trials["recomputed"].metrics
    assert metrics["model_flops_per_step"] == 3 * (blocks + 2 * tokens * width * vocab)
    # Recomputation stops before a block's last product, whose result backward does not need.
    again = blocks - layers * tokens * 8 * width**2
    assert metrics["executed_flops_per_step"] == metrics["model_flops_per_step"] + again
    assert metrics["tokens_per_s"] == pytest.approx(32 * metrics["samples_per_s"])


def test_flops_are_the_mean_over_the_timed_batches(trials):
    rows = trials["ragged"].losses[1:11]
    assert len(set(rows)) > 1
    assert trials["ragged"].metrics["model_flops_per_step"] == round(1_024 * statistics.mean(rows))


def test_schedules_and_clipping(trials):
    assert trials["halving"].losses[:4] == pytest.approx([0, -0.1, -0.15, -0.175])
    assert trials["clipped"].losses[:3] == pytest.approx([0, -0.005, -0.01], abs=1e-6)
    assert trials["cosine"].losses[:4] == pytest.approx([0, -1, -1.5, -1.5])
    assert trials["lbfgs"].losses[0] == pytest.approx(trials["first"].losses[0])
    assert "FLOPs are those of one evaluation of the loss" in trials["lbfgs"].notes


def test_ranks_and_micro_batches_train_alike_even_with_dropout(trials):
    assert len(trials["two_ranks"].losses) >= 5
    assert trials["two_ranks"].losses == pytest.approx(trials["two_micro_batches"].losses, abs=1e-5)
    assert trials["other_seed"].losses[0] != trials["two_micro_batches"].losses[0]
    assert trials["loader_two_ranks"].losses == pytest.approx(trials["loader_one_rank"].losses)


def test_gradients_are_synchronised_once_a_step(trials):
    assert trials["syncs"].losses == [0, 1, 2, 3, 4]


def test_a_step_lasts_as_long_as_its_slowest_rank_and_no_set_up_is_in_it(trials):
    trial = trials["sleepy"]
    assert 0.06 <= trial.metrics["step_time_s"] < 0.15
    assert trial.metrics["setup_time_s"] >= 0.5
    assert trial.metrics["samples_per_s"] == pytest.approx(16 / trial.metrics["step_time_s"])
    assert [[len(rank) for rank in run["rank_step_times_s"]] for run in trial.runs] == [[4, 4]] * 3
    by_run = [max(map(statistics.mean, run["rank_step_times_s"])) for run in trial.runs]
    assert trial.metrics["step_time_s"] == pytest.approx(sorted(by_run)[1])


def test_peak_memory_is_that_of_a_steady_step(trials):
    assert trials["hungry"].metrics["peak_memory_bytes"] == pytest.approx(104 * MIB, rel=0.01)
    metrics = trials["first"].metrics
    assert metrics["parameter_bytes"] == metrics["gradient_bytes"] == 4 * 272
    assert metrics["optimizer_bytes"] == 2 * 4 * 272 + 2 * 4


def test_gpt_learns_a_text_file_at_a_relative_path(trials):
    losses = trials["text"].losses
    assert losses[0] == pytest.approx(math.log(256), abs=0.3)
    assert losses[-1] < 1
    assert "data/text.txt" in trials["text"].sources


def test_illegal_corners_are_invalid(trials):
    assert (trials["tf32"].status, trials["bypass"].status) == ("invalid", "invalid")
    assert "only on CUDA" in trials["tf32"].error
    assert "never called model(...)" in trials["bypass"].error


def test_the_hardware_and_versions_are_recorded(trials):
    (machine,) = trials["first"].environment["machines"]
    assert all(machine[key] for key in ("cpu", "torch", "ray", "python"))
    assert trials["first"].verified is None
