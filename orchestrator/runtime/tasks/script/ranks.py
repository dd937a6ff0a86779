"""The variables of torchrun, which a script gets only if it is meant for several processes."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from orchestrator.core.script import Invocation
from orchestrator.core.spec import Spec

_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
)


class Ranks:
    def __init__(self, spec: Spec, invocation: Invocation, refuse: Callable[[str], None]) -> None:
        self._spec, self._refuse = spec, refuse
        self._variables = {name: os.environ.pop(name) for name in _VARIABLES}
        self._variables["TORCHELASTIC_RUN_ID"] = spec.id
        self._are_set = False
        if spec.world_size > 1 or invocation.torchrun_flags is not None:
            self._set()
        if spec.world_size > 1 and not spec.on_gpus:  # as `accelerate launch --cpu` does
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        self._watch_set_up()

    def supplies(self, error: BaseException) -> bool:
        """Whether the script failed for want of the variables, which are then set."""
        is_theirs = isinstance(error, KeyError) and set(error.args) & set(_VARIABLES)
        if self._are_set or not is_theirs:
            return False
        self._set()
        return True

    def check_joined(self) -> None:
        size = self._spec.world_size
        if size > 1 and not dist.is_initialized():
            self._refuse(
                f"world_size={size} needs a script that sets up torch.distributed, and this one "
                "trains alone"
            )

    def _set(self) -> None:
        self._are_set = True
        os.environ.update({k: v for k, v in self._variables.items() if k not in os.environ})

    def _watch_set_up(self) -> None:
        init, own = dist.init_process_group, self._spec.world_size

        @functools.wraps(init)
        def joining(*args: Any, **kwargs: Any) -> Any:
            if (size := kwargs.get("world_size", -1)) not in (-1, None, own):
                self._refuse(f"the script wants {size} ranks; set world_size={size}")
            self._set()
            return init(*args, **kwargs)

        def spawning(*args: Any, **kwargs: Any) -> None:
            self._refuse(
                "the script starts its own processes with torch.multiprocessing, which a trial "
                "cannot follow; let it take its rank from the environment, as under torchrun"
            )

        dist.init_process_group = joining
        vars(torch.multiprocessing).update(spawn=spawning, start_processes=spawning)
