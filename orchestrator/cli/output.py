"""Printing results."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from orchestrator.core.errors import ConfigError
from orchestrator.core.results import Ranked
from orchestrator.core.units import printable
from orchestrator.report.document import Command
from orchestrator.report.formats import FORMATS, as_table
from orchestrator.report.snippet import as_typed, commands
from orchestrator.report.terminal import command_text


def output_flags(formats: Iterable[str] = FORMATS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("orchestrator", add_help=False, allow_abbrev=False)
    parser.add_argument("--format", choices=list(formats), default="table")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write here, not to the terminal")
    return parser


def conclude(results: Ranked, options: argparse.Namespace) -> None:
    """The end of a sweep or a search."""
    print(printable(f"Results and report.html are in {results.output}\n"), file=sys.stderr)
    where = _where_the_winner_is(results)
    results, folder = Ranked(results, where, results.study), results.output
    show(results, options)
    if results.best is None or folder is None:
        return
    # With data on standard output, it holds nothing else.
    is_shown = options.format == "table" and not options.out
    more = [] if is_shown else commands(results.best, where)
    if "size" in results.study.search:
        again = ["orchestrator", "--config-dir", as_typed(folder), "--config-name", "best"]
        more.append(Command("To measure the winner again", shlex.join(again)))
    text = "".join(f"\n{command_text(command)}\n" for command in more)
    if where is None:
        text += "\nThis folder's best row is from an earlier command, and `apply` or `build_step` "
        text += "would\ntake that one. Name a new output to keep this command's winner apart.\n"
    print(text, end="", file=sys.stdout if options.format == "table" else sys.stderr)


def _where_the_winner_is(results: Ranked) -> Path | str | None:
    """The folder may also hold other commands' rows. `best.yaml` is the last search's winner."""
    if not (results.best and isinstance(folder := results.output, Path)):
        return results.output
    from orchestrator.session import load

    if (overall := load(folder).best) and overall.id == results.best.id:
        return folder
    return folder / "best.yaml" if "size" in results.study.search else None


def show(results: Ranked, options: argparse.Namespace) -> None:
    coloured = options.format == "table" and sys.stdout.isatty() and not options.out
    coloured = coloured and not os.environ.get("NO_COLOR")
    emit(as_table(results, colour=True) if coloured else FORMATS[options.format](results), options)


def emit(text: str, options: argparse.Namespace) -> None:
    if options.out:
        try:
            options.out.write_text(text, encoding="utf-8", errors="replace", newline="")
        except OSError as error:
            raise ConfigError(f"--out {options.out}: {error.strerror}") from None
        return
    print(text, end="", flush=True)
