"""What a release promises: names, arguments, config keys, flags and trial ids.

At a release, `python tests/surface.py > tests/stored/surface-COMMIT.json` records it.
"""

import contextlib
import inspect
import io
import json
import re

import yaml

import orchestrator
from orchestrator.cli import main
from orchestrator.config.composer import composer
from orchestrator.config.grid import build_grid
from orchestrator.core.settings import flatten

COMMANDS = ["", "report", "compare", "submit", "job"]
REQUIRED = {
    "workload=custom": " workload._target_=json.loads",
    "workload=hf": " workload.name=gpt2",
    "workload=command": " workload.command=true",
}
SETTINGS = [
    "mode=infer precision=fp16 master_weights=true checkpointing=true clip_grad_norm=1 seed=3",
    "world_size=8 nodes=2 parallel=fsdp parallel.shard=2 parallel.tensor=2 parallel.context=2",
    "world_size=2 parallel.pipeline=2 parallel.schedule=gpipe accumulation=4 global_batch=32",
    "parallel.compress=bf16 parallel.bucket_mb=5 parallel.find_unused=true device=cuda",
    "capture=compile capture.mode=max-autotune capture.blocks=true cpus_per_rank=2",
    "env.A=1 +note=x placement.exclusive=true placement.labels.zone=b max_memory=1GiB price=2",
    "measure.steps=7 measure.pace_seconds=0 verify=false profile=true peak_tflops=3 timeout=5",
]


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([word for word in arguments if word])
    return out.getvalue()


def parameters_of(value):
    """Each one's name, kind and default."""
    if isinstance(value, type) and issubclass(value, Exception):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def members_of(value):
    if not isinstance(value, type) or issubclass(value, Exception):
        return []
    return sorted(name for name in dir(value) if not name.startswith("_"))


def flags_of(command):
    return sorted(set(re.findall(r"--[a-z][a-z-]+", printed(command, "--help"))))


def keys_of(overrides):
    documents = yaml.safe_load_all(printed(*overrides.split(), "--cfg", "job"))
    return dict(flatten(next(documents)))


def ids_of(overrides):
    with composer() as source:
        return [point.spec.id for point in build_grid(source, overrides.split()).points]


def record():
    with composer() as source:
        options = [f"{g}={name}" for g in source.groups() for name in source.options(g)]
    options = [option + REQUIRED.get(option, "") for option in options]
    names = {name: getattr(orchestrator, name) for name in orchestrator.__all__}
    defaults = keys_of("")
    groups = ("workload", "capture", "parallel", "optimizer", "schedule")
    return {
        "parameters": {name: parameters_of(value) for name, value in names.items()},
        "members": {name: found for name, value in names.items() if (found := members_of(value))},
        "flags": {command: flags_of(command) for command in COMMANDS},
        "keys": {"": defaults}
        | {
            option: {k: v for k, v in keys_of(option).items() if k.startswith(f"{group}.")}
            for option in options
            if (group := option.partition("=")[0]) in groups
        },
        "ids": {overrides: ids_of(overrides) for overrides in options + SETTINGS},
    }


if __name__ == "__main__":
    sections = (
        f"{json.dumps(title)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
        + "\n}"
        for title, rows in record().items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
