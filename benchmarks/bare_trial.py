"""The one-rank trial of cost.py, as a plain script."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(25):
    features = torch.randn(8, 64)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(features), features[:, :10].argmax(1)).backward()
    optimizer.step()
