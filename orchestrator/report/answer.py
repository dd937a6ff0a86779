"""The report of a sweep or a search: what to change, what it gains, and how sure that is."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

from orchestrator.core import units
from orchestrator.core.metrics import described
from orchestrator.core.results import Ranked
from orchestrator.core.spec import SCRIPT
from orchestrator.core.study import metric_of
from orchestrator.core.trial import Trial
from orchestrator.report.document import Document, span
from orchestrator.report.effects import effects, gain_over
from orchestrator.report.labels import environment_of
from orchestrator.report.panels import panels
from orchestrator.report.ranking import margin, plus_or_minus, ranking, times
from orchestrator.report.scaling import scaling
from orchestrator.report.snippet import commands
from orchestrator.report.subject import model_of, subject
from orchestrator.report.table import about_rows, row_numbers, rows_by_text
from orchestrator.report.variants import Variants

# Keys that can change what is learnt, not only how fast. The global batch is looked at apart.
_TRAINING = (
    "precision",
    "master_weights",
    "parallel.compress",
    "clip_grad_norm",
    "seed",
    "loader.workers",
)
_TRAINING_GROUPS = ("workload", "data", "optimizer", "schedule")
_ONLY_SPEED = ("optimizer.fused", "optimizer.foreach", "workload.channels_last", "workload.meta")


def sweep_document(results: Ranked) -> Document:
    table = ranking(results)
    series = cache(lambda: scaling(results, table.variants))
    failures = rows_by_text([t.error and f"{t.status}: {t.error}"] for t in results)
    obstacles = _obstacles(results)
    notes = rows_by_text([*t.notes, obstacles.get(t.id)] for t in results)
    diagnoses = rows_by_text([trial.profile.get("diagnosis")] for trial in results)
    document = Document(
        units.several(len(results), "trial"),
        _no_winner(results),
        table,
        failures=[about_rows(rows, text) for text, rows in failures.items()],
        scaling=series,
        charts=lambda: panels(results, table, series()),
        environment=environment_of(results),
        arguments=results.study.command,
    )
    if results.best and results.baseline:
        answer = _Answer(results, table.variants, results.best, results.baseline)
        answer.fill_in(document)
        # The gain rests on these two rows, so their notes stand beside it.
        for text in [t for t, rows in notes.items() if {answer.row, answer.base_row} & {*rows}]:
            document.warnings.append(about_rows(notes.pop(text), text))
        if diagnosis := results.best.profile.get("diagnosis"):
            document.details.append(about_rows(diagnoses.pop(diagnosis), diagnosis))
    document.warnings += _failures_in_brief(results)
    document.details += _coverage(results)
    if sources := sorted({t.metrics["peak_source"] for t in results if t.metrics.get("mfu")}):
        document.notes.append(f"MFU is against a {' or '.join(sources)} peak.")
    document.notes += [about_rows(rows, text) for text, rows in (diagnoses | notes).items()]
    return document


class _Answer:
    def __init__(self, results: Ranked, variants: Variants, best: Trial, base: Trial) -> None:
        self._results, self._variants, self._best, self._base = results, variants, best, base
        self._index = {trial.id: index for index, trial in enumerate(results)}
        self.row, self.base_row = self._index[best.id], self._index[base.id]
        self._changed = variants.differing(self.row, self.base_row)
        self._goal = results.study.goals[0]

    def fill_in(self, document: Document) -> None:
        badge, standing = _standing(self._best)
        document.sentence = f"For {subject(self._best)}, {self._advice()}{standing}."
        document.badge = badge
        document.details += self._details()
        document.warnings += self._warnings()
        document.commands = commands(self._best, self._results.output)
        document.effects = effects(self._results, self._variants, self.row, self.base_row)

    def _advice(self) -> str:
        best, results = self._best, self._results
        own = (
            f"{self._figure(best)} ({self._precision()})" if self._is_timed else self._figure(best)
        )
        if len(results) == 1:
            return f"the result is {own}"
        if best is self._base:
            settings = self._variants.as_typed(self.row)
            return f"keep the baseline{settings and f', {settings}'}: nothing tried beats its {own}"
        change = self._variants.as_typed(self.row, self._changed) or f"row #{self.row + 1}"
        gain = gain_over(results, self._base)
        if gain is None or not self._is_timed:
            before = self._figure(self._base)
            return f"set {change}: that gives {own}, where the baseline has {before}"
        quality = "as good as" if self._goal.metric != "samples_per_s" else "as fast as"
        quality = f"{gain.value:.2f}x {quality} the baseline"
        quality += "" if self._goal.metric == "samples_per_s" else f" in {self._goal.metric}"
        if gain.low is None:
            return f"set {change}: it is {quality} (too few runs for an interval)"
        if any(trial is self._base for trial in results.ties):
            return (
                f"no change is clearly better: {change} is {quality}, which is within the noise "
                f"(95% interval {span(gain)})"
            )
        return f"set {change}: it is {quality} (95% interval {span(gain)})"

    @property
    def _is_timed(self) -> bool:
        return self._goal.follows_step_time

    def _precision(self) -> str:
        reach = margin(self._best)
        return (
            "one run, so no interval"
            if reach is None
            else f"{plus_or_minus(reach)} at 95% confidence"
        )

    def _figure(self, trial: Trial) -> str:
        metric, value = described(self._goal.metric), metric_of(trial.metrics, self._goal.metric)
        shown = "none" if value is None else metric.show(value)
        if metric.name == "samples_per_s":
            return f"{shown} samples/s"
        return f"{metric.title or metric.name} {shown}"

    def _details(self) -> Iterator[str]:
        results, best, base = self._results, self._best, self._base
        if len(results) > 1:
            rows = {"Fastest" if self._goal.metric == "samples_per_s" else "Best": self.row}
            if best is not base:
                rows["Baseline"] = self.base_row
            elif len(results.contenders) > 1:
                rows["Next"] = self._index[results.contenders[1].id]
            keys = self._variants.differing(*rows.values()) if len(rows) > 1 else None
            for title, row in rows.items():
                settings = f"{self._variants.label(row, keys)} (#{row + 1})".lstrip()
                yield f"{title}: {settings}, {self._figure(results[row])}."
        if results.front:
            yield f"No trial beats {self._numbers(results.front)} (*) in both objectives."
        same = next((trial for trial in results.contenders if _batch(trial) == _batch(base)), best)
        if same is not best and same is not base and (speedup := results.speedup(same)):
            number = self._numbers([same])
            yield f"At the baseline's global batch, the best is {number}: {times(speedup)}."
        if self._trains and best is not base and not self._changes_to_training():
            yield "None of these settings changes the training itself."

    def _warnings(self) -> Iterator[str]:
        if self._trains and (changes := "; ".join(self._changes_to_training())):
            yield f"This changes the training, so check that it learns: {changes}."
        if ties := self._results.ties:
            yield f"It is a tie with {self._numbers(ties)} (=): the gap is within the noise."
        if self._best.is_in_doubt:
            yield "No trial that can win could be verified."

    @property
    def _trains(self) -> bool:
        return self._best.config.get("mode") == "train" and _batch(self._best) is not None

    def _changes_to_training(self) -> list[str]:
        changes = [
            label
            for key in self._changed
            if key in _TRAINING
            or (key.partition(".")[0] in _TRAINING_GROUPS and key not in _ONLY_SPEED)
            if (label := self._variants.label(self.row, [key]))
        ]
        if (now := _batch(self._best)) != (before := _batch(self._base)):
            changes.append(f"a global batch of {now:g}, not {before:g}")
        return changes

    def _numbers(self, trials: list[Trial]) -> str:
        return row_numbers([self._index[trial.id] for trial in trials])


def _standing(best: Trial) -> tuple[tuple[str, str], str]:
    """The badge, and the end of the sentence."""
    is_script = best.config.get("workload", {}).get("_target_") == SCRIPT
    reference = "the untouched script" if is_script else "eager fp32"
    if best.verified:
        return ("good", "Verified"), f", and it is verified against {reference}"
    if best.is_in_doubt:
        return ("unsure", "Not verified"), ", but it could not be verified"
    if not best.capture_used:  # it is no model
        return ("unsure", "Not verified"), ""
    if not best.config.get("verify"):
        return ("unsure", "Not verified"), ", but it is not verified (verify=false)"
    return ("good", "The reference"), f", and it needs no check, since it is {reference} itself"


def _no_winner(results: Ranked) -> str:
    if not results:
        return "No trial has finished."
    if any(trial.status == "ok" for trial in results):
        return f"No trial of {model_of(results[0])} can win; the notes say why."
    return f"No trial of {model_of(results[0])} succeeded."


def _failures_in_brief(results: Ranked) -> list[str]:
    failed = Counter(t.status for t in results if t.status != "ok" and not t.may_be_left_out)
    counts = ", ".join(f"{count:,} {status}" for status, count in failed.most_common())
    total = units.several(len(results), "trial")
    return [f"{failed.total():,} of {total} gave no result: {counts}."] if failed else []


def _coverage(results: Ranked) -> list[str]:
    search = results.study.search
    if "size" not in search:
        return []
    skipped = [f"Skipped {count}: {reason}." for reason, count in search["skipped"].items()]
    return [f"Ran {len(results)} of {search['size']:,} configurations.", *skipped]


def _obstacles(results: Ranked) -> dict[str, str]:
    contenders, found = {trial.id for trial in results.contenders}, {}
    for trial in (trial for trial in results if trial.runs and trial.id not in contenders):
        reason = results.study.obstacle(trial.metrics)
        if not reason and trial.is_in_doubt:
            reason = "it is unverified"
            reason = "it differs from the reference" if trial.failed_comparison else reason
        if reason:
            found[trial.id] = f"cannot win: {reason}"
    return found


def _batch(trial: Trial) -> float | None:
    return trial.metrics.get("samples_per_step")
