"""Seeds that depend on what is drawn, not on which rank draws it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch

from orchestrator.runtime.backend.device import is_accelerator


def derive(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seed_host(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def generators(device: torch.device) -> list[torch.Generator]:
    """The default generators that a model on this device draws from."""
    if not is_accelerator(device):
        return [torch.default_generator]
    return [
        torch.default_generator,
        torch.get_device_module(device).default_generators[device.index],
    ]


@contextmanager
def preserved(device: torch.device, *, host_too: bool = False) -> Iterator[None]:
    """Puts torch's generators back afterwards, and with `host_too` Python's and NumPy's."""
    states = [(generator, generator.get_state()) for generator in generators(device)]
    host = (random.getstate(), numpy.random.get_state()) if host_too else None
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        if host:
            random.setstate(host[0])
            numpy.random.set_state(host[1])


def has_drawn(generator: torch.Generator) -> bool:
    """Since it was last seeded."""
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return not torch.equal(fresh.get_state(), generator.get_state())
