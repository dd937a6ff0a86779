"""The most tensor memory that one steady-state step holds, and what it is made of."""

import gc
import os
import re
from collections.abc import Iterable
from itertools import accumulate, chain
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.runtime.backend.torch_private import allocations, local, tensors_in
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.trainer import Trainer


def measure_memory(trainer: Trainer) -> dict[str, int | None]:
    """Takes one more step."""
    peaks = _on_cuda(trainer) if trainer.device.type == "cuda" else _on_cpu(trainer)
    return peaks | split(trainer.recipe, peaks["peak_memory_bytes"] or 0)


def split(recipe: Recipe, peak: int) -> dict[str, int]:
    model, optimizer, masters = recipe.model, recipe.optimizer, list(recipe.masters.values())
    # An optimizer may hold aliases of the model's shards, with the same gradients or with copies.
    holders = ([*model.parameters(), *masters], recipe.trained())
    state = tensors_in(list(optimizer.state.values())) if optimizer else []
    parts = {
        "parameter_bytes": _bytes([*model.parameters(), *model.buffers()]),
        "gradient_bytes": max(_bytes(p.grad for p in ps if p.grad is not None) for ps in holders),
        "optimizer_bytes": _bytes([*masters, *state]),
    }
    return parts | {"activation_bytes": max(0, peak - sum(parts.values()))}


def _on_cuda(trainer: Trainer) -> dict[str, int | None]:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer.advance()
    torch.cuda.synchronize()
    # A replay allocates nothing: its activations are the idle part of the graph's private pool.
    idle_in_pools = sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if tuple(segment["segment_pool_id"]) != (0, 0)
    )
    return {
        "peak_memory_bytes": torch.cuda.max_memory_allocated() + idle_in_pools,
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
    }


def _on_cpu(trainer: Trainer) -> dict[str, int | None]:
    """The tensors alive between steps, plus the high-water mark of a step's own allocations."""
    trainer.feed.prepare(range(trainer.steps_taken, trainer.steps_taken + 1))
    gc.collect()
    storages = _live_storages(trainer.model)
    trainer.step.zero_grad()  # gradients that outlive this are DDP's buckets, or static buffers
    resident = sum(size for storage, size in storages.items() if not storage.expired())
    resident_set_is_fresh = _reset_resident_set_peak()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        trainer.advance()
    return {
        "peak_memory_bytes": resident + max(accumulate(allocations(profile), initial=0)),
        "peak_reserved_bytes": resident_set_peak(os.getpid()) if resident_set_is_fresh else None,
    }


def _live_storages(model: torch.nn.Module) -> dict[StorageWeakRef, int]:
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    storages = [
        item.untyped_storage()
        # Not one list of both: it would be among the objects, and so keep itself alive.
        for item in chain(gc.get_objects(), gradients)
        if type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided
    ]
    found, end = {}, 0
    on_cpu = (storage for storage in storages if storage.device.type == "cpu")
    for storage in sorted(on_cpu, key=lambda storage: (storage.data_ptr(), -storage.nbytes())):
        if storage.data_ptr() >= end:  # else it is a part of a flat buffer
            found[StorageWeakRef(storage)] = storage.nbytes()
            end = storage.data_ptr() + storage.nbytes()
    return found


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local(tensor).nbytes for tensor in tensors if not tensor.is_sparse)


def _reset_resident_set_peak() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def resident_set_peak(pid: int) -> int | None:
    match = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 if match else None
