"""Runs a script in this process, as `python` would."""

import os
import runpy
import sys
import traceback
from types import ModuleType
from typing import Any

from orchestrator.core.errors import ConfigError
from orchestrator.core.script import Invocation


def run_as_the_program(invocation: Invocation) -> None:
    """Leaves the script's globals in `__main__`, so that they last until Python shuts down.

    `runpy` frees them at once, and a DDP model that is freed right after its last step can
    deadlock with gloo's threads.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    try:
        vars(main).update(run_as_main(invocation))
    except SystemExit as ending:  # Python itself keeps the frames of any other exception
        for frame, _ in traceback.walk_tb(ending.__traceback__):
            if frame.f_globals.get("__name__") == "__main__":
                vars(main).update(frame.f_globals)
        raise


def run_as_main(invocation: Invocation) -> dict[str, Any]:
    """Returns the script's globals."""
    target = invocation.target
    sys.argv = [target, *invocation.arguments]
    if invocation.is_module:
        sys.path.insert(0, os.getcwd())
        return runpy.run_module(target, run_name="__main__", alter_sys=True)
    if not os.path.exists(target):
        raise ConfigError(f"there is no {target} in {os.getcwd()}")
    sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
    return runpy.run_path(os.path.abspath(target), run_name="__main__")
