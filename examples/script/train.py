"""An ordinary training script. It knows nothing of orchestrator."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=16)
args = parser.parse_args()

torch.manual_seed(0)
points = torch.randn(4096, 32)
loader = DataLoader(TensorDataset(points, points[:, :10].argmax(1)), args.batch_size, shuffle=True)
blocks = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(8)]
model = nn.Sequential(*blocks, nn.Linear(32, 10))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for epoch in range(args.epochs):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.4f}")
    torch.save(model.state_dict(), "model.pt")
