"""`fused` against eager and `torch.compile`, on one CPU thread."""

import argparse
import runpy
import time

import torch
from common import HERE, check, empty_compile_cache, finish, race, ratio, scratch
from peers import plain_step

import orchestrator

# Batch size, steps a round, and the least speed-up over eager.
LAUNCH_BOUND = {"deep_mlp": (8, 40, 8.0), "tiny_gpt": (2, 25, 2.5)}
COMPUTE_BOUND = {"wide_mlp": (512, 2), "convnet": (32, 2)}


def seeded(build):
    torch.manual_seed(0)
    return build()


def captured(build, mode):
    workload = seeded(build)
    optimizer = torch.optim.AdamW(workload.model.parameters())
    return orchestrator.capture_step(
        workload.model, workload.loss, optimizer, capture=mode, clip_grad_norm=1.0
    )


def contest(name, build, size, count):
    print(name)
    steps = {
        "eager": plain_step(seeded(build)),
        "compile": plain_step(seeded(build), compiled=True),
        "compile, fused AdamW": plain_step(seeded(build), compiled=True, fused=True),
        **{mode: captured(build, mode) for mode in ("harvest", "graph", "fused")},
    }
    for mode in ("graph", "fused"):
        steps[mode].pause_checks()  # as in a sweep's timed steps; `checks` times them
    rng, make_batch = torch.Generator().manual_seed(0), build().batch
    batches = [make_batch(size, rng) for _ in range(max(5, count))]
    losses = {mode: torch.stack([step(b) for b in batches[:5]]) for mode, step in steps.items()}
    if name in LAUNCH_BOUND:
        error = (losses["fused"] / losses["eager"] - 1).abs().max().item()
        check(f"{name}: relative difference of five losses", error, at_most=1e-5)
    return race(steps, batches[:count], rounds=21)


def checks(build, size, count=8192):
    """The shares of a long `fused` run that go to watching the loop, and to recording again."""
    step, watching, recording = captured(build, "fused"), [], []

    def timing(owner, name, spent):
        function = getattr(owner, name)

        def timed(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        setattr(owner, name, timed)

    batch = build().batch(size, torch.Generator().manual_seed(0))
    for _ in range(count):
        step(batch)
    timing(step._replays, "follow", watching)
    timing(step.update.static, "is_outdated", watching)
    timing(step._replays, "_graph_for", recording)
    start = time.perf_counter()
    for _ in range(count):
        step(batch)
    whole = time.perf_counter() - start
    print(f"      deep_mlp: recording again / run: {sum(recording) / whole:.3g}")
    check("deep_mlp: checks at each step / run", sum(watching) / whole, at_most=0.05)


def warm_start():
    with scratch() as folder:
        for name, (size, _, _) in LAUNCH_BOUND.items():
            overrides = ["workload=custom", f"workload._target_=models.{name}", "capture=fused"]
            overrides += [f"batch_size={size}", "clip_grad_norm=1", "device=cpu", "verify=false"]
            best = orchestrator.run([*overrides, f"output={folder}"], quiet=True)
            cold, *warm = (run["setup_time_s"] + run["capture_time_s"] for run in best.runs)
            assert best.metrics["capture_cache"] == "cold"
            print(f"      {name}: ready in {cold:.1f} s cold, {max(warm):.1f} s warm")
            check(f"{name}: warm / cold", max(warm) / cold, at_most=0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", help="a file whose deep_mlp and tiny_gpt replace ours")
    builders = runpy.run_path(str(HERE / "models.py"))
    if other := parser.parse_args().models:
        builders |= runpy.run_path(other)
    torch.set_num_threads(1)
    with empty_compile_cache():
        warm_start()
        for name, (size, count, least) in LAUNCH_BOUND.items():
            times = contest(name, builders[name], size, count)
            check(f"{name}: eager / fused", ratio(times["eager"], times["fused"]), at_least=least)
            lead = ratio(times["compile, fused AdamW"], times["fused"])
            check(f"{name}: compile with fused AdamW / fused", lead, at_least=1.8)
        checks(builders["deep_mlp"], LAUNCH_BOUND["deep_mlp"][0])
        for name, (size, count) in COMPUTE_BOUND.items():
            times = contest(name, builders[name], size, count)
            check(f"{name}: compile / fused", ratio(times["compile"], times["fused"]), at_least=1.0)
    finish()


if __name__ == "__main__":
    main()
