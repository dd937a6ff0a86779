"""What happens on a GPU, shown on a CPU with the condition planted."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from helpers import measured

import orchestrator
from orchestrator.cluster.node import blame
from orchestrator.cluster.node.cores import CoreClaim
from orchestrator.core import gpus
from orchestrator.core.spec import Spec
from orchestrator.driver.trial import diagnosis
from orchestrator.runtime.backend.failures import explain

NCCL = (
    "NCCL error in: NCCLUtils.hpp:275, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA "
    "function failed.\nLast error:\n"
)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        dist.DistBackendError(NCCL + "Cuda failure 2 'out of memory'"),
        dist.DistBackendError(NCCL + "Failed to CUDA calloc 10485760 bytes"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA driver error: out of memory"),
        RuntimeError("cuMemAlloc failed: CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    ],
    ids=lambda error: str(error)[-30:],
)
def test_each_librarys_out_of_memory_is_oom_and_no_echo(error):
    failure = explain(error, 1)
    assert (failure.status, failure.secondary) == ("oom", False)


def test_out_of_memory_inside_a_compiler_is_oom():
    def exhausted(graph, inputs):
        raise torch.OutOfMemoryError("no room")

    with pytest.raises(Exception, match="no room") as caught:
        torch.compile(lambda x: x + 1, backend=exhausted)(torch.ones(1))
    assert explain(caught.value, 0).status == "oom"


@pytest.mark.parametrize(
    "text", [NCCL + "Cuda failure 1 'invalid argument'", "out of resource: shared memory"]
)
def test_other_errors_of_the_gpu_are_not(text):
    assert explain(RuntimeError(text), 0).status == "error"


def test_an_h100_has_more_than_80_gb_to_give():
    assert 84e9 < gpus.capacity_bytes(gpus.GPUS["h100"]) < 85.5e9


def stacks(*places):
    top = 'Current thread 0x1 (most recent call first):\n  File "/x/{}", line {} in f\n'
    return {rank: top.format(*place) for rank, place in enumerate(places)}


def test_a_hang_under_nccl_is_blamed_on_the_rank_that_is_not_waiting():
    waits, reads, sleeps = ("torch/cuda/__init__.py", 9), ("train.py", 5), ("train.py", 7)
    assert blame.hang(stacks(waits, sleeps), 5).message.startswith("rank 1 did not finish")
    assert blame.hang(stacks(reads, reads, sleeps, reads), 5).rank == 2
    assert blame.hang(stacks(waits, waits), 5).message.startswith("no rank finished")


def test_each_rank_gets_cores_of_its_own_near_its_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(1000, 1008)))
    low, high = set(range(1000, 1004)), set(range(1004, 1008))
    first = CoreClaim(4, pin=True, near=[high, low])
    assert [first.of_rank(0), first.of_rank(1)] == [[1004, 1005], [1000, 1001]]
    assert CoreClaim(3, pin=True, near=[high]).of_rank(0) == [1006, 1007, 1002]


@pytest.mark.parametrize(("optional", "status"), [(True, 0), (False, 1)])
def test_optional_trials_that_one_gpu_cannot_hold_are_no_failure(optional, status):
    config = {"placement": {"optional": optional}}
    rows = [measured("a", 1.0), orchestrator.Trial("b", "unschedulable", config=config)]
    assert orchestrator.Results(rows).exit_status == status


@pytest.mark.parametrize(("step_time", "bound"), [(0.1, "compute"), (0.2, "input")])
def test_a_wait_that_is_hidden_behind_the_gpus_work_is_not_the_limit(step_time, bound):
    profile = {"steps": [{"data": 0.09, "forward": 0.1}], "operators": [], "batch_s": 0.0}
    profile |= {"launches_per_step": 1, "modules": None, "trace": ""}
    metrics = {"peak_flops": 1.0, "peak_bandwidth": 1.0, "hfu": 0.6, "step_time_s": step_time}
    metrics["input_wait_s"] = 0.9 * step_time
    assert diagnosis.summarise(Spec(device="cuda"), [profile], metrics)["bound"] == bound
