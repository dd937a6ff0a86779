"""Two networks and two optimizers. The discriminator is called three times in a step."""

import time

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(
    nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
)
discriminator = nn.Sequential(
    nn.utils.spectral_norm(nn.Linear(2, 32)), nn.LeakyReLU(0.2), nn.Dropout(0.1), nn.Linear(32, 1)
)
of_g = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
of_d = torch.optim.RMSprop(discriminator.parameters(), 2e-4)
for _ in range(500):
    real, fake = torch.randn(16, 2) + 3, generator(torch.randn(16, 4))
    discriminator.requires_grad_(True).zero_grad()
    d_loss = (
        F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake.detach())).mean()
    )
    d_loss.backward()
    of_d.step()
    discriminator.requires_grad_(False)
    generator.zero_grad()
    g_loss = F.softplus(-discriminator(fake)).mean()
    g_loss.backward()
    of_g.step()
    print(f"loss {d_loss.item() + g_loss.item():.7f} at {time.perf_counter():.6f}")
