"""The answer of `plan --search`: the layouts to show, or what comes nearest to fitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import nsmallest

from orchestrator.core import units
from orchestrator.core.errors import ConfigError
from orchestrator.core.space import Settings, Space
from orchestrator.core.spec import Point
from orchestrator.core.trial import Trial
from orchestrator.driver.plan.planner import Planner
from orchestrator.driver.plan.search import Candidate, LayoutSearch, confirmed

_SHOWN, _NEAREST_SHOWN = 10, 3


@dataclass
class Shortlist:
    # The fastest first.
    trials: list[Trial]
    # Of those that fit: each one's settings and point, with `device` as the user left it.
    fitting: list[tuple[Settings, Point]]
    considered: int
    nearest: str | None


def shortlist(planner: Planner, spaces: Sequence[Space]) -> Shortlist:
    planner.target = replace(planner.target, knows_the_cpu=True)
    # With the space and the swept settings that each is from.
    found: dict[Candidate, tuple[Space, Settings]] = {}
    causes: list[str] = []
    for space in spaces:
        for swept in space:
            base = planner.settle(space.point(swept)).spec
            if (hardware := planner.target.hardware(base)) is None:
                raise ConfigError("--search needs to know the GPU; set plan.gpu or plan.hardware")
            if not hardware.flops(base.precision):
                raise ConfigError(f"{hardware.name} has no rate for precision={base.precision}")
            result = LayoutSearch(planner, base, space.given, hardware).run()
            found |= dict.fromkeys(result.candidates, (space, swept))
            samples = base.global_batch or base.samples_per_step
            causes += [*result.causes, f"global_batch={samples} does not divide over the replicas"]
    if not found:
        raise ConfigError(f"--search finds no layout that can run: {causes[0].splitlines()[0]}")
    shown, points = confirmed(partial(_to_show, list(found))), []
    for each in shown:
        space, swept = found[each]
        points.append((settings := swept | each.settings, space.point(settings)))
    trials = planner.rows([point for _, point in points])
    if (over := shown[0].memory_share - 1) <= 0:
        return Shortlist(trials, points, len(found), None)
    needs = trials[0].metrics.get(
        "predicted_reserved_bytes", trials[0].metrics["peak_memory_bytes"]
    )
    nearest = (
        f"Nothing fits. The nearest is #1, which needs {units.size(needs)} a rank: "
        f"{over:.0%} too much."
    )
    return Shortlist(trials, [], len(found), nearest)


def _to_show(found: list[Candidate]) -> list[Candidate]:
    fits = sorted((each for each in found if each.memory_share <= 1), key=lambda each: each.rank)
    return _varied(fits) or nsmallest(_NEAREST_SHOWN, found, lambda each: each.memory_share)


def _varied(ranked: list[Candidate]) -> list[Candidate]:
    """The fastest, and the fastest of each precision, capture mode and number of ranks."""
    firsts = {
        (each.spec.precision, each.spec.capture_mode, each.spec.world_size): place
        for place, each in reversed(list(enumerate(ranked)))
    }
    return [ranked[place] for place in sorted({*range(min(_SHOWN, len(ranked))), *firsts.values()})]
