"""Keeps secrets out of everything that is stored or shown. `secrets.py` says what is one."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from orchestrator.core.errors import ConfigError
from orchestrator.host.secrets import SHORTEST, introduced, is_secret, logins, variable_name

_LOGIN, _URL_LOGIN = "<login>", "URL_LOGIN"
_PLACEHOLDER = re.compile(r"<([A-Z][A-Z0-9_]*)>")
_VARIABLE = re.compile(r"\$\{oc\.env: ?(\w+)[^${}]*\}")
_LONGEST_REMEMBERED = 200
# The values that this process's configs gave as secrets, each with its name.
_learned: dict[str, str] = {}


def learn(config: Any) -> None:
    """From now on, the secrets in this JSON data are hidden wherever else they turn up."""

    def note(text: str, key: str) -> str:
        # A Hydra app's own config comes unresolved.
        resolved = _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), text)
        for value, name in _secrets_in(resolved, key):
            if len(value) >= SHORTEST:
                _learned.setdefault(value, name)
        return text

    _mapped(config, note)


def known() -> dict[str, str]:
    """This process's secrets, for `adopt` in one that reads its output."""
    return _redactor().names


def adopt(names: dict[str, str]) -> None:
    _learned.update(names | _learned)


def variables_in(texts: Sequence[str]) -> dict[str, str]:
    """The environment's secrets that these texts hold, by name."""
    variables = _redactor().variables.items()
    return {name: value for value, name in variables if any(value in text for text in texts)}


def redact(data: Any) -> Any:
    """A copy of JSON data with each secret replaced by its name, as in `<HF_TOKEN>`."""
    return _mapped(data, _redactor().hidden, keys_too=True)


def redact_row(row: dict[str, Any]) -> dict[str, Any]:
    """A fingerprint or a version is no secret, even of a file called `secret` or of `tiktoken`."""
    clean = redact(row)
    clean["sources"] = {redact(name): mark for name, mark in row["sources"].items()}
    if "libraries" in row["environment"]:
        clean["environment"]["libraries"] = row["environment"]["libraries"]
    return clean


def with_variables(config: Any) -> Any:
    """A copy with each secret replaced by a variable's name, between two NUL characters."""
    variables = {value: name for name, value in os.environ.items() if len(value) >= SHORTEST}
    variables |= _redactor().variables
    made_up: dict[str, str] = {}

    def reference(value: str, name: str) -> str:
        if value not in variables and os.environ.get(name) != value:
            free, number = name, 1
            while free in os.environ or made_up.setdefault(free, value) != value:
                number += 1
                free = f"{name}_{number}"  # or it would stand for another secret
            name = free
        return f"\0{variables.get(value, name)}\0"

    def hidden(text: str, key: str) -> str:
        if is_secret(key, text) or (text in variables and redact(text) != text):
            return reference(text, variable_name(key))
        text = _redactor().without_values(text, reference)
        for login in reversed(list(logins(text))):
            if "\0" not in (login["password"] or ""):
                whole = reference(login[0][3:-1], _URL_LOGIN)
                text = f"{text[: login.start()]}://{whole}@{text[login.end() :]}"
        return _without_introduced(text, reference)

    return _mapped(config, hidden)


def restored(data: Any, *, needed_by: str | None = None) -> Any:
    """Puts the environment's secrets back. With `needed_by`, one that it lacks is an error."""

    def shown(text: str, key: str) -> str:
        def value_of(match: re.Match[str]) -> str:
            like_one = "x" * SHORTEST
            if not (is_secret(match[1], like_one) or is_secret(key, like_one)):
                return match[0]  # as in a chat template
            if needed_by and match[1] not in os.environ:
                raise ConfigError(f"{needed_by} has a secret, which is not stored: set {match[1]}")
            return os.environ.get(match[1], match[0])

        if needed_by and f"://{_LOGIN}@" in text:
            raise ConfigError(f"{needed_by} has a URL's login, which is not stored; use best.yaml")
        return _PLACEHOLDER.sub(value_of, text)

    return _mapped(data, shown)


def _placeholder(value: str, name: str) -> str:
    return f"<{name}>"


class _Redactor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.variables = {
            value: name
            for name, value in environment.items()
            if len(value) >= SHORTEST and is_secret(name.upper(), value)
        }
        in_urls = {
            value: name
            for url in environment.values()
            if "://" in url
            for value, name in _secrets_in(url, "")
            if len(value) >= SHORTEST
        }
        self.names = in_urls | _learned | self.variables
        self._spellings = {
            spelling: value
            for value in self.names
            for spelling in (json.dumps(value)[1:-1], quote(value.encode(errors="replace"), ""))
        }
        self._spellings |= {unquote(value): value for value in in_urls | _learned if "%" in value}
        self._spellings |= {value: value for value in self.names}
        self._longest_first = sorted(self._spellings, key=len, reverse=True)
        self._remembered = lru_cache(maxsize=2**14)(self._hidden)

    def hidden(self, text: str, key: str) -> str:
        return (self._remembered if len(text) < _LONGEST_REMEMBERED else self._hidden)(text, key)

    def without_values(self, text: str, show: Callable[[str, str], str]) -> str:
        if not (present := [one for one in self._longest_first if one in text]):
            return text
        return re.sub(
            "|".join(map(re.escape, present)),
            lambda match: show(value := self._spellings[match[0]], self.names[value]),
            text,
        )

    def _hidden(self, text: str, key: str) -> str:
        if is_secret(key, text):
            return _placeholder(text, self.variables.get(text) or variable_name(key))
        for login in reversed(list(logins(text))):
            text = f"{text[: login.start()]}://{_LOGIN}@{text[login.end() :]}"
        text = self.without_values(text, _placeholder)
        if " " in text or "\n" in text:  # output, and not a name or a path
            for value, name in self.names.items():
                for start, end in reversed(list(_pieces(text, value))):
                    text = f"{text[:start]}<part of {name}>{text[end:]}"
        return _without_introduced(text, _placeholder)


def _redactor() -> _Redactor:
    return _redactor_for(tuple(os.environ.items()), len(_learned))


@lru_cache(maxsize=1)
def _redactor_for(environment: tuple[tuple[str, str], ...], learned: int) -> _Redactor:
    return _Redactor(dict(environment))


def _secrets_in(text: str, key: str) -> Iterator[tuple[str, str]]:
    if is_secret(key, text):
        yield text, variable_name(key)
        return
    for login in logins(text):
        if not (value := login["password"] or login["token"]).startswith("${"):
            yield value, "URL_PASSWORD"
    for start, end, name in introduced(text):
        yield text[start:end], name


def _without_introduced(text: str, show: Callable[[str, str], str]) -> str:
    parts, done = [], 0
    for start, end, name in introduced(text):
        parts += [text[done:start], show(text[start:end], name)]
        done = end
    return "".join([*parts, text[done:]])


def _pieces(text: str, secret: str) -> Iterator[tuple[int, int]]:
    """What is left of a long secret that a program has cut, or wrapped over lines."""
    if len(secret) < 2 * SHORTEST or "://" in secret or " " in secret:
        return
    # Any common run of SHORTEST characters holds one of these blocks whole.
    block, spans = SHORTEST // 2, set()
    for offset in range(0, len(secret) - block + 1, block):
        at = -1
        while (at := text.find(secret[offset : offset + block], at + 1)) >= 0:
            left = _common_start(text[max(0, at - offset) : at][::-1], secret[:offset][::-1])
            right = _common_start(text[at : at + len(secret) - offset], secret[offset:])
            is_a_word = re.fullmatch(r"[a-z_./-]{,15}", left + right)
            if len(left + right) >= SHORTEST and not is_a_word:
                spans.add((at - len(left), at + len(right)))
    done = 0
    for start, end in sorted(spans):
        if end > done:
            yield max(start, done), (done := end)


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071


def _mapped(data: Any, change: Callable[[str, str], str], *, keys_too: bool = False) -> Any:
    """`change` gets each text with the key that it stands under, or the flag that it follows."""

    def name_of(key: Any) -> Any:
        return change(key, "") if keys_too and type(key) is str and not _is_field(key) else key

    def visit(value: Any, key: str) -> Any:
        if isinstance(value, str):
            return change(value, key)
        if isinstance(value, dict):
            return {name_of(name): visit(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            items, flag = [], ""
            for item in value:
                is_flag = isinstance(item, str) and item.startswith("--")
                items.append(visit(item, "" if is_flag else flag or key))
                flag = item if is_flag and "=" not in item else ""
            return items
        if type(value) is int and is_secret(key, value):
            return value if (text := change(str(value), key)) == str(value) else text
        return value

    return visit(data, "")


@lru_cache(maxsize=4096)
def _is_field(key: str) -> bool:
    return bool(re.fullmatch(r"[a-z_]+", key))
