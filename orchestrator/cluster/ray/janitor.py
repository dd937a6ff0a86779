"""Outlives the driver to end what a private Ray leaves running, and to remove its folder.

Ray's two agent processes stay for a minute or more after the driver is killed. The driver writes
one byte once Ray is up or has failed. The pipe's end, however it comes, starts the clean-up.
"""

import contextlib
import os
import select
import shutil
import signal
import sys

import psutil

# With the second, the folder stays: its logs say why Ray did not start.
UP, KEEP = b"u", b"k"


def watch(driver: psutil.Process, folder: str) -> None:
    started: set[psutil.Process] = set()
    starting = True
    while starting:
        starting = not select.select([0], [], [], 0.5)[0]
        with contextlib.suppress(psutil.Error):
            for child in driver.children():
                if child.pid != os.getpid() and folder in " ".join(child.cmdline()):
                    started |= {child, *child.children(recursive=True)}
    told = sys.stdin.buffer.read()
    for process in started:
        with contextlib.suppress(psutil.Error):  # psutil refuses an id that has been reused
            process.kill()
    if told != KEEP:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    for stop in (signal.SIGTERM, signal.SIGHUP):  # Slurm and systemd send it to every process
        signal.signal(stop, signal.SIG_IGN)
    watch(psutil.Process(int(sys.argv[1])), sys.argv[2])
