"""The commands that only read results."""

import argparse
import gc
import json

from orchestrator import session
from orchestrator.cli.output import emit, output_flags, show
from orchestrator.core.errors import ConfigError
from orchestrator.core.results import Ranked
from orchestrator.core.units import printable
from orchestrator.report.formats import csv_of, markdown_of, markdown_report
from orchestrator.report.profile import profile_text
from orchestrator.report.scaling import scaling, scaling_rows
from orchestrator.report.terminal import as_text, scaling_text


def report(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("orchestrator report", parents=[output_flags()])
    parser.add_argument("folder", metavar="DIR", help="a sweep's output folder")
    parser.add_argument("--profile", metavar="ROW", type=int, help="show this row's profile alone")
    parser.add_argument("--depth", type=int, default=2, help="levels of its module tree")
    parser.add_argument("--scaling", action="store_true", help="show the scaling table alone")
    options = parser.parse_args(arguments)
    # Collections would walk millions of rows' values again and again, and free nothing.
    gc.disable()
    try:
        _report(session.load(options.folder), options)
    finally:
        gc.freeze()  # nor is one due now, with the process about to end
        gc.enable()
    return 0


def _report(results: Ranked, options: argparse.Namespace) -> None:
    if options.scaling:
        emit(_scaling(results, options.format), options)
    elif options.profile is None:
        show(results, options)
    elif 1 <= options.profile <= len(results) and (trial := results[options.profile - 1]).profile:
        emit(
            printable(f"{trial.profile['diagnosis']}\n{profile_text(trial, options.depth)}\n"),
            options,
        )
    else:
        raise ConfigError(f"row {options.profile} has no profile; run it with profile=true")


def compare(arguments: list[str]) -> int:
    # These load NumPy and Jinja, which a report need not wait for.
    from orchestrator.report import comparison
    from orchestrator.report.changes import comparison_document
    from orchestrator.report.page import page

    flags = output_flags(["table", "json", "markdown", "html"])
    parser = argparse.ArgumentParser("orchestrator compare", parents=[flags])
    parser.add_argument("base", metavar="BASE_DIR")
    parser.add_argument("new", metavar="NEW_DIR")
    parser.add_argument(
        "--threshold", type=float, default=5.0, metavar="PERCENT", help="of step time; 5 by default"
    )
    parser.add_argument(
        "--as-timed", action="store_true", help="make no allowance for the machine's pace"
    )
    options = parser.parse_args(arguments)
    if not options.threshold >= 0:
        raise ConfigError(f"--threshold {options.threshold}: expected a percentage, 0 or more")
    base, new = session.load(options.base), session.load(options.new)
    found = comparison.compare(base, new, options.threshold / 100, as_timed=options.as_timed)
    if options.format == "json":
        emit(json.dumps(found.to_dict()) + "\n", options)
    else:
        document = comparison_document(found, ["compare", *arguments])
        render = {"table": as_text, "markdown": markdown_report, "html": page}[options.format]
        emit(render(document), options)
    return int(found.regressed)


def _scaling(results: Ranked, form: str) -> str:
    if not (rows := scaling_rows(series := scaling(results))):
        raise ConfigError("--scaling needs trials that differ only in world_size")
    if form == "markdown":
        return markdown_of(rows, [index > 0 for index in range(len(rows[0]))])
    if form not in ("table", "csv"):
        raise ConfigError("--scaling goes with --format table, markdown or csv")
    return csv_of(rows) if form == "csv" else printable(scaling_text(series)) + "\n"
