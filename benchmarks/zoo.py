"""Capture on models that others wrote: whether it agrees with plain PyTorch, and how fast it is."""

import argparse
import contextlib
import math
import multiprocessing
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch._inductor.config
from architectures import ARCHITECTURES, FULL_SIZE, Builder
from common import check, empty_compile_cache, finish, race, ratio
from peers import plain_step
from torch._dynamo.utils import counters

import orchestrator
from orchestrator.core.errors import suggest
from orchestrator.core.options import CAPTURES
from orchestrator.runtime.backend.inductor import graphs_given

Step = Callable[[Any], torch.Tensor]
Outcome = tuple[str, Any]

BATCH_SIZE, STEPS, TOLERANCE = 2, 6, 1e-4
RACED = "llama,gpt2,bert,distilbert,t5,vit,resnet,whisper,mixtral,lora"
PATIENCE_S = 1800


def seed() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def seeded(build: Builder) -> orchestrator.Workload:
    seed()
    return build()


def draw(workload: orchestrator.Workload, count: int) -> list[Any]:
    rng = torch.Generator().manual_seed(0)
    return [workload.batch(BATCH_SIZE, rng) for _ in range(count)]


def captured(workload: orchestrator.Workload, mode: str, clip: float | None = 1.0) -> Step:
    optimizer = torch.optim.AdamW(workload.model.parameters())
    return orchestrator.capture_step(
        workload.model, workload.loss, optimizer, capture=mode, clip_grad_norm=clip
    )


def losses(step: Step, batches: Sequence[Any]) -> list[float]:
    # Seeded once, so that a step which draws too much or too little shows in the next.
    seed()
    return [step(batch).item() for batch in batches]


def compared(ours: Sequence[float], plain: Sequence[float]) -> tuple[str, str]:
    for number, (got, expected) in enumerate(zip(ours, plain, strict=True), 1):
        if not math.isclose(got, expected, rel_tol=TOLERANCE):
            return "WRONG", f"step {number}: loss {got:.7g}, and {expected:.7g} in plain PyTorch"
    return "same", ""


def failure(error: Exception) -> tuple[str, str]:
    message = " ".join(str(error).split())
    if isinstance(error, orchestrator.OrchestratorError):
        return "refused", message
    return "CRASH", f"{type(error).__name__}: {message[:300]}"


def parts_by_rounding_alone(build: Builder, mode: str, plain: Sequence[float]) -> bool:
    """Whether torch's own fused AdamW strays too, and ours agrees while given eager's weights."""
    control, theirs, ours = seeded(build), seeded(build), seeded(build)
    batches = draw(control, STEPS)
    if compared(losses(plain_step(control, fused=True), batches), plain)[0] == "same":
        return False
    steps = plain_step(theirs, clip=None), captured(ours, mode, clip=None)
    for batch in batches:
        ours.model.load_state_dict(theirs.model.state_dict())
        if compared(*(losses(step, [batch]) for step in steps))[0] != "same":
            return False
        expected, got = (gradients(workload.model) for workload in (theirs, ours))
        if (got - expected).norm() > TOLERANCE * expected.norm():
            return False
    return True


def gradients(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def agreement(build: Builder, mode: str) -> tuple[str, str]:
    """A verdict and its reason, for a few training steps with dropout on.

    It is `same`, `refused`, `WRONG`, `CRASH`, or `chaotic` for a model that magnifies rounding.
    """
    theirs, ours = seeded(build), seeded(build)
    plain = losses(plain_step(theirs), draw(theirs, STEPS))
    settings = contextlib.nullcontext()
    if mode in ("compile", "compile_harvest"):
        torch.compiler.reset()  # earlier models would count towards the limit on recompiling
        settings = torch._inductor.config.patch(fallback_random=True)  # eager's dropout masks
    try:
        with settings:
            verdict, detail = compared(losses(captured(ours, mode), draw(ours, STEPS)), plain)
            if verdict == "WRONG" and parts_by_rounding_alone(build, mode, plain):
                return "chaotic", detail
            return verdict, detail
    except Exception as error:
        return failure(error)


def isolated(work: Callable[[], Outcome]) -> Outcome:
    """Runs `work` in a forked process, so that even a segfault or a hang is only a row."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def report() -> None:
        try:
            writer.send(work())
        except Exception as error:
            writer.send(failure(error))

    process = context.Process(target=report)
    process.start()
    writer.close()
    try:
        if not reader.poll(PATIENCE_S):
            return "CRASH", f"no answer in {PATIENCE_S} s"
        return reader.recv()
    except EOFError:
        process.join()
        return "CRASH", f"the process ended with status {process.exitcode}"
    finally:
        process.kill()
        process.join()
        reader.close()


def score_agreement(names: Sequence[str], modes: Sequence[str]) -> None:
    def row(name: str, cells: Sequence[str]) -> None:
        print(f"{name:<18}" + "".join(f"{cell:<17}" for cell in cells).rstrip())

    row("model", modes)
    tallies = {mode: Counter() for mode in modes}
    for name in names:
        outcomes = {mode: isolated(partial(agreement, ARCHITECTURES[name], mode)) for mode in modes}
        row(name, [verdict for verdict, _ in outcomes.values()])
        for mode, (verdict, detail) in outcomes.items():
            tallies[mode][verdict] += 1
            if detail:
                print(f"      {mode}: {detail}")
    for mode, tally in tallies.items():
        share = tally["same"] / len(names)
        print(f"      {mode}: {tally['same']} of {len(names)} the same ({share:.0%})")
        if mode == "graph":
            check("graph: share of models the same as plain PyTorch", share, at_least=0.9)
        check(f"{mode}: wrong or crashed", tally["WRONG"] + tally["CRASH"], at_most=0)


def compilations() -> int:
    """Grows when Dynamo traces a frame, and when Inductor is given a graph by anyone."""
    return counters["frames"]["total"] + graphs_given()


def warm_up(step: Step, batches: Sequence[Any]) -> tuple[list[float], float]:
    """Passes over the batches until nothing compiles. Returns the first losses and the delay."""
    first, seconds, counts = [], [], []
    for _ in range(12):
        start = time.perf_counter()
        values = losses(step, batches)
        seconds.append(time.perf_counter() - start)
        counts.append(compilations())
        first = first or values
        # Work that the counters miss still shows as a slow pass.
        if len(counts) > 1 and counts[-1] == counts[-2] and 0.5 < seconds[-2] / seconds[-1] < 2:
            return first[:STEPS], max(0.0, sum(seconds) - len(seconds) * seconds[-1])
    raise RuntimeError(f"still compiling after {len(seconds)} passes over the batches")


def contest(build: Builder, count: int, rounds: int) -> Outcome:
    """`raced`, and each rival's time over that of `fused`."""
    workload = seeded(build)
    batches = draw(workload, count)
    steps = {
        "eager": plain_step(workload),
        "peer": plain_step(seeded(build), compiled=True, fused=True),
        "fused": captured(seeded(build), "fused"),
    }
    plain, _ = warm_up(steps["eager"], batches)
    # Ours goes first, so that it is not the peer who pays for starting the compiler.
    steps["fused"].pause_checks()  # as in a sweep's timed steps; capture.py times them
    ours, delay = warm_up(steps["fused"], batches)
    parting = compared(ours, plain)[1]
    losses_are = f"part from eager's at {parting}" if parting else "are eager's"
    print(f"      fused compiled in {delay:.1f} s; its losses {losses_are}")
    try:
        print(f"      peer compiled in {warm_up(steps['peer'], batches)[1]:.1f} s")
    except Exception as error:
        print(f"      the peer failed and is left out: {failure(error)[1]}")
        del steps["peer"]
    times = race(steps, batches, rounds)
    fused = times.pop("fused")
    return "raced", {rival: ratio(values, fused) for rival, values in times.items()}


def leads(name: str, build: Builder, count: int, rounds: int) -> dict[str, float]:
    """By rival; empty if the race could not be run."""
    print(name)
    verdict, result = isolated(partial(contest, build, count, rounds))
    if verdict != "raced":
        print(f"      {verdict}: {result}")
        return {}
    print("      " + ", ".join(f"{rival} / fused {lead:.2f}" for rival, lead in result.items()))
    return result


def score_speed(names: Sequence[str]) -> None:
    rows = [leads(name, ARCHITECTURES[name], count=10, rounds=15) for name in names]
    check("models that could not race", rows.count({}), at_most=0)
    for rival, least in (("eager", 4.0), ("peer", 2.2)):
        values = [row[rival] for row in rows if rival in row]
        mean = statistics.geometric_mean(values) if values else math.nan
        check(f"{rival} / fused, geometric mean of {len(values)}", mean, at_least=least)


def score_full_size(names: Sequence[str]) -> None:
    for name in names:
        lead = leads(name, FULL_SIZE[name], count=3, rounds=5).get("peer", math.nan)
        check(f"{name} at full size: peer / fused", lead, at_least=1.0)


def some_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"'{name}' is not known; {suggest(name, known)}")
        return names

    return parse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=("all", "agreement", "speed", "full"), default="all")
    parser.add_argument(
        "--models", type=some_of([*ARCHITECTURES | FULL_SIZE]), help="only these, as a,b"
    )
    parser.add_argument(
        "--modes", type=some_of(CAPTURES), default="harvest,graph", help="those of agreement"
    )
    parser.add_argument(
        "--warm", action="store_true", help="use Inductor's usual cache, not an empty one"
    )
    flags = parser.parse_args()
    small = [name for name in flags.models or ARCHITECTURES if name in ARCHITECTURES]
    full = [name for name in flags.models or FULL_SIZE if name in FULL_SIZE]
    parts = {
        "agreement": (partial(score_agreement, modes=flags.modes), small),
        "speed": (score_speed, small if flags.models else RACED.split(",")),
        "full": (score_full_size, full),
    }
    chosen = [part for name, part in parts.items() if flags.part in ("all", name) and part[1]]
    if not chosen:
        parser.error(f"--part {flags.part} has none of these models")

    # Imported once for all the forks. No operator may run here: its threads would not survive one.
    import transformers.modeling_utils

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.stdout.reconfigure(line_buffering=True)  # a child is ended as soon as it has answered
    torch.set_num_threads(1)
    with contextlib.nullcontext() if flags.warm else empty_compile_cache():
        for score, names in chosen:
            score(names)
    finish()


if __name__ == "__main__":
    main()
