import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Linear(16, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 4)
        )


class Classifier(lightning.LightningModule):
    def __init__(self, net, optimizer):
        super().__init__()
        self.net, self.make_optimizer = net, optimizer

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizer(params=self.parameters())


class Points(lightning.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        points = torch.randn(160, 16)
        self.data, self.batch_size = TensorDataset(points, points[:, :4].argmax(1)), batch_size

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.data, 40)
