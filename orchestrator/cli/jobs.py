"""The commands whose driver is a Ray job."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator import session, submission
from orchestrator.cli.arguments import read_grid, with_script
from orchestrator.cli.output import conclude, output_flags
from orchestrator.config.flags import parse_flags
from orchestrator.report.snippet import as_typed

if TYPE_CHECKING:
    from orchestrator.remote import Job


def submit(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("orchestrator submit", parents=[output_flags()])
    parser.add_argument("--address", metavar="URL", help="http://HEAD:8265; else RAY_ADDRESS")
    parser.add_argument("--no-wait", action="store_true", help="return once the job is accepted")
    parser.add_argument("--runtime-env", type=Path, metavar="FILE", help="packages and variables")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="after --")
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_intermixed_args(arguments[:cut])
    words = [*options.overrides, *arguments[cut + 1 :]]
    search = words[:1] == ["tune"]
    options, words = output_flags().parse_known_args(with_script(words[search:]), options)
    flags = parse_flags(words)
    if flags.cfg or flags.info or flags.help or flags.hydra_help:
        read_grid(words)
        return 0
    job = submission.start(
        options.address,
        flags.overrides,
        flags.config_dirs,
        flags.config_name,
        options.runtime_env,
        search=search,
    )
    attach = shlex.join(["orchestrator", "job", "attach", as_typed(job.folder)])
    print(f"Submitted {job.id}; `{attach}` follows it.", file=sys.stderr)
    return 0 if options.no_wait else _follow(job, options)


def job(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("orchestrator job", parents=[output_flags()])
    parser.add_argument("action", choices=["status", "attach", "fetch", "stop"])
    parser.add_argument("folder", metavar="DIR", type=Path, help="the submitted sweep's output")
    options = parser.parse_args(arguments)

    from orchestrator.remote import Job

    job = Job(options.folder)
    if options.action == "attach":
        return _follow(job, options)
    if options.action == "stop":
        job.stop()
    status = job.status()
    if options.action == "fetch":
        job.fetch()
    print(f"{job.id} at {job.address}: {status}; {len(session.load(job.folder))} trials here")
    return 0


def _follow(job: "Job", options: argparse.Namespace) -> int:
    try:
        results, status = job.follow()
    except KeyboardInterrupt:
        print(f"The job goes on; `orchestrator job stop {job.folder}` ends it.", file=sys.stderr)
        raise
    if results:
        conclude(results, options)
    return status
