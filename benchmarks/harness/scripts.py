"""The training scripts of benchmarks/scripts, and running them as a user would."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

import psutil

SCRIPTS = Path(__file__).parents[1] / "scripts"
COMMANDS = {
    "plain": "python plain.py",
    "scaler": "python scaler.py",
    "autocast": "python scaler.py --amp",
    "ema": "python ema.py",
    "gan": "python gan.py",
    "recurrent": "python -m recurrent",
    "trainer": "python hf_trainer.py",
    "lora": "python hf_trainer.py --lora",
    "accelerate": "python accelerated.py",
    "lightning": "python lit.py --devices {world_size}",
    "hydra": "python hydra_app.py",
    "torchrun": "torchrun ddp.py",
}
_LOGGED = re.compile(r"loss (\S+) at (\S+)$", re.MULTILINE)


def copy_scripts(folder):
    return shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)


def script(command, **settings):
    return "script", {"command": command, **settings}


def words_of(command, winner=None):
    """Untouched, or under `orchestrator apply`."""
    words = shlex.split(command.format(world_size=1))
    if winner:
        return [sys.executable, "-m", "orchestrator", "apply", str(winner), "--", *words]
    return [str(Path(sys.executable).with_name(words[0])), *words[1:]]


def run(command, winner=None, **options):
    return subprocess.run(words_of(command, winner), capture_output=True, text=True, **options)


def in_turns(*commands, steps=10):
    """Runs each to its end in a copy of this folder, one at a time and so many steps a turn.

    The machine's drift then reaches all alike. Returns each one's losses and turns. A turn is its
    median step, by the script's own clock and with all that it does between steps.
    """
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "env": env}
    runs, losses, turns = {}, [[] for _ in commands], [[] for _ in commands]
    with tempfile.TemporaryDirectory() as folder:
        while not runs or any(process.returncode is None for process in runs.values()):
            for index, words in enumerate(commands):
                if index not in runs:
                    own = copy_scripts(f"{folder}/{index}")
                    runs[index] = psutil.Popen(words, cwd=own, **options)
                if runs[index].returncode is None:
                    found, times = _turn(runs[index], steps)
                    losses[index] += found
                    if len(times) == steps:
                        turns[index].append(median(b - a for a, b in pairwise(times)))
    return losses, turns


def _turn(process, steps):
    _signal(process, signal.SIGCONT)
    lines = "".join(islice(filter(_LOGGED.search, process.stdout), steps))
    losses, times = logged(lines)
    if len(times) < steps:
        assert process.wait() == 0, process.args
    else:
        _signal(process, signal.SIGSTOP)
    return losses, times


def _signal(process, number):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            each.send_signal(number)


def logged(output):
    """The loss of each step that a script printed, and the time at which it did."""
    pairs = [(float(loss), float(time)) for loss, time in _LOGGED.findall(output)]
    return [loss for loss, _ in pairs], [time for _, time in pairs]
