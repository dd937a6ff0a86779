"""What `tune` has to say of its winner."""

from typing import Any

from orchestrator.core.results import Ranked
from orchestrator.core.trial import Trial
from orchestrator.report import labels
from orchestrator.report.ranking import times

# Keys that can change what is learnt, not only how fast. The global batch is looked at apart.
_TRAINING = (
    "precision",
    "master_weights",
    "parallel.compress",
    "clip_grad_norm",
    "seed",
    "loader.workers",
)
_TRAINING_GROUPS = ("workload", "data", "optimizer", "schedule")
_ONLY_SPEED = ("optimizer.fused", "optimizer.foreach", "workload.channels_last", "workload.meta")


def advice(results: Ranked) -> list[str]:
    """Nothing, if the results are not those of a search."""
    search, best, base = results.study.search, results.best, results.baseline
    if not search:
        return []
    lines = [f"Ran {len(results)} of {search['size']:,} configurations."]
    lines += [f"Skipped {count}: {reason}." for reason, count in search["skipped"].items()]
    if best is None or base is None:
        return lines
    for effect in search["effects"]:
        now, before = (_label(effect[side]) for side in ("settings", "instead_of"))
        how = "measured" if effect["measured"] else "estimated from the other trials"
        lines.append(f"{now} gives {effect['factor']:.2f}x against {before} ({how}).")
    changed = [
        _label({key: value})
        for effect in search["effects"]
        for key, value in effect["settings"].items()
        if key in _TRAINING
        or (key.partition(".")[0] in _TRAINING_GROUPS and key not in _ONLY_SPEED)
    ]
    if _batch(best) != _batch(base):
        changed.append(f"a global batch of {_batch(best)}, not {_batch(base)}")
    if best.config["mode"] == "train" and best is not base:
        lines.append(
            f"This changes the training itself, so check that it learns: {'; '.join(changed)}."
            if changed
            else "None of these changes the training itself."
        )
    same = next((trial for trial in results.contenders if _batch(trial) == _batch(base)), best)
    if same is not best and (speedup := results.speedup(same)):
        row = next(number for number, trial in enumerate(results, 1) if trial is same)
        lines.append(f"At the baseline's global batch, the best is #{row}: {times(speedup)}.")
    return lines


def _batch(trial: Trial) -> int | None:
    return trial.metrics.get("samples_per_step")


def _label(settings: dict[str, Any]) -> str:
    return labels.label(settings, list(settings))
