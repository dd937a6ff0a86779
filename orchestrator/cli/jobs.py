"""The commands whose driver is a Ray job."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from orchestrator import session
from orchestrator.cli.arguments import read_grid
from orchestrator.cli.output import conclude, output_flags
from orchestrator.config.flags import parse_flags
from orchestrator.core.errors import ConfigError
from orchestrator.core.spec import digest
from orchestrator.driver.store import results_folder
from orchestrator.driver.store.object_store import ObjectStore, is_uri

if TYPE_CHECKING:
    from orchestrator.submission import RemoteSweep


def submit(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("orchestrator submit", parents=[output_flags()])
    parser.add_argument("--address", required=True, metavar="URL", help="such as http://HEAD:8265")
    parser.add_argument("--no-wait", action="store_true", help="return once the job is accepted")
    parser.add_argument("--runtime-env", type=Path, metavar="FILE", help="packages and variables")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="after --")
    options = parser.parse_args(arguments)
    options, overrides = output_flags().parse_known_args(options.overrides, options)
    if not options.address.startswith(("http://", "https://")):
        raise ConfigError(f"--address {options.address}: expected a URL, such as http://HEAD:8265")
    overrides.append("ray.address=auto")
    search = overrides[0] == "tune"
    grid = read_grid(overrides[search:], search=search)
    if grid is None:
        return 0
    for folder in map(Path, parse_flags(overrides[search:]).config_dirs):
        if folder.is_absolute() or ".." in folder.parts:
            raise ConfigError(f"{folder} would not be shipped; use a relative path in this folder")
    runtime_env = _read_runtime_env(options.runtime_env)
    # Results at a URI get a local copy too, which remembers the job.
    local = Path("runs", digest(grid.output)) if is_uri(grid.output) else Path(grid.output)

    from orchestrator.submission import RemoteSweep  # it loads Ray, which a typo need not wait for

    sweep = RemoteSweep.submit(
        options.address, overrides, local.expanduser().absolute(), runtime_env
    )
    print(
        f"Submitted {sweep.job_id}; `orchestrator job attach {local}` follows it.", file=sys.stderr
    )
    if options.no_wait:
        return 0
    return _follow(sweep, options, grid.output if is_uri(grid.output) else sweep.folder)


def job(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("orchestrator job", parents=[output_flags()])
    parser.add_argument("action", choices=["status", "attach", "fetch", "stop"])
    parser.add_argument("folder", metavar="DIR", type=Path, help="the submitted sweep's output")
    options = parser.parse_args(arguments)

    from orchestrator.submission import RemoteSweep

    sweep = RemoteSweep(options.folder.expanduser().absolute())
    if options.action == "attach":
        return _follow(sweep, options, sweep.folder)
    if options.action == "stop":
        sweep.stop()
    status = sweep.state().status
    if options.action != "status":
        sweep.fetch()
    stored = len(session.load(sweep.folder))
    print(f"{sweep.job_id} at {sweep.address}: {status}; {stored} trials here")
    return 0


def _follow(sweep: "RemoteSweep", options: argparse.Namespace, results_at: str | Path) -> int:
    try:
        status = sweep.follow()
    except KeyboardInterrupt:
        print(f"The job goes on; `orchestrator job stop {sweep.folder}` ends it.", file=sys.stderr)
        raise
    if results := session.load(results_at):
        with results_folder.writing(sweep.folder) as writer:
            writer.mirrors += [ObjectStore(str(results_at))] if is_uri(results_at) else []
            session.write_report(writer, results)
        conclude(results, options)
    return status


def _read_runtime_env(file: Path | None) -> dict[str, Any]:
    try:
        runtime_env = yaml.safe_load(file.read_bytes()) if file else {}
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"--runtime-env {file}: {error}") from None
    if not isinstance(runtime_env, dict) or "working_dir" in runtime_env:
        raise ConfigError(f"--runtime-env {file}: expected a mapping with no working_dir")
    return runtime_env
