"""`compare`: has any configuration become slower between two results folders?"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.core import stats, units
from orchestrator.core.errors import ConfigError
from orchestrator.core.options import CPU
from orchestrator.core.settings import digest, flatten, settings_of
from orchestrator.core.spec import Spec, without_later_defaults
from orchestrator.core.trial import Trial
from orchestrator.report import drift, labels
from orchestrator.report.variants import Variants

# Keys that say how to measure or report, and not what.
_NOT_WHAT = ("measure", "verify", "profile", "peak_tflops", "price", "timeout")
# One run says nothing of the noise between runs, so only a change beyond this is believed.
_UNKNOWN_NOISE = 0.25
# These change the time of the fixed work too, so allowing for the pace would hide their effect.
_SETS_THE_PACE = ("cpu", "python", "torch")


@dataclass
class Change:
    label: str
    # "slower", "faster", "same", "unclear", or the status that it now fails with.
    verdict: str
    # The new step time over the old.
    ratio: stats.Estimate | None = None
    # The same with no allowance for the machine's pace, where `ratio` has one.
    as_timed: float | None = None


@dataclass
class Comparison:
    changes: list[Change]
    # The last is the conclusion.
    remarks: list[str]
    threshold: float
    # For each change: the two trials, and the settings that tell it from the others.
    pairs: list[tuple[Trial, Trial]]
    variants: Variants

    @property
    def regressed(self) -> bool:
        return any(change.verdict not in ("faster", "same", "unclear") for change in self.changes)

    def to_dict(self) -> dict[str, Any]:
        changes = [asdict(c) | {"ratio": c.ratio and c.ratio._asdict()} for c in self.changes]
        return {"regressed": self.regressed, "changes": changes, "remarks": self.remarks}


def compare(
    base: Sequence[Trial], new: Sequence[Trial], threshold: float, *, as_timed: bool = False
) -> Comparison:
    before, after = _by_config(base), _by_config(new)
    pairs = [(old, after[key]) for key, old in before.items() if key in after and old.runs]
    if not pairs:
        raise ConfigError(f"the folders have no measured configuration in common{_hint(base, new)}")
    settings = [settings_of(_what(old), old.choices) for old, _ in pairs]
    variants = Variants(settings)
    keys = variants.keys
    unpaced = ["" if as_timed else _why_unpaced(old, now) for old, now in pairs]
    changes = [
        _change(labels.label(row, keys) or old.id, old, now, threshold, paced=why is None)
        for row, (old, now), why in zip(settings, pairs, unpaced, strict=True)
    ]
    remarks = _environments(*zip(*pairs, strict=True))
    for side, only in (("base", before.keys() - after), ("new", after.keys() - before)):
        if only:
            remarks.append(f"Configurations left out: {len(only)} only in the {side} folder.")
    if None in unpaced:
        remarks.append("Where 'as timed' is given, the step time allows for the machine's pace.")
    for why, count in Counter(filter(None, unpaced)).items():
        remarks.append(
            f"{units.several(count, 'row')} without allowance for the machine's pace: {why}."
        )
    if any(change.ratio and change.ratio.low is None for change in changes):
        remarks.append(
            f"With only one run, the noise is unknown; it is taken to be {_UNKNOWN_NOISE:.0%}."
        )
    if any(change.verdict == "unclear" for change in changes):
        remarks.append(
            "Where it is unclear, the noise could hide a slowdown; raise measure.repeats."
        )
    comparison = Comparison(changes, remarks, threshold, pairs, variants)
    beyond = f"beyond both the noise and {threshold:.1%}"
    remarks.append(f"{'A' if comparison.regressed else 'No'} slowdown {beyond}.")
    return comparison


def _why_unpaced(old: Trial, new: Trial) -> str | None:
    """None if the pace can be allowed for, and empty where nobody would expect that."""
    if min(len(old.runs), len(new.runs)) < 2 or new.config.get("device") != CPU.name:
        return ""
    if not all("pace" in run for run in old.runs + new.runs):
        return "a run has none on record; see measure.pace_seconds"
    before, after = labels.environment_of([old]), labels.environment_of([new])
    changed = [name for name in _SETS_THE_PACE if before.get(name) != after.get(name)]
    return f"{changed[0]} differs" if changed else None


def _change(label: str, old: Trial, new: Trial, threshold: float, *, paced: bool) -> Change:
    if not new.runs:
        return Change(label, new.status)
    timed = stats.ratio(*([run["step_time_s"] for run in trial.runs] for trial in (new, old)))
    ratio = drift.ratio_at_equal_pace(new.runs, old.runs, threshold) if paced else timed
    return Change(label, _verdict(ratio, threshold), ratio, timed.value if paced else None)


def _verdict(ratio: stats.Estimate, threshold: float) -> str:
    least = 1 + (threshold if ratio.low else max(threshold, _UNKNOWN_NOISE))
    if (ratio.is_not_one or ratio.low is None) and not 1 / least <= ratio.value <= least:
        return "slower" if ratio.value > 1 else "faster"
    return "same" if ratio.high and ratio.high <= least else "unclear"


def _what(trial: Trial) -> dict[str, Any]:
    """Defaults stand in for keys that an earlier version did not have."""
    config = without_later_defaults(asdict(Spec()) | trial.config)
    return {key: value for key, value in config.items() if key not in _NOT_WHAT}


def _by_config(trials: Iterable[Trial]) -> dict[str, Trial]:
    oldest_first = sorted(trials, key=lambda trial: trial.finished_at or "")
    newest = {digest(_what(trial)): trial for trial in oldest_first}
    return dict(sorted(newest.items(), key=lambda item: item[1].position))


def _hint(base: Sequence[Trial], new: Sequence[Trial]) -> str:
    if not (base and new):
        return ""
    first, second = (dict(flatten(_what(side[0]))) for side in (base, new))
    differing = [key for key in first | second if first.get(key) != second.get(key)]
    return f"; their best rows differ in {', '.join(differing[:5])}" if differing else ""


def _environments(base: Sequence[Trial], new: Sequence[Trial]) -> list[str]:
    before, after = labels.environment_of(base), labels.environment_of(new)
    remarks = [
        f"{name} differs: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in before | after
        if after and before.get(name) != after.get(name)
    ]
    edited = {
        name
        for old, now in zip(base, new, strict=True)
        for name, mark in old.sources.items()
        if now.sources.get(name, mark) != mark
    }
    return remarks + [f"{name} differs" for name in sorted(edited)]
