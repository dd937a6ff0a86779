"""Keeps a trial of a script from changing the user's files, or writing to their trackers."""

import functools
import importlib.util
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from orchestrator.host.machine import cache_folder
from orchestrator.host.overlay import Overlay
from orchestrator.runtime.backend import inductor

# Downloads and compiled code are worth keeping, and native code has to find them.
_CACHES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
)
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}


def shield(scratch: str) -> Overlay:
    """For the rest of the process."""
    home = Path.home()
    direct = ["/dev", "/proc", "/sys", scratch, str(cache_folder()), *inductor.cache_folders()]
    direct += [f"{home}/.cache", f"{home}/.triton", *filter(None, map(os.environ.get, _CACHES))]
    overlay = Overlay(f"{scratch}/files", map(os.path.abspath, direct), os.getcwd())
    os.makedirs(temporary := f"{scratch}/tmp", exist_ok=True)
    tempfile.tempdir = temporary
    os.environ.update(_TRACKERS_OFF, TMPDIR=temporary)
    os.environ.update(
        MLFLOW_TRACKING_URI=f"file://{scratch}/mlflow", MLFLOW_ALLOW_FILE_STORE="true"
    )
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they are not in that store
        os.environ.pop(name, None)
    _route_native_code(overlay)
    overlay.install()
    return overlay


def _route_native_code(overlay: Overlay) -> None:
    reads, writes = overlay.for_reading, overlay.for_writing
    torch.save = torch.serialization.save = _routed(torch.save, 1, "f", writes)
    torch.load = torch.serialization.load = _routed(torch.load, 0, "f", reads)
    torch.jit.load = _routed(torch.jit.load, 0, "f", reads)
    compiled: Any = torch.jit.RecursiveScriptModule
    compiled.save = _routed(compiled.save, 1, "f", writes)
    if importlib.util.find_spec("safetensors"):
        import safetensors

        safetensors.serialize_file = _routed(safetensors.serialize_file, 1, "filename", writes)
        safetensors.safe_open = _routed(safetensors.safe_open, 0, "filename", reads)  # type: ignore[misc]
        formats = importlib.import_module("safetensors.torch")
        vars(formats).update(
            serialize_file=safetensors.serialize_file, safe_open=safetensors.safe_open
        )


def _routed(plain: Any, position: int, name: str, route: Callable[[Any], Any]) -> Any:
    @functools.wraps(plain, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if name in kwargs:
            return plain(*args, **kwargs | {name: route(kwargs[name])})
        return plain(*args[:position], route(args[position]), *args[position + 1 :], **kwargs)

    return call
