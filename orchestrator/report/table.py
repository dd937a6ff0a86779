"""A report's table as plain text, for any format to lay out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.report.variants import Variants

_MOST_NAMED = 4


@dataclass
class Column:
    title: str
    cells: list[str]
    # What to sort by, in a column of numbers.
    numbers: list[float | None] | None = None
    # Where room is short, one column of names replaces the settings, and details move down.
    role: Literal["essential", "setting", "name", "detail"] = "essential"


@dataclass
class Table:
    # The first numbers the rows.
    columns: list[Column]
    variants: Variants
    # For each row: "best", "failed" or nothing.
    kinds: list[str]
    caption: str | None = None

    @classmethod
    def of(
        cls,
        places: list[str],
        variants: Variants,
        figures: Iterable[Column],
        kinds: list[str],
        caption: str | None = None,
    ) -> "Table":
        """Columns with nothing in them are left out."""
        settings = [
            Column(key, [variants.value(row, key) for row in range(len(places))], role="setting")
            for key in variants.keys
        ]
        filled = (column for column in figures if any(column.cells))
        return cls([Column("#", places), *settings, *filled], variants, kinds, caption)

    def names(self) -> Column:
        return Column("variant", list(map(self.variants.name, range(len(self.kinds)))), role="name")

    def label(self, row: int) -> str:
        """For a chart, such as "#2: fused, 2 ranks"."""
        return ": ".join(filter(None, [f"#{row + 1}", self.variants.name(row)]))

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The header too."""
        return list(zip(*([column.title, *column.cells] for column in self.columns), strict=True))


def rows_by_text(texts_by_row: Iterable[Iterable[str | None]]) -> dict[str, list[int]]:
    """Each distinct text, with the indices of the rows that have it."""
    found = defaultdict(list)
    for index, texts in enumerate(texts_by_row):
        for text in filter(None, texts):
            found[text].append(index)
    return found


def about_rows(indices: Sequence[int], text: str) -> str:
    would_run_on = len(indices) > _MOST_NAMED or text[:1].isdigit()
    return f"{row_numbers(indices)}{':' if would_run_on else ''} {text}"


def row_numbers(indices: Sequence[int]) -> str:
    more = f" and {len(indices) - _MOST_NAMED} more" if len(indices) > _MOST_NAMED else ""
    return ", ".join(f"#{index + 1}" for index in indices[:_MOST_NAMED]) + more
