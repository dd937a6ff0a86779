"""A student, and a moving average of it that teaches. It seeds nothing."""

import copy
import time

import torch
import torch.nn.functional as F
from torch import nn

layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, batch_first=True)
student = nn.Sequential(nn.Linear(8, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 8))
teacher = None
optimizer = torch.optim.Adam(student.parameters(), 1e-3)
for step in range(300):
    x = torch.randn(4, 12, 8)
    if teacher is not None:
        with torch.no_grad():
            target = teacher(x)
    prediction = student(x)
    loss = F.mse_loss(prediction, x)
    if teacher is not None:
        loss += 0.1 * F.mse_loss(prediction, target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    if step == 3:
        teacher = copy.deepcopy(student).eval()
    if teacher is not None:
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.lerp_(fast, 0.01)
    print(f"loss {loss.item():.7f} at {time.perf_counter():.6f}")
