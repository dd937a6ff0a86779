"""A GRU over a stream, with its state carried from step to step and the sequence first."""

import time

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.out = nn.Embedding(50, 24), nn.GRU(24, 24), nn.Linear(24, 50)
        self.out.weight = self.embed.weight

    def forward(self, tokens, state):
        hidden, state = self.gru(self.embed(tokens), state)
        return self.out(hidden), state


def main():
    torch.manual_seed(1)
    model, stream, state = Model(), torch.randint(50, (1801, 4)), torch.zeros(1, 4, 24)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.01)
    for start in range(0, 1800, 6):
        logits, state = model(stream[start : start + 6], state.detach())
        loss = F.cross_entropy(logits.view(-1, 50), stream[start + 1 : start + 7].view(-1))
        model.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.7f} at {time.perf_counter():.6f}")


if __name__ == "__main__":
    main()
