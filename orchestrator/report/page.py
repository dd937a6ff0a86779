"""A report as HTML: one file, with all that it needs inside."""

import base64
import gzip
from functools import cache
from html import escape
from importlib.util import find_spec
from pathlib import Path

import jinja2

from orchestrator.core.units import printable
from orchestrator.report.charts import Bar, Bars, Plot
from orchestrator.report.document import Document, Effect, span
from orchestrator.report.scaling import scaling_rows
from orchestrator.report.snippet import shell_line
from orchestrator.report.table import Column, Table

_MOST_LISTED = 200

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def page(document: Document, tree: str | None = None) -> str:
    charts = document.charts()
    table, arguments = document.table, document.arguments
    columns = [table.columns[0], table.names(), *table.columns[1:]]
    return _templates.get_template("page.html").render(
        document=document,
        table=_table(table, columns if table.variants.keys else table.columns),
        legend=_some(table.variants.legend),
        effects=_effects(document.effects),
        bars=[chart for chart in charts if isinstance(chart, Bars)],
        plots=(plots := [chart for chart in charts if isinstance(chart, Plot)]),
        scaling=scaling_rows(document.scaling())[:_MOST_LISTED],
        tree=tree,
        warnings=_some(document.warnings),
        failures=_some(document.failures),
        notes=_some(document.notes),
        command=arguments and printable(shell_line(["orchestrator", *arguments])),
        plotly=_plotly() if plots else None,
    )


def notebook_table(document: Document) -> str:
    table = document.table
    remarks = [table.caption, *table.variants.legend, document.sentence, *document.details]
    remarks += [*map(str, document.effects), *document.warnings]
    return _templates.get_template("notebook.html").render(
        table=_table(table, table.columns), remarks=filter(None, remarks)
    )


def _effects(effects: list[Effect]) -> list[Bars]:
    bars = []
    for effect in effects:
        value, low, high = effect.factor
        how = f" ({span(effect.factor)})" if low else "" if effect.measured else ", estimated"
        label = f"{effect.setting}, not {effect.instead_of}"
        bars.append(Bar(label, f"{value:.2f}x{how}", [value], low, high, "best"))
    caption = "The gain over the winner without that one setting. The dotted line is no gain."
    return [Bars("effects", "What each setting contributed", caption, bars, mark=1)] if bars else []


def _table(table: Table, columns: list[Column]) -> dict[str, object]:
    """The rows are joined here, since a template is slow for 100,000 cells."""
    cells = zip(*map(_cells, columns), strict=True)
    rows = (
        f'<tr class="{kind}">{"".join(row)}</tr>'
        for kind, row in zip(table.kinds, cells, strict=True)
    )
    return {"columns": columns, "body": "\n".join(rows)}


def _cells(column: Column) -> list[str]:
    if column.role == "name":  # it wraps between its parts
        parts = (escape(text).replace(", ", ",</span> <span>") for text in column.cells)
        return [f'<td class="name"><span>{text}</span></td>' for text in parts]
    if column.numbers is None:
        role = ' class="setting"' if column.role == "setting" else ""
        return [f"<td{role}>{escape(text)}</td>" for text in column.cells]
    return [
        f"<td>{escape(text)}</td>"
        if number is None
        else f'<td data-n="{number:.6g}">{escape(text)}</td>'
        for text, number in zip(column.cells, column.numbers, strict=True)
    ]


def _some(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LISTED
    return (
        [*lines[:_MOST_LISTED], f"and {more:,} more; --format csv has all"] if more > 0 else lines
    )


@cache
def _plotly() -> str:
    """Compressed, since it is most of the file. Importing the package would only cost time."""
    spec = find_spec("plotly")
    assert spec is not None and spec.origin is not None
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return base64.b64encode(gzip.compress(script.read_bytes(), 3, mtime=0)).decode()
