"""The `orchestrator` command. It owns the exit status and standard output."""

import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name

from orchestrator.cli.signals import Stopped, stopping_on_signals
from orchestrator.core.errors import ConfigError, HeadLost, OrchestratorError, suggest
from orchestrator.core.units import printable
from orchestrator.host.redaction import redact

# The module of each command, which is imported only if it is used.
_COMMANDS = {
    "plan": "local",
    "tune": "local",
    "doctor": "local",
    "apply": "script",
    "report": "stored",
    "compare": "stored",
    "submit": "jobs",
    "job": "jobs",
}
_ONLY_PRINTS = re.compile(r"-(h|c|i|sc|-help|-hydra-help|-version|-cfg|-info)\b")
_SIGPIPE = 13  # Windows has no such name


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may take only ASCII
    try:
        with stopping_on_signals(), _head_start(arguments):
            return _run(arguments)
    except OrchestratorError as error:
        print(f"error: {printable(redact(str(error)))}", file=sys.stderr, flush=True)
        if isinstance(error, HeadLost):
            os._exit(1)  # Ray's threads would crash an orderly exit
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt as stop:
        print("Stopped.", file=sys.stderr, flush=True)
        return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)
    except BrokenPipeError:
        return 128 + _SIGPIPE


def _head_start(arguments: list[str]) -> AbstractContextManager[None]:
    """Begins to load torch if ranks are likely to run here. A wrong guess costs only time."""
    command = arguments[0] if arguments and arguments[0] in _COMMANDS else None
    is_elsewhere = os.environ.get("RAY_ADDRESS") or any("ray.address=" in a for a in arguments)
    runs_here = command == "plan" or (command in (None, "tune") and not is_elsewhere)
    if not runs_here or any(map(_ONLY_PRINTS.match, arguments)):
        return nullcontext()
    from orchestrator.cluster.node import spare

    return spare.started()


def _run(arguments: list[str]) -> int:
    if arguments and arguments[0] in _COMMANDS:
        command = resolve_name(f"{__name__}.{_COMMANDS[arguments[0]]}:{arguments[0]}")
        return command(arguments[1:])
    if arguments and arguments[0].isalpha():
        raise ConfigError(
            f"'{arguments[0]}' is neither KEY=VALUE nor a command; "
            f"{suggest(arguments[0], _COMMANDS)}"
        )
    return resolve_name(f"{__name__}.local:sweep")(arguments)
