"""What counts as a secret: by its name, by its place in a URL, or by how a text introduces it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

# A shorter value, such as "true", would match ordinary text.
SHORTEST = 8

_HINTS = re.compile(r"token|secret|pass|pwd|credential|key|auth|sig|pat\b", re.IGNORECASE)
_ALWAYS = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|AUTHORIZATION|(AUTH|ACCESS|API|HF|HUB)_?TOKEN"
    r"|(API|ACCESS|ACCOUNT|AUTH|LICENSE|PRIVATE|SECRET)_?KEY(_ID)?)$"
)
_IF_LONG = re.compile(r"(TOKEN|CREDENTIALS?)$")
_IF_LONG_VARIABLE = re.compile(
    r"TOKEN(?!IZER|S)|SECRET|PASSWORD|PASSWD|CREDENTIAL|(^|_)KEY(_ID)?$|_(PASS|PAT|PWD)$"
)
_IF_RANDOM = re.compile(r"(^|_)(KEYS?|TOKENS?|SECRETS?|AUTH|PASS|PAT|PWD)(_\d+)?$")
_IN_A_URL = re.compile(r"(^|_)(KEY|TOKEN|AUTH|SIG|SIGNATURE|PASS|PWD)$")
# A tokenizer's own, and names of the place where a secret is kept.
_ORDINARY_NAME = re.compile(
    r"(^|_)(PAD|EOS|BOS|UNK|SEP|CLS|MASK|START|END|STOP|IMAGE|PLACEHOLDER|PER)_TOKEN"
    r"|TOKEN_IDS?$|_(FILE|PATH|DIR)$"
)
_ORDINARY_VALUE = re.compile(
    r"true|false|null|none|\?\?\?|\d{0,3}|\*+|<.*>|\[.*\]|\{.*\}|.*(\$\{|\0).*|\$[A-Z_]+"
    r"|[\w./~-]+\.(json|pem|txt|ya?ml|key)",
    re.IGNORECASE,
)

_LOGIN = re.compile(r"://(?:[^\s/:@\"]*:(?P<password>[^\s/\"]+)|(?P<token>[\w.~%+=-]+))@")
_NAME_BEFORE = re.compile(r"[\w.-]*\Z")
_ASSIGNED = re.compile(
    r"""(?P<rest>[\w-]{0,24}+)
    (?: \\?["']? (?P<sign>\ ?[=:]\ ?) | ["']?[\ ,]{1,2} )
    (?P<quote>\\?["'])? (?P<scheme>(?:Bearer|Basic|[Tt]oken)\ )?
    (?P<value>(?(quote)[^"'\\\n]++|[^\s"'\\,;&)\]}(\[]++)) (?![(\[])""",
    re.VERBOSE,
)
_CODE = re.compile(r"[a-z_]+(\.[A-Za-z_]+)+")


class Found(NamedTuple):
    start: int
    end: int
    name: str


@lru_cache(maxsize=4096)
def variable_name(key: str) -> str:
    """WANDB_API_KEY for `logger.wandbApiKey` or `--wandb-api-key`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.rpartition(".")[2])
    return re.sub(r"[^A-Z0-9]+", "_", words.upper()).strip("_")


@lru_cache(maxsize=4096)
def may_name_a_secret(key: str) -> bool:
    return bool(_HINTS.search(key)) and not _ORDINARY_NAME.search(variable_name(key))


def is_secret(key: str, value: Any) -> bool:
    """Of a config's key, a flag or a variable. A name in capitals is taken for a variable's."""
    if type(value) not in (str, int) or not may_name_a_secret(key):
        return False
    name, text = variable_name(key), str(value)
    if _ALWAYS.search(name):  # its value may be a service account's JSON
        return not _ORDINARY_VALUE.fullmatch(text) or text.startswith('{"')
    if isinstance(value, int) or len(text) < SHORTEST:
        return False
    if key.rpartition(".")[2].isupper() and _IF_LONG_VARIABLE.search(name):
        return not _ORDINARY_VALUE.fullmatch(text) or text.startswith('{"')
    is_named = _IF_LONG.search(name) or (_IF_RANDOM.search(name) and _looks_random(text))
    return bool(is_named) and not _ORDINARY_VALUE.fullmatch(text)


def logins(text: str) -> Iterator[re.Match[str]]:
    """A name alone is a token only over HTTP: `ssh://git@` and `abfs://container@` have none."""
    if "@" in text:
        for match in _LOGIN.finditer(text):
            if match["password"] or text.endswith(("http", "https"), 0, match.start()):
                yield match


def introduced(text: str) -> Iterator[Found]:
    """As in `?token=X`, `--password X`, `api_key: X` and `Authorization: Bearer X`."""
    end = 0
    for hint in _HINTS.finditer(text):
        if hint.start() < end or not (match := _ASSIGNED.match(text, hint.end())):
            continue
        before = text[max(0, hint.start() - 64) : hint.start()]
        start = _NAME_BEFORE.search(before).start()  # type: ignore[union-attr]
        key = before[start:] + hint[0] + match["rest"]
        if _introduces(key, match, in_url=before.endswith(("?", "&"), 0, start)):
            end = match.end()
            yield Found(*match.span("value"), variable_name(key))


def _introduces(key: str, match: re.Match[str], *, in_url: bool) -> bool:
    value, sign = match["value"], match["sign"]
    if sign is None:
        return key.startswith("--") and not value.startswith("-") and is_secret(key, value)
    if in_url and sign == "=" and _IN_A_URL.search(variable_name(key)):
        return not _ORDINARY_VALUE.fullmatch(value)
    if not (match["quote"] or match["scheme"]):
        # Tracebacks quote source lines, and messages say "unexpected token: something".
        is_code = value == key or _CODE.fullmatch(value)
        is_prose = sign != "=" and value.isalpha() and value[1:].islower()
        if is_code or (is_prose and not key.lower().endswith("password")):
            return False
    return is_secret(key, value)


def _looks_random(text: str) -> bool:
    """Keys change between digits, small letters and capitals far more often than words do."""
    changes = re.findall(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[a-zA-Z])", text)
    return len(text) >= 2 * SHORTEST and len(changes) >= 5 and not re.search(r"\s", text)
