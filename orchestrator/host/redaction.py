"""Keeps the environment's secrets out of everything that is stored or shown."""

import os
import re
from typing import Any

_SECRET_NAME = re.compile(r"TOKEN(?!IZER|S)|SECRET|PASSWORD|PASSWD|CREDENTIAL|(^|_)KEY(_ID)?$")
# A shorter value, such as "true", would match ordinary text.
_SHORTEST = 8
_URL_LOGIN = r"://[^\s/:@]+:[^\s/@]+@"


def redact(data: Any) -> Any:
    """A copy of JSON data with each secret replaced by the name of its variable."""
    secrets = {
        value: f"<{name}>"
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST and _SECRET_NAME.search(name.upper())
    }
    longest_first = sorted(secrets, key=len, reverse=True)
    pattern = re.compile("|".join([*map(re.escape, longest_first), _URL_LOGIN]))

    def clean(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: secrets.get(match[0], "://<login>@"), value)
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        return [clean(item) for item in value] if isinstance(value, list) else value

    return clean(data)
