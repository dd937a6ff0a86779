"""A script whose costs are known. Its first argument picks what it does wrong, if anything."""

import os
import shutil
import sys
import time

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

case = sys.argv[1]
LOADING, FORWARD, LOGGING, EVALUATION = 0.01, 0.02, 0.03, 0.04
LONG_BATCHES = {"long_twice": (6, 14), "long_once": (6,)}


def pause(seconds):
    time.sleep(seconds if case == "paced" else 0)


class Rows:
    def __len__(self):
        return 600

    def __getitem__(self, index):
        pause(LOADING / 6)
        return torch.randn(8) if case == "augmented" else torch.full((8,), index / 600)


class Net(nn.Sequential):
    def forward(self, x):
        pause(FORWARD if self.training else EVALUATION)
        if case == "reads" and x.mean().item() > 9:
            x = x / 2
        return super().forward(x)


def halving(model):
    model[0].weight.register_hook(lambda gradient: gradient / 2)


def renaming(model):
    model.name = "patched"


def too_large_in_fp32(model):
    def check(module, inputs, output):
        if output.dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    model[0].register_forward_hook(check)


def main():
    print("starting with", os.environ.get("RANK"), os.environ.get("WANDB_MODE"))
    torch.manual_seed(int.from_bytes(os.urandom(4)) if case == "unrepeatable" else 0)
    model = Net(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if case == "waits":
        input("go on? ")
    if case == "exits":
        sys.exit(3)
    if case == "spawns":
        torch.multiprocessing.spawn(print)
    rows = Rows()
    held_out = DataLoader(rows, 12)
    for step, x in enumerate(DataLoader(rows, 6)):
        optimizer.zero_grad()
        if step in LONG_BATCHES.get(case, ()):
            x = x.repeat(8, 1)
        model(x).square().mean().backward()
        if case != "never":
            optimizer.step()
        pause(LOGGING)
        if step % 2:
            model.eval()
            model(next(iter(held_out)))  # with gradients enabled, as people do
            model.train()
        if case == "raises" and step == 2:
            raise ValueError("bad batch")
        if (case, step) in (("short", 3), ("long_once", 11)):
            break
        if case == "saves":
            shutil.rmtree("kept/older", ignore_errors=True)
            os.makedirs("kept/newer", exist_ok=True)
            torch.save({"step": step}, os.path.abspath("kept/last.pt"))
            save_file(model.state_dict(), "kept/model.safetensors")
            assert torch.load("kept/last.pt") == {"step": step}
            assert load_file("kept/model.safetensors").keys() == model.state_dict().keys()


if __name__ == "__main__":
    main()
