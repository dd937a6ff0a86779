"""One trial's profile as text."""

from orchestrator.core import units
from orchestrator.core.module_tree import ModuleTree
from orchestrator.core.trial import Trial
from orchestrator.report.terminal import wrapped

_MOST_OPERATORS = 8
_LONGEST_NAME = 56


def profile_text(trial: Trial, depth: int) -> str:
    profile = trial.profile
    step = sum(profile["phases_s"].values())
    phases = ", ".join(
        f"{name} {units.seconds(seconds)} ({seconds / step:.0%})"
        for name, seconds in profile["phases_s"].items()
    )
    memory = ", ".join(
        f"{name} {units.size(trial.metrics[f'{name}_bytes'])}"
        for name in ("parameter", "gradient", "optimizer", "activation")
    )
    rows = [("operator", "calls", "time", "FLOP/byte", "of roof")]
    for operator in profile["operators"][:_MOST_OPERATORS]:
        placed = operator["intensity"] is not None
        rows.append(
            (
                operator["name"][:_LONGEST_NAME],
                str(operator["calls"]),
                units.seconds(operator["seconds"]),
                f"{operator['intensity']:.3g}" if placed else "",
                units.percent(operator["of_roof"]) if placed else "",
            )
        )
    sections = [
        wrapped(
            [f"Time: {phases}; {profile['launches_per_step']:,} launches", f"Memory: {memory}"]
        ),
        units.aligned(rows),
    ]
    if profile["modules"]:
        sections.append(ModuleTree.from_dict(profile["modules"]).table(depth))
    sections.append(wrapped([f"Traces for ui.perfetto.dev: {', '.join(profile['traces'])}"]))
    return "\n\n".join(sections)
