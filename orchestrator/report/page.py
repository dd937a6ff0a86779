"""The HTML report: one file, with all that it needs inside."""

import base64
import gzip
import shlex
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import jinja2

from orchestrator.core.module_tree import ModuleTree
from orchestrator.core.results import Ranked
from orchestrator.core.spec import SCRIPT
from orchestrator.core.trial import Trial
from orchestrator.core.units import printable
from orchestrator.report.advice import advice
from orchestrator.report.labels import environment_of
from orchestrator.report.panels import panels
from orchestrator.report.ranking import Ranking, ranking
from orchestrator.report.scaling import scaling, scaling_rows

_MOST_LISTED = 200
_TREE_DEPTH = 3

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def page(results: Ranked) -> str:
    ranked, best = ranking(results), results.best
    series = scaling(results)
    charts = panels(results, ranked.labels, series)
    modules = best and best.profile.get("modules")
    command = results.study.command
    return _templates.get_template("page.html").render(
        answer=ranked.answer,
        verdict=best and _verdict(best),
        diagnosis=best and best.profile.get("diagnosis"),
        advice=advice(results),
        table=_table(results, ranked),
        count=len(results),
        panels=charts,
        scaling=scaling_rows(series[:_MOST_LISTED])[:_MOST_LISTED],
        tree=modules and ModuleTree.from_dict(modules).table(_TREE_DEPTH),
        failures=_some(ranked.failures),
        notes=_some(ranked.notes),
        environment=environment_of(results),
        command=command and printable(shlex.join(["orchestrator", *command])),
        plotly=_plotly() if charts else None,
    )


def notebook_table(results: Ranked) -> str:
    ranked = ranking(results)
    return _templates.get_template("notebook.html").render(
        table=_table(results, ranked), remarks=ranked.answer + advice(results)
    )


def _table(results: Ranked, ranked: Ranking) -> dict[str, object]:
    cells = (
        zip(column.cells, column.numbers or [None] * len(results), strict=True)
        for column in ranked.columns
    )
    kinds = ("best" if t is results.best else "" if t.status == "ok" else "failed" for t in results)
    return {"columns": ranked.columns, "rows": zip(kinds, zip(*cells, strict=True), strict=True)}


def _verdict(best: Trial) -> tuple[str, str]:
    if best.verified:
        return "good", "Verified"
    config, reason = best.config, best.verification.get("reason")
    if best.capture_used and config.get("verify") and not reason:
        is_script = config.get("workload", {}).get("_target_") == SCRIPT
        reference = "the script untouched" if is_script else "plain eager fp32"
        return "good", f"The reference itself: {reference}"
    return "unsure", f"Not verified: {reason}" if reason else "Not verified"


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
