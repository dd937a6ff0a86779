"""What `make demo` spends on installing in a fresh clone, against the first release.

It needs the network, so `make benchmark` leaves it out. Neither side has a download cache.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import HERE, check, finish

RELEASE = "06aca88"


def install(revision):
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "clone")
        subprocess.run(["git", "clone", "-q", "--no-checkout", HERE.parent, clone], check=True)
        subprocess.run(["git", "checkout", "-q", revision], cwd=clone, check=True)
        # All that `make demo` would do but for its last command, which is the sweep.
        *steps, sweep = subprocess.check_output(["make", "-ns", "demo"], cwd=clone).splitlines()
        assert b"experiment=demo" in sweep
        caches = {"PIP_CACHE_DIR": f"{folder}/pip", "UV_CACHE_DIR": f"{folder}/uv"}
        start, start_cpu = time.perf_counter(), cpu_seconds()
        subprocess.run(
            ["sh", "-ec", b"\n".join(steps)], cwd=clone, env=os.environ | caches, check=True
        )
        seconds, cpu = time.perf_counter() - start, cpu_seconds() - start_cpu
        size = int(subprocess.check_output(["du", "-sb", clone / ".venv"]).split()[0])
    print(f"      {revision}: {seconds:.0f} s, {cpu:.0f} s of CPU, {size / 1e9:.1f} GB", flush=True)
    return seconds


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    ours = install("HEAD")
    if "--alone" not in sys.argv:
        check("time to install, ours / the release's", ours / install(RELEASE), at_most=1 / 3)
    finish()
