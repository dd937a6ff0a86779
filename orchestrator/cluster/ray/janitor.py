"""Outlives the driver to end what a private Ray leaves running, and to remove its folder.

Ray's two agent processes stay for a minute or more after the driver is killed. The driver writes
one byte once Ray is up, and the pipe's end, however it comes, starts the clean-up.
"""

import contextlib
import os
import select
import shutil
import sys

import psutil


def watch(driver: psutil.Process, folder: str) -> None:
    started: set[psutil.Process] = set()
    starting = True
    while starting:
        starting = not select.select([0], [], [], 0.5)[0]
        with contextlib.suppress(psutil.Error):
            for child in driver.children():
                if child.pid != os.getpid() and folder in " ".join(child.cmdline()):
                    started |= {child, *child.children(recursive=True)}
    came_up = bool(sys.stdin.buffer.read())
    for process in started:
        with contextlib.suppress(psutil.Error):  # psutil refuses an id that has been reused
            process.kill()
    if came_up:  # else its logs say why not
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    watch(psutil.Process(int(sys.argv[1])), sys.argv[2])
