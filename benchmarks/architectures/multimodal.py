"""Models of images and text together."""

from functools import partial
from typing import Any

import torch

from orchestrator import Workload

from .shared import (
    IGNORED,
    IMAGE,
    Builder,
    images,
    initialised,
    own_loss,
    padded_text,
    shrunk,
    without_padding,
)

_PATCH, _IMAGE_ID = 16, 14


def _contrastive(kind: str) -> Workload:
    words = shrunk(f"{kind}_text_model")
    vision = shrunk(f"{kind}_vision_model", patch_size=_PATCH)
    config = shrunk(kind, text_config=words.to_dict(), vision_config=vision.to_dict())

    def batch(size: int, rng: torch.Generator) -> Any:
        text = padded_text(words, size, rng)
        # CLIP pools at the end-of-text token.
        last = text["attention_mask"].sum(1, keepdim=True) - 1
        text["input_ids"].scatter_(1, last, words.eos_token_id)
        text["pixel_values"] = images(size, rng)
        return text

    def loss(model: Any, batch: Any) -> torch.Tensor:
        return model(**batch, return_loss=True).loss

    return Workload(initialised("", config), batch, loss)


def _llava() -> Workload:
    patches = (IMAGE // _PATCH) ** 2
    config = shrunk(
        "llava",
        text_config=shrunk("llama"),
        vision_config=shrunk("clip_vision_model", patch_size=_PATCH),
        image_token_index=_IMAGE_ID,
        image_seq_length=patches,
    )

    def batch(size: int, rng: torch.Generator) -> Any:
        text = padded_text(config.text_config, size, rng)
        words = text["input_ids"]
        words[:, 1 : 1 + patches] = _IMAGE_ID
        text["labels"] = without_padding(words, text).masked_fill(words == _IMAGE_ID, IGNORED)
        text["pixel_values"] = images(size, rng)
        return text

    return Workload(initialised("ForImageTextToText", config), batch, own_loss)


SMALL: dict[str, Builder] = {
    "clip": partial(_contrastive, "clip"),
    "siglip": partial(_contrastive, "siglip"),
    "llava": _llava,
}
