"""From a command line to a grid."""

import re

from orchestrator.config.composer import composer
from orchestrator.config.flags import parse_flags, print_if_asked
from orchestrator.config.grid import Grid, build_grid
from orchestrator.config.python_values import written
from orchestrator.core.script import Invocation
from orchestrator.host.machine import version_of

USAGE = """\
Find the fastest correct way to run your PyTorch training, and learn why.

Speed up a script, which stays as it is:
  orchestrator tune [KEY=VALUE...] -- python train.py ...   search for the best settings
  orchestrator apply DIR -- python train.py ...             train with the winner

Study a model:
  orchestrator KEY=A,B ...         run every combination, and rank them
  orchestrator tune KEY=A,B ...    search for the best, in fewer runs
  orchestrator plan KEY=VALUE ...  predict speed, memory and cost, with no GPU

Read results:
  orchestrator report DIR          show a results folder
  orchestrator compare BASE NEW    exit 1 if the new results are slower

Use a cluster:
  orchestrator doctor [ray.address=HOST:PORT]                   check it, or this machine
  orchestrator doctor --out FILE                                also measure it, for plan.hardware
  orchestrator submit --address URL [--no-wait] -- KEY=A,B ...  run a sweep as a Ray job
  orchestrator job status|attach|fetch|stop DIR                 follow that job

For example:
  orchestrator workload=gpt batch_size=8,16 capture=eager,fused output=runs/a
  orchestrator plan workload=gpt workload.size=1558m world_size=8 plan.gpu=h100 --search

Common keys (KEY=VALUE sets one, and KEY=A,B tries both):
  workload          the model: a built-in one, hf with workload.name=MODEL, or custom with
                    workload._target_=MODULE.FUNCTION
  batch_size        samples in one micro-batch of one data-parallel replica
  accumulation      micro-batches in one optimizer step
  global_batch      samples in one optimizer step; held fixed while other keys vary
  world_size        how many ranks (processes, one for each GPU)
  precision         fp32, tf32, bf16, fp16 or fp8
  capture           eager, or a way to compile or replay the step, such as fused
  parallel          how the replicas share the weights: ddp, zero1 or fsdp
  parallel.tensor   ranks that split each layer; also .pipeline, .context and .expert
  checkpointing     recompute activations to save memory: true, selective, or a share like 0.5
  profile           true finds what limits each trial
  verify            false skips the check against plain eager fp32
  measure.repeats   a fixed number of runs for each trial; 1 is a quick look
  output            the results folder; naming it again resumes
  tune.seconds      how long to search; tune.budget limits the configurations instead
  plan.gpu          the GPU to predict for, such as h100
  plan.tokens       the length of the training; with price (a GPU-hour), it gives the cost
  ray.address       a cluster to join: HOST:PORT or auto
docs/config.md describes every key, and --cfg job prints their values.

Flags:
  --format table|json|csv|markdown|html   how results are printed
  --out FILE                              write them to a file
  --search                                with plan: also choose the layout and the micro-batch
  --config-dir DIR, --config-name NAME    use your own groups, experiments and config
  --cfg job [--resolve]                   print the config, and run nothing
  -sc install=bash                        print the script for shell completion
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
