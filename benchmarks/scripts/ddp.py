"""For torchrun: it joins a process group itself, and each rank has its own share of the data."""

import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(512, 16)
data = TensorDataset(points, points[:, :4].argmax(1))
sampler = DistributedSampler(data)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)
for epoch in range(10):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(data, 8, sampler=sampler):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"loss {loss.item():.7f} at {time.perf_counter():.6f}")
    if rank == 0:
        torch.save(model.module.state_dict(), "ddp.pt")
dist.destroy_process_group()
