"""What a Hugging Face model can be trained for, and random batches for each of those tasks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.core.errors import InvalidTrial, OrchestratorError, suggest

_PREDICTED_SHARE = 0.15
_IGNORED_LABEL = -100
_USUAL_IMAGE_SIZE = 224
_LONGEST_TEXT = ("max_position_embeddings", "max_target_positions")

Batch = dict[str, Tensor]


class Inputs(NamedTuple):
    """Each method makes one micro-batch for a model with these `settings`."""

    settings: Any
    seq_len: int
    image_size: int | None

    def check_length(self) -> None:
        text = self.settings.get_text_config()
        limits = (getattr(text, key, None) for key in _LONGEST_TEXT)
        if (longest := next(filter(None, limits), None)) and self.seq_len > longest:
            raise InvalidTrial(
                f"workload.seq_len={self.seq_len}, but the model has {longest} positions"
            )

    def next_tokens(self, size: int, rng: torch.Generator) -> Batch:
        tokens, _ = self._two_texts(size, rng)
        return {"input_ids": tokens, "labels": tokens}

    def other_tokens(self, size: int, rng: torch.Generator) -> Batch:
        tokens, others = self._two_texts(size, rng)
        return {"input_ids": tokens, "labels": others}

    def masked_tokens(self, size: int, rng: torch.Generator) -> Batch:
        tokens, others = self._two_texts(size, rng)
        # The same number in every row, so that each has some and means can be averaged.
        order = torch.rand(size, self.seq_len, generator=rng).argsort(dim=1)
        predicted = order < max(1, round(_PREDICTED_SHARE * self.seq_len))
        return {"input_ids": tokens, "labels": torch.where(predicted, others, _IGNORED_LABEL)}

    def labelled_texts(self, size: int, rng: torch.Generator) -> Batch:
        tokens, _ = self._two_texts(size, rng)
        if self.settings.is_encoder_decoder:  # it classifies at the one end mark of each text
            end = self.settings.eos_token_id
            tokens[tokens == end] = (end + 1) % self.settings.vocab_size
            tokens[:, -1] = end
        return {"input_ids": tokens, "labels": self._labels(size, rng)}

    def labelled_tokens(self, size: int, rng: torch.Generator) -> Batch:
        tokens, _ = self._two_texts(size, rng)
        labels = torch.randint(self.settings.num_labels, tokens.shape, generator=rng)
        return {"input_ids": tokens, "labels": labels}

    def answer_spans(self, size: int, rng: torch.Generator) -> Batch:
        tokens, _ = self._two_texts(size, rng)
        start, end = torch.randint(self.seq_len, (2, size), generator=rng).aminmax(dim=0)
        return {"input_ids": tokens, "start_positions": start, "end_positions": end}

    def labelled_images(self, size: int, rng: torch.Generator) -> Batch:
        sides = self.image_size or getattr(self.settings, "image_size", _USUAL_IMAGE_SIZE)
        height, width = sides if isinstance(sides, list | tuple) else (sides, sides)
        channels = getattr(self.settings, "num_channels", 3)
        pixels = torch.randn(size, channels, height, width, generator=rng)
        return {"pixel_values": pixels, "labels": self._labels(size, rng)}

    def transcribed_speech(self, size: int, rng: torch.Generator) -> Batch:
        """Whisper's encoder takes a spectrogram of one length, which it halves."""
        shape = size, self.settings.num_mel_bins, 2 * self.settings.max_source_positions
        features = torch.randn(shape, generator=rng)
        return {"input_features": features, "labels": self._two_texts(size, rng)[0]}

    def _two_texts(self, size: int, rng: torch.Generator) -> Tensor:
        words = self.settings.get_text_config().vocab_size
        return torch.randint(words, (2, size, self.seq_len), generator=rng)

    def _labels(self, size: int, rng: torch.Generator) -> Tensor:
        count, problem = self.settings.num_labels, getattr(self.settings, "problem_type", None)
        if problem == "multi_label_classification":
            return torch.randint(2, (size, count), generator=rng).float()
        if problem == "regression" or count == 1:
            return torch.rand(size, count, generator=rng).squeeze(1)
        return torch.randint(count, (size,), generator=rng)


class Task(NamedTuple):
    # In transformers: what follows `AutoModelFor`, and what stands in `MODEL_FOR_..._MAPPING`.
    auto: str
    mapping: str
    batch: Callable[[Inputs, int, torch.Generator], Batch]
    # The only kind of model that takes such batches.
    model_type: str | None = None

    @property
    def has_tokens(self) -> bool:
        return self.batch is not Inputs.labelled_images

    def classes(self, transformers: Any, settings: Any) -> list[str]:
        """The names of those that train such a model for it."""
        mapping = getattr(transformers, f"MODEL_FOR_{self.mapping}_MAPPING")
        if type(settings) not in mapping or self.model_type not in (None, settings.model_type):
            return []
        found = mapping[type(settings)]
        return [kind.__name__ for kind in (found if isinstance(found, tuple) else [found])]


# In order of preference, where the checkpoint does not say. BERT is a causal model too.
TASKS = {
    "seq2seq-lm": Task("Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", Inputs.other_tokens),
    "speech-seq2seq": Task(
        "SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", Inputs.transcribed_speech, "whisper"
    ),
    "masked-lm": Task("MaskedLM", "MASKED_LM", Inputs.masked_tokens),
    "causal-lm": Task("CausalLM", "CAUSAL_LM", Inputs.next_tokens),
    "image-classification": Task(
        "ImageClassification", "IMAGE_CLASSIFICATION", Inputs.labelled_images
    ),
    "text-classification": Task(
        "SequenceClassification", "SEQUENCE_CLASSIFICATION", Inputs.labelled_texts
    ),
    "token-classification": Task(
        "TokenClassification", "TOKEN_CLASSIFICATION", Inputs.labelled_tokens
    ),
    "question-answering": Task("QuestionAnswering", "QUESTION_ANSWERING", Inputs.answer_spans),
}


def choose_task(transformers: Any, settings: Any, wanted: str) -> tuple[Task, list[str]]:
    """Also a note, if `auto` has to measure another model than the one that was saved."""
    classes = {name: task.classes(transformers, settings) for name, task in TASKS.items()}
    able = [name for name in TASKS if classes[name]]
    if wanted in able:
        return TASKS[wanted], []
    if wanted != "auto" or not able:
        hint = suggest(wanted, able) if able else f"the tasks are {', '.join(TASKS)}"
        raise OrchestratorError(
            f"workload.task={wanted} does not fit {settings.model_type}; {hint}"
        )
    saved_as = settings.architectures or []
    matching = [name for name in able if set(classes[name]) & set(saved_as)]
    if matching or not saved_as:
        return TASKS[(matching or able)[0]], []
    first, *others = able
    note = f"it was saved as {saved_as[0]}, but the figures are for {classes[first][0]}"
    note += f"; workload.task may also be {', '.join(others)}" if others else ""
    return TASKS[first], [note]
