"""Makes the user's own process what a rank of the trial was."""

import os
import warnings
from dataclasses import replace

import torch
import torch.distributed as dist

from orchestrator.core.errors import ConfigError
from orchestrator.core.options import settled_device
from orchestrator.core.spec import Spec
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.device import select_device


def settle_in(spec: Spec) -> tuple[Spec, torch.device]:
    """Returns the spec with its device settled, and this rank's device."""
    kind = settled_device(spec.device, has_gpus=torch.accelerator.is_available())
    spec = replace(spec, device=kind.name)
    _check_world_size(spec)
    _set_variables(spec.env)
    if spec.cpus_per_rank:
        torch.set_num_threads(spec.cpus_per_rank)
    if spec.compiles:
        inductor.use_the_sweeps_cache()
        inductor.allow_a_graph_for_each_block()
    device = select_device(kind.name, int(os.environ.get("LOCAL_RANK", 0)), spec.number_format)
    if dist.is_initialized():
        if f"{kind.name}:{kind.collectives}" not in dist.get_backend_config():
            raise ConfigError(
                f"the winner ran on {kind.name} over {kind.collectives}, and this process group "
                f"has {dist.get_backend_config()}"
            )
    elif spec.world_size == 1:
        store = dist.HashStore()
        dist.init_process_group(kind.collectives, store=store, rank=0, world_size=1)
    else:
        dist.init_process_group(kind.collectives)
    return spec, device


def _check_world_size(spec: Spec) -> None:
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if size != spec.world_size:
        raise ConfigError(
            f"the winner has world_size={spec.world_size}, and this job has {size}. Start it with "
            f"`torchrun --nproc-per-node={spec.world_size}`, or choose a row with world_size={size}"
        )


def _set_variables(env: dict[str, str]) -> None:
    late = {name: value for name, value in env.items() if os.environ.get(name) != value}
    os.environ.update(late)
    if late:
        warnings.warn(
            f"the winner ran with env.{', env.'.join(late)} set before torch was loaded. "
            "build_step has set that now, which a library that has started may not notice; "
            "set it when you start the job",
            stacklevel=5,
        )
