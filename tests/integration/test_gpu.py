"""Whole trials on a CUDA device. The tests that take a `device` cover the rest."""

import pytest
import torch
from helpers import model, run_cases

pytestmark = pytest.mark.gpu
GPT = ("gpt", {"dropout": 0.1})
CASES = {
    **{
        mode: {"workload": GPT, "capture": mode, "clip_grad_norm": 1.0}
        for mode in ("harvest", "graph")
    },
    "fused": {"workload": GPT, "capture": "fused", "precision": "bf16"},
    "compile": {"workload": "mlp", "capture": ("compile", {"mode": "reduce-overhead"})},
    "tf32": {"workload": GPT, "precision": "tf32"},
    "fp16": {"workload": GPT, "capture": "graph", "precision": "fp16", "accumulation": 2},
    "infer": {"workload": GPT, "capture": "graph", "mode": "infer"},
    "fsdp": {"workload": GPT, "parallel": "fsdp"},
}
ON_TWO = {
    "nccl_in_graph": {"workload": GPT, "capture": "graph", "world_size": 2},
    "pipeline": {"workload": GPT, "parallel": {"pipeline": 2}, "world_size": 2, "accumulation": 4},
}


@pytest.fixture(scope="module")
def trials(module_folder):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    others = {"sync": {"workload": model("planted.build", fault="sync"), "capture": "graph"}}
    others["eager"] = {"workload": GPT, "clip_grad_norm": 1.0}
    several = ON_TWO if torch.cuda.device_count() > 1 else {}
    return run_cases(others | CASES | several, "device=cuda", "profile=true")


@pytest.mark.parametrize("name", CASES | ON_TWO)
def test_each_mode_is_verified(trials, name):
    if name not in trials:
        pytest.skip("needs two CUDA devices")
    assert (trials[name].status, trials[name].verified) == ("ok", True), trials[name].error
    assert trials[name].environment["backend"] == "nccl"


def test_a_replay_is_few_launches_and_its_pool_counts_as_memory(trials):
    graph, eager = trials["graph"], trials["eager"]
    assert graph.profile["launches_per_step"] < eager.profile["launches_per_step"] / 10
    assert graph.metrics["peak_memory_bytes"] >= 0.9 * eager.metrics["peak_memory_bytes"]
    assert graph.metrics["model_flops_per_step"] == eager.metrics["model_flops_per_step"]


def test_a_hazard_is_invalid(trials):
    assert trials["sync"].status == "invalid"
