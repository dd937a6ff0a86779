"""What each of the winner's settings contributed."""

from collections.abc import Collection
from typing import Any

from orchestrator.core.results import Ranked
from orchestrator.core.stats import Estimate
from orchestrator.core.study import metric_of
from orchestrator.core.trial import Trial
from orchestrator.report import labels
from orchestrator.report.document import Effect
from orchestrator.report.variants import Variants


def effects(results: Ranked, variants: Variants, best: int, base: int) -> list[Effect]:
    """From the trial that lacks only that setting, or else from the estimate of a search."""
    changed = variants.differing(best, base)
    # Only rows that lie between the two can be the winner with something put back.
    between: dict[frozenset[str], Trial] = {}
    for index, trial in enumerate(results):
        put_back = frozenset(variants.differing(index, best))
        if trial.runs and put_back.isdisjoint(variants.differing(index, base)):
            between.setdefault(put_back, trial)
    shared = [key for key in changed if key in variants.rows[best] and key in variants.rows[base]]
    found, left = [], set(changed)

    def add(keys: Collection[str], factor: Estimate | None, *, measured: bool = True) -> None:
        if factor:
            now, before = (variants.label(row, sorted(keys)) for row in (best, base))
            found.append(Effect(now, before, factor, measured))
            left.difference_update(keys)

    for key in shared:
        # An option of a group takes its own keys with it.
        keys = {key, *(one for one in changed if one.startswith(f"{key}.") and one not in shared)}
        add(keys, gain_over(results, between.get(frozenset(keys))))
    for stored in results.study.search.get("effects", ()):
        settings = stored["settings"]
        keys = {key.removeprefix("labels.") for key in settings}
        is_current = _holds(settings, variants.rows[best])
        if keys <= left and is_current and _holds(stored["instead_of"], variants.rows[base]):
            add(keys, Estimate(stored["factor"]), measured=stored["measured"])
    if left:  # keys that move together, as under `zip`
        add(set(left), gain_over(results, between.get(frozenset(left))))
    return sorted(found, key=lambda effect: -effect.factor.value)


def gain_over(results: Ranked, other: Trial | None) -> Estimate | None:
    """How many times as good as `other` the winner is, by the first objective."""
    goal, best = results.study.goals[0], results.best
    if other is None or best is None:
        return None
    mine, theirs = (metric_of(trial.metrics, goal.metric) or 0 for trial in (best, other))
    if mine <= 0 or theirs <= 0:  # ratios mean nothing across zero
        return None
    if other is results.baseline and goal.metric == "samples_per_s":
        return results.speedup(best)
    if not goal.follows_step_time or results.study.obstacle(other.metrics):
        return Estimate((mine / theirs) ** goal.sign)
    value, low, high = results.against_best(other)
    return Estimate(1 / value, high and 1 / high, low and 1 / low)


def _holds(settings: dict[str, Any], row: dict[str, Any]) -> bool:
    """A folder's best row need not be the winner of its last search."""
    return all(
        labels.text(row.get(key.removeprefix("labels."))).lower() == labels.text(value).lower()
        for key, value in settings.items()
    )
