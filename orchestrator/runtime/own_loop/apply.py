"""A script's real training, with a row's settings. `orchestrator apply` runs this file."""

import gc
import json
import os
import sys
from functools import cache

import torch

from orchestrator.core.errors import ConfigError
from orchestrator.core.options import EAGER, FP32
from orchestrator.core.script import APPLIED, Invocation, TrainingScript
from orchestrator.core.settings import flatten
from orchestrator.core.spec import Spec
from orchestrator.core.units import printable
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.script.loop import Loop
from orchestrator.runtime.script.running import run_as_the_program
from orchestrator.runtime.script.settings import Settings


def apply_in_script(spec: Spec, threads: int | None) -> None:
    if Loop.is_installed:
        _say("apply() does nothing here, since this script runs in a trial or under apply")
        return
    if any(issubclass(type(each), torch.optim.Optimizer) for each in gc.get_objects()):
        raise ConfigError("call orchestrator.apply() before the script makes its optimizer")
    _install(spec, threads)
    late = [f"{key}={value}" for key, value in flatten(TrainingScript.of(spec).args)]
    late += [f"env.{k}={v}" for k, v in spec.env.items() if os.environ.get(k) != v]
    if late:
        _say(f"the winner also had {', '.join(late)}, which only `orchestrator apply` can set")


def _install(spec: Spec, threads: int | None) -> None:
    _announce(spec, threads)
    if threads:
        torch.set_num_threads(threads)
    if spec.compiles:
        inductor.use_the_sweeps_cache()
        inductor.allow_a_graph_for_each_block()
    if _settings_of(spec):
        # A long training is not ended for the sake of speed.
        Loop(Settings(spec, cache(lambda why: _say(f"{why}. Going on without it")))).install()


def _settings_of(spec: Spec) -> dict[str, str | None]:
    """Each, with how it changes the training."""
    workers = "other random augmentations and dropout masks" if spec.loader.workers else None
    found = {
        f"capture={spec.capture_mode.name}": (spec.capture_mode is not EAGER, None),
        f"precision={spec.precision}": (spec.number_format is not FP32, "coarser rounding"),
        f"checkpointing={str(spec.checkpointing).lower()}": (spec.checkpointing, None),
        f"transform._target_={spec.transform.get('_target_')}": (spec.transform, "other code"),
        f"loader.workers={spec.loader.workers}": (spec.loader.workers is not None, workers),
        "loader.pin_memory": (spec.loader.pin_memory is not None, None),
    }
    return {setting: change for setting, (is_set, change) in found.items() if is_set}


def _announce(spec: Spec, threads: int | None) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    settings = _settings_of(spec) | ({f"cpus_per_rank={threads}": None} if threads else {})
    for key, value in flatten(TrainingScript.of(spec).args):
        settings[f"{key}={value}"] = "the script's own argument"
    if spec.world_size > 1:
        settings[f"world_size={spec.world_size}"] = "the global batch may follow the ranks"
    _say(f"applying {', '.join(settings)}" if settings else "the winner is the script untouched")
    changes = [f"{setting} ({change})" for setting, change in settings.items() if change]
    if settings:
        _say(
            f"this changes the training: {'; '.join(changes)}"
            if changes
            else "none of this changes the training"
        )
    if (size := int(os.environ.get("WORLD_SIZE", 1))) != spec.world_size:
        _say(f"the winner was measured with world_size={spec.world_size}, and this job has {size}")


def _say(message: str) -> None:
    print(printable(f"orchestrator: {message}"), file=sys.stderr, flush=True)


if __name__ == "__main__":
    _config, _threads, _invocation = json.loads(os.environ.pop(APPLIED))
    if sys.path[0] == os.getcwd():  # only because this file was run as a module
        del sys.path[0]
    _install(Spec.from_config(_config), _threads)
    Loop.is_installed = True
    run_as_the_program(Invocation(**_invocation))
