"""workload=script: a training script's command line, and the arguments that are set on it."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from orchestrator.core.errors import ConfigError
from orchestrator.core.program import filled
from orchestrator.core.rules import setting
from orchestrator.core.settings import flatten
from orchestrator.core.spec import Spec

# The variable that names a file, in which a Hydra job leaves its result.
RETURNED = "ORCHESTRATOR_RETURNED"
# The variable in which `orchestrator apply` tells its processes what to run.
APPLIED = "ORCHESTRATOR_APPLIED"
_PYTHON = re.compile(r"python[\d.]*")
_TORCHRUN = ("torchrun", "torch.distributed.run")
_RANKS_PER_NODE = re.compile(r"--nproc[-_]per[-_]node[= ](\d+)")
_IS_HYDRA_APP = re.compile(rb"^\s*@hydra\.main\b", re.MULTILINE)
_NEGATIVE = re.compile(r"-[\d.]")


@dataclass(frozen=True)
class Invocation:
    """A command, taken apart."""

    # A file, or the name of a module.
    target: str
    is_module: bool
    arguments: list[str]
    # None without torchrun.
    torchrun_flags: list[str] | None = None

    @classmethod
    def of(cls, command: Sequence[str]) -> Self:
        first, *rest = command
        if _PYTHON.fullmatch(Path(first).name):
            _check_interpreter(first)
            rest = rest[rest[:1] == ["-u"] :]
            if rest[:1] == ["-m"] and rest[1:2] and rest[1] in _TORCHRUN:
                return cls._under_torchrun(rest[2:])
            return cls._of_python(rest)
        if Path(first).name in _TORCHRUN:
            return cls._under_torchrun(rest)
        if first.endswith(".py"):
            return cls(first, False, rest)
        advice = "set env.NAME=VALUE apart" if "=" in first else "workload=command runs any program"
        raise ConfigError(
            f"the command begins with '{first}', not with `python FILE`, `python -m MODULE` or "
            f"`torchrun`; {advice}"
        )

    @classmethod
    def _of_python(cls, words: list[str]) -> Self:
        is_module = words[:1] in (["-m"], ["--module"])
        target, *arguments = words[is_module:] or ["-"]
        if target.startswith("-"):
            raise ConfigError(
                f"the command has '{' '.join(words[:1])}' where it needs a file, or -m and a module"
            )
        return cls(target, is_module, arguments)

    @classmethod
    def _under_torchrun(cls, words: list[str]) -> Self:
        starts = (i for i, word in enumerate(words) if re.fullmatch(r".*\.py|-m|--module", word))
        start = next(starts, len(words))
        return replace(cls._of_python(words[start:]), torchrun_flags=words[:start])

    @property
    def ranks_per_node(self) -> int | None:
        match = _RANKS_PER_NODE.search(" ".join(self.torchrun_flags or ()))
        return int(match[1]) if match else None

    @property
    def words(self) -> list[str]:
        """What follows `python`."""
        return [*(["-m"] if self.is_module else []), self.target, *self.arguments]

    def is_hydra_app(self) -> bool:
        path = Path(f"{self.target.replace('.', '/')}.py" if self.is_module else self.target)
        return path.is_file() and bool(_IS_HYDRA_APP.search(path.read_bytes()))


@dataclass
class TrainingScript:
    command: list[str]
    args: dict[str, Any] = field(default_factory=dict)
    style: str = setting("auto", choices=("auto", "space", "equals", "hydra"))
    batch_dim: int | None = setting(None, kind=int, at_least=0)
    # Set by the Hydra launcher: the job's own overrides, and whether its last run is a real one.
    job: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cls(**{key: value for key, value in spec.workload.items() if key != "_target_"})

    def invocation(self, spec: Spec, env: Mapping[str, str]) -> Invocation:
        if self.job:  # `args` then only describes it
            given = Invocation.of(self.command)
            return replace(given, arguments=[*given.arguments, *self.job["overrides"]])
        given = Invocation.of(filled(self.command, spec, env))
        words = given.arguments
        style = self.style if self.style != "auto" else _style_of(given)
        for key, value in flatten(self.args):
            if isinstance(value, str):
                (value,) = filled([value], spec, env)
            words = _with_argument(words, key, value, style)
        return replace(given, arguments=words)


def has_a_real_run(spec: Spec) -> bool:
    """If so, its last repeat goes on to the script's end, and writes the script's outputs."""
    return spec.kind == "script" and bool(TrainingScript.of(spec).job.get("to_end"))


def _check_interpreter(word: str) -> None:
    if "/" in word and Path(word).absolute().parent != Path(sys.executable).parent:
        raise ConfigError(
            f"the command names {word}, but a script runs in orchestrator's own Python, "
            f"{sys.executable}. Install orchestrator there, or write `python`"
        )


def _style_of(invocation: Invocation) -> str:
    if invocation.is_hydra_app():
        return "hydra"
    flags = [word for word in invocation.arguments if word.startswith("--")]
    if not flags:
        return "hydra" if any("=" in word for word in invocation.arguments) else "space"
    return "equals" if all("=" in flag for flag in flags) else "space"


def _with_argument(words: list[str], key: str, value: Any, style: str) -> list[str]:
    """In the place and the form that the command has it in, or else at the end."""
    spellings = dict.fromkeys((key, key.replace("_", "-"), key.replace("-", "_")))
    for index, word in enumerate(words):
        name, equals, _ = word.partition("=")
        end = index + 1
        if equals and name.lstrip("+") == key.lstrip("+"):
            new = _argument(name, value, "hydra")
        elif name.startswith("--") and name[2:] in spellings:
            while not equals and end < len(words) and _is_value(words[end]):
                end += 1
                if not isinstance(value, list):
                    break
            is_flag = not equals and end == index + 1
            if isinstance(value, bool) and not (is_flag or equals):  # as in `--compile True`
                value = str(value)
            new = _argument(name[2:], value, "equals" if equals else "space")
        else:
            continue
        return [*words[:index], *new, *words[end:]]
    return [*words, *_argument(key, value, style)]


def _is_value(word: str) -> bool:
    return not word.startswith("-") or bool(_NEGATIVE.match(word))


def _argument(key: str, value: Any, style: str) -> list[str]:
    if style == "hydra":
        is_plain = isinstance(value, str) and re.fullmatch(r"[\w./:@+${}-]+", value)
        return [f"{key}={value if is_plain else json.dumps(value, ensure_ascii=False)}"]
    if value is None:
        return []
    if style == "equals" and not isinstance(value, list):
        return [f"--{key}={value}"]
    if isinstance(value, bool):
        return [f"--{key}"] if value else []
    return [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
