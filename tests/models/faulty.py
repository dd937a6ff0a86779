"""A workload that misbehaves on its last rank, in the way that `fault` names."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from orchestrator import Workload


def misbehave(fault):
    if fault == "raise":
        raise ValueError("the planted [bold]fault")
    if fault == "exit":
        os._exit(7)
    if fault == "sys_exit":
        sys.exit(0)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "oom":
        torch.empty(2**50)
    if fault in ("hang", "hang_with_children"):
        time.sleep(600)
    if fault == "kill_agent":
        import psutil

        for worker in psutil.Process(int(os.environ["RAY_RAYLET_PID"])).children():
            if worker.name().startswith("ray::Agent"):
                worker.kill()
        time.sleep(60)


def build(fault: str = "none") -> Workload:
    guilty = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1

    def loss(model, batch):
        if fault == "hang_with_children":
            import psutil

            subprocess.Popen(["sleep", "600"], start_new_session=True)
            family = [psutil.Process(), *psutil.Process().children()]
            Path("family.txt").write_text(" ".join(str(process.pid) for process in family))
        if guilty:
            misbehave(fault)
        return model(batch[0]).mean() * (torch.nan if fault == "nan" else 1.0)

    data = TensorDataset(torch.ones(64, 4))
    workers = 2 if fault == "hang_with_children" else 0
    return Workload(nn.Linear(4, 1), loss=loss, data=DataLoader(data, num_workers=workers))
