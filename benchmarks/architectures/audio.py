"""Speech recognition and sound classification."""

import torch

from orchestrator import Workload

from .shared import (
    CLASSES,
    LENGTH,
    WIDTH,
    Builder,
    Tensors,
    initialised,
    own_loss,
    shrunk,
    target_text,
)


def _whisper() -> Workload:
    config = shrunk("whisper", max_source_positions=LENGTH)

    def batch(size: int, rng: torch.Generator) -> Tensors:
        frames = 2 * LENGTH  # the stem halves them
        return {
            "input_features": torch.randn(size, config.num_mel_bins, frames, generator=rng),
            "labels": target_text(config, size, rng),
        }

    return Workload(initialised("ForSpeechSeq2Seq", config), batch, own_loss)


def _wav2vec2() -> Workload:
    config = shrunk("wav2vec2", conv_dim=[WIDTH // 2] * 7)

    def batch(size: int, rng: torch.Generator) -> Tensors:
        samples = LENGTH * config.inputs_to_logits_ratio
        return {
            "input_values": torch.randn(size, samples, generator=rng),
            "labels": target_text(config, size, rng, LENGTH // 4),  # CTC needs frames to spare
        }

    return Workload(initialised("ForCTC", config), batch, own_loss)


def _ast() -> Workload:
    config = shrunk(
        "audio-spectrogram-transformer", max_length=2 * LENGTH, num_mel_bins=64, num_labels=CLASSES
    )

    def batch(size: int, rng: torch.Generator) -> Tensors:
        shape = (size, config.max_length, config.num_mel_bins)
        return {
            "input_values": torch.randn(shape, generator=rng),
            "labels": torch.randint(CLASSES, (size,), generator=rng),
        }

    return Workload(initialised("ForAudioClassification", config), batch, own_loss)


SMALL: dict[str, Builder] = {"whisper": _whisper, "wav2vec2": _wav2vec2, "ast": _ast}
