"""Which of a script's steps are timed.

Every row should time the same steps, but a step that captures cannot be timed. Those are the ones
with rare shapes, such as the longest batches. So each is replaced by a later step of its size.
"""

from dataclasses import dataclass

# How far the timed steps' inputs may be from the intended ones', in their mean size.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Seen:
    number: int
    # Of its inputs, on the rank that has the most.
    size: int
    captured: bool


class TimedSteps:
    """The first `count` steps that are `seen` are the intended ones."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.seen: list[Seen] = []

    @property
    def numbers(self) -> list[int]:
        return sorted(step.number for step in self._chosen())

    @property
    def missing(self) -> int:
        return self._count - len(self._chosen())

    @property
    def wanted(self) -> int:
        """How many more steps to take before asking again."""
        return self.missing or (len(self._skipped()) if self._size_error() else 0)

    def notes(self) -> list[str]:
        if self.missing or not (error := self._size_error()):
            return []
        return [
            f"its timed batches are {abs(error):.0%} {'larger' if error > 0 else 'smaller'} than "
            "an eager row's, since steps that capture are not timed; pad them to fewer shapes"
        ]

    def _skipped(self) -> list[Seen]:
        return [step for step in self.seen[: self._count] if step.captured]

    def _chosen(self) -> list[Seen]:
        chosen = [step for step in self.seen[: self._count] if not step.captured]
        later = [step for step in self.seen[self._count :] if not step.captured]
        # What one replacement lacks, the next makes up for. The largest are the hardest to match.
        owed = 0
        for size in sorted((step.size for step in self._skipped()), reverse=True)[: len(later)]:
            owed += size
            gaps = [abs(step.size - owed) for step in later]
            chosen.append(later.pop(gaps.index(min(gaps))))
            owed -= chosen[-1].size
        return chosen

    def _size_error(self) -> float:
        """Zero within the tolerance."""
        intended = sum(step.size for step in self.seen[: self._count])
        error = sum(step.size for step in self._chosen()) / intended - 1 if intended else 0.0
        return error if abs(error) > _TOLERANCE else 0.0
