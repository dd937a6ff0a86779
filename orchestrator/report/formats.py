"""Results as a terminal table, JSON, CSV, Markdown or HTML."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.core import json_rows
from orchestrator.core.module_tree import ModuleTree
from orchestrator.core.results import Ranked
from orchestrator.core.settings import flatten, settings_of
from orchestrator.core.units import printable
from orchestrator.report import labels, terminal
from orchestrator.report.answer import sweep_document
from orchestrator.report.document import Command, Document
from orchestrator.report.plan import is_plan, plan_document
from orchestrator.report.profile import profile_text

_MARKDOWN_SPECIAL = re.compile(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))")
_TREE_DEPTH = 3


def document_of(results: Ranked) -> Document:
    return plan_document(results) if is_plan(results) else sweep_document(results)


def as_table(results: Ranked, *, colour: bool = False) -> str:
    extras = []
    if results.best and results.best.profile:
        extras.append(f"Profile of #1\n{profile_text(results.best, depth=2)}")
    return terminal.as_text(document_of(results), extras, colour=colour)


def as_json(results: Ranked) -> str:
    rows = (
        trial.to_dict() | {"speedup": (speedup := results.speedup(trial)) and speedup._asdict()}
        for trial in results
    )
    lines = ",\n".join(map(json_rows.dumps, rows))
    return f"[\n{lines}\n]\n"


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
    return markdown_report(document_of(results))


def as_html(results: Ranked) -> str:
    from orchestrator.report.page import page  # the other formats need not wait for its imports

    modules = results.best and results.best.profile.get("modules")
    tree = ModuleTree.from_dict(modules).table(_TREE_DEPTH) if modules else None
    return page(document_of(results), tree)


def markdown_report(document: Document) -> str:
    table = document.table
    warnings = (f"Warning: {text}" for text in document.warnings)
    numeric = [column.numbers is not None for column in table.columns]
    sections = [
        _escaped(document.sentence) + "\n",
        _bullets([*document.details, *map(str, document.effects), *warnings]),
        *map(_code_block, document.commands),
        table.caption and f"{table.caption}\n",
        markdown_of(table.rows, numeric) if table.kinds else "",
        _bullets([*table.variants.legend, *document.notes, *document.failures]),
    ]
    return "\n".join(filter(None, sections))


def csv_of(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def markdown_of(rows: Sequence[Sequence[str]], numeric: Sequence[bool]) -> str:
    header, *body = ([_escaped(cell) for cell in row] for row in rows)
    rule = ["--:" if right else "---" for right in numeric]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])


def _bullets(texts: Sequence[str]) -> str:
    return "".join(f"- {_escaped(text)}\n" for text in texts)


def _code_block(command: Command) -> str:
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", command.text)])))
    return f"{command.purpose}:\n\n{fence}{command.language}\n{printable(command.text)}\n{fence}\n"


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
