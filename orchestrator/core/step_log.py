"""workload=command: the steps that a program's output reports."""

import ast
import contextlib
import json
import re
from itertools import zip_longest
from typing import Any

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.program import Program

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
# As torchrun and torch.distributed mark the lines that they relay.
_RANK = re.compile(r"\[(?:rank|default) ?(\d+)\]", re.IGNORECASE)

Numbers = dict[str, float]


class StepLog:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._by_rank: dict[float | None, list[Numbers]] = {}

    def read(self, line: str) -> bool:
        """Returns whether the line reports a step."""
        plain, field = _COLOUR.sub("", line), self._program.field
        found = self._fields(line) or self._fields(plain)
        numbers = {name: n for name, value in found.items() if (n := _number(value)) is not None}
        if field not in numbers:
            # Without a digit it is no measurement, as in a progress bar's first line.
            if isinstance(text := found.get(field), str) and re.search(r"\d", text):
                raise OrchestratorError(
                    f"the program reported a step with {field} = {text!r}, which is no number"
                )
            return False
        tag = _RANK.search(plain)
        self._by_rank.setdefault(float(tag[1]) if tag else numbers.get("rank"), []).append(numbers)
        return True

    def steps(self) -> list[Numbers]:
        """Where a launcher relays several ranks, each step is that of its slowest."""
        sign = -1 if self._program.unit == "samples_per_s" else 1
        return [
            max(filter(None, ranks), key=lambda numbers: sign * numbers[self._program.field])
            for ranks in zip_longest(*self._by_rank.values())
        ]

    def _fields(self, line: str) -> dict[str, Any]:
        if (pattern := self._program.pattern) is None:
            return _record(line[line.find("{") : line.rfind("}") + 1])
        match = re.search(pattern, line)
        return {self._program.field: match[1], **match.groupdict()} if match else {}


def _record(text: str) -> dict[str, Any]:
    """JSON, or a dict as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            if isinstance(record := parse(text), dict):
                return record
    return {}


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        value = _COLOUR.sub("", value).strip().rstrip(",;")
        value = value.replace(",", "") if _THOUSANDS.fullmatch(value) else value
    try:
        return float(value)
    except (ValueError, TypeError):
        return None
