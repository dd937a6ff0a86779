"""The report of `plan`. Nothing in it was measured, and it says so wherever a figure stands."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.core import units
from orchestrator.core.collectives import sent_bytes
from orchestrator.core.options import FP32
from orchestrator.core.results import Ranked
from orchestrator.core.trial import Trial
from orchestrator.report import charts
from orchestrator.report.charts import MOST_BARS, Bar, Bars, Chart, first_of
from orchestrator.report.document import Command, Document
from orchestrator.report.snippet import as_typed
from orchestrator.report.subject import plain_name, subject
from orchestrator.report.table import Column, Table, about_rows, row_numbers, rows_by_text
from orchestrator.report.variants import Variants

_RATE, _STEP, _ERROR = "predicted_samples_per_s", "predicted_step_time_s", "predicted_error"
_PARTS = ("compute", "communication", "bubble")
# What a search chooses. The answer names these even where all the rows that it shows agree.
_SEARCHED = (
    "parallel",
    *(f"parallel.{key}" for key in ("tensor", "expert", "pipeline", "context")),
    *(f"parallel.{key}" for key in ("sequence", "vocab", "shard")),
    *("precision", "master_weights", "capture", "checkpointing", "batch_size", "accumulation"),
)
_CAPTION = "Predicted, not measured: nothing was run."


def _about(show: Callable[[float], str]) -> Callable[[float], str]:
    return lambda value: f"~{show(value)}"


def _duration(days: float) -> str:
    if days >= 2:
        return f"{units.rate(days)} days"
    hours = days * 24
    return f"{units.rate(hours)} hours" if hours >= 1 else f"{units.rate(hours * 60)} min"


# The metric, the title and the text of each column, and whether it is essential.
_COLUMNS: list[tuple[str, str, Callable[[Any], str], bool]] = [
    (_RATE, "samples/s", _about(units.rate), True),
    (_ERROR, "error", lambda error: f"±{error:.0%}", True),
    ("predicted_mfu", "MFU", _about("{:.0%}".format), True),
    ("peak_memory_bytes", "memory", _about(units.size), True),
    ("predicted_days", "time", _about(_duration), True),
    ("predicted_cost", "cost", _about(units.rate), True),
    (_STEP, "predicted step", _about(units.seconds), False),
    ("predicted_tokens_per_s", "tokens/s", _about(units.count), False),
    ("predicted_reserved_bytes", "reserved", _about(units.size), False),
    ("parameters", "parameters", units.count, False),
    ("model_flops_per_step", "FLOPs/step", units.count, False),
    ("collectives", "sent", units.size, False),
]


def is_plan(results: Ranked) -> bool:
    if any(trial.runs for trial in results):
        return False
    return "plan" in results.study.search or any("fits" in trial.metrics for trial in results)


def plan_document(results: Ranked) -> Document:
    about = results.study.search.get("plan", {})
    trials = sorted(results, key=lambda t: (not _fits(t), t.status == "invalid", -(_rate(t) or 0)))
    if about.get("considered"):  # a search has ranked them
        trials = list(results)
    best = trials[0] if trials and _fits(trials[0]) else None
    table = _table(trials, best if best and _rate(best) else None)
    answer = table.variants
    if best and about.get("considered"):
        answer = Variants(answer.rows[:1], also=[*_SEARCHED, *answer.keys])
    notes = rows_by_text(trial.notes for trial in trials)
    failures = rows_by_text([t.error and f"{t.status}: {t.error}"] for t in trials)
    document = Document(
        f"a plan of {units.several(len(trials), 'configuration')}",
        _sentence(trials, best, answer, about.get("hardware")),
        table,
        ("unsure", "Predicted, not measured"),
        details=list(_details(trials, best, answer, about)),
        warnings=[about["nearest"]] if about.get("nearest") else [],
        commands=list(_commands(about)),
        failures=[about_rows(rows, text) for text, rows in failures.items()],
        charts=lambda: _charts(trials, table),
        arguments=results.study.command,
    )
    is_named = any(word.startswith("precision=") for word in results.study.command)
    if best and _rate(best) and ("precision" in table.variants.keys or not is_named):
        document.warnings += _of_the_precision(answer)
    if rivals := _within_the_error(trials):
        document.warnings.append(
            f"{row_numbers(rivals)}: within the expected error of #1, so measure before you choose."
        )
    for text, rows in notes.items():
        is_beside = best and rows[0] == 0
        (document.warnings if is_beside else document.notes).append(about_rows(rows, text))
    return document


def _of_the_precision(variants: Variants) -> list[str]:
    if "precision" not in variants.keys or (chosen := variants.value(0, "precision")) == FP32.name:
        return []
    return [f"This changes the training, so check that it learns: precision={chosen}."]


def _fits(trial: Trial) -> bool:
    """Or was not held against any memory."""
    return trial.status == "ok" and trial.metrics.get("fits") is not False


def _rate(trial: Trial) -> float | None:
    if rate := trial.metrics.get(_RATE):
        return rate
    step, samples = trial.metrics.get(_STEP), trial.metrics.get("samples_per_step")
    return samples / step if step and samples else None


def _table(trials: Sequence[Trial], best: Trial | None) -> Table:
    statuses = [t.status if t.status != "ok" or _fits(t) else "too large" for t in trials]
    columns = [Column("status", statuses)]
    for name, title, show, is_essential in _COLUMNS:
        values = [_rate(trial) if name == _RATE else trial.metrics.get(name) for trial in trials]
        values = [sent_bytes(value) if isinstance(value, dict) else value for value in values]
        # The sentence gives the parameters, if all rows agree on them.
        if any(values) and (name != "parameters" or len({*values} - {None}) > 1):
            cells = ["" if value is None else show(value) for value in values]
            columns.append(Column(title, cells, values, "essential" if is_essential else "detail"))
    kinds = ["best" if trial is best else "" if _fits(trial) else "failed" for trial in trials]
    places = [str(number) for number in range(1, len(trials) + 1)]
    return Table.of(places, Variants.of(trials), columns, kinds, _CAPTION)


def _sentence(
    trials: Sequence[Trial], best: Trial | None, variants: Variants, hardware: str | None
) -> str:
    if not trials:
        return "Nothing could be planned."
    first = best or trials[0]
    if hardware:
        # Without a winner, the sentence is about every row.
        sizes = {t.config.get("world_size") for t in ([first] if _rate(first) and best else trials)}
        count = f"{sizes.pop()} x " if len(sizes) == 1 else ""
        hardware = count + plain_name(hardware)
    start = f"For {subject(first, hardware)},"
    if best is None:
        if any(trial.metrics for trial in trials):
            return f"{start} no configuration is predicted to fit."
        return f"{start} no configuration could be planned."
    metrics = best.metrics
    memory = f"{units.size(metrics['peak_memory_bytes'])} a rank"
    if not (rate := _rate(best)):
        if len(trials) == 1:
            return f"{start} a step is predicted to need {memory}."
        if metrics.get("fits") is None:
            return f"{start} the table gives the predicted memory of each configuration."
        fitting = sum(map(_fits, trials))
        return f"{start} {fitting} of {len(trials)} configurations are predicted to fit."
    figures = f"about {units.rate(rate)} samples/s"
    figures += f" (expect ±{error:.0%})" if (error := metrics.get(_ERROR)) else ""
    figures += f" with {memory}"
    if days := metrics.get("predicted_days"):
        figures += f", so training takes {_duration(days)}"
    if cost := metrics.get("predicted_cost"):
        figures += f" and costs {units.rate(cost)}"
    if not variants.keys:
        return f"{start} the prediction is {figures}."
    return f"{start} the fastest that fits ({variants.name(0)}) is predicted to reach {figures}."


def _details(
    trials: Sequence[Trial], best: Trial | None, variants: Variants, about: dict[str, Any]
) -> Iterator[str]:
    if best and _rate(best) and (settings := variants.label(0)):
        yield f"Predicted fastest: {settings}"
    if best and (parts := _breakdown(best)):
        shares = (
            f"{seconds / sum(parts):.0%} {name}"
            for name, seconds in zip(_PARTS, parts, strict=True)
            if seconds
        )
        yield f"Its predicted step of {units.seconds(sum(parts))} is {', '.join(shares)}."
    yield from _by_size(trials)
    if considered := about.get("considered"):
        yield f"{considered:,} layouts were searched, and {len(trials):,} are shown."
    if config := about.get("config"):
        yield f"The best layout's config is in {as_typed(Path(config))}."


def _by_size(trials: Sequence[Trial]) -> Iterator[str]:
    """What each number of ranks would buy."""
    fastest: dict[int, int] = {}
    for index, trial in enumerate(trials):
        if _fits(trial) and _rate(trial):
            fastest.setdefault(trial.config["world_size"], index)
    if not 1 < len(fastest) < len(trials):  # else the table says just that
        return
    for ranks, index in sorted(fastest.items()):
        metrics = trials[index].metrics
        figures = [f"about {units.rate(_rate(trials[index]) or 0)} samples/s"]
        if days := metrics.get("predicted_days"):
            figures.append(_duration(days))
        if cost := metrics.get("predicted_cost"):
            figures.append(f"a cost of {units.rate(cost)}")
        size = units.several(ranks, "rank")
        yield f"On {size}, the fastest is #{index + 1}: {', '.join(figures)}."


def _commands(about: dict[str, Any]) -> Iterator[Command]:
    if config := about.get("config"):
        folder, name = as_typed(Path(config).parent), Path(config).stem
        words = ["orchestrator", "--config-dir", folder, "--config-name", name]
        yield Command("To run it", shlex.join(words))
    if measure := about.get("measure"):
        yield Command("To measure the top few", measure)


def _within_the_error(trials: Sequence[Trial]) -> list[int]:
    if not trials or not (error := trials[0].metrics.get(_ERROR)):
        return []
    least = (_rate(trials[0]) or 0) / (1 + error)
    return [
        n for n, trial in enumerate(trials) if n and _fits(trial) and (_rate(trial) or 0) > least
    ]


def _breakdown(trial: Trial) -> list[float]:
    parts = [trial.metrics.get(f"predicted_{name}_s") or 0.0 for name in _PARTS]
    return parts if any(parts) else []


def _charts(trials: Sequence[Trial], table: Table) -> list[Chart]:
    speeds, steps, sizes, points = [], [], [], []
    for index, (trial, kind) in enumerate(zip(trials, table.kinds, strict=True)):
        label = table.label(index) + ("" if _fits(trial) else " (will not fit)")
        rate, size = _rate(trial), trial.metrics.get("peak_memory_bytes")
        if rate:
            error = trial.metrics.get(_ERROR)
            low, high = (rate / (1 + error), rate * (1 + error)) if error else (None, None)
            speeds.append(Bar(label, f"~{units.rate(rate)}", [rate], low, high, kind))
        if parts := _breakdown(trial):
            steps.append(Bar(label, f"~{units.seconds(sum(parts))}", parts))
        if size:
            sizes.append(Bar(label, f"~{units.size(size)}", [size], kind=kind))
        if rate and size and _fits(trial):
            points.append((f"#{index + 1}", label, size, rate))
    found = [
        Bars("throughput", "Predicted samples/s", "Whiskers are the error to expect.", speeds),
        Bars(
            "phases", "Predicted step", "Communication that overlaps is left out.", steps, [*_PARTS]
        ),
        Bars("sizes", "Predicted memory", "The peak of the rank that needs most.", sizes),
    ]
    for chart in found:
        chart.caption = first_of(MOST_BARS, len(chart.bars)) + chart.caption
        del chart.bars[MOST_BARS:]
    filled = [chart for chart in found if chart.bars]
    return [*filled, *charts.speed_against_memory(points, "predicted samples/s")]
