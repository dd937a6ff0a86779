"""All that needs a GPU, in eight minutes, with this Python and no network.

Each stage is a process of its own, so the rest go on after a failure. The results file is written
anew after each.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS, GRACE = 465, 10
LINES_KEPT = 150


def stages(device, folder):
    """In groups that run side by side: first those that time nothing. Each has its most seconds."""
    is_real = device == "cuda"
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    chosen = ["-m", "gpu and not slow"] if is_real else ["-k", "stand_in or tf32"]
    units = ("capture", "cuda_conditions", "cuda_graphs", "flops", "hazards", "own_loop")
    files = [f"tests/unit/test_{name}.py" for name in (units if is_real else units[1:3])]
    demo = ["-m", "orchestrator", "experiment=demo", f"device={device}", f"output={folder}/demo"]
    on_ray = "test_gpu.py" if is_real else "test_cuda_trials.py"

    def part(name):
        return ["benchmarks/gpu.py", "--device", device, "--parts", name]

    return [
        {
            "tests without Ray": ([*tests, *chosen, *files], 150),
            "tests on Ray": ([*tests, *chosen, f"tests/integration/{on_ray}"], 150),
            "demo": (demo + ([] if is_real else ["shrink=true", "measure.repeats=1"]), 150),
            "scoreboard": (part("scoreboard"), 150),
        },
        {"launch-bound models": (part("launch_bound"), 40)},
        {"GPT-2": (part("gpt2"), 240)},
        {"largest": (part("largest"), 90)},
    ]


def run(arguments, seconds):
    """The ranks import this checkout too, whether it is installed or not."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    start, status = time.monotonic(), None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"stdout": log, "stderr": log, "cwd": ROOT, "env": env}
        with subprocess.Popen([sys.executable, *arguments], **options, process_group=0) as process:
            for stop, patience in ((signal.SIGINT, seconds), (signal.SIGKILL, GRACE)):
                try:
                    process.wait(patience)
                except subprocess.TimeoutExpired:
                    status = "out of time"
                    os.killpg(process.pid, stop)
        log.seek(0)
        lines = log.read().splitlines()
    return {
        "status": status or ("failed" if process.returncode else "passed"),
        "seconds": round(time.monotonic() - start, 1),
        "targets": [line for line in lines if line.startswith(("met ", "MISS"))],
        "output": lines[-LINES_KEPT:],
    }


def check_all(groups, file, *, seconds, side_by_side, about):
    deadline, results = time.monotonic() + seconds, {}

    def stage(name, arguments, most):
        left = min(most, deadline - time.monotonic())
        return name, run(arguments, left) if left > 0 else {"status": "not started", "targets": []}

    for group in groups:
        with ThreadPoolExecutor(side_by_side) as pool:
            for name, result in pool.map(lambda item: stage(item[0], *item[1]), group.items()):
                results[name] = result
                print(f"{name}: {result['status']}", *result["targets"], sep="\n  ", flush=True)
                file.write_text(json.dumps({**about, "stages": results}, indent=1) + "\n")
    return all(result["status"] == "passed" for result in results.values())


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    options = parser.parse_args()
    is_real = options.device == "cuda"
    if is_real and not torch.cuda.is_available():
        parser.error("there is no CUDA device; `make gpu-check DEVICE=cpu` tries the script out")
    name = torch.cuda.get_device_name() if is_real else "cpu"
    about = {"device": name, "torch": torch.__version__, "python": sys.version.split()[0]}
    with tempfile.TemporaryDirectory() as folder:
        groups, together = stages(options.device, folder), 4 if is_real else 1
        passed = check_all(
            groups, options.output, seconds=SECONDS, side_by_side=together, about=about
        )
    print(f"The results are in {options.output}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
