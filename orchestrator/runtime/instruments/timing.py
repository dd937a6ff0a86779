"""What a metric's instrument is told of the run."""

from dataclasses import dataclass


@dataclass
class Timing:
    # The timed steps, and their mean duration on this rank.
    steps: range
    step_time: float
    # An instrument may add to the row's notes.
    notes: list[str]
