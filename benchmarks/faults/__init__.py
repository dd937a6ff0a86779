"""Faults for verification to catch, each planted so that the reference does not have it.

Some are patched into the product, some into the user's code, and some are real limits of a layout.
"""

from . import capture, data, layout, optimizer, precision, randomness  # noqa: F401
from .registry import FAULTS

__all__ = ["FAULTS", "build"]


def build(fault):
    return FAULTS[fault].build()
