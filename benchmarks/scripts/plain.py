"""A launch-bound loop with accumulation, clipping, evaluation, checkpoints and resuming."""

import argparse
import os
import time

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        for layer in self.layers:
            x = x + 0.1 * F.gelu(layer(x))
        return self.head(x)


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--depth", type=int, default=24)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--eval-every", type=int, default=100)
parser.add_argument("--out", default="out")
args = parser.parse_args()

torch.manual_seed(0)
model = Net(args.width, args.depth)
optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
start, checkpoint = 0, f"{args.out}/last.pt"
if os.path.exists(checkpoint):
    saved = torch.load(checkpoint, weights_only=False)
    start = saved["step"]
    model.load_state_dict(saved["model"].state_dict())
    optimizer.load_state_dict(saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
    torch.set_rng_state(saved["generator"])
os.makedirs(args.out, exist_ok=True)


def batch():
    x = torch.randn(args.batch_size, args.width)
    return x, x[:, :10].argmax(1)


for step in range(start + 1, args.steps + 1):
    optimizer.zero_grad()
    total = 0.0
    for _ in range(2):
        x, y = batch()
        loss = F.cross_entropy(model(x), y) / 2
        loss.backward()
        total += loss.item()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    print(
        f"step {step} cpu {time.process_time():.6f} loss {total:.7f} at {time.perf_counter():.6f}"
    )
    if step % args.eval_every == 0:
        model.eval()
        with torch.no_grad():
            x, y = batch()
            print(f"accuracy {(model(x).argmax(1) == y).float().mean():.3f}")
        model.train()
        state = {"optimizer": optimizer.state_dict(), "schedule": schedule.state_dict()}
        state |= {"model": model, "step": step, "generator": torch.get_rng_state()}
        torch.save(state, checkpoint)
