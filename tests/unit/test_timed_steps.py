"""A captured script is timed on as much work as an eager one."""

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.runtime.tasks.script.timed_steps import Seen, TimedSteps

COUNT = 8


def choice_among(sizes, *, captures=True):
    """The first step of each size captures."""
    choice = TimedSteps(COUNT)
    while count := min(choice.wanted, len(sizes) - len(choice.seen)):
        for n in range(len(choice.seen), len(choice.seen) + count):
            choice.seen.append(Seen(n, sizes[n], captures and sizes[n] not in sizes[:n]))
    return choice


SIZES = st.lists(st.integers(1, 12), min_size=4 * COUNT, max_size=4 * COUNT)


@given(SIZES)
def test_without_captures_the_first_steps_are_timed_and_no_more_are_taken(sizes):
    choice = choice_among(sizes, captures=False)
    assert (choice.numbers, len(choice.seen), choice.notes()) == ([*range(COUNT)], COUNT, [])


@given(SIZES)
def test_the_timed_steps_have_the_intended_size_or_a_note(sizes):
    choice = choice_among(sizes)
    assert len(set(choice.numbers)) == COUNT
    assert all(sizes[n] in sizes[:n] for n in choice.numbers)
    ratio = sum(sizes[n] for n in choice.numbers) / sum(sizes[:COUNT])
    assert bool(choice.notes()) == (abs(ratio - 1) > 0.02)


@given(st.lists(st.integers(1, 99), min_size=COUNT, max_size=COUNT), st.randoms())
def test_a_second_epoch_always_has_what_is_needed(epoch, rng):
    choice = choice_among([*epoch, *rng.sample(epoch, COUNT)])
    assert (choice.missing, choice.notes()) == (0, [])
