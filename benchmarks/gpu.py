"""The targets on one GPU. It needs no network. With `--device cpu` it is shrunk, and has none."""

import argparse
import contextlib
import dataclasses
import math

import models
import torch
from architectures import ARCHITECTURES
from common import check, finish, race, ratio, scratch
from harness.cases import model, run_cases
from peers import cuda_graph_step, plain_step

import orchestrator
from orchestrator.workloads import gpt

SCOREBOARD = ("llama", "gpt2", "bert", "t5", "mixtral", "vit", "resnet", "whisper", "clip", "swin")
MODES = ("eager", "compile", "harvest", "graph", "fused")


@dataclasses.dataclass
class Scale:
    device: str

    @property
    def is_real(self):
        return self.device == "cuda"

    def pick(self, real, shrunk):
        return real if self.is_real else shrunk

    def target(self, name, value, **bounds):
        check(name, value, **self.pick(bounds, {"at_least": 0}))

    def on_device(self, build):
        torch.manual_seed(0)
        workload = build()
        workload.model.to(self.device)
        return workload

    def batches(self, workload, size, count):
        rng = torch.Generator().manual_seed(0)
        return [tuple(t.to(self.device) for t in workload.batch(size, rng)) for _ in range(count)]

    def race(self, steps, batches, rounds):
        return race(steps, batches, rounds, torch.get_device_module(self.device).synchronize)

    def sweep(self, *overrides, call=orchestrator.sweep):
        with scratch() as folder:
            settings = [f"device={self.device}", "measure.repeats=1", f"output={folder}"]
            return call([*overrides, *settings], quiet=True)

    @property
    def gpt(self):
        # The vocabulary is padded to a multiple of 64, as is usual for tensor cores.
        sizes = self.pick(["workload.size=124m", "workload.vocab=50304"], [])
        return ["workload=gpt", *sizes, "precision=bf16", "clip_grad_norm=1.0"]


def launch_bound(scale):
    for build, size in ((models.deep_mlp, 8), (models.tiny_gpt, 2)):
        name, workload = build.__name__, scale.on_device(build)
        batches = scale.batches(workload, size, scale.pick(50, 3))
        optimizer = torch.optim.AdamW(workload.model.parameters())
        steps = {
            "eager": plain_step(scale.on_device(build)),
            "by hand": cuda_graph_step(scale.on_device(build), batches[0]),
            "graph": orchestrator.capture_step(
                workload.model, workload.loss, optimizer, capture="graph", clip_grad_norm=1.0
            ),
        }
        steps["graph"].pause_checks()
        times = scale.race(steps, batches, scale.pick(15, 3))
        scale.target(f"{name}: eager / graph", ratio(times["eager"], times["graph"]), at_least=3)
        behind = ratio(times["graph"], times["by hand"])
        scale.target(f"{name}: graph / hand-written", behind, at_most=1.05)


def gpt2(scale):
    """Five modes, a hand-written graph, and the plan's memory."""
    size, modes = scale.pick((16, MODES), (2, ("eager", "graph")))
    settings = [*scale.gpt, f"batch_size={size}", "verify=false"]
    trials = {
        t.capture_used: t for t in scale.sweep(*settings, f"capture={','.join(modes)}") if _ran(t)
    }
    check("GPT-2: modes that ran", len(trials), at_least=len(modes))
    for mode, trial in trials.items():
        seconds, mfu = trial.metrics["step_time_s"], trial.metrics["mfu"]
        print(f"      {mode}: {seconds * 1e3:.1f} ms, MFU {mfu:.1%}")
    best = max(trial.metrics["mfu"] for trial in trials.values())
    scale.target("GPT-2: the best MFU (the target is for an H100)", best, at_least=0.45)
    (planned,) = scale.sweep(*settings, call=orchestrator.plan)
    share = planned.metrics["peak_memory_bytes"] / trials["eager"].metrics["peak_memory_bytes"]
    scale.target("GPT-2: planned / allocated memory", share, at_least=0.95, at_most=1.05)
    if reserved := planned.metrics.get("predicted_reserved_bytes"):
        share = reserved / trials["eager"].metrics["peak_reserved_bytes"]
        scale.target("GPT-2: planned / reserved memory", share, at_least=0.95, at_most=1.05)

    arguments = {k: v for k, v in trials["eager"].config["workload"].items() if k != "_target_"}
    workload = scale.on_device(lambda: gpt.build(**arguments))
    workload.loss = torch.autocast(scale.device, torch.bfloat16, cache_enabled=False)(workload.loss)
    batches = scale.batches(workload, size, 5)
    (times,) = scale.race({"by hand": cuda_graph_step(workload, batches[0])}, batches, 3).values()
    behind = trials["graph"].metrics["step_time_s"] / min(times)
    scale.target("GPT-2: graph / hand-written", behind, at_most=1.05)


def architecture(case):
    return ARCHITECTURES[case]()


def scoreboard(scale):
    names = scale.pick(SCOREBOARD, SCOREBOARD[:1])
    settings = {"capture": "graph", "device": scale.device, "batch_size": 2}
    cases = {name: {"workload": model("gpu.architecture", case=name), **settings} for name in names}
    with scratch() as folder, contextlib.chdir(folder):
        trials = run_cases(cases).values()
    verified = sum(_ran(trial) and bool(trial.verified) for trial in trials)
    check("scoreboard models verified under graph", verified, at_least=len(names))


def largest(scale):
    """A CPU is given a limit, since its own would take the machine down."""
    search = scale.pick(["batch_size=64", "largest.step=32"], ["max_memory=4MB", "largest.step=4"])
    quick = ["verify=false", "measure.warmup=1", "measure.steps=1", "measure.pace_seconds=0"]
    results = scale.sweep(*scale.gpt, *search, *quick, "largest.key=batch_size")
    sizes = {"ok": [], "oom": []}
    for trial in results:
        sizes.get(trial.status, []).append(trial.config["batch_size"])
    print(f"      {sizes}")
    check(
        "largest: trials that ended otherwise",
        len(results) - sum(map(len, sizes.values())),
        at_most=0,
    )
    check(
        "largest: the batch that fitted",
        max(sizes["ok"], default=0),
        at_least=1,
        at_most=min(sizes["oom"], default=math.inf),
    )


def _ran(trial):
    if trial.status != "ok":
        print(f"      {trial.status}: {trial.error}")
    return trial.status == "ok"


PARTS = {part.__name__: part for part in (launch_bound, gpt2, scoreboard, largest)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu tries the script out")
    for name in options.parts:
        PARTS[name](Scale(options.device))
    finish()
