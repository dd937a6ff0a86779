"""Accelerate's own loop, with accumulation and a schedule."""

import time

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
points = torch.randn(256, 16)
model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
model, optimizer, loader, schedule = accelerator.prepare(
    model,
    optimizer,
    DataLoader(TensorDataset(points, points[:, :4].argmax(1)), 8, shuffle=True),
    torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000),
)
for _ in range(20):
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model(x), y)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                accelerator.print(f"loss {loss.item():.7f} at {time.perf_counter():.6f}")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
