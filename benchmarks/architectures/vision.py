"""Image classifiers, and one segmenter."""

from typing import Any

import torch

from orchestrator import Workload

from .shared import (
    CLASSES,
    HEADS,
    IMAGE,
    WIDTH,
    Builder,
    Tensors,
    images,
    initialised,
    own_loss,
    pretrained,
    shrunk,
)

# In a model with stages, two of one block each stand for the two layers.
_STAGES = {"hidden_sizes": [WIDTH // 2, WIDTH], "depths": [1, 1]}


def _workload(model: Any, side: int = IMAGE, labels: tuple[int, ...] = ()) -> Workload:
    def batch(size: int, rng: torch.Generator) -> Tensors:
        return {
            "pixel_values": images(size, rng, side),
            "labels": torch.randint(model.config.num_labels, (size, *labels), generator=rng),
        }

    return Workload(model, batch, own_loss)


def _classifier(kind: str, **overrides: Any) -> Builder:
    return lambda: _workload(
        initialised("ForImageClassification", shrunk(kind, num_labels=CLASSES, **overrides))
    )


def _segformer() -> Workload:
    config = shrunk(
        "segformer",
        **_STAGES,
        num_labels=CLASSES,
        num_encoder_blocks=2,
        sr_ratios=[2, 1],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[HEADS, HEADS],
        mlp_ratios=[2, 2],
        decoder_hidden_size=WIDTH,
    )
    return _workload(initialised("ForSemanticSegmentation", config), labels=(IMAGE, IMAGE))


SMALL: dict[str, Builder] = {
    "vit": _classifier("vit", patch_size=8),
    # Two blocks a stage, since only the second shifts its windows.
    "swin": _classifier(
        "swin",
        embed_dim=WIDTH // 2,
        depths=[2, 2],
        num_heads=[HEADS, HEADS],
        window_size=4,
        mlp_ratio=2.0,
    ),
    "resnet": _classifier("resnet", **_STAGES, embedding_size=WIDTH // 2),
    "convnext": _classifier("convnext", **_STAGES, num_stages=2),
    # Its depth is fixed; the multiplier narrows it.
    "mobilenet_v2": _classifier("mobilenet_v2", depth_multiplier=0.25),
    "dinov2": _classifier("dinov2", patch_size=8, mlp_ratio=2),
    "segformer": _segformer,
}

FULL_SIZE: dict[str, Builder] = {
    "resnet50": lambda: _workload(pretrained("ForImageClassification", "microsoft/resnet-50"), 224),
}
