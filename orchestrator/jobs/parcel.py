"""What a job takes along: the current folder, this package, and its command line."""

import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.core.errors import ConfigError
from orchestrator.core.units import size
from orchestrator.host import redaction, shipping
from orchestrator.host.fingerprints import PACKAGE
from orchestrator.jobs.inside import SEED_VARIABLE
from orchestrator.jobs.wire import JOB_VARIABLE

# Ray's dashboard takes no larger request, and Ray zips a folder without compressing it.
MOST_BYTES = 100 * 2**20
# An entry of a zip file has two headers, each with the name.
_HEADERS_BYTES = 30 + 46
_SEED = "orchestrator-seed"


class Parcel(NamedTuple):
    entrypoint: str
    runtime_env: dict[str, Any]


@contextmanager
def packed(
    job_id: str,
    arguments: Sequence[str],
    files: Sequence[Path],
    seed: Sequence[Path],
    runtime_env: Mapping[str, Any],
) -> Iterator[Parcel]:
    """`files` are relative to the current folder. The job resumes from the `seed` files."""
    sources = {file: file for file in files} | {Path(_SEED, file.name): file for file in seed}
    _check_size(sources)
    words, variables = _command_line(arguments)
    variables |= {SEED_VARIABLE: _SEED, JOB_VARIABLE: job_id}
    with tempfile.TemporaryDirectory() as staging:
        work, package = Path(staging, "work"), Path(staging, "orchestrator")
        for name, source in sources.items():
            _copy(source, work / name)
        shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
        if not (package / "conf").exists():  # a checkout has it alongside
            shutil.copytree(PACKAGE.parent / "conf", package / "conf")
        whole = dict(runtime_env) | {
            "working_dir": str(work),
            "py_modules": [str(package), *runtime_env.get("py_modules", [])],
            "env_vars": variables | runtime_env.get("env_vars", {}),
        }
        if not runtime_env.get("py_modules"):  # Ray would apply them to this package too
            whole.pop("excludes", None)
        python = runtime_env.get("py_executable", "python")
        yield Parcel(" ".join([python, "-m", "orchestrator", *words]), whole)


def _check_size(sources: Mapping[Path, Path]) -> None:
    total = sum(
        source.stat().st_size + _HEADERS_BYTES + 2 * len(bytes(name))
        for name, source in sources.items()
    )
    if total >= MOST_BYTES:
        why = f"{size(total)}, where Ray's Jobs API takes {size(MOST_BYTES)}"
        raise shipping.too_large(Path.cwd(), list(sources.values()), why)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy(source, target)
    except OSError as error:
        raise ConfigError(f"{source} cannot be shipped: {error.strerror}") from None


def _command_line(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Words for a shell, and the variables that they need.

    Ray logs a job's command and shows it in its dashboard, so an argument with a secret travels in
    a variable. Ray would expand a `$` there, so that stays in the command.
    """
    words, variables = [], dict[str, str]()
    for argument, hidden in zip(arguments, redaction.redact(list(arguments)), strict=True):
        if argument == hidden:
            words.append(shlex.quote(argument))
            continue
        pieces = []
        for piece in argument.split("$"):
            variables[name := f"ORCHESTRATOR_ARGUMENT_{len(variables)}"] = piece
            pieces.append(f'"${name}"')
        words.append("'$'".join(pieces))
    # Where only this machine's environment tells that a value is a secret, the job must know too.
    return words, variables | redaction.variables_in(arguments)
