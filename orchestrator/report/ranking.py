"""The ranked table and the lines under it, as plain text for any format to lay out."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.core import stats, units
from orchestrator.core.collectives import sent_bytes
from orchestrator.core.metrics import METRICS, described
from orchestrator.core.results import Ranked
from orchestrator.core.spec import SCRIPT, settings_of
from orchestrator.core.study import metric_of
from orchestrator.core.trial import Trial
from orchestrator.report import labels

_MOST_NAMED = 4


@dataclass
class Column:
    title: str
    cells: list[str]
    # What to sort by, in a column of numbers.
    numbers: list[float | None] | None = None


@dataclass
class Ranking:
    columns: list[Column]
    # What tells each trial from the others.
    labels: list[str]
    # Each distinct cause or note once, after the rows that it concerns.
    failures: list[str]
    notes: list[str]
    answer: list[str]

    @property
    def header(self) -> list[str]:
        return [column.title for column in self.columns]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    @property
    def remarks(self) -> list[str]:
        return self.notes + self.failures + self.answer


def ranking(results: Ranked) -> Ranking:
    settings = [settings_of(trial.config, trial.choices) for trial in results]
    keys = labels.varying(settings)
    names = [labels.label(row, keys) for row in settings]
    tied, front = ({trial.id for trial in trials} for trials in (results.ties, results.front))
    places = [
        f"{number}{'=' if trial.id in tied else ''}{'*' if trial.id in front else ''}"
        for number, trial in enumerate(results, 1)
    ]
    columns = [
        Column("#", places),
        *(Column(k, [labels.text(row[k]) if k in row else "" for row in settings]) for k in keys),
        Column("status", [f"{t.status} ✓" if t.verified else t.status for t in results]),
        *(column for column in _figures(results) if any(column.cells)),
    ]
    notes = _grouped([t.profile.get("diagnosis"), *t.notes, _obstacle(results, t)] for t in results)
    if sources := sorted({t.metrics["peak_source"] for t in results if t.metrics.get("mfu")}):
        notes.insert(0, f"MFU is against a {' or '.join(sources)} peak.")
    failures = _grouped([t.error and f"{t.status}: {t.error}"] for t in results)
    return Ranking(columns, names, failures, notes, _answer(results, names))


def _figures(results: Ranked) -> Iterable[Column]:
    planned = not any(trial.runs for trial in results)
    sought = [goal.metric for goal in results.study.goals if not described(goal.metric).title]
    for metric in sought:
        values = [metric_of(trial.metrics, metric) for trial in results]
        yield Column(
            metric, ["" if v is None else described(metric).show(v) for v in values], values
        )
    for metric, title, show in ((m.name, m.title, m.show) for m in METRICS.values() if m.title):
        found = [trial.metrics.get(metric) for trial in results]
        if (metric != "parameters" or planned) and any(v not in (None, {}) for v in found):
            numbers = [sent_bytes(v) if isinstance(v, dict) else v for v in found]
            yield Column(title, ["" if value is None else show(value) for value in found], numbers)
        if metric in ("samples_per_s", "bus_bytes_per_s") and any(found):
            reaches = list(map(_reach, results))
            yield Column("95%", ["" if r is None else f"±{r:.1%}" for r in reaches], reaches)
        if metric == "samples_per_s" and sum(map(bool, found)) > 1:
            speedups = list(map(results.speedup, results))
            cells = ["" if one is None else times(one) for one in speedups]
            yield Column("speed-up", cells, [one and one.value for one in speedups])
    seconds = [trial.metrics.get("capture_time_s") for trial in results]
    cells = [
        f"{units.seconds(time)} {trial.metrics.get('capture_cache') or ''}".rstrip() if time else ""
        for time, trial in zip(seconds, results, strict=True)
    ]
    yield Column("ready in", cells, seconds)


def times(estimate: stats.Estimate) -> str:
    reach = "" if estimate.low is None else f" ({estimate.low:.2f}-{estimate.high:.2f})"
    return f"{estimate.value:.2f}x{reach}"


def _reach(trial: Trial) -> float | None:
    low, high = (trial.metrics.get(f"step_time_{end}_s") for end in ("low", "high"))
    return (high / low) ** 0.5 - 1 if low and high else None


def _obstacle(results: Ranked, trial: Trial) -> str | None:
    reason = trial.runs and results.study.obstacle(trial.metrics)
    if trial.runs and not reason and trial.is_in_doubt and trial not in results.contenders:
        reason = "it differs from the reference" if trial.failed_comparison else "it is unverified"
    return f"cannot win: {reason}" if reason else None


def _grouped(texts_by_row: Iterable[Iterable[str | None]]) -> list[str]:
    rows_by_text = defaultdict(list)
    for number, texts in enumerate(texts_by_row, 1):
        for text in filter(None, texts):
            rows_by_text[text].append(number)
    return [f"{_numbers(rows)} {text}" for text, rows in rows_by_text.items()]


def _answer(results: Ranked, names: list[str]) -> list[str]:
    if (best := results.best) is None:
        if any(trial.status == "ok" for trial in results):
            return ["No trial can win."] if any(trial.runs for trial in results) else []
        return ["No trial succeeded." if results else "No trial has finished."]
    number = {trial.id: index for index, trial in enumerate(results, 1)}
    metric = results.study.goals[0].metric
    figure = described(metric).show(metric_of(best.metrics, metric) or 0)
    if metric == "samples_per_s":
        lead = f"Fastest: {names[0]}, " if names[0] else "Throughput: "
        lead += f"{figure} samples/s"
    else:
        title = described(metric).title or metric
        lead = f"Best: {names[0]}, {title} {figure}" if names[0] else f"{title}: {figure}"
    lines = [f"{lead}{_standing(best)}."]
    base, speedup = results.baseline, results.speedup(best)
    if base and speedup and base is not best:
        row = number[base.id]
        lines.append(f"That is {times(speedup)} the baseline, #{row} {names[row - 1]}.")
    if results.ties:
        rows = _numbers([number[trial.id] for trial in results.ties])
        lines.append(f"It is a tie with {rows} (=): the gap is within the noise.")
    if results.front:
        rows = _numbers([number[trial.id] for trial in results.front])
        lines.append(f"No trial beats {rows} (*) in both objectives.")
    return lines


def _standing(best: Trial) -> str:
    is_script = best.config.get("workload", {}).get("_target_") == SCRIPT
    if best.verified:
        return f", verified against {'the untouched script' if is_script else 'eager fp32'} (✓)"
    if best.is_in_doubt:
        return ", not verified: no trial that can win could be"
    if not best.capture_used:  # it is no model
        return ""
    if not best.config.get("verify"):
        return ", not verified (verify=false)"
    return ", the script untouched" if is_script else ", the eager fp32 reference"


def _numbers(rows: list[int]) -> str:
    more = f" and {len(rows) - _MOST_NAMED} more" if len(rows) > _MOST_NAMED else ""
    return ", ".join(f"#{row}" for row in rows[:_MOST_NAMED]) + more
