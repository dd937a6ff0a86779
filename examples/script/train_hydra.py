"""An ordinary Hydra app. It returns its last loss to the sweeper."""

from dataclasses import dataclass

import hydra
import torch
import torch.nn.functional as F
from hydra.core.config_store import ConfigStore
from torch import nn


@dataclass
class Config:
    width: int = 32
    lr: float = 1e-3
    steps: int = 500


ConfigStore.instance().store("config", Config)


@hydra.main(version_base="1.3", config_name="config")
def main(config):
    torch.manual_seed(0)
    hidden = [nn.Sequential(nn.Linear(config.width, config.width), nn.Tanh()) for _ in range(6)]
    model = nn.Sequential(nn.Linear(8, config.width), *hidden, nn.Linear(config.width, 1))
    optimizer = torch.optim.AdamW(model.parameters(), config.lr)
    for _ in range(config.steps):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x[:, :1].sin())
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.4f}")
    return loss.item()


if __name__ == "__main__":
    main()
