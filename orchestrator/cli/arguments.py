"""From a command line to a grid."""

import re

from orchestrator.config.composer import composer
from orchestrator.config.flags import parse_flags, print_if_asked
from orchestrator.config.grid import Grid, build_grid
from orchestrator.config.python_values import written
from orchestrator.core.script import Invocation
from orchestrator.host.machine import version_of

USAGE = """\
Find the fastest correct way to run a PyTorch model.

  orchestrator tune [OVERRIDE...] -- python train.py ...
                                   search the settings for a script, which stays as it is
  orchestrator apply DIR -- python train.py ...
                                   run the real training with the winner
  orchestrator OVERRIDE...         run a trial or a sweep, and rank it
  orchestrator tune OVERRIDE...    search the space for the best, in a part of the runs
  orchestrator plan OVERRIDE...    estimate FLOPs and memory, and run nothing
  orchestrator report DIR          show stored results
  orchestrator compare BASE NEW    exit 1 on a real slowdown between two results folders
  orchestrator submit --address URL [--no-wait] -- OVERRIDE...
                                   run the sweep as a Ray job, and bring its results here
  orchestrator job status|attach|fetch|stop DIR
  orchestrator doctor [ray.address=HOST:PORT]
                                   check this machine or a cluster

  orchestrator workload=gpt batch_size=8,16 world_size=1,2 capture=eager,fused

Flags:
  --format table|json|csv|markdown|html, --out FILE   how and where results are printed
  --config-dir DIR, --config-name NAME                your own groups, experiments and config
  --cfg job [--resolve]                               show the config and run nothing
  -sc install=bash                                    print the script for shell completion
  --version, --hydra-help
"""


def read_grid(arguments: list[str], *, search: bool = False) -> Grid | None:
    """None if the flags only asked for something to be printed."""
    if "--version" in arguments:
        print(f"orchestrator {version_of('ray-torch-orchestrator') or '(not installed)'}")
        return None
    flags = parse_flags(arguments)
    commands = list(dict.fromkeys(re.findall(r"^  orchestrator ([a-z]+) ", USAGE, re.MULTILINE)))
    if print_if_asked(flags, USAGE, commands):
        return None
    with composer(flags.config_dirs, flags.config_name) as source:
        return build_grid(source, flags.overrides, search=search)


def with_script(arguments: list[str]) -> list[str]:
    """A command after `--` is short for workload=script. Overrides may stand there too."""
    if "--" not in arguments:
        return arguments
    cut = arguments.index("--")
    own, command = arguments[:cut], arguments[cut + 1 :]
    if all("=" in word or word.startswith("~") for word in command):
        return arguments
    ranks = Invocation.of(command).ranks_per_node
    # An interpolation in it is the script's own.
    words = [re.sub(r"(\\*)\$\{", r"\1\1\\${", word) for word in command]
    script = ["workload=script", f"workload.command={written(words)}"]
    return [*script, *([f"world_size={ranks}"] if ranks else []), *own]
