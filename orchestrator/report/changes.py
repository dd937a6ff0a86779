"""The report of `compare`."""

from orchestrator.core import units
from orchestrator.report.charts import MOST_BARS, Bar, Bars, Chart, first_of
from orchestrator.report.comparison import Change, Comparison
from orchestrator.report.document import Document
from orchestrator.report.labels import environment_of
from orchestrator.report.subject import model_of, subject
from orchestrator.report.table import Column, Table

_KINDS = {"faster": "best", "same": "", "unclear": ""}


def comparison_document(found: Comparison, arguments: list[str]) -> Document:
    table = _table(found)
    *remarks, conclusion = found.remarks
    is_unclear = any(change.verdict == "unclear" for change in found.changes)
    badge = ("unsure", "Unclear") if is_unclear else ("good", "No slowdown")
    return Document(
        f"a comparison of {units.several(len(found.changes), 'configuration')}",
        f"For {_subject(found)}, {_finding(found, table)}.",
        table,
        ("bad", "Regression") if found.regressed else badge,
        details=[conclusion],
        warnings=remarks,
        charts=lambda: _charts(found, table),
        environment=environment_of([new for _, new in found.pairs]),
        arguments=arguments,
    )


def _subject(found: Comparison) -> str:
    models = {model_of(old) for old, _ in found.pairs}
    old, new = found.pairs[0]
    return subject(new if new.runs else old) if len(models) == 1 else f"{len(models)} models"


def _finding(found: Comparison, table: Table) -> str:
    changes, total = found.changes, len(found.changes)

    def among(rows: list[int], what: str, row: int) -> str:
        if total == 1:
            return f"it {what}: {_described(changes[row])}"
        name = table.variants.label(row) or f"#{row + 1}"
        name = f", most of all {name}" if len(rows) > 1 else f", namely {name}"
        return f"{len(rows)} of {total} configurations {what}{name}: {_described(changes[row])}"

    def factor(row: int) -> float:
        return ratio.value if (ratio := changes[row].ratio) else float("inf")

    if worse := [row for row, kind in enumerate(table.kinds) if kind == "failed"]:
        return among(worse, "got worse", max(worse, key=factor))
    if unclear := sum(change.verdict == "unclear" for change in changes):
        where = f" in {unclear} of {total} configurations"
        where = where if total > 1 else f": {_described(changes[0])}"
        return f"no slowdown was found, but the noise could hide one{where}"
    if better := [row for row, kind in enumerate(table.kinds) if kind == "best"]:
        return among(better, "got faster", min(better, key=factor))
    return f"nothing got slower by more than {found.threshold:.1%}, at 95% confidence"


def _described(change: Change) -> str:
    if change.ratio is None:
        return f"it now ends as {change.verdict}"
    reach = _interval(change) and f" (95% interval {_interval(change)})"
    return f"the step time changed by {_percent(change.ratio.value)}{reach}"


def _table(found: Comparison) -> Table:
    changes = found.changes
    ratios = [change.ratio and change.ratio.value for change in changes]
    timed = [change.as_timed for change in changes]
    columns = [
        Column("step time", list(map(_percent, ratios)), ratios),
        Column(
            "95% interval",
            list(map(_interval, changes)),
            [c.ratio and c.ratio.high for c in changes],
        ),
        Column("verdict", [change.verdict for change in changes]),
        Column("as timed", list(map(_percent, timed)), timed),
    ]
    for title, trials in zip(("base", "new"), zip(*found.pairs, strict=True), strict=True):
        times = [trial.metrics.get("step_time_s") for trial in trials]
        columns.append(
            Column(title, [units.seconds(t) if t else "" for t in times], times, "detail")
        )
    kinds = [_KINDS.get(change.verdict, "failed") for change in changes]
    return Table.of([str(row + 1) for row in range(len(changes))], found.variants, columns, kinds)


def _charts(found: Comparison, table: Table) -> list[Chart]:
    bars = [
        Bar(table.label(row), _percent(value), [value], low, high, kind)
        for row, (change, kind) in enumerate(zip(found.changes, table.kinds, strict=True))
        if change.ratio
        for value, low, high in [change.ratio]
    ]
    bars.sort(key=lambda bar: -bar.lengths[0])
    caption = f"{first_of(MOST_BARS, len(bars))}The line is the base. Whiskers are 95% intervals."
    chart = Bars("changes", "Step time against the base", caption, bars[:MOST_BARS], mark=1)
    return [chart] if bars else []


def _interval(change: Change) -> str:
    _, low, high = change.ratio or (None, None, None)
    return f"{_percent(low)} to {_percent(high)}" if low and high else ""


def _percent(ratio: float | None) -> str:
    return f"{ratio - 1:+.1%}" if ratio else ""
