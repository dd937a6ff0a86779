"""Decoders, encoders, sequence-to-sequence models and mixtures of experts."""

from functools import partial
from typing import Any

import torch

from orchestrator import Workload

from .shared import (
    IGNORED,
    LENGTH,
    Builder,
    Tensors,
    initialised,
    own_loss,
    padded_text,
    pretrained,
    shrunk,
    target_text,
    without_padding,
)

_MASK_ID = 15


def _next_words(config: Any, text: Any, rng: torch.Generator) -> Tensors:
    return {"labels": without_padding(text["input_ids"], text)}


def _masked_words(config: Any, text: Any, rng: torch.Generator) -> Tensors:
    words = text["input_ids"]
    hidden = (torch.rand(words.shape, generator=rng) < 0.15) & text["attention_mask"].bool()
    hidden[:, 1] = True  # with nothing to predict, the loss is NaN
    return {
        "input_ids": words.masked_fill(hidden, _MASK_ID),
        "labels": words.masked_fill(~hidden, IGNORED),
    }


def _classes(config: Any, text: Any, rng: torch.Generator) -> Tensors:
    return {"labels": torch.randint(config.num_labels, (len(text["input_ids"]),), generator=rng)}


def _tags(config: Any, text: Any, rng: torch.Generator) -> Tensors:
    tags = torch.randint(config.num_labels, text["input_ids"].shape, generator=rng)
    return {"labels": without_padding(tags, text)}


def _spans(config: Any, text: Any, rng: torch.Generator) -> Tensors:
    ends = torch.multinomial(text["attention_mask"].float(), 2, generator=rng)
    return {"start_positions": ends.amin(1), "end_positions": ends.amax(1)}


def _translations(config: Any, text: Any, rng: torch.Generator) -> Tensors:
    return {"labels": target_text(config, len(text["input_ids"]), rng)}


_TARGETS = {
    "ForCausalLM": _next_words,
    "ForMaskedLM": _masked_words,
    "ForSequenceClassification": _classes,
    "ForTokenClassification": _tags,
    "ForQuestionAnswering": _spans,
    "ForSeq2SeqLM": _translations,
}


def _workload(head: str, model: Any, length: int) -> Workload:
    def batch(size: int, rng: torch.Generator) -> Any:
        text = padded_text(model.config, size, rng, length)
        text.update(_TARGETS[head](model.config, text, rng))
        return text

    return Workload(model, batch, own_loss)


def _small(head: str, kind: str, **overrides: Any) -> Builder:
    return lambda: _workload(head, initialised(head, shrunk(kind, **overrides)), LENGTH)


def _full_size(head: str, name: str) -> Builder:
    return lambda: _workload(head, pretrained(head, name), 64)


_decoder = partial(_small, "ForCausalLM")
_seq2seq = partial(_small, "ForSeq2SeqLM")

SMALL: dict[str, Builder] = {
    "gpt2": _decoder("gpt2"),
    "llama": _decoder("llama"),
    "mistral": _decoder("mistral"),
    "qwen2": _decoder("qwen2"),
    "qwen3": _decoder("qwen3"),
    "gemma2": _decoder("gemma2"),
    "gemma3": _decoder("gemma3_text"),
    "phi": _decoder("phi"),
    "phi3": _decoder("phi3"),
    "opt": _decoder("opt"),
    "gpt_neox": _decoder("gpt_neox"),
    "bloom": _decoder("bloom"),
    "falcon": _decoder("falcon", num_key_value_heads=1),  # multi-query
    "olmo2": _decoder("olmo2"),
    "mamba": _decoder("mamba"),
    "bert": _small("ForMaskedLM", "bert"),
    "roberta": _small("ForSequenceClassification", "roberta"),
    "distilbert": _small("ForSequenceClassification", "distilbert"),
    "albert": _small("ForQuestionAnswering", "albert"),
    "electra": _small("ForTokenClassification", "electra"),
    "deberta_v2": _small("ForTokenClassification", "deberta-v2"),
    "modernbert": _small("ForMaskedLM", "modernbert"),
    "mpnet": _small("ForQuestionAnswering", "mpnet"),
    # T5's and Switch's configs leave the start token to the checkpoint.
    "t5": _seq2seq("t5", decoder_start_token_id=0),
    "bart": _seq2seq("bart"),
    "marian": _seq2seq("marian"),
    # All four have eight experts, as Mixtral and Switch do by default.
    "mixtral": _decoder("mixtral"),
    "qwen3_moe": _decoder("qwen3_moe", num_experts=8, num_experts_per_tok=2),
    "olmoe": _decoder("olmoe", num_experts=8, num_experts_per_tok=2),
    "switch": _seq2seq(
        "switch_transformers",
        decoder_start_token_id=0,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    ),
}

FULL_SIZE: dict[str, Builder] = {
    "distilgpt2": _full_size("ForCausalLM", "distilbert/distilgpt2"),
    "distilbert": _full_size("ForSequenceClassification", "distilbert/distilbert-base-uncased"),
}
