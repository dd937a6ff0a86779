"""The axes of a sweep: one per override, with Hydra's sweep syntax expanded."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Override, Quote, QuotedString

from orchestrator.config.composer import Composer
from orchestrator.config.values import Assignment
from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.space import Settings

MOST_POINTS = 100_000
_LEVELS_OF_AN_INTERVAL = 33


@dataclass
class SweepAxis:
    key: str
    values: Sequence[Any]
    # "+" adds a key, "~" deletes one.
    prefix: str = ""
    # For a config group, the key as Hydra wants it.
    group: str | None = None

    def override(self, value: Any) -> str | Assignment:
        """Text is for Hydra to compose: a group's option, or one of its own settings."""
        if self.group and value is None:
            return f"~{self.group}"
        if self.group:
            return f"{self.group}={QuotedString(value, Quote.single).with_quotes()}"
        return (
            value
            if self.key.startswith(("hydra.", "hydra/"))
            else Assignment(self.key, value, self.prefix)
        )


def read_axis(composer: Composer, line: str, *, intervals: bool = False) -> SweepAxis:
    override = composer.parse(line)
    key = override.key_or_group
    values = _values(override, intervals)
    if override.is_hydra_override():
        if override.is_sweep_override():
            raise ConfigError(f"'{line}': Hydra's own settings cannot be swept")
        return SweepAxis(key, [line])
    options = composer.options(key)
    if options and not any(isinstance(value, dict) for value in values):
        if override.is_delete():
            raise ConfigError(f"'{line}': the group '{key}' cannot be deleted; choose an option")
        # `+experiment=x` is the common Hydra idiom, but ours is already in the defaults list.
        group = key if key == "experiment" else override.get_key_element()
        return SweepAxis(key, [_option(key, value, options) for value in values], group=group)
    return SweepAxis(
        key, values, "~" if override.is_delete() else "+" if line.startswith("+") else ""
    )


def dimensions(axes: dict[str, SweepAxis], zipped: Any) -> list[list[Settings]]:
    """The levels of what varies. Each list of keys in `zipped` moves together."""
    if not isinstance(zipped, list):
        raise ConfigError("zip: expected a list of keys, such as zip=[batch_size,optimizer.lr]")
    together: dict[str, list[str]] = {}
    for keys in zipped if all(isinstance(item, list) for item in zipped) else [zipped]:
        for key in map(str, keys):
            if key not in axes:
                raise ConfigError(f"zip: '{key}' is not swept; {suggest(key, axes)}")
            if key in together:
                raise ConfigError(f"zip: '{key}' is named twice")
            together[key] = keys
        lengths = {key: len(axes[key].values) for key in keys}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{key} has {length}" for key, length in lengths.items())
            raise ConfigError(f"zip: the lists differ in length: {counts}")
    return [
        [{key: axes[key].values[index] for key in keys} for index in range(count)]
        for keys in dict.fromkeys(tuple(together.get(key, [key])) for key in axes)
        if (count := len(axes[keys[0]].values)) > 1
    ]


def _values(override: Override, intervals: bool) -> list[Any]:
    line = override.input_line
    if not override.is_sweep_override():
        return [override.value()]
    if not override.is_discrete_sweep():
        if not intervals:
            raise ConfigError(f"'{line}': a grid needs a list or range(); an interval is for tune")
        return _levels(override.value(), line)
    values = list(itertools.islice(override.sweep_iterator(), MOST_POINTS + 1))
    if not 0 < len(values) <= MOST_POINTS:
        raise ConfigError(
            f"'{line}' gives no value or too many: the limit is {MOST_POINTS:,} values"
        )
    return [_plain(value) for value in values]


def _levels(interval: Any, line: str | None) -> list[Any]:
    low, high, by_factors = interval.start, interval.end, "log" in interval.tags
    if not low < high or (by_factors and low <= 0):
        raise ConfigError(f"'{line}': an interval must rise, and with `log` start above 0")
    shares = (index / (_LEVELS_OF_AN_INTERVAL - 1) for index in range(_LEVELS_OF_AN_INTERVAL))
    values = (low * (high / low) ** s if by_factors else low + (high - low) * s for s in shares)
    whole = isinstance(low, int)
    return list(dict.fromkeys(round(v) if whole else float(f"{v:.6g}") for v in values))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value


def _option(group: str, value: Any, options: list[str]) -> str | None:
    if value is None and group == "experiment":
        return None
    typed = str(value)
    option = typed.removesuffix(".yaml").removesuffix(".yml")
    if option not in options and option.lower() not in options:
        raise ConfigError(f"{group}={option} is not known; {suggest(option, options)}")
    return option if option in options else option.lower()
