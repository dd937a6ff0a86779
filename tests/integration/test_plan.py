"""`plan`, against formulas and against measured runs."""

import json
from pathlib import Path

import pytest
from helpers import line_of, model, run_cases

from benchmarks.harness.processes import Driver

LLAMA_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
SMALL_MIXTRAL = {
    "model_type": "mixtral",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 64,
}
OF_A_MIXTURE = {"fsdp": "fsdp", **{axis: {axis: 2} for axis in ("tensor", "pipeline", "expert")}}
DLPERF = {"layers": 16, "width": 1536, "heads": 16, "vocab": 51200, "seq_len": 2048}
GPT = ("gpt", {"width": 128, "seq_len": 64})
MEASURABLE = {
    "mlp": {"workload": ("mlp", {"width": 512, "depth": 4}), "batch_size": 64},
    "gpt": {"workload": GPT},
    # At full size: oneDNN's workspaces, which a plan leaves out, are a sixth of the tiny one.
    "resnet": {"workload": "resnet50", "batch_size": 4, "measure": {"steps": 1}},
    "bert": {"workload": ("bert", {"size": "tiny"}), "accumulation": 2, "optimizer": "sgd"},
    "recomputed": {"workload": GPT, "checkpointing": True, "world_size": 2},
    "fsdp": {"workload": GPT, "parallel": "fsdp", "world_size": 2},
    "pipeline": {"workload": GPT, "parallel": {"pipeline": 2}, "world_size": 2, "accumulation": 4},
    "selective": {"workload": GPT, "checkpointing": "selective"},
    "half": {"workload": GPT, "checkpointing": 0.5},
    "math": {"workload": GPT, "attention": "math"},
    "chunked": {"workload": ("gpt", {"vocab": 4096}), "kernels": {"loss_chunk": 32}},
    "fp8": {"workload": GPT, "precision": "fp8"},
    "channels_last": {
        "workload": "resnet50",
        "batch_size": 4,
        "measure": {"steps": 1},
        "kernels": {"channels_last": True},
    },
    "fsdp_bf16": {"workload": GPT, "parallel": "fsdp", "world_size": 2, "precision": "bf16"},
    "zero1_masters": {
        "workload": GPT,
        "parallel": "zero1",
        "world_size": 2,
        "precision": "bf16",
        "master_weights": True,
    },
    "loader": {"workload": model("known.loaded"), "mode": "infer"},
}


@pytest.fixture(scope="module")
def for_a_gpu(module_folder):
    Path("llama").mkdir()
    Path("llama/config.json").write_text(json.dumps(LLAMA_7B))
    Path("mixtral").mkdir()
    Path("mixtral/config.json").write_text(json.dumps(SMALL_MIXTRAL))
    mixtral = {"workload": ("hf", {"name": "mixtral", "seq_len": 8}), "world_size": 2}
    large = {"workload": ("gpt", {**DLPERF, "layers": 4}), "batch_size": 1, "accumulation": 8}
    cases = {
        "llama": {"workload": ("hf", {"name": "llama", "seq_len": 2048}), "batch_size": 1},
        "resnet50": {"workload": "resnet50", "batch_size": 2},
        "dlperf": {
            "workload": ("gpt", DLPERF),
            "batch_size": 1,
            "checkpointing": True,
            "precision": "fp16",
        },
        "many_ranks": {
            **large,
            "world_size": 1024,
            "parallel": ("fsdp", {"tensor": 8, "pipeline": 2}),
        },
        **{
            f"mixtral_{name}": mixtral | {"parallel": layout}
            for name, layout in OF_A_MIXTURE.items()
        },
        "ddp": {"workload": "mlp", "world_size": 4},
        "needs_values": {"workload": model("planted.build", fault="sync")},
    }
    rates = ["plan.tflops=0.001", "plan.link_gb_per_s=0.5"]
    return run_cases(cases, "device=auto", "plan.gpu=h100", *rates, plan=True)


def test_a_7b_llama_is_counted_without_its_weights_and_will_not_fit(for_a_gpu):
    trial, tokens, width = for_a_gpu["llama"], 2048, 4096
    per_token = 32 * (8 * width**2 + 6 * width * 11008 + 4 * tokens * width) + 2 * width * 32000
    assert trial.metrics["parameters"] == 6_738_415_616
    assert trial.metrics["model_flops_per_step"] == pytest.approx(3 * tokens * per_token, rel=1e-7)
    assert trial.metrics["optimizer_bytes"] == pytest.approx(8 * 6_738_415_616, rel=1e-6)
    assert (trial.status, trial.metrics["fits"]) == ("oom", False)
    assert "H100" in trial.error


def test_resnet50_takes_24_30_gflop_an_image(for_a_gpu):
    metrics = for_a_gpu["resnet50"].metrics
    assert round(metrics["model_flops_per_step"] / 2e9, 2) == 24.30
    assert (metrics["parameters"], metrics["fits"]) == (25_557_032, True)


def test_dlperfs_figure_is_ours_plus_one_recomputed_product_a_layer(for_a_gpu):
    s, layers, h, vocab = 2048, 16, 1536, 51200
    theirs = 96 * s * layers * h**2 + 16 * s**2 * layers * h + 6 * s * h * vocab
    metrics = for_a_gpu["dlperf"].metrics
    assert metrics["executed_flops_per_step"] + layers * 8 * s * h**2 == theirs
    assert (
        metrics["model_flops_per_step"]
        == 72 * s * layers * h**2 + 12 * s**2 * layers * h + 6 * s * h * vocab
    )
    assert round(49.43e12 / theirs, 2) == 4.92


def test_a_thousand_ranks_are_planned_from_one_process(for_a_gpu):
    metrics = for_a_gpu["many_ranks"].metrics
    assert metrics["samples_per_step"] == 64 * 8
    # Eight activations go to the next stage, and eight gradients come back.
    assert metrics["collectives"]["send"]["bytes"] == 8 * 4 * 2048 * 1536
    assert {"all_gather", "reduce_scatter", "all_reduce"} <= metrics["collectives"].keys()


@pytest.mark.parametrize("layout", OF_A_MIXTURE)
def test_a_mixture_of_experts_is_planned(for_a_gpu, layout):
    trial = for_a_gpu[f"mixtral_{layout}"]
    assert trial.status == "ok", trial.error
    # A token's router, attention and two experts, in two layers, and the output layer.
    per_token = 2 * (2 * 32 * 8 + 8 * 32**2 + 4 * 8 * 32 + 2 * 6 * 32 * 48) + 2 * 32 * 64
    tokens = 8 * trial.metrics["samples_per_step"]
    assert trial.metrics["model_flops_per_step"] == pytest.approx(3 * tokens * per_token, rel=1e-3)


def test_a_predicted_time_follows_the_stated_rates_and_says_so(for_a_gpu):
    trial = for_a_gpu["ddp"]
    computing, sending = trial.metrics["executed_flops_per_step"] / 4 / 1e9, 1.5 * 4 * 4810 / 0.5e9
    assert trial.metrics["predicted_step_time_s"] == pytest.approx(computing + sending)
    assert "step_time_s" not in trial.metrics
    assert any("prediction" in note for note in trial.notes)


def test_a_model_that_looks_at_values_is_planned_with_the_assumption_stated(for_a_gpu):
    trial = for_a_gpu["needs_values"]
    assert trial.status == "ok", trial.error
    place = line_of("models/planted.py", ".item()")
    assert any(place in note and "random ones stood in" in note for note in trial.notes)


@pytest.fixture(scope="module")
def both(module_folder):
    return run_cases(MEASURABLE, "verify=false", plan=True), run_cases(
        MEASURABLE, "verify=false", "ray.num_cpus=2"
    )


@pytest.mark.parametrize("name", MEASURABLE)
@pytest.mark.slow
def test_a_plan_agrees_with_the_run(both, name):
    planned, measured = (trials[name] for trials in both)
    assert planned.id == measured.id
    for key in ("parameters", "model_flops_per_step", "executed_flops_per_step"):
        assert planned.metrics[key] == measured.metrics[key]
    peak = pytest.approx(measured.metrics["peak_memory_bytes"], rel=0.1, abs=1024)
    assert planned.metrics["peak_memory_bytes"] == peak


def test_the_command_prints_json_alone_and_stores_nothing(folder):
    driver = Driver("plan", "batch_size=1,2", "device=cpu", "--format", "json")
    assert driver.finish() == 0
    rows = json.loads(driver.stdout)
    assert [row["metrics"]["model_flops_per_step"] for row in rows] == [20_224, 40_448]
    assert not Path("runs").exists()
