"""A LightningModule whose step calls two modules, with validation and checkpoints."""

import argparse
import time

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 16))

    def forward(self, x):
        return self.encoder(x)

    def training_step(self, x):
        loss = F.mse_loss(self.decoder(self(x)), x)
        self.log("loss", loss)
        self.print(f"loss {loss.item():.7f} at {time.perf_counter():.6f}")
        return loss

    def validation_step(self, x):
        self.log("val_loss", F.mse_loss(self.decoder(self(x)), x), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int, default=1)
lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=parser.parse_args().devices,
    max_epochs=20,
    gradient_clip_val=1.0,
    enable_progress_bar=False,
)
points = torch.randn(160, 16)
trainer.fit(Autoencoder(), DataLoader(points, 8, shuffle=True), DataLoader(points[:32], 16))
