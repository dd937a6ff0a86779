"""Rows as JSON. They are mostly floats, at which pydantic is two to four times as fast as `json`.

It refuses a few things that `json` takes, such as a file name that is not UTF-8.
"""

import json
from typing import Any

import pydantic_core


def loads(line: bytes) -> Any:
    try:
        return pydantic_core.from_json(line)
    except ValueError:
        return json.loads(line)


def dumps(row: dict[str, Any]) -> str:
    try:
        return pydantic_core.to_json(row, ensure_ascii=True).decode()
    except ValueError:
        return json.dumps(row)
