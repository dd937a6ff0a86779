"""`compare`, on stated runs and on a simulated machine whose speed drifts."""

import json
import math
import random
from statistics import fmean

import pytest
from helpers import ROOT, measured, stored
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli import main
from orchestrator.core.trial import Trial
from orchestrator.report.comparison import compare

TRIES = 200


@pytest.mark.parametrize(
    ("new", "flags", "status", "words"),
    [
        ((1.0, 1.01, 1.02), [], 0, "No slowdown"),
        ((1.1, 1.111, 1.122), [], 1, "+10.0%"),
        ((1.1, 1.111, 1.122), ["--threshold=15"], 0, "same"),
        ((1.02, 1.03, 1.04), [], 0, "same"),
        ((1.03, 1.04, 1.05), [], 0, "unclear"),
        ((0.8, 1.2, 1.6), [], 0, "the noise could hide a slowdown"),
        ((0.5, 0.51, 0.52), [], 0, "faster"),
        ((1.2,), [], 0, "the noise is unknown"),
        ((2.0,), [], 1, "slower"),
        ((), [], 1, "oom"),
    ],
)
def test_compare(tmp_path, capsys, new, flags, status, words):
    before = [measured("a", 1.0, 1.01, 1.02), measured("b", 1.0, 1.0, batch_size=3)]
    after = (
        measured("c", *new, measure={"steps": 9}) if new else Trial("c", "oom", config={"seed": 0})
    )
    before[0].environment = {"machines": [{"torch": "2.11"}]}
    after.environment = {"machines": [{"torch": "2.13"}]}
    folders = [stored(tmp_path / "base", before), stored(tmp_path / "new", [after])]
    assert main(["compare", *folders, *flags]) == status
    text = capsys.readouterr().out
    assert words in text
    assert (
        "torch differs: 2.11 -> 2.13\nWarning: Configurations left out: 1 only in the base folder."
        in text
    )
    assert main(["compare", *folders, *flags, "--format=json"]) == status
    assert json.loads(capsys.readouterr().out)["regressed"] == bool(status)


def test_nothing_in_common_is_an_error(tmp_path, capsys):
    folders = [stored(tmp_path / str(n), [measured("a", 1.0, batch_size=n)]) for n in (1, 2)]
    assert main(["compare", *folders]) == 2
    assert "in common; their best rows differ in batch_size" in capsys.readouterr().err


def test_results_with_no_pace_are_compared_as_timed(capsys):
    folder = str(ROOT / "tests/stored/format-1")
    assert main(["compare", folder, folder, "--format=json"]) == 0
    changes = json.loads(capsys.readouterr().out)["changes"]
    assert [(one["ratio"]["value"], one["as_timed"]) for one in changes] == [(1, None)] * 3


def stretch(step_time, network=1.0, chain=1.0, evicted=1.0, steps=4):
    pace = {"network_s": network, "chain_s": chain, "evicted_s": evicted}
    return {"steps": steps, "step_time_s": step_time, **pace}


def paced(runs, busy=1.0, timed=1.0, **machine):
    """`runs` are lists of stretches. Their timed steps took `timed` times as long."""
    means = [fmean([s["step_time_s"] for s in run], [s["steps"] for s in run]) for run in runs]
    trial = measured("a", *(timed * mean for mean in means), device="cpu")
    for run, stretches in zip(trial.runs, runs, strict=True):
        run["pace"] = {"busy": busy, "stretches": stretches}
    trial.environment = {"machines": [machine]}
    return [trial]


def drifting(rng, work, crowded_cost, asleep=0.0):
    """Ten runs on a core whose clock wanders, and which a neighbour shares for long spells."""
    clock, crowding, runs = math.exp(rng.gauss(0, 0.06)), rng.random(), []
    offset = rng.gauss(0, 0.01)
    for _ in range(10):
        runs.append([])
        own = offset + rng.gauss(0, 0.015)
        for _ in range(5):
            crowded, rate = rng.random() < crowding, clock * math.exp(rng.gauss(0, 0.02))
            step = work * (asleep + (1 - asleep) * rate * (1 + crowded_cost * crowded))
            network = rate * (1 + 0.6 * crowded) * math.exp(own + rng.gauss(0, 0.02))
            evicted = network * math.exp(rng.gauss(0, 0.1))
            runs[-1].append(stretch(step * math.exp(rng.gauss(0, 0.02)), network, rate, evicted))
    return paced(runs, busy=1 - asleep)


@pytest.mark.parametrize(("crowded_cost", "asleep"), [(0.7, 0), (0, 0), (0.6, 0.5), (0, 1)])
def test_a_tenth_more_work_is_told_from_drift(crowded_cost, asleep):
    rng = random.Random(0)
    base, same, slower = (
        [drifting(rng, work, crowded_cost, asleep) for _ in range(TRIES)] for work in (1, 1, 1.1)
    )

    def alarms(new, **flags):
        return fmean(
            compare(*pair, 0.05, **flags).regressed for pair in zip(base, new, strict=True)
        )

    ratios = [compare(*pair, 0.05).changes[0].ratio for pair in zip(base, slower, strict=True)]
    assert fmean(ratio.low <= 1.1 <= ratio.high for ratio in ratios) >= 0.93
    assert alarms(slower) >= 0.9
    assert alarms(same) <= 0.03
    if not asleep:
        assert alarms(same, as_timed=True) > 0.1


@given(st.integers(0, 10**6), st.floats(0.5, 2))
def test_the_allowance_turns_over_with_the_folders_and_keeps_a_planted_factor(seed, factor):
    base = drifting(random.Random(-seed - 1), 1, 0.5)
    new, scaled = (drifting(random.Random(seed), work, 0.5) for work in (1, factor))
    forth, back, planted = (
        compare(*pair, 0.05).changes[0].ratio for pair in ((base, new), (new, base), (base, scaled))
    )
    assert (forth.value * back.value, forth.low * back.high) == pytest.approx((1, 1))
    assert planted.value == pytest.approx(forth.value * factor)


def in_step(*paces, work=1.0):
    """Runs whose steps follow the pace exactly."""
    return [[stretch(work * pace * n, *[pace * n] * 3) for n in (1, 1.2, 1.4)] for pace in paces]


SLOW_MACHINE = in_step(1.5, 1.5, 1.5)


@pytest.mark.parametrize(
    ("new", "flags", "status", "words"),
    [
        (paced(SLOW_MACHINE), [], 0, "same +50.0%"),
        (paced(SLOW_MACHINE), ["--as-timed"], 1, "+50.0%"),
        (paced(in_step(0.8, 0.8, 0.8, work=1.1)), [], 1, "slower -12.0%"),
        (paced(SLOW_MACHINE, torch="3"), [], 1, "pace: torch differs"),
        (paced(SLOW_MACHINE, cpu="other"), [], 1, "pace: cpu differs"),
        (paced(in_step(1, 1, 1), timed=1.2), [], 1, "slower +20.0%"),
        ([measured("a", 1.8, 1.8, device="cpu")], [], 1, "see measure.pace_seconds"),
    ],
)
def test_when_the_pace_is_allowed_for(tmp_path, capsys, new, flags, status, words):
    folders = [stored(tmp_path / "base", paced(in_step(1, 1, 1))), stored(tmp_path / "new", new)]
    assert main(["compare", *folders, *flags]) == status
    assert words in " ".join(capsys.readouterr().out.split())


def test_a_stall_in_one_step_of_many_counts_in_full():
    base, new = ([[stretch(1.0, steps=9), stretch(last, steps=1)]] * 3 for last in (1.0, 3.0))
    assert compare(paced(base), paced(new), 0.05).changes[0].ratio.value == pytest.approx(1.2)


def test_a_pace_that_differs_and_never_varies_leaves_it_unclear():
    base, new = ([[stretch(time, *[pace] * 3)]] * 3 for time, pace in ((1, 1), (1.6, 1.5)))
    assert compare(paced(base), paced(new), 0.05).changes[0].verdict == "unclear"
