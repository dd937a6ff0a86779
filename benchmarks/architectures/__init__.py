"""Models that others wrote, called as their libraries' examples call them.

They are chosen for being widely used, not for whether they can be captured. `ARCHITECTURES` are
shrunk by config and randomly initialised, with dropout on and every other default left alone.
`FULL_SIZE` take their weights from the Hugging Face hub. A library is imported only on building.
"""

from . import audio, multimodal, others, text, vision
from .shared import Builder

__all__ = ["ARCHITECTURES", "FULL_SIZE", "Builder"]

ARCHITECTURES: dict[str, Builder] = (
    text.SMALL | vision.SMALL | audio.SMALL | multimodal.SMALL | others.SMALL
)
FULL_SIZE: dict[str, Builder] = text.FULL_SIZE | vision.FULL_SIZE
