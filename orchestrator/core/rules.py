"""The one check of a setting's value, whether it comes from a config or from a call."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any

from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.options import SELECTIVE

KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
_FLAGS = {"yes": True, "on": True, "no": False, "off": False}
_SHARE = re.compile(r"\d?\.\d+")
_NUMBER = re.compile(r"-?\d*\.?\d+(e-?\d+)?")
_SIZE = re.compile(r"(\d+\.?\d*) ?(?:([kmgt])(i?))?b")


@dataclass(frozen=True)
class Rule:
    # One of `KINDS`.
    kind: type | None = None
    choices: Collection[str] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    # It may be written as a size, such as 16GB or 512MiB.
    takes_size: bool = False
    optional: bool = True

    def check(self, key: str, value: Any) -> Any:
        """The value in its usual form. Raises `ConfigError`, with the key, for a wrong one."""
        if value is None:
            if not self.optional:
                raise ConfigError(f"{key}=null: a value is needed")
            return None
        if self.choices:
            if str(value).lower() not in self.choices:
                raise ConfigError(
                    f"{key}={value} is not known; {suggest(str(value), self.choices)}"
                )
            return str(value).lower()
        usual = self._in_usual_form(value)
        if problem := self._wrong_kind(usual) or self._out_of_bounds(usual):
            in_quotes = isinstance(value, str) and _NUMBER.fullmatch(value)
            hint = ", but this is text; leave out the quotes" if in_quotes else ""
            raise ConfigError(f"{key}={value}: {problem}{hint}")
        return usual

    def _in_usual_form(self, value: Any) -> Any:
        if self.kind is bool:
            return _FLAGS.get(str(value).lower(), value)
        if self.takes_size and (size := _SIZE.fullmatch(str(value).lower())):
            return float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " ")
        return value

    def _wrong_kind(self, value: Any) -> str | None:
        if self.takes_size and isinstance(value, str | bool):
            return "expected a number, or a size such as 16GB or 512MiB"
        if (
            self.kind is None
            or type(value) is self.kind
            or (self.kind, type(value)) == (float, int)
        ):
            return None
        return f"expected {KINDS[self.kind]}"

    def _out_of_bounds(self, value: Any) -> str | None:
        if self.at_least is self.above is self.at_most is None:
            return None
        if not isinstance(value, int | float) or not math.isfinite(value):
            return "expected a finite number"
        if self.at_least is not None and value < self.at_least:
            return f"must be at least {self.at_least}"
        if self.above is not None and value <= self.above:
            return f"must be above {self.above}"
        if self.at_most is not None and value > self.at_most:
            return f"must be at most {self.at_most}"
        return None


def checked_checkpointing(value: Any) -> bool | float | str:
    words = _FLAGS | {"true": True, "false": False, "y": True, "n": False, "1": True, "0": False}
    usual = words.get(str(value).lower(), value)
    if isinstance(usual, str) and _SHARE.fullmatch(usual):  # as from a variable, or in quotes
        usual = float(usual)
    if str(usual).lower() == SELECTIVE:
        return SELECTIVE
    if isinstance(usual, int | float) and 0 <= usual <= 1:
        return bool(usual) if usual in (0, 1) else usual
    raise ConfigError(
        f"checkpointing={value}: expected true, false, {SELECTIVE}, or a share of the blocks "
        "between 0 and 1"
    )


def setting(default: Any, **rule: Any) -> Any:
    """A dataclass's field with a `Rule`. It may be null only if that is its default."""
    return field(default=default, metadata={Rule: Rule(optional=default is None, **rule)})


@cache
def rules_of(schema: Any) -> dict[str, Rule]:
    return {item.name: item.metadata.get(Rule, Rule()) for item in fields(schema)}


@cache
def _nested_in(schema: Any) -> dict[str, Any]:
    return {item.name: item.type for item in fields(schema) if is_dataclass(item.type)}


def checked(schema: Any, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`values`, which are some of a dataclass's fields, each in its usual form."""
    rules, nested, found = rules_of(schema), _nested_in(schema), {}
    for name, value in values.items():
        if name not in rules:
            raise ConfigError(f"unknown key '{prefix}{name}'; {suggest(name, rules)}")
        if inner := nested.get(name):
            found[name] = inner(**checked(inner, value, f"{prefix}{name}."))
        else:
            found[name] = rules[name].check(prefix + name, value)
    return found
