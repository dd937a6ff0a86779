"""Short names for the configurations of one report."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from orchestrator.core import units
from orchestrator.core.settings import settings_of
from orchestrator.core.trial import Trial
from orchestrator.report import labels

_LONGEST_VALUE, _LONGEST_IN_A_SENTENCE = 28, 100
# With more keys than this, a name says only what differs from the baseline.
_MOST_SPELLED_OUT = 2
_WORD = re.compile(r'[^\s,"\[\]{}]+')
# Their values speak for themselves.
_BARE = ("workload", "capture", "precision", "parallel", "optimizer", "mode", "device")
_COUNTED = {"world_size": "rank", "nodes": "node", "cpus_per_rank": "thread"}
_DEGREES = {f"parallel.{axis}": f"{axis[0].upper()}P" for axis in ("tensor", "pipeline", "context")}
_DEGREES |= {"parallel.expert": "EP", "accumulation": "accum"}
_TITLES = _DEGREES | {
    "batch_size": "batch",
    "global_batch": "global batch",
    "master_weights": "master weights",
    "parallel.shard": "shards of",
    "optimizer.fused": "fused optimizer",
    "parallel.sequence": "sequence parallel",
    "parallel.vocab": "vocab parallel",
}


class Variants:
    """The settings that tell some trials apart. Each method takes a trial's index."""

    def __init__(
        self, rows: Sequence[dict[str, Any]], baseline: int | None = None, also: Sequence[str] = ()
    ) -> None:
        """`also` are keys to show though they do not vary, unless they are off."""
        always = [key for key in also if not all(_is_off(key, row.get(key)) for row in rows)]
        self.rows, self.keys = rows, list(dict.fromkeys(always + labels.varying(rows)))
        self._baseline = baseline if len(self.keys) > _MOST_SPELLED_OUT else None
        self._texts = {
            key: [labels.text(row[key]) if key in row else "" for row in rows] for key in self.keys
        }
        self._short = {key: _abbreviations(texts) for key, texts in self._texts.items()}

    @classmethod
    def of(cls, trials: Sequence[Trial], baseline: Trial | None = None) -> "Variants":
        index = next((index for index, trial in enumerate(trials) if trial is baseline), None)
        return cls([settings_of(trial.config, trial.choices) for trial in trials], index)

    def value(self, index: int, key: str, longest: int = _LONGEST_VALUE) -> str:
        """Abbreviated if it is long, and empty if this trial has no such key."""
        text = self._texts[key][index]
        return self._short[key][text] if len(text) > longest else text

    def label(
        self, index: int, keys: Iterable[str] | None = None, longest: int = _LONGEST_VALUE
    ) -> str:
        """As `KEY=VALUE ...`."""
        present = (key for key in (self.keys if keys is None else keys) if key in self.rows[index])
        return " ".join(f"{key}={self.value(index, key, longest)}" for key in present)

    def as_typed(self, index: int, keys: Iterable[str] | None = None) -> str:
        """The label for a sentence that is read without the legend."""
        return self.label(index, keys, _LONGEST_IN_A_SENTENCE)

    def differing(self, index: int, other: int) -> list[str]:
        return [key for key, texts in self._texts.items() if texts[index] != texts[other]]

    def name(self, index: int) -> str:
        """In a few words, such as "fused, bf16, 2 ranks"."""
        row = self.rows[index]
        if self._baseline is not None:
            keys, otherwise = self.differing(index, self._baseline), "baseline"
        elif len(self.keys) > _MOST_SPELLED_OUT:
            keys = [key for key in self.keys if not _is_off(key, row.get(key))]
            otherwise = "plain"
        else:
            keys, otherwise = self.keys, ""
        return ", ".join(self._words(index, key) for key in keys if key in row) or otherwise

    @property
    def legend(self) -> list[str]:
        return [
            f"{key}={short} stands for {text}"
            for key, shortened in self._short.items()
            for text, short in shortened.items()
        ]

    @property
    def naming_rule(self) -> str | None:
        if self._baseline is None:
            return None
        return f"Names say what differs from the baseline, {self.label(self._baseline)}."

    @cached_property
    def _titles(self) -> dict[str, str]:
        """The last part of each key, where that is unambiguous."""
        ends = [key.removesuffix("._target_").rpartition(".")[2] for key in self.keys]
        return {
            key: _TITLES.get(key, end if ends.count(end) == 1 else key)
            for key, end in zip(self.keys, ends, strict=True)
        }

    def _words(self, index: int, key: str) -> str:
        value, text, title = self.rows[index][key], self.value(index, key), self._titles[key]
        if key in _BARE:
            return text
        if key in _COUNTED and isinstance(value, int):
            return units.several(value, _COUNTED[key])
        if value is None or isinstance(value, bool):
            return title if value else f"no {title}" if value is False else f"default {title}"
        return f"{title} {text}" if key in _TITLES else f"{title}={text}"


def _is_off(key: str, value: Any) -> bool:
    return value is None or value is False or (key in _DEGREES and value == 1)


def _abbreviations(texts: Iterable[str]) -> dict[str, str]:
    """For the long ones: the end of a path, or the words that differ, or else a letter."""
    distinct = list(dict.fromkeys(texts))
    long = [text for text in distinct if len(text) > _LONGEST_VALUE]
    if not long:
        return {}
    shared = set.intersection(*(set(_WORD.findall(text)) for text in distinct if text))
    ends = [text.rstrip("/").rpartition("/" if "/" in text else ".")[2] for text in long]
    rests = [" ".join(w for w in _WORD.findall(text) if w not in shared) for text in long]
    for short in (ends, rests) if all(map(_WORD.fullmatch, long)) else (rests,):
        if len(set(short)) == len(long) and all(0 < len(one) < _LONGEST_VALUE for one in short):
            return {text: f"…{one}" for text, one in zip(long, short, strict=True)}
    return {text: f"({chr(65 + n % 26)}{n // 26 or ''})" for n, text in enumerate(long)}
