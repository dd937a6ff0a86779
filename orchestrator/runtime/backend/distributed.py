"""The rank's device and process group."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.spec import Spec

# The agent's own timeout must come first: it can say which rank hung.
_TIMEOUT_MARGIN = timedelta(minutes=5)


def join(spec: Spec, rendezvous: int | None) -> torch.device:
    """`rendezvous` is the descriptor of a shared file, or of rank 0's socket across nodes."""
    device = _device(spec)
    rank = int(os.environ["RANK"])
    timeout = timedelta(seconds=spec.timeout) + _TIMEOUT_MARGIN
    store: dist.Store
    if int(os.environ["LOCAL_WORLD_SIZE"]) == spec.world_size:
        store = dist.FileStore(f"/proc/self/fd/{rendezvous}", spec.world_size)
        store.set_timeout(timeout)
    else:
        store = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            spec.world_size,
            is_master=rank == 0,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=rendezvous,
        )
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=spec.world_size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    return device


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "backend": str(dist.get_backend()),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def barrier(device: torch.device) -> None:
    """For the hosts and their devices."""
    all_min(0, device)


def all_min(value: int, device: torch.device) -> int:
    """The smallest of all ranks' values. It is a barrier too."""
    synchronize(device)
    if dist.get_world_size() == 1:
        return value
    agreed = torch.tensor([value], device=device)
    dist.all_reduce(agreed, dist.ReduceOp.MIN)
    return int(agreed)


def _device(spec: Spec) -> torch.device:
    if spec.device != "cuda":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise OrchestratorError(
            f"device=cuda, but torch {torch.__version__} finds no GPU with "
            f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}"
        )
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    # Torch's default lets convolutions use TF32, which would make "fp32" untrue.
    torch.backends.cuda.matmul.allow_tf32 = spec.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = spec.precision == "tf32"
    return device
