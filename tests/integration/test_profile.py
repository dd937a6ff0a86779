"""Why a trial is as fast as it is: peaks, the module tree, the profile and its diagnosis."""

import gzip
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from helpers import model, run_cases
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator import profile_model
from orchestrator.cli import main
from orchestrator.core.gpus import by_device_name
from orchestrator.runtime.instruments.energy import Meter

pytestmark = pytest.mark.alone
BOUNDS = {
    "launch": ("launch", "capture=fused", {}),
    "compute": ("compute", "precision=bf16", {"batch_size": 1024}),
    "memory": ("memory", "capture=fused", {}),
    "communication": ("communication", "accumulation=2", {"world_size": 2, "optimizer": "sgd"}),
    "slow_loader": ("input", "num_workers", {}),
    "synthetic": ("launch", "capture=fused", {}),
    "slow_batch": ("input", "num_workers", {}),
}


@pytest.fixture(scope="module")
def trials(module_folder):
    cases = {
        name: {"workload": model(f"bounds.{name}"), **more} for name, (_, _, more) in BOUNDS.items()
    }
    cases |= {
        "straggler": {"workload": model("bounds.straggler"), "world_size": 2},
        "watched": {"workload": model("bounds.watched")},
        "stated": {"workload": "mlp", "peak_tflops": 1e-9, "world_size": 2, "capture": "graph"},
        "pipeline": {"workload": "gpt", "world_size": 2, "parallel": {"pipeline": 2}},
    }
    found = run_cases(cases, "profile=true", "verify=false", "ray.num_cpus=2")
    assert {name: trial.error for name, trial in found.items() if trial.error} == {}
    return found


@pytest.mark.parametrize("name", BOUNDS)
def test_the_diagnosis_names_the_limit_and_what_to_try(trials, name):
    bound, advice, _ = BOUNDS[name]
    diagnosis = trials[name].profile["diagnosis"]
    assert diagnosis.startswith(f"{bound}-bound"), diagnosis
    assert advice in diagnosis


def test_no_timed_step_is_watched(trials):
    assert set(trials["watched"].losses) == {0}
    assert trials["watched"].metrics["step_time_s"] < 0.1


def test_phases_and_stragglers(trials):
    profile = trials["straggler"].profile
    waiting, late = profile["rank_phases_s"]
    assert profile["stragglers"] == [1]
    assert late["forward"] >= 0.1
    assert waiting["communication"] > 0.05
    assert set(late) == {"data", "forward", "backward", "communication", "optimizer"}
    assert trials["slow_loader"].metrics["input_wait_s"] >= 8 * 0.005


def test_operators_have_their_place_on_the_roofline(trials):
    operators = {row["name"]: row for row in trials["compute"].profile["operators"]}
    flops, moved = 2 * 1024 * 768**2, 4 * (2 * 1024 * 768 + 768**2 + 768)
    assert (operators["aten::addmm"]["calls"], operators["aten::addmm"]["flops"]) == (2, 2 * flops)
    assert operators["aten::addmm"]["intensity"] == pytest.approx(flops / moved)
    assert trials["launch"].profile["launches_per_step"] > 60 * 10
    assert trials["compute"].profile["modules"]["backward_flops"] == 3 * flops


def test_each_ranks_trace_comes_back(trials):
    (folder,) = Path("runs").iterdir()
    traces = trials["straggler"].profile["traces"]
    assert len(traces) == 2
    for name in traces:
        events = json.loads(gzip.decompress((folder / name).read_bytes()))["traceEvents"]
        assert any(event.get("name") == "aten::addmm" for event in events)


def test_a_profile_can_be_shown(trials, capsys):
    (folder,) = Path("runs").iterdir()
    assert main(["report", str(folder), "--profile", "1"]) == main(["report", str(folder)]) == 0
    assert "-bound" in capsys.readouterr().out
    assert main(["report", str(folder), "--profile", "99"]) == 2


def test_mfu_is_against_a_labelled_peak_and_flagged_over_100_percent(trials):
    measured, stated = trials["compute"].metrics, trials["stated"].metrics
    assert (measured["peak_source"], stated["peak_source"]) == ("measured", "stated")
    assert measured["peak_flops"] == trials["launch"].metrics["peak_flops"]
    assert stated["mfu"] == pytest.approx(
        stated["model_flops_per_step"] / stated["step_time_s"] / 2000
    )
    assert any("MFU is over 100%" in note for note in trials["stated"].notes)


@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H200", "bf16", 989),
        ("NVIDIA H100 NVL", "bf16", 835),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA A100-SXM4-80GB", "bf16", 312),
        ("Tesla V100-SXM2-16GB", "fp16", 125),
        ("Tesla V100-SXM2-16GB", "bf16", None),
        ("NVIDIA H200 NVL", "bf16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
    ],
)
def test_published_peaks_are_dense_and_never_another_cards(name, precision, teraflops):
    gpu = by_device_name(name)
    assert (gpu and gpu.flops(precision)) == (teraflops and teraflops * 1e12)


def test_energy_and_foreign_processes_from_a_stand_in_for_nvml(monkeypatch):
    card = SimpleNamespace(millijoules=5000)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-ab": card}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda c: c.millijoules)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda c: [1, 2, 3])

    def run(steps):
        card.millijoules += 1500 * steps

    assert (Meter("ab").joules_per_step(run, 4), Meter("ab").foreign_processes()) == (1.5, 2)
    assert (Meter("cd").joules_per_step(run, 4), Meter("cd").foreign_processes()) == (None, None)


class Pause(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        time.sleep(0.02)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.06)
        return gradient


class Slow(nn.Module):
    def forward(self, x):
        return Pause.apply(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 100)
        self.layers = nn.ModuleList([nn.Linear(100, 100), nn.BatchNorm1d(100), Slow()])

    def forward(self, x):
        shared, norm, slow = self.layers
        x = checkpoint(shared, shared(shared(self.first(x))), use_reentrant=False)
        return slow(norm(x)) @ x.t()


def test_the_module_tree_attributes_flops_and_time(device):
    net = Net().to(device)
    tree = profile_model(net, torch.randn(2, 8, device=device))
    assert (tree["first"].forward_flops, tree["first"].backward_flops) == (3_200, 3_200)
    shared = tree["layers.0"]
    assert (shared.parameters, shared.multiply_adds, shared.backward_flops) == (
        10_100,
        60_000,
        240_000,
    )
    assert tree["layers"].forward_flops == 120_000
    assert (tree.forward_flops, tree.parameters) == (3_200 + 120_000 + 800, 900 + 10_100 + 200)
    assert tree["layers.2"].backward_s >= 0.06
    assert tree["layers.2"].forward_s >= 0.02
    assert (len(str(tree).splitlines()), len(tree.table(depth=1).splitlines())) == (7, 4)
    assert net.first.weight.grad is None
    assert net.layers[1].num_batches_tracked == 0
    assert not net.first._forward_hooks


@pytest.mark.slow
def test_a_compiled_steps_products_are_not_taken_for_memory_traffic(folder):
    case = {"workload": ("mlp", {"width": 1024}), "batch_size": 256, "capture": "fused"}
    trial = run_cases({"fused": case}, "profile=true", "verify=false")["fused"]
    assert trial.profile["bound"] == "compute", trial.profile["diagnosis"]
    seconds = {operator["name"]: operator["seconds"] for operator in trial.profile["operators"]}
    assert seconds["aten::mm"] + seconds["aten::addmm"] > seconds["compiled kernels"]
