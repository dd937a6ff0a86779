"""A real fork server, whose ranks only say what they have inherited."""

import select
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.harness.processes import is_alive, wait_for
from orchestrator.cluster.node.preload import Preload
from orchestrator.cluster.node.processes import ForkServer, RankProcess, memory_file

ENTRY = """
import os, signal, subprocess, time

def run(launch, store, send):
    inherited = [len(os.listdir("/proc/self/fd")), signal.set_wakeup_fd(-1)]
    inherited.append(signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL)
    left = subprocess.Popen(["sleep", "60"], start_new_session=True)
    time.sleep(launch.seconds)
    send({"keeper": os.getppid(), "left": left.pid, "inherited": inherited})
"""


@pytest.fixture
def server(tmp_path):
    (tmp_path / "entry.py").write_text(ENTRY)
    control, theirs = socket.socketpair()
    command = [sys.executable, "-m", "orchestrator.cluster.node.forkserver", str(theirs.fileno())]
    with theirs:
        process = subprocess.Popen(
            [*command, "entry:run"], cwd=tmp_path, pass_fds=[theirs.fileno()]
        )
    server = ForkServer(control, memory_file(), process)
    server.load(Preload([]))
    server.wait_until_ready()
    yield server
    server.close()


def start(server, seconds=0):
    return RankProcess(server, SimpleNamespace(env={"RANK": 0}, seconds=seconds), None)


def finish(rank):
    assert select.select([rank], [], [], 30)[0]
    code, report = rank.exit_code(), rank.report()
    rank.close()
    return code, report


def test_a_keepers_next_rank_starts_as_its_first_did(server):
    code, first = finish(start(server))
    assert not psutil.pid_exists(first["left"])
    killed = start(server, 60)
    killed.kill()
    assert (code, finish(killed)) == (0, (-9, None))
    _, later = finish(start(server))
    assert (later["keeper"], later["inherited"]) == (first["keeper"], first["inherited"])
    assert later["inherited"][1:] == [-1, True]


def test_a_rank_waits_for_no_busy_keeper_and_no_dead_one(server):
    _, first = finish(start(server))
    busy = start(server, 60)
    _, second = finish(start(server))
    free = psutil.Process(second["keeper"])
    free.kill()
    wait_for(lambda: not is_alive(free))
    _, third = finish(start(server))
    assert len({report["keeper"] for report in (first, second, third)}) == 3
    assert third["inherited"] == first["inherited"]
    keepers = [psutil.Process(report["keeper"]) for report in (first, third)]
    server.close()
    wait_for(lambda: not is_alive(keepers[1]))
    assert is_alive(keepers[0])
    busy.close()
    wait_for(lambda: not is_alive(keepers[0]))
