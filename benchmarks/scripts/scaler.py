"""A convolutional net with batch norm, a DataLoader, its own autocast and a GradScaler."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
images = torch.randn(800, 3, 8, 8)
loader = DataLoader(TensorDataset(images, images.mean((2, 3)).argmax(1)), 16, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(inplace=True),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(288, 3),
)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
scaler, criterion = torch.amp.GradScaler("cpu", init_scale=256.0), nn.CrossEntropyLoss()
for _ in range(10):
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="--amp" in sys.argv):
            loss = criterion(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        print(f"loss {loss.item():.7f} at {time.perf_counter():.6f}")
