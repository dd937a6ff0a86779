"""Results as a terminal table, JSON, CSV, Markdown or HTML."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.style import Style

from orchestrator.core import units
from orchestrator.core.results import Ranked
from orchestrator.core.spec import flatten, settings_of
from orchestrator.core.units import printable
from orchestrator.report import labels
from orchestrator.report.advice import advice
from orchestrator.report.profile import profile_text
from orchestrator.report.ranking import Column, ranking
from orchestrator.report.scaling import scaling, scaling_rows

_MARKDOWN_SPECIAL = re.compile(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))")
_BEST, _FAILED = Style.parse("bold green"), Style.parse("red")


def as_table(results: Ranked, *, colour: bool = False) -> str:
    """At its natural width: a narrow terminal may wrap a line, but no number is cut."""
    ranked = ranking(results)
    header, *rows = ("  ".join(row) for row in zip(*map(_padded, ranked.columns), strict=True))
    lines = [header.rstrip(), "─" * cell_len(header)] if results else []
    for trial, row in zip(results, map(str.rstrip, rows), strict=True):
        style = _BEST if trial is results.best else Style() if trial.status == "ok" else _FAILED
        lines.append(style.render(row) if colour else row)
    sections = ["\n".join(lines)]
    if table := scaling_rows(scaling(results)):
        sections.append(printable(units.aligned(table)))
    if results.best and results.best.profile:
        sections.append(printable(f"Profile of #1\n{profile_text(results.best, depth=2)}"))
    sections += (printable("\n".join(texts)) for texts in (ranked.remarks, advice(results)))
    return "\n\n".join(filter(None, sections)) + "\n"


def as_json(results: Ranked) -> str:
    rows = (
        trial.to_dict() | {"speedup": (speedup := results.speedup(trial)) and speedup._asdict()}
        for trial in results
    )
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"


def records(results: Ranked) -> list[dict[str, Any]]:
    """Each trial as one flat row."""
    rows = []
    for trial in results:
        speedup = results.speedup(trial) or (None, None, None)
        own = {
            **{key: getattr(trial, key) for key in ("id", "status", "capture_used", "verified")},
            **dict(flatten(trial.metrics)),
            **dict(zip(("speedup", "speedup_low", "speedup_high"), speedup, strict=True)),
        }
        last = {"error": trial.error, "notes": "; ".join(trial.notes)}
        settings = settings_of(trial.config, trial.choices).items()
        # A user's label may have the name of one of our columns.
        rows.append(
            own | {f"config.{k}" if k in own or k in last else k: v for k, v in settings} | last
        )
    return rows


def as_csv(results: Ranked) -> str:
    rows = records(results)
    columns = list(dict.fromkeys(key for row in rows for key in row)) or ["id", "status"]
    return csv_of([columns, *([row.get(column) for column in columns] for row in rows)])


def as_markdown(results: Ranked) -> str:
    ranked = ranking(results)
    numeric = [column.numbers is not None for column in ranked.columns]
    remarks = (f"- {_escaped(text)}\n" for text in ranked.remarks + advice(results))
    return markdown_of([ranked.header, *ranked.rows], numeric) + "\n" + "".join(remarks)


def as_html(results: Ranked) -> str:
    from orchestrator.report.page import page  # the other formats need not wait for its imports

    return page(results)


def csv_of(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def markdown_of(rows: Sequence[Sequence[str]], numeric: Sequence[bool]) -> str:
    header, *body = ([_escaped(cell) for cell in row] for row in rows)
    rule = ["--:" if right else "---" for right in numeric]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])


def _padded(column: Column) -> list[str]:
    cells = [printable(text).replace("\n", " ") for text in (column.title, *column.cells)]
    width = max(map(cell_len, cells))
    gaps = (" " * (width - cell_len(cell)) for cell in cells)
    right = column.numbers is not None
    return [gap + cell if right else cell + gap for cell, gap in zip(cells, gaps, strict=True)]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value if value is None or type(value) in (int, float) else labels.text(value)


def _escaped(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\1", printable(" ".join(text.split())))


FORMATS: dict[str, Callable[[Ranked], str]] = {
    "table": as_table,
    "json": as_json,
    "csv": as_csv,
    "markdown": as_markdown,
    "html": as_html,
}
