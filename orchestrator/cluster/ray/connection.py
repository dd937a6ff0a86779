"""Starting a private Ray, or joining one."""

import atexit
import contextlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

import ray
from ray.exceptions import AuthenticationError

from orchestrator.cluster.ray import janitor, ray_private
from orchestrator.core.errors import ClusterError
from orchestrator.host.fingerprints import PACKAGE
from orchestrator.host.patching import updated

# What begins the name of each of our threads that calls Ray.
THREADS = "orchestrator-ray"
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
_LONGEST_SOCKET_FOLDER = 22


@contextlib.contextmanager
def connected(
    address: str | None, num_cpus: int | None, log: Path, say: Callable[[str], None]
) -> Iterator[str | None]:
    """Yields the folder of a private instance. A caller's own connection is used and left open."""
    with _never_starting_a_default_ray():
        if ray.is_initialized():
            current = head_address()
            if num_cpus or (address and not _same(address, current)):
                key = f"ray.num_cpus={num_cpus}" if num_cpus else f"ray.address={address}"
                raise ClusterError(f"{key}: this process is already connected to Ray at {current}")
            yield None
            return
        # Ray 2.55 gives this advice at every start. Ranks get their GPUs from us.
        warnings.filterwarnings("ignore", ".*RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", FutureWarning)
        with (
            _logging_to(log),
            ray_private.leaving_signals_alone(),
            _joined(address, log, say) if address else _private(num_cpus) as folder,
        ):
            yield folder


def _same(address: str, current: str) -> bool:
    """By port: one head goes by several host names."""
    implied = address in ("auto", os.environ.get("RAY_ADDRESS"))
    return implied or address.rpartition(":")[2] == current.rpartition(":")[2]


@contextlib.contextmanager
def _never_starting_a_default_ray() -> Iterator[None]:
    """Any call of Ray's would, from a thread that has outlived the connection."""
    before = ray_private.set_auto_connect(False)
    try:
        yield
    finally:
        if not any(thread.name.startswith(THREADS) for thread in threading.enumerate()):
            ray_private.set_auto_connect(before)


@contextlib.contextmanager
def _own_token() -> Iterator[None]:
    """Keeps the machine's other users out, with no file left in the home folder."""
    mode = os.environ.get("RAY_AUTH_MODE") or "token"
    try:
        with updated(os.environ, {"RAY_AUTH_MODE": mode, "RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            ray_private.reread_authentication()
            yield
    finally:
        ray_private.reread_authentication()


@contextlib.contextmanager
def _private(num_cpus: int | None) -> Iterator[str]:
    # Ray's socket paths must fit in 107 bytes.
    short = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
    folder = tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp")
    command = [sys.executable, "-P", janitor.__file__, str(os.getpid()), folder]
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        ) as watch,
        _own_token(),
    ):
        try:
            _start(num_cpus or _usable_cpus(), folder, cast(IO[bytes], watch.stdin))
            yield folder
        finally:
            ray_private.shut_down_and_wait()


def _usable_cpus() -> int:
    """Ray counts cores that taskset or Slurm has put out of reach."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, ray_private.detected_cpus() or allowed)


def _start(num_cpus: int, folder: str, to_janitor: IO[bytes]) -> None:
    try:
        with updated(os.environ, _PRIVATE_ENV):
            os.environ.pop("RAY_ADDRESS", None)
            # Ray opens the folder that it is given to all users, so that is one level down.
            ray_private.start(f"{folder}/r", num_cpus, _SMALLEST_OBJECT_STORE)
    except Exception as error:
        to_janitor.write(janitor.KEEP)
        raise ClusterError(f"Ray did not start: {error} (its logs are in {folder})") from error
    to_janitor.write(janitor.UP)


@contextlib.contextmanager
def _joined(address: str, log: Path, say: Callable[[str], None]) -> Iterator[None]:
    if "://" in address:
        key = "RAY_ADDRESS" if address == os.environ.get("RAY_ADDRESS") else "ray.address"
        raise ClusterError(
            f"{key}={address}: expected the head's HOST:PORT, or auto. From outside the cluster, "
            "use `orchestrator submit --address http://HEAD:8265`"
        )
    try:
        if address != "auto" and not answers(address):  # Ray itself would keep trying for minutes
            raise ConnectionError("nothing answers there")
        _join(address, log, say)
    except Exception as error:
        ray.shutdown()
        raise ClusterError(f"cannot join Ray at {address}: {_cause(error)}") from error
    head = head_address()
    try:
        yield
    finally:
        if answers(head):
            ray.shutdown()
        else:  # it would wait for the head
            atexit.unregister(ray.shutdown)


def _join(address: str, log: Path, say: Callable[[str], None]) -> None:
    # A job's runtime environment is its submitter's to choose, and adding to it would clash.
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ

    def init() -> None:
        with _standard_error_to(log), updated(os.environ, {}):
            if "://" in os.environ.get("RAY_ADDRESS", ""):  # Ray would take it for `auto`
                del os.environ["RAY_ADDRESS"]
            ray.init(
                address=address,
                log_to_driver=False,
                configure_logging=False,
                runtime_env=None if in_job else {"py_modules": [str(PACKAGE)]},
            )

    try:
        init()
    except Exception as error:
        if not ray_private.is_under_uv():
            raise
        ray.shutdown()
        with ray_private.without_uv():
            init()
        say(f"The nodes use their own Python. Ray could not send them uv's: {_cause(error)}")


def _cause(error: Exception) -> str:
    advice = (
        "refused the token, or the lack of one. Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN to "
        "the cluster's token, or RAY_AUTH_MODE=disabled if it has none"
    )
    if isinstance(error, AuthenticationError):
        return f"it {advice}"
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    # Ray 2.55 does not tell a refusal from other failures.
    is_vague = cause.startswith("Failed to connect to Ray cluster")
    return f"{cause}. It may have {advice}" if is_vague else cause


def head_address() -> str:
    return ray.get_runtime_context().gcs_address


def answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


@contextlib.contextmanager
def _logging_to(log: Path) -> Iterator[None]:
    """A filter, because `ray.init` clears its logger's handlers."""
    logger = ray_private.LOGGER
    log.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(log, delay=True)

    def divert(record: logging.LogRecord) -> bool:
        handler.handle(record)
        return False

    def divert_message(data: dict[str, object], **_: object) -> None:
        logger.warning("%s", data.get("lines"))

    logger.addFilter(divert)
    try:
        with ray_private.diverting_messages(divert_message):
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
