"""workload=command: a program's arguments, and the unit of its measurements."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.core.errors import ConfigError, OrchestratorError, suggest
from orchestrator.core.rules import setting
from orchestrator.core.settings import flatten
from orchestrator.core.spec import Spec

_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.]*\})\}|\{([A-Za-z_][\w.]*)\}")
_FROM_THE_LAUNCH = ("rank", "local_rank", "master_addr", "master_port")


@dataclass
class Program:
    command: list[str]
    args: dict[str, Any]
    pattern: str | None
    field: str
    unit: str = setting("s", choices=("s", "ms", "samples_per_s"))

    @classmethod
    def of(cls, spec: Spec) -> "Program":
        return cls(**{key: value for key, value in spec.workload.items() if key != "_target_"})

    def arguments(self, spec: Spec, env: Mapping[str, str]) -> list[str]:
        words = list(self.command)
        for name, value in self.args.items():
            if value is not None and value is not False:
                items = value if isinstance(value, list) else [] if value is True else [value]
                words += [f"--{name}", *map(str, items)]
        return filled(words, spec, env)

    def seconds(self, value: float, samples_per_step: int) -> float:
        if not 0 < value < math.inf:
            raise OrchestratorError(f"the program reported a step with {self.field} = {value}")
        return {"s": value, "ms": value / 1000, "samples_per_s": samples_per_step / value}[
            self.unit
        ]


def filled(words: Sequence[str], spec: Spec, env: Mapping[str, str]) -> list[str]:
    """Placeholders are filled in within a word, so no value can become two arguments."""
    values = dict(flatten(asdict(spec)))
    values |= {name: env.get(name.upper(), "") for name in _FROM_THE_LAUNCH}
    host = values["master_addr"]
    values |= {
        "init_method": f"tcp://{f'[{host}]' if ':' in host else host}:{values['master_port']}",
        "steps": spec.measure.warmup + spec.measure.steps,
        "python": sys.executable,
    }

    def fill(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if spec.kind == "script" and match.string[: match.start()].endswith("$"):
            return match[0]  # an interpolation for the script's own Hydra
        if name and name not in values:
            raise ConfigError(
                f"workload.command: {{{name}}} is no placeholder; {suggest(name, values)}"
            )
        return escaped or str(values[name])

    return [_PLACEHOLDER.sub(fill, word) for word in words]
