"""loader.prefetch: the next step's batches are copied to the device while this step computes."""

from typing import Any

import torch

from orchestrator.runtime.backend.device import is_accelerator
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.model.feed import Feed, to_device


class Prefetched:
    """A `Feed` whose batches are on the device already."""

    def __init__(self, feed: Feed, device: torch.device) -> None:
        self._feed, self._device = feed, device
        self._streams = torch.get_device_module(device)
        self._side = self._streams.Stream()
        self._ahead: dict[int, tuple[list[Any], list[int | None]]] = {}
        self.samples: list[int | None] = []
        self.waited = 0.0

    def prepare(self, steps: range) -> int:
        unread = range(steps.start + (steps.start in self._ahead), steps.stop + 1)
        return max(1, self._feed.prepare(unread) - len(unread) + len(steps))

    def skip(self, steps: int) -> None:
        self._feed.skip(steps)

    def take(self, step: int) -> list[Any]:
        batches, self.samples = self._ahead.get(step) or self._copy(step)
        current = self._streams.current_stream()
        current.wait_stream(self._side)
        for tensor in Tree(batches).tensors if is_accelerator(self._device) else ():
            tensor.record_stream(current)  # or the side stream might reuse its memory too soon
        self._ahead = {step + 1: self._copy(step + 1)}
        return batches

    def _copy(self, step: int) -> tuple[list[Any], list[int | None]]:
        batches = self._feed.take(step)
        self.waited = self._feed.waited
        with self._streams.stream(self._side):
            return [to_device(batch, self._device) for batch in batches], self._feed.samples
