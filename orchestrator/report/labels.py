"""Which settings tell a set of trials apart."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from orchestrator.core.trial import Trial

_AS_JSON = json.JSONEncoder(separators=(",", ":")).encode


def varying(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Keys whose values differ, less those that only follow from a group's option."""
    values: dict[str, dict[str, set[str]]] = {}
    for key, held in _columns(rows).items():
        if held.count(held[0]) == len(held) and len(set(map(type, held))) == 1:  # 1 == True
            continue  # most keys, and much quicker to tell
        group = key.partition(".")[0] if "." in key else None
        for row in (row for row in rows if key in row):
            option = str(row.get(group)) if group else ""
            values.setdefault(key, {}).setdefault(option, set()).add(repr(row[key]))
    return [key for key, seen in values.items() if any(len(one) > 1 for one in seen.values())]


def _columns(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each key's values, in no order. Rows with the same keys are transposed at once."""
    alike = defaultdict(list)
    columns: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        alike[tuple(row)].append(row.values())
    for keys, group in alike.items():
        for key, values in zip(keys, zip(*group, strict=True), strict=True):
            columns[key].extend(values)
    return columns


def text(value: Any) -> str:
    """A value as it is typed on the command line."""
    return str(value) if type(value) in (str, int) else _AS_JSON(value)


def label(row: dict[str, Any], keys: Sequence[str]) -> str:
    return " ".join(f"{key}={text(row[key])}" for key in keys if key in row)


def environment_of(trials: Sequence[Trial]) -> dict[str, str]:
    """The hardware and the versions that they ran on."""
    names = ("cpu", "cores", "gpu", "gpu_driver", "python", "torch", "ray", "orchestrator")
    machines = [machine for trial in trials for machine in trial.environment.get("machines", [])]
    seen = {name: {str(m[name]) for m in machines if m.get(name)} for name in names}
    return {name: ", ".join(sorted(values)) for name, values in seen.items() if values}
