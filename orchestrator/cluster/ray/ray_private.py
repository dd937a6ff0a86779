"""Every use of Ray's private parts, each behind a check that this version of Ray has it.

What only saves time or noise is left out where it is missing. Without the rest, the error names
the version.
"""

import contextlib
import functools
import inspect
import logging
import subprocess
import time
from collections.abc import Callable, Iterator
from pkgutil import resolve_name
from typing import Any

import ray

from orchestrator.core.errors import ClusterError
from orchestrator.host.patching import replaced

LOGGER = logging.getLogger("ray._private.worker")
_CONSTANTS, _NODE = "ray._private.ray_constants", "ray._private.node:Node"
_UTILS, _WORKER = "ray._private.utils", "ray._private.worker"
_AUTO_INIT, _SERVICES = "ray._private.auto_init_hook", "ray._private.services"
_NODE_SECONDS = 30.0


def _find(owner: str, name: str) -> Any:
    try:
        return getattr(resolve_name(owner), name)
    except (ImportError, AttributeError):
        return None


def _need(owner: str, name: str) -> Any:
    if (found := _find(owner, name)) is None:
        raise ClusterError(
            f"Ray {ray.__version__} has no {owner}.{name}, which orchestrator needs. "
            "docs/clusters.md lists the versions of Ray that work"
        )
    return found


def _replaced_if_there(owner: str, **attributes: Any) -> contextlib.AbstractContextManager[None]:
    there = {name: value for name, value in attributes.items() if _find(owner, name) is not None}
    return replaced(resolve_name(owner), **there) if there else contextlib.nullcontext()


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def start(folder: str, num_cpus: int, object_store_memory: int) -> None:
    """A Ray for this process alone, which keeps to 127.0.0.1."""
    # Without these two, Ray would reach out of the machine.
    _need(_CONSTANTS, "ENABLE_RAY_CLUSTER")
    _need(_NODE, "start_api_server")
    # A signal to the process group is for the driver, which then ends Ray in order.
    apart = functools.partial(subprocess.Popen, start_new_session=True)
    get_node = _find(_SERVICES, "get_node")
    with (
        _replaced_if_there(_CONSTANTS, ENABLE_RAY_CLUSTER=False),
        # This process asks the cloud metadata services whatever the settings say.
        _replaced_if_there(_NODE, start_api_server=_do_nothing),
        # Nothing to autoscale and no logs to forward: they would only compete with trials.
        _replaced_if_there(_NODE, start_monitor=_do_nothing, start_log_monitor=_do_nothing),
        # As in a minimal install, the node's agent then loads no metrics and no reporter.
        _replaced_if_there(_UTILS, get_dashboard_dependency_error=ImportError),
        _replaced_if_there(_SERVICES, ConsolePopen=apart, get_node=_once_there(get_node)),
        without_uv(),
    ):
        ray.init(
            address="local",
            num_cpus=num_cpus,
            object_store_memory=object_store_memory,
            include_dashboard=False,
            log_to_driver=False,
            configure_logging=False,
            _temp_dir=folder,
        )


def _once_there(get_node: Callable[..., Any]) -> Callable[..., Any]:
    """Ray itself looks for its new node only once a second."""

    def promptly(gcs_address: str, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + _NODE_SECONDS
        with contextlib.suppress(Exception):  # Ray's own call says what is wrong
            client = _need("ray._raylet", "GcsClient")(address=gcs_address)
            while not client.get_all_node_info(timeout=1) and time.monotonic() < deadline:
                time.sleep(0.02)
        return get_node(gcs_address, *args, **kwargs)

    return promptly


def shut_down_and_wait() -> None:
    can_wait = "wait_for_processes" in inspect.signature(ray.shutdown).parameters
    ray.shutdown(**({"wait_for_processes": True} if can_wait else {}))


def was_started_here() -> bool:
    """By this process's `ray.init`, which never autoscales."""
    return getattr(_find(_WORKER, "_global_node"), "head", False)


def detected_cpus() -> int | None:
    """This honours a container's quota."""
    count = _find(_UTILS, "get_num_cpus")
    return count and count(override_docker_cpu_warning=True)


def without_uv() -> contextlib.AbstractContextManager[None]:
    """Under `uv run`, Ray uploads the current folder and builds its environment anew."""
    return _replaced_if_there(_CONSTANTS, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)


def is_under_uv() -> bool:
    if not _find(_CONSTANTS, "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
        return False
    command = _find("ray._private.runtime_env.uv_runtime_env_hook", "_get_uv_run_cmdline")
    return bool(command and command())


@contextlib.contextmanager
def leaving_signals_alone() -> Iterator[None]:
    """Ray would answer SIGTERM with a crash dump and an exit, also after `shutdown`."""
    with (
        _replaced_if_there(_CONSTANTS, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
        _replaced_if_there(_UTILS, set_sigterm_handler=_do_nothing),
    ):
        yield


def set_auto_connect(is_on: bool) -> bool:
    """Whether a call without a connection starts a default Ray. Returns what it was."""
    before = _need(_AUTO_INIT, "enable_auto_connect")
    resolve_name(_AUTO_INIT).enable_auto_connect = is_on
    return before


def reread_authentication() -> None:
    """Ray reads its mode and its token from the environment only once."""
    _need("ray._raylet", "Config").initialize("")
    _need("ray._raylet", "AuthenticationTokenLoader").instance().reset_cache()


def diverting_messages(to: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    return _replaced_if_there(_WORKER, print_to_stdstream=to)


def autoscaler_v1_status() -> bytes | None:
    """JSON, as `ray status` reads it."""
    return _need("ray.experimental.internal_kv", "_internal_kv_get")(
        _need(_CONSTANTS, "DEBUG_AUTOSCALING_STATUS")
    )


def cluster_status() -> Any:
    """The head's view of the nodes, and the last report of an autoscaler of version 2."""
    reply = _need("ray.core.generated.autoscaler_pb2", "GetClusterStatusReply")
    return reply.FromString(_need(_WORKER, "global_worker").gcs_client.get_cluster_status())
