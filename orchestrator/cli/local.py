"""The commands whose driver is this process. A typo is answered before the driver is imported."""

import argparse
import sys
from pathlib import Path

from orchestrator.cli.arguments import read_grid, with_script
from orchestrator.cli.output import conclude, output_flags, show
from orchestrator.core.errors import ConfigError
from orchestrator.core.units import printable
from orchestrator.jobs import inside


def tune(arguments: list[str]) -> int:
    return sweep(arguments, search=True)


def sweep(arguments: list[str], *, search: bool = False) -> int:
    options, rest = output_flags().parse_known_args(with_script(arguments))
    grid = read_grid(rest, search=search)
    if grid is None:
        return 0
    from orchestrator import session

    try:
        results = session.run_grid(grid, quiet=False)
    except KeyboardInterrupt:
        print(f"Finished trials are stored; output={grid.output} resumes.", file=sys.stderr)
        raise
    if not inside.was_submitted():  # else the submitter shows them
        conclude(results, options)
    return results.exit_status


def plan(arguments: list[str]) -> int:
    flags = output_flags()
    flags.add_argument("--search", action="store_true")
    options, rest = flags.parse_known_args(with_script(arguments))
    grid = read_grid(rest)
    if grid is None:
        return 0
    from orchestrator.planning import plan_grid

    results = plan_grid(grid, quiet=False, search=options.search)
    show(results, options)
    # That nothing fits is an answer too.
    answered = any(trial.metrics for trial in results)
    return 0 if answered and all(t.status in ("ok", "invalid", "oom") for t in results) else 1


def doctor(arguments: list[str]) -> int:
    flags = argparse.ArgumentParser("orchestrator doctor", add_help=False, allow_abbrev=False)
    flags.add_argument("--out", metavar="FILE", type=Path)
    options, rest = flags.parse_known_args(arguments)
    grid = read_grid(rest)
    if grid is None:
        return 0
    if options.out and not options.out.parent.is_dir():
        raise ConfigError(f"--out {options.out}: there is no folder {options.out.parent}")
    from orchestrator import session
    from orchestrator.config.hardware import write_hardware
    from orchestrator.driver.doctor import checkup_text

    checkup = session.examine_cluster(grid, measures=bool(options.out))
    print(printable(checkup_text(checkup)), end="")
    if checkup.hardware:
        write_hardware(checkup.hardware, options.out)
        print(printable(f"To plan for this hardware: plan.hardware={options.out}"))
    return 1 if checkup.problems else 0
