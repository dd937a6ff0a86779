"""Steps in a program's output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import OrchestratorError
from orchestrator.core.program import Program
from orchestrator.core.step_log import StepLog


def values(lines, pattern=None, unit="s"):
    log = StepLog(Program([], {}, pattern, "t", unit))
    for line in lines:
        log.read(line)
    return [step["t"] for step in log.steps()]


@given(st.lists(st.integers(1, 10**9)), st.sampled_from([",", "_", ",.2f", ".9E"]))
def test_no_step_is_lost_to_the_way_its_number_is_written(rates, style):
    lines = [f"\x1b[34mrate: \x1b[1m{rate:{style}}\x1b[0m, loss: 2" for rate in rates]
    assert values(lines, r"rate: ([\d,_.E+]+)") == rates


@pytest.mark.parametrize("text", ["0,125", "12,5", "1,28,000", "1.2k"])
def test_a_number_that_could_be_misread_is_an_error(text):
    with pytest.raises(OrchestratorError, match=f"t = '{text}', which is no number"):
        values([f"t={text}"], r"t=(\S+)")


def test_records_are_found_among_other_text():
    lines = ['3/9 [00:01]{"t": 1} done', "{'t': 2, 'note': None}", "{broken", '{"t": null}', "{1}"]
    assert values([*lines, '{"t": "?"}']) == [1, 2]


@pytest.mark.parametrize(("unit", "slowest"), [("s", [2, 4]), ("samples_per_s", [1, 3])])
def test_relayed_ranks_make_one_step_each(unit, slowest):
    lines = [f'[rank{rank}]: {{"t": {t}}}' for rank, t in ((0, 1), (1, 2), (1, 3), (0, 4))]
    assert values(lines, unit=unit) == slowest
