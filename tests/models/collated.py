"""A script with batches of three texts, in the form that its first argument picks."""

import sys

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

COLLATORS = {
    # As without padding.
    "joined": lambda texts: {
        "input_ids": torch.cat(texts)[None],
        "position_ids": torch.cat([torch.arange(len(text)) for text in texts])[None],
    },
    # As for a chosen and a rejected answer.
    "pairs": lambda texts: {"input_ids": torch.stack(texts + texts)},
    "features": lambda texts: {"input_ids": torch.stack(texts)},
}


class Encoder(nn.Sequential):
    def forward(self, features):
        features["embeddings"] = super().forward(features["input_ids"])


if __name__ == "__main__":
    model = Encoder(nn.Embedding(16, 8), nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    texts = list(torch.randint(16, (90, 5)))
    batches = BatchSampler(range(90), 3, drop_last=False)
    for features in DataLoader(texts, batch_sampler=batches, collate_fn=COLLATORS[sys.argv[1]]):
        optimizer.zero_grad()
        model(features)
        features["embeddings"].square().mean().backward()
        optimizer.step()
