"""The training scripts of benchmarks/scripts, and running them as a user would."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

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


def run(command, winner=None, **options):
    """Untouched, or under `orchestrator apply`."""
    words = shlex.split(command.format(world_size=1))
    if winner:
        words = [sys.executable, "-m", "orchestrator", "apply", str(winner), "--", *words]
    else:
        words[0] = str(Path(sys.executable).with_name(words[0]))
    return subprocess.run(words, capture_output=True, text=True, **options)


def logged(output):
    """The loss of each step that a script printed, and the time at which it did."""
    pairs = [(float(loss), float(time)) for loss, time in _LOGGED.findall(output)]
    return [loss for loss, _ in pairs], [time for _, time in pairs]
