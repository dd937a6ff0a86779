"""A training script for torchrun. It takes each row of a results folder through `build_step`."""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import orchestrator
from orchestrator import Workload

BEFORE, AFTER = 3, 2


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        heads = x.unflatten(2, (2, 4)).transpose(1, 2)
        mixed = (self.attend or scaled_dot_product_attention)(heads, heads, heads)
        return x + self.down(self.up(mixed.transpose(1, 2).flatten(2)).tanh())


class Stem(nn.Module):
    """It has statistics on both sides of its blocks, and a weight that nothing uses."""

    def __init__(self, attend=None):
        super().__init__()
        self.stem, self.first_norm = nn.Linear(7, 8), nn.BatchNorm1d(4)
        self.blocks = nn.ModuleList([Block(attend), Block(attend)])
        self.last_norm, self.head = nn.BatchNorm1d(4), nn.Linear(8, 7)
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        x = self.first_norm(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(self.last_norm(x))


def stem(attend=None):
    return Workload(
        Stem(attend),
        lambda size, rng: torch.randn(size, 4, 7, generator=rng),
        lambda model, x: F.mse_loss(model(x), x),
    )


def builder_of(trial):
    arguments = dict(trial.config["workload"])
    module, _, name = arguments.pop("_target_").rpartition(".")
    return lambda: getattr(importlib.import_module(module), name)(**arguments)


def train(step, count):
    return [float(step(*micro_batches)) for micro_batches in step.batches(count)]


def start(trial, name):
    """Only rank 0 has the row's weights."""
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"]))
    workload = builder_of(trial) if name == "self_sharded" else builder_of(trial)()
    step = orchestrator.build_step(workload, trial)
    step.state_dict()  # which must change nothing
    losses = train(step, BEFORE)
    dcp.save(step.state_dict(), checkpoint_id=f"saved/{name}")
    return losses + train(step, AFTER)


def resume(trial, name):
    step = orchestrator.build_step(builder_of(trial), trial)
    state = step.state_dict()
    dcp.load(state, checkpoint_id=f"saved/{name}")
    step.load_state_dict(state)
    losses = train(step, 1)
    # Once more, into a step that has run, and as a `Stateful`.
    dcp.save({"step": step}, checkpoint_id="saved/again")
    train(step, 1)
    dcp.load({"step": step}, checkpoint_id="saved/again")
    return losses + train(step, AFTER - 1)


def keep_attention(trial, name):
    kept = torch.ops.aten.scaled_dot_product_attention
    return train(orchestrator.build_step(stem(kept), trial), 1)


if __name__ == "__main__":
    rows = {t.config["labels"]["case"]: t for t in orchestrator.load(sys.argv[1])}
    found = {}
    for action, row, checkpoint in json.loads(sys.argv[2]):
        try:
            result = globals()[action](rows[row], checkpoint)
        except orchestrator.OrchestratorError:
            print(result := traceback.format_exc(), file=sys.stderr)
        found[f"{action} {row} {checkpoint}"] = result
    Path(f"found{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    os._exit(0)
