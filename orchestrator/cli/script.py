"""`orchestrator apply`. It becomes the script's process, so output, signals and status are its."""

import argparse
import json
import os
import sys
from dataclasses import asdict, replace
from typing import NoReturn

from orchestrator.choosing import script_winner
from orchestrator.core.errors import ConfigError
from orchestrator.core.script import APPLIED, Invocation, TrainingScript
from orchestrator.core.spec import Spec

_RUNNER = "orchestrator.runtime.own_loop.apply"


def apply(arguments: list[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        "orchestrator apply",
        usage="%(prog)s RESULTS -- python train.py ...",
        description="Run a script's real training with the settings of the best row.",
    )
    parser.add_argument("results", help="a results folder, or a best.yaml")
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options, command = parser.parse_args(arguments[:cut]), arguments[cut + 1 :]
    if not command:
        raise ConfigError("apply needs the command to run, after `--`")
    spec, threads = script_winner(options.results)
    invocation = replace(TrainingScript.of(spec), command=command, job={}).invocation(spec, {})
    if not (invocation.is_module or os.path.exists(invocation.target)):
        raise ConfigError(f"there is no {invocation.target} in {os.getcwd()}")
    env = os.environ | spec.env
    env[APPLIED] = json.dumps([asdict(spec), threads, asdict(invocation)])
    if threads:
        env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    if spec.world_size > 1 and not spec.on_gpus:  # as in its trial
        env.setdefault("ACCELERATE_USE_CPU", "true")
    os.execve(sys.executable, [sys.executable, *_torchrun(spec, invocation), "-m", _RUNNER], env)


def _torchrun(spec: Spec, invocation: Invocation) -> list[str]:
    flags = invocation.torchrun_flags
    if flags is None and spec.world_size > 1 and "RANK" not in os.environ:
        if (spec.nodes or 1) > 1:
            raise ConfigError(
                f"the winner has nodes={spec.nodes}; on each, give apply your own torchrun command"
            )
        flags = [f"--nproc-per-node={spec.world_size}", "--rdzv-backend=c10d"]
        flags += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [] if flags is None else ["-m", "torch.distributed.run", *flags]
