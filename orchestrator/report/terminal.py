"""A report as text that fits 100 columns. Commands may be longer, so they can be copied."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells
from rich.style import Style

from orchestrator.core.units import aligned, printable
from orchestrator.report.document import Command, Document
from orchestrator.report.scaling import Series, scaling_rows
from orchestrator.report.table import Column, Table

WIDTH = 100
_GAP = "  "
_NARROWEST_NAME = 24
_STYLES = {"best": Style.parse("bold green"), "failed": Style.parse("red"), "": Style()}


def as_text(document: Document, extras: Iterable[str] = (), *, colour: bool = False) -> str:
    """The answer comes last, where a terminal leaves it in sight."""
    sentence = wrapped([document.sentence])
    sections = [
        table_text(document.table, colour=colour),
        *map(printable, [scaling_text(document.scaling()), *extras]),
        wrapped(document.notes + document.failures),
        Style(bold=True).render(sentence) if colour else sentence,
        wrapped([*document.details, *map(str, document.effects)]),
        wrapped(f"Warning: {text}" for text in document.warnings),
        *map(command_text, document.commands),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def command_text(command: Command) -> str:
    if command.language == "sh":
        return printable(f"{command.purpose}:\n  {command.text}")
    return printable(f"{command.purpose}:\n\n```{command.language}\n{command.text}\n```")


def scaling_text(found: Sequence[Series]) -> str:
    """A series' name takes a line of its own."""
    if not (rows := scaling_rows(found)):
        return ""
    header, *lines = aligned([["", *row[1:]] for row in rows]).split("\n")
    named = (
        text
        for row, line in zip(rows[1:], lines, strict=True)
        for text in ([wrapped([f"Scaling, {row[0]}"]), line] if row[0] else [line])
    )
    return "\n".join([header, *named])


def wrapped(texts: Iterable[str]) -> str:
    lines = []
    for line in (line for text in texts for line in printable(text).split("\n")):
        if len(line) <= WIDTH:
            lines.append(line)
        else:
            lines += textwrap.wrap(
                line, WIDTH, subsequent_indent=_GAP, break_on_hyphens=False, break_long_words=False
            )
    return "\n".join(lines)


def table_text(table: Table, *, colour: bool = False) -> str:
    """Columns that do not fit continue in a further table, so that no figure is cut or lost."""
    if not table.kinds:
        return ""
    place, *columns = map(_Sized, table.columns)
    legend = table.variants.legend
    if _width([place, *(one for one in columns if one.role != "detail")]) > WIDTH:
        columns = [one for one in columns if one.role != "setting"]
        if table.variants.keys:
            room = WIDTH - _width([place, *(one for one in columns if one.role != "detail")])
            columns.insert(0, _Sized(table.names(), max(_NARROWEST_NAME, room - len(_GAP))))
            legend = [*filter(None, [table.variants.naming_rule]), *legend]
    blocks = _blocks(place, columns)
    texts = ("\n".join(_lines(block, table, colour=colour)) for block in blocks)
    return "\n\n".join([*texts, *([wrapped(legend)] if legend else [])])


def _blocks(place: "_Sized", columns: list["_Sized"]) -> list[list["_Sized"]]:
    """If the details do not all fit they move down together, so that no stray column is left."""
    groups = [[one for one in columns if (one.role == "detail") == last] for last in (False, True)]
    if _width([place, *columns]) <= WIDTH:
        return [[place, *groups[0], *groups[1]]]
    blocks: list[list[_Sized]] = []
    for group in groups:
        for number, column in enumerate(group):
            if not number or _width([*blocks[-1], column]) > WIDTH:
                blocks.append([place])
            blocks[-1].append(column)
    return blocks


class _Sized:
    """A column whose cells, the title first, are padded to one width. A long one has more lines."""

    def __init__(self, column: Column, most: int = WIDTH - 12) -> None:
        self.role, is_number = column.role, column.numbers is not None
        texts = [printable(text).replace("\n", " ") for text in (column.title, *column.cells)]
        distinct = {text: cell_len(text) for text in set(texts)}
        self.width = min(most, max(distinct.values()))
        padded = {
            text: [
                gap + line if is_number else line + gap
                for line in ([text] if length <= most else _folded(text, most))
                for gap in [" " * (self.width - cell_len(line))]
            ]
            for text, length in distinct.items()
        }
        self.cells = [padded[text] for text in texts]


def _folded(text: str, width: int) -> list[str]:
    """Between the parts of a name where it can be."""
    lines = [""]
    for part in text.replace(", ", ",\n").split("\n"):
        if lines[-1] and cell_len(f"{lines[-1]} {part}") > width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {part}".lstrip()
    return [piece for line in lines for piece in chop_cells(line, width)]


def _width(columns: Sequence[_Sized]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def _lines(columns: Sequence[_Sized], table: Table, *, colour: bool) -> Iterator[str]:
    blanks = [" " * column.width for column in columns]

    def joined(row: Sequence[list[str]]) -> str:
        return "\n".join(
            _GAP.join(cell or blank for cell, blank in zip(line, blanks, strict=True)).rstrip()
            for line in zip_longest(*row)
        )

    header, *rows = zip(*(column.cells for column in columns), strict=True)
    yield from filter(None, [table.caption, joined(header), "─" * _width(columns)])
    for kind, row in zip(table.kinds, map(joined, rows), strict=True):
        if " " in row:  # else it has only its number
            yield _STYLES[kind].render(row) if colour else row
