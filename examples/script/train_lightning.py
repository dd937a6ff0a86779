"""An ordinary Lightning script: a small autoencoder."""

import argparse

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(6)]
        self.encoder = nn.Sequential(*blocks, nn.Linear(32, 8))
        self.decoder = nn.Linear(8, 32)

    def training_step(self, x):
        loss = F.mse_loss(self.decoder(self.encoder(x)), x)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()

lightning.seed_everything(0)
trainer = lightning.Trainer(devices=args.devices, max_epochs=3, default_root_dir="runs/autoencoder")
trainer.fit(Autoencoder(), DataLoader(torch.randn(4096, 32), 16, shuffle=True))
