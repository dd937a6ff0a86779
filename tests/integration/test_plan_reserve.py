"""A plan's reserved memory, against the requests that a real training makes on a CPU."""

import json
from pathlib import Path

import pytest
import torch
from helpers import run_cases
from torch.profiler import ProfilerActivity, profile

from orchestrator.driver.plan.allocator import SMALL, Allocator
from orchestrator.workloads import gpt, mlp

MLP = {"width": 1024, "depth": 5, "classes": 1000}
GPT = {"size": "tiny", "width": 768, "heads": 4, "layers": 2, "vocab": 8000, "seq_len": 256}
GPT |= {"dropout": 0.0, "text": None, "meta": False}
EXPANDING = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
CASES = {
    "mlp": {"workload": ("mlp", MLP), "batch_size": 3000},
    "gpt": {"workload": ("gpt", GPT), "batch_size": 4},
    "accumulating": {"workload": ("gpt", GPT), "batch_size": 2, "accumulation": 3},
    "expanding": {"workload": ("gpt", GPT), "batch_size": 4, "env": EXPANDING},
}


@pytest.fixture(scope="module")
def planned(module_folder):
    return run_cases(CASES, "device=auto", "plan.gpu=h100", plan=True)


def real_requests(case):
    """Each one's address and bytes, which are negative when it is freed."""
    name, arguments = case["workload"]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        workload = {"mlp": mlp, "gpt": gpt}[name].build(**arguments)
        optimizer = torch.optim.AdamW(workload.model.parameters(), foreach=True)
        for _ in range(2):
            for _ in range(case.get("accumulation", 1)):
                batch = workload.batch(case["batch_size"], torch.Generator())
                workload.loss(workload.model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    profiler.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    events = sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"])
    return [(event["args"]["Addr"], event["args"]["Bytes"]) for event in events]


@pytest.mark.parametrize("name", CASES)
def test_a_plan_reserves_what_the_real_requests_would(planned, name):
    allocator, alive = Allocator(is_expandable="env" in CASES[name]), {}
    for address, size in real_requests(CASES[name]):
        if size > SMALL:
            alive[address] = allocator.allocate(size, "main")
        elif size < -SMALL and address in alive:
            allocator.free(alive.pop(address))
    reserved = planned[name].metrics["predicted_reserved_bytes"]
    assert reserved == pytest.approx(allocator.most_reserved, rel=0.05)


def test_expandable_segments_lower_the_reserve_alone(planned):
    usual, expanding = (planned[name].metrics for name in ("gpt", "expanding"))
    assert expanding["peak_memory_bytes"] == usual["peak_memory_bytes"]
    assert expanding["predicted_reserved_bytes"] < 0.9 * usual["predicted_reserved_bytes"]
