"""The rank's device and process group."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.options import DEVICES
from orchestrator.core.spec import Spec
from orchestrator.runtime.backend.device import (
    device_at,
    is_accelerator,
    select_device,
    synchronize,
)

# The agent's own timeout must come first: it can say which rank hung.
_TIMEOUT_MARGIN = timedelta(minutes=5)


def join(spec: Spec, rendezvous: int | None) -> torch.device:
    """`rendezvous` is the descriptor of a shared file, or of rank 0's socket across nodes."""
    device = select_device(spec.device, int(os.environ["LOCAL_RANK"]), spec.number_format)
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
    # Without a `device_id`, NCCL makes a group's communicator when it is first used. A lone rank,
    # and a mesh axis of size 1, then cost none.
    dist.init_process_group(
        DEVICES[spec.device].collectives,
        store=store,
        rank=rank,
        world_size=spec.world_size,
        timeout=timeout,
    )
    return device


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "device": device_at(device).name() if is_accelerator(device) else device.type,
        "backend": str(dist.get_backend()) if dist.is_initialized() else None,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }


def barrier(device: torch.device) -> None:
    """For the hosts and their devices."""
    all_min(0, device)


def gathered(value: Any) -> list[Any]:
    """Every rank's, by rank."""
    by_rank = [value] * _world_size()
    if len(by_rank) > 1:
        dist.all_gather_object(by_rank, value)
    return by_rank


def all_min(value: int, device: torch.device) -> int:
    """The smallest of all ranks' values. It is a barrier too."""
    synchronize(device)
    if _world_size() == 1:
        return value
    agreed = torch.tensor([value], device=device)
    dist.all_reduce(agreed, dist.ReduceOp.MIN)
    return int(agreed)


def _world_size() -> int:
    """A script may have no process group."""
    return dist.get_world_size() if dist.is_initialized() else 1
