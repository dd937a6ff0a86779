"""Nested configs as dotted keys, and as short hashes."""

import hashlib
import json
from typing import Any


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def flatten(config: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Dotted keys and their values. Lists are values."""
    pairs = []
    for key, value in config.items():
        if isinstance(value, dict):
            pairs += flatten(value, f"{prefix}{key}.")
        else:
            pairs.append((f"{prefix}{key}", value))
    return pairs


# They follow from other settings.
_NO_SETTINGS = ("overrules", "workload.job.overrides", "workload.job.number")


def settings_of(config: dict[str, Any], choices: dict[str, str]) -> dict[str, Any]:
    """A config by the keys that one types. A group's value is the name of its option."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if not isinstance(value, dict):
            flat[key] = value
            continue
        if key in choices:
            flat[key] = choices[key]
        flat.update(flatten(value, "" if key == "labels" else f"{key}."))
        if key in ("capture", "parallel") and "name" in value:
            flat[key] = flat.pop(f"{key}.name")
    labels = config.get("labels", {})  # the user's own groups end up there
    flat |= {key: name for key, name in choices.items() if isinstance(labels.get(key), dict)}
    if not config.get("transform", True):
        flat["transform._target_"] = None
    for key in _NO_SETTINGS:
        flat.pop(key, None)
    return flat
