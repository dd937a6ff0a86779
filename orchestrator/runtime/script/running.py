"""Runs a script in this process, as `python` would."""

import os
import runpy
import sys

from orchestrator.core.errors import ConfigError
from orchestrator.core.script import Invocation


def run_as_main(invocation: Invocation) -> None:
    target = invocation.target
    sys.argv = [target, *invocation.arguments]
    if invocation.is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(target):
        raise ConfigError(f"there is no {target} in {os.getcwd()}")
    sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
    runpy.run_path(os.path.abspath(target), run_name="__main__")
