"""Real Ray nodes, started with `ray start` and ended by their process ids."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from pkgutil import resolve_name

import psutil

from .processes import is_alive, wait_for

BIN = Path(sys.executable).parent
FAKE = "ray.autoscaler._private.fake_multi_node.node_provider"
# `ray start` adds no worker while Ray keeps to 127.0.0.1. Opting in through the environment would
# make all its processes look for an outward address, so only the command itself opts in.
RAY = [
    sys.executable,
    "-c",
    "import types; from ray.scripts import scripts as s; s.ray_constants = types.SimpleNamespace("
    "**vars(s.ray_constants) | {'ENABLE_RAY_CLUSTER': True}); "
    # Nothing here uses this server, and on a busy machine it times out and takes the head along.
    "import ray._private.node as n; n.Node.start_ray_client_server = lambda _: None; s.main()",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def kill_tree(process):
    with contextlib.suppress(psutil.Error):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()


class Nodes:
    """A head with no CPUs of its own unless asked. `prefix` runs a node in another namespace."""

    def __init__(self, *head_options, host="127.0.0.1", dashboard=False, prefix=(), env=None):
        self.home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # With this file Ray does not ask the cloud metadata services where it is.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        port, web = free_port(), free_port()
        self.address, self.url, self.prefix = f"{host}:{port}", f"http://{host}:{web}", prefix
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if host == "127.0.0.1" else "1",
            "RAY_enable_worker_prestart": "0",
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "90",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_TMPDIR": str(self.home),
        } | (env or {})
        self.processes = []
        options = ["--head", f"--port={port}", f"--temp-dir={self.home}/t", "--num-cpus=0"]
        options += [f"--include-dashboard={dashboard}", f"--dashboard-port={web}"]
        self.head = self._start_head([*options, *head_options], host)

    def add(self, *options, host="127.0.0.1", prefix=(), env=None):
        return self._start([f"--address={self.address}", *options], host, prefix, env or {})

    def ask(self, expression):
        """Evaluates it in a driver of its own, and returns the JSON value."""
        code = f"import json, ray; ray.init({self.address!r}); print(json.dumps({expression}))"
        command = [*self.prefix, sys.executable, "-c", code]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def live_groups(self):
        groups = self.ask("list(ray.util.placement_group_table().values())")
        return [group for group in groups if group["state"] != "REMOVED"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            kill_tree(process)
        shutil.rmtree(self.home, ignore_errors=True)

    def _start_head(self, options, host):
        return self._start(options, host, self.prefix, {})

    def _start(self, options, host, prefix, env):
        log = self.home / f"node{len(self.processes)}.log"
        common = ["--block", f"--node-ip-address={host}", "--object-store-memory=300000000"]
        common += [
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_port()}",
        ]
        inherited = {name: v for name, v in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        with log.open("w") as output:
            process = subprocess.Popen(
                [*prefix, *RAY, "start", *common, *options],
                env=inherited | self.env | {"HOME": str(self.home), "PYTHONUNBUFFERED": "1"} | env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.processes.append(process)
        wait_for(lambda: process.poll() is not None or "runtime started" in log.read_text())
        assert process.poll() is None, log.read_text()
        return process


class Autoscaling(Nodes):
    """A head with Ray's own autoscaler, whose provider starts its nodes on this machine.

    `kinds` has each type of worker: its `resources` and its `max_workers`.
    """

    def __init__(self, kinds, *head_options, version=2, idle_seconds=300):
        self._kinds, self._version, self._idle_seconds = kinds, version, idle_seconds
        super().__init__(*head_options)

    def workers(self):
        """The raylets that the autoscaler has started, and that are alive."""
        found = []
        for process in psutil.Process(self.head.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                is_raylet = process.name() == "raylet" and is_alive(process)
                if is_raylet and process.ppid() != self.head.pid:
                    found.append(process)
        return found

    def _start_head(self, options, host):
        head = resolve_name(f"{FAKE}:FAKE_HEAD_NODE_ID")
        kinds = {"ray.head.default": {"resources": {}, "max_workers": 0}}
        for name, kind in self._kinds.items():
            kinds[name] = kind | {"resources": kind["resources"] | {"object_store_memory": 10**8}}
        config = {
            "cluster_name": "test",
            "max_workers": sum(kind["max_workers"] for kind in kinds.values()),
            "provider": {
                # Its own type, fake_multinode, needs a file that Ray's wheel leaves out.
                "type": "external",
                "module": f"{FAKE}.FakeMultiNodeProvider",
                "gcs_address": self.address,
                "head_node_id": head,
                "launch_multiple": self._version == 2,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "available_node_types": {
                name: {"node_config": {}, "min_workers": 0} | kind for name, kind in kinds.items()
            },
            "head_node_type": "ray.head.default",
            "idle_timeout_minutes": self._idle_seconds / 60,
            "upscaling_speed": 1.0,
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        for step in ("initialization", "setup", "head_setup", "worker_setup"):
            config[f"{step}_commands"] = []
        config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
        (self.home / "autoscaler.yaml").write_text(json.dumps(config))
        env = {
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_autoscaler_v2": str(int(self._version == 2)),
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
        }
        if self._version == 2:
            env["RAY_CLOUD_INSTANCE_ID"] = head
        options = [*options, f"--autoscaling-config={self.home}/autoscaler.yaml"]
        return self._start(options, host, self.prefix, env)
