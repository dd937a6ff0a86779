"""Changes of method that outdate stored rows. Each row says how many it was measured with."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from orchestrator.core.options import COMPILE
from orchestrator.core.spec import Spec
from orchestrator.core.trial import Trial


class Correction(NamedTuple):
    affects: Callable[[Spec, Trial], bool]
    reason: str


# Only ever append.
CORRECTIONS = (
    Correction(
        lambda spec, _: spec.capture_mode.replays_whole_step,
        "it is from a version that refused more models, and replayed checkpointed dropout wrongly",
    ),
    Correction(
        lambda spec, _: (
            spec.capture_mode is COMPILE and not (spec.sharded or spec.capture_options.blocks)
        ),
        "it is from a version that left the loss uncompiled",
    ),
    Correction(
        lambda _, trial: trial.status == "mismatch" or trial.is_in_doubt,
        "it is from a version whose reference could get other batches, draws and state",
    ),
    Correction(
        lambda spec, _: spec.sharded or spec.checkpointing,
        "it is from a version that shared dropout masks, moved recomputed statistics twice, and "
        "compared less",
    ),
    Correction(
        lambda _, trial: (
            bool(trial.metrics.get("input_wait_s")) or "DataLoader" in str(trial.error)
        ),
        "it is from a version that replaced a loader's sampler and class",
    ),
    Correction(
        lambda spec, _: spec.kind == "command" and bool(spec.workload.get("pattern")),
        "it is from a version that passed over steps with a number such as 1,280",
    ),
    Correction(
        lambda spec, _: spec.sharding.shards_parameters and spec.number_format.is_low,
        "it is from a version whose FSDP gathered fp32 weights in every precision",
    ),
    Correction(
        lambda spec, trial: spec.sharded and (trial.status != "ok" or spec.degree("pipeline") > 1),
        "it is from a version that laid out fewer models, and divided a pipeline by count",
    ),
    Correction(
        lambda spec, _: spec.kind == "script",
        "it is from a version that could miscount a script's samples, and time other batches",
    ),
)


def stamped(trial: Trial) -> Trial:
    if not trial.environment:  # nothing ran
        return trial
    return replace(trial, environment=trial.environment | {"corrections": len(CORRECTIONS)})


def why_outdated(trial: Trial, spec: Spec) -> str | None:
    missed = CORRECTIONS[trial.environment.get("corrections", 0) :] if trial.environment else ()
    return next((each.reason for each in missed if each.affects(spec, trial)), None)
