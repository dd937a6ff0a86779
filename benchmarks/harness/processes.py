"""The command as a process, and waiting for what it does."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid

import psutil

COMMAND = [sys.executable, "-m", "orchestrator"]
QUICK = ["measure.warmup=1", "measure.steps=4", "measure.repeats=1"]


class Driver:
    """The command in a process of its own, with everything that it starts marked."""

    def __init__(self, *arguments, env=None, prefix=(), command=COMMAND):
        self.mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*prefix, *command, *arguments],
            env=os.environ | {"TEST_MARK": self.mark} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell starts background jobs, such as a test run, with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.seen = set()

    def processes(self):
        """Ray's workers overwrite their environment, so they are remembered as descendants."""
        for process in psutil.process_iter():
            try:
                if process.environ().get("TEST_MARK") == self.mark:
                    self.seen |= {process, *process.children(recursive=True)}
            except psutil.Error:
                continue
        return [process for process in self.seen if is_alive(process)]

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def finish(self):
        self.stdout, self.stderr = self.process.communicate(timeout=300)
        return self.process.returncode


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value
