"""What each of the winner's settings contributed."""

import math
from typing import Any

from orchestrator.core.space import Place, Space
from orchestrator.driver.search.tune.proposer import in_logarithms
from orchestrator.driver.search.tune.surrogate import Surrogate


def effects(
    space: Space, scores: dict[Place, float], winner: Place, baseline: Place
) -> list[dict[str, Any]]:
    """For each setting that differs: how many times better the winner is than without it."""
    if min(scores.values()) <= 0 <= max(scores.values()):
        return []  # ratios mean nothing across zero
    logs = dict(zip(scores, in_logarithms(list(scores.values())), strict=True))
    model = Surrogate(space.dimensions, list(logs), list(logs.values()))
    found = []
    for axis, levels in enumerate(space.dimensions):
        if winner[axis] == baseline[axis]:
            continue
        without = (*winner[:axis], baseline[axis], *winner[axis + 1 :])
        value = logs[without] if without in logs else model.predict([without])[0][0]
        found.append(
            {
                "settings": levels[winner[axis]],
                "instead_of": levels[baseline[axis]],
                "factor": math.exp(logs[winner] - value),
                "measured": without in logs,
            }
        )
    return sorted(found, key=lambda effect: -effect["factor"])
