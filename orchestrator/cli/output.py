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
from orchestrator.report.formats import FORMATS, as_table
from orchestrator.report.snippet import apply_command, snippet


def output_flags(formats: Iterable[str] = FORMATS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("orchestrator", add_help=False, allow_abbrev=False)
    parser.add_argument("--format", choices=list(formats), default="table")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write here, not to the terminal")
    return parser


def conclude(results: Ranked, options: argparse.Namespace) -> None:
    """The end of a sweep or a search."""
    print(printable(f"Results and report.html are in {results.output}\n"), file=sys.stderr)
    show(results, options)
    if results.study.search and results.best:
        folder = shlex.quote(str(results.output))
        text = f"\nTo run the winner again: orchestrator --config-dir {folder} --config-name best\n"
        # The folder may also hold other commands' rows, and `best.yaml` is this one's winner.
        local = isinstance(results.output, Path)
        winner = f"{results.output}/best.yaml" if local else str(results.output)
        if command := apply_command(results.best, str(results.output)):
            text += f"To train with it: {command}\n"
        if code := snippet(results.best, winner):
            text += f"In your own loop:\n\n```python\n{code}```\n"
        # With data on standard output, it holds nothing else.
        print(printable(text), end="", file=sys.stdout if options.format == "table" else sys.stderr)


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
