"""Starting a private Ray, or joining one. Every private Ray call is in this file."""

import atexit
import contextlib
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import ray
from ray._private import ray_constants, state, utils, worker
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from orchestrator.cluster.ray import janitor
from orchestrator.core.errors import ClusterError
from orchestrator.host.fingerprints import PACKAGE
from orchestrator.host.patching import replaced, updated

_PRIVATE_ENV = {
    # Makes Ray's processes use 127.0.0.1, as on a laptop, and not look for an outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ranks inherit it, and would give way to every other process.
    "RAY_worker_niceness": "0",
    # It would kill the agent; the kernel kills the rank that took the memory.
    "RAY_memory_monitor_refresh_ms": "0",
    # A sweep needs one worker a node, not one a core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # How soon the next gang can have the CPUs that the last one gave back.
    "RAY_raylet_report_resources_period_milliseconds": "25",
}
_SMALLEST_OBJECT_STORE = 200 * 2**20
_LONGEST_SOCKET_FOLDER = 24
_MOST_NODES = 4096


@contextlib.contextmanager
def connected(address: str | None, num_cpus: int | None, log: Path) -> Iterator[bool]:
    """Yields whether the instance is private. A caller's own connection is used and left open."""
    if ray.is_initialized():
        current = head_address()
        if num_cpus or (address and not _same(address, current)):
            key = f"ray.num_cpus={num_cpus}" if num_cpus else f"ray.address={address}"
            raise ClusterError(f"{key}: this process is already connected to Ray at {current}")
        yield False
        return
    with _logging_to(log), _keeping_sigterm():
        if address:
            with _joined(address, log):
                yield False
        else:
            with _own_token(), _private(num_cpus):
                yield True


def _same(address: str, current: str) -> bool:
    """By port: one head goes by several host names."""
    implied = address in ("auto", os.environ.get("RAY_ADDRESS"))
    return implied or address.rpartition(":")[2] == current.rpartition(":")[2]


@contextlib.contextmanager
def _own_token() -> Iterator[None]:
    """Keeps the machine's other users out, with no file left in the home folder."""
    loader = AuthenticationTokenLoader.instance()
    try:
        with updated(os.environ, {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            loader.reset_cache()
            yield
    finally:
        loader.reset_cache()


@contextlib.contextmanager
def _private(num_cpus: int | None) -> Iterator[None]:
    # Ray's socket paths must fit in 107 bytes.
    short = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
    folder = tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp")
    command = [sys.executable, "-P", janitor.__file__, str(os.getpid()), folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as watch:
        try:
            _start(num_cpus, folder)
            cast(IO[bytes], watch.stdin).write(b"u")
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def _start(num_cpus: int | None, folder: str) -> None:
    with (
        updated(os.environ, _PRIVATE_ENV),
        replaced(ray_constants, ENABLE_RAY_CLUSTER=False),
        # This process asks the cloud metadata services whatever the settings say.
        replaced(Node, start_api_server=_do_nothing),
        # Nothing to autoscale and no logs to forward: they would only compete with trials.
        replaced(Node, start_monitor=_do_nothing, start_log_monitor=_do_nothing),
        # As in a minimal install, the node's agent then loads no metrics and no reporter.
        replaced(utils, get_dashboard_dependency_error=ImportError),
    ):
        try:
            ray.init(
                address="local",
                num_cpus=num_cpus,
                object_store_memory=_SMALLEST_OBJECT_STORE,
                include_dashboard=False,
                log_to_driver=False,
                configure_logging=False,
                _temp_dir=folder,
            )
        except Exception as error:
            raise ClusterError(f"Ray did not start: {error} (its logs are in {folder})") from error


@contextlib.contextmanager
def _joined(address: str, log: Path) -> Iterator[None]:
    if "://" in address:
        raise ClusterError(f"ray.address={address}: expected the head's HOST:PORT, or auto")
    # A job's runtime environment is its submitter's to choose, and adding to it would clash.
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    try:
        if address != "auto" and not answers(address):  # Ray itself would keep trying for minutes
            raise ConnectionError("nothing answers there")
        with _standard_error_to(log):
            ray.init(
                address=address,
                log_to_driver=False,
                configure_logging=False,
                runtime_env=None if in_job else {"py_modules": [str(PACKAGE)]},
            )
    except Exception as error:
        ray.shutdown()
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if isinstance(error, AuthenticationError):
            cause = "it refused the token; set RAY_AUTH_TOKEN to the cluster's"
        raise ClusterError(f"cannot join Ray at {address}: {cause}") from error
    head = head_address()
    try:
        yield
    finally:
        if answers(head):
            ray.shutdown()
        else:  # it would wait for the head
            atexit.unregister(ray.shutdown)


def head_address() -> str:
    return ray.get_runtime_context().gcs_address


def answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


def autoscaler_nodes() -> list[tuple[float, float]]:
    """The CPUs and GPUs of every node that an autoscaler may run, from what it reports."""
    config = state.state.get_cluster_config()
    return [
        (group.resources["CPU"], group.resources.get("GPU", 0))
        for group in (config.node_group_configs if config else [])
        if group.resources.get("CPU")
        for _ in range(_MOST_NODES if group.max_count < 0 else min(group.max_count, _MOST_NODES))
    ]


@contextlib.contextmanager
def _logging_to(log: Path) -> Iterator[None]:
    """A filter, because `ray.init` clears its logger's handlers."""
    logger = logging.getLogger("ray._private.worker")
    log.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(log, delay=True)

    def divert(record: logging.LogRecord) -> bool:
        handler.handle(record)
        return False

    def divert_message(data: dict[str, object], **_: object) -> None:
        logger.warning("%s", data.get("lines"))

    logger.addFilter(divert)
    try:
        with replaced(worker, print_to_stdstream=divert_message):
            yield
    finally:
        logger.removeFilter(divert)
        handler.close()


@contextlib.contextmanager
def _standard_error_to(log: Path) -> Iterator[None]:
    """Until it has connected, Ray's native code writes there directly."""
    original = os.dup(2)
    try:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray installs a handler of its own and leaves it there."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)
