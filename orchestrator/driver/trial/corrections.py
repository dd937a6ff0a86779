"""Changes of method that outdate stored rows. Each row says how many it was measured with."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from orchestrator.core.options import COMPILE
from orchestrator.core.spec import Spec
from orchestrator.core.trial import Trial


class Correction(NamedTuple):
    affects: Callable[[Spec], bool]
    reason: str


# Only ever append.
CORRECTIONS = (
    Correction(
        lambda spec: spec.capture_mode.replays_whole_step,
        "it is from a version that refused more models, and replayed checkpointed dropout wrongly",
    ),
    Correction(
        lambda spec: (
            spec.capture_mode is COMPILE and not (spec.sharded or spec.capture_options.blocks)
        ),
        "it is from a version that left the loss uncompiled",
    ),
)


def stamped(trial: Trial) -> Trial:
    if not trial.environment:  # nothing ran
        return trial
    return replace(trial, environment=trial.environment | {"corrections": len(CORRECTIONS)})


def why_outdated(trial: Trial, spec: Spec) -> str | None:
    missed = CORRECTIONS[trial.environment.get("corrections", 0) :] if trial.environment else ()
    return next((correction.reason for correction in missed if correction.affects(spec)), None)
