"""Large sets of results."""

import copy
import random

import orchestrator


def many_trials(originals, count):
    """These rows, many times over, with other seeds and step times."""
    rng = random.Random(0)
    trials = []
    for number in range(count):
        trial = copy.deepcopy(originals[number % len(originals)])
        trial.id, trial.config["seed"] = f"{number:012x}", number // len(originals)
        factor = rng.uniform(1, 2)
        for holder in (trial.metrics, *trial.runs):
            for key in (key for key in holder if key.startswith("step_time")):
                holder[key] *= factor
        if trial.runs:
            trial.metrics["samples_per_s"] /= factor
        trials.append(trial)
    return orchestrator.Results(trials, originals.output, originals.study)
