"""A Hydra app with a plain loop. It saves to its output folder, and returns its last loss."""

import time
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
    steps: int = 400


ConfigStore.instance().store("config", Config)


@hydra.main(version_base="1.3", config_name="config")
def main(config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, config.width), nn.Tanh(), nn.Linear(config.width, 1))
    optimizer = torch.optim.Adadelta(model.parameters(), 1000 * config.lr)
    for _ in range(config.steps):
        x = torch.randn(16, 8)
        loss = F.mse_loss(model(x), x[:, :1].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.7f} at {time.perf_counter():.6f}")
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    torch.save(model.state_dict(), f"{folder}/model.pt")
    return loss.item()


if __name__ == "__main__":
    main()
