"""Seeds that depend on what is drawn, not on which rank draws it."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from orchestrator.runtime.backend.device import is_accelerator
from orchestrator.runtime.backend.torch_private import real_tensors


def derive(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seed_host(seed: int) -> None:
    seed_libraries(seed)
    torch.default_generator.manual_seed(seed)


def seed_libraries(seed: int) -> None:
    """Python's and NumPy's global generators."""
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def libraries_have_drawn(seed: int) -> bool:
    """Since `seed_libraries(seed)`."""
    if random.getstate() != random.Random(seed).getstate():
        return True
    # The seed is the first word of a Mersenne Twister's key, which the first draw renews.
    state: Any = numpy.random.get_state(legacy=False)
    return state["bit_generator"] != "MT19937" or state["state"]["key"][0] != seed % 2**32


def libraries_state() -> bytes:
    """In a form that can be compared."""
    return pickle.dumps(library_states())


def library_states() -> tuple[Any, Any]:
    return random.getstate(), numpy.random.get_state()


def set_library_states(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    numpy.random.set_state(states[1])


def reseed(generator: Any, seed: int) -> None:
    """One of torch, Python or NumPy."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, numpy.random.Generator):
        kind: Any = type(generator.bit_generator)
        generator.bit_generator.state = kind(seed).state
    else:
        generator.seed(seed % 2**32)


def state_of(generator: Any) -> Any:
    """Of one of torch, Python or NumPy, in a form that can be compared."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if isinstance(generator, numpy.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))


def next_stream(device: torch.device) -> None:
    """Seeds all global generators from their last seed, whatever they have drawn since."""
    seed = derive("next", torch.default_generator.initial_seed())
    seed_libraries(seed)
    for generator in generators(device):
        generator.manual_seed(seed)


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
    host = library_states() if host_too else None
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        if host:
            set_library_states(host)


@contextmanager
def branched(device: torch.device, name: str) -> Iterator[None]:
    """A stream of its own, which follows from torch's generators and leaves them as they are."""
    with preserved(device):
        with real_tensors():
            seed = derive(
                name, hashlib.blake2b(b"".join(map(state_of, generators(device)))).hexdigest()
            )
        for generator in generators(device):
            generator.manual_seed(seed)
        yield


def has_drawn(generator: torch.Generator) -> bool:
    """Since it was last seeded."""
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return not torch.equal(fresh.get_state(), generator.get_state())
