"""What differs between kinds of device. Each row of `DEVICES` names its class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from pkgutil import resolve_name
from typing import Protocol, Self, TypeVar

import torch
from torch.profiler import ProfilerActivity

from orchestrator.core.options import DEVICES, Precision

T = TypeVar("T")
# An instrument that yields whenever a step is to be taken, since we cannot call a script's loop.
Stepping = Generator[None, None, T]


class Clock(Protocol):
    """Times consecutive steps without making the host wait for the device between them."""

    def mark(self) -> int:
        """Returns the mark's number."""

    def intervals(self) -> list[float]: ...


class Device(ABC):
    profiler_activities: tuple[ProfilerActivity, ...]

    def __init__(self, where: torch.device) -> None:
        self.where = where

    @classmethod
    @abstractmethod
    def select(cls, local_rank: int, precision: Precision) -> Self:
        """Makes it this process's device."""

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def clock(self) -> Clock: ...

    @abstractmethod
    def peak_memory(
        self, model: torch.nn.Module, zero_grad: Callable[[], None] | None
    ) -> Stepping[tuple[int, int | None]]:
        """The most bytes that tensors held in one step, and that the process reserved.

        `zero_grad` lets go of the last step's gradients ahead of it.
        """

    def nvml_uuid(self) -> str | None:
        return None

    def open_range(self, name: str) -> Callable[[], None]:
        """Marks a phase for the device's own profiler. Any thread may call what ends it."""
        return lambda: None


def select_device(name: str, local_rank: int, precision: Precision) -> torch.device:
    return resolve_name(DEVICES[name].device).select(local_rank, precision).where


def device_at(where: torch.device) -> Device:
    return resolve_name(DEVICES[where.type].device)(where)


def is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type


def synchronize(device: torch.device) -> None:
    if is_accelerator(device):
        torch.accelerator.synchronize(device)


def time_calls(function: Callable[[], object], count: int, device: torch.device) -> list[float]:
    clock = device_at(device).clock()
    clock.mark()
    for _ in range(count):
        function()
        clock.mark()
    return clock.intervals()
