"""One way to shrink a `transformers` config, and the inputs that several families take."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator import Workload

Builder = Callable[[], Workload]
Tensors = dict[str, torch.Tensor]

WIDTH, LAYERS, HEADS, FEED_FORWARD, VOCABULARY = 64, 2, 4, 128, 256
LENGTH, IMAGE, CLASSES, DROPOUT = 32, 32, 10, 0.1
IGNORED = -100
_FIRST_WORD = 16  # lower ids are kept for special tokens

# Each size, with the names that configs have for it.
_SIZES = (
    (WIDTH, "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim pooler_hidden_size"),
    (WIDTH, "pooler_output_size projection_dim projection_size output_hidden_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers num_decoder_layers"),
    (LAYERS, "encoder_layers decoder_layers"),
    (HEADS, "num_attention_heads n_head n_heads num_heads num_kv_heads"),
    (HEADS, "encoder_attention_heads decoder_attention_heads"),
    (WIDTH // HEADS, "head_dim d_kv query_pre_attn_scalar"),
    (FEED_FORWARD, "intermediate_size n_inner hidden_dim d_ff ffn_dim ffn_hidden_size"),
    (FEED_FORWARD, "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size"),
    (VOCABULARY, "vocab_size decoder_vocab_size"),
    (IMAGE, "image_size"),
)
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
_SPECIAL_IDS = {
    f"{name}_token_id": index
    for index, name in enumerate(("pad", "cls", "sep", "bos", "eos", "decoder_start"))
}


def shrunk(kind: str, **overrides: Any) -> Any:
    """The default config of a `model_type`, made small and with every dropout on."""
    from transformers import AutoConfig

    defaults, settings = AutoConfig.for_model(kind).to_dict(), {}
    for name, value in defaults.items():
        if name in _SMALL:
            settings[name] = _SMALL[name]
        elif "dropout" in name or name.endswith("pdrop"):
            settings[name] = DROPOUT
        elif name in _SPECIAL_IDS and (value or 0) >= VOCABULARY:
            settings[name] = _SPECIAL_IDS[name]
        elif name == "num_key_value_heads":
            grouped = value < defaults["num_attention_heads"]
            settings[name] = HEADS // 2 if grouped else HEADS
    return AutoConfig.for_model(kind, **settings | overrides)


def initialised(head: str, config: Any) -> Any:
    """`AutoModel<head>` with random weights."""
    import transformers

    return getattr(transformers, f"AutoModel{head}").from_config(config).train()


def pretrained(head: str, name: str) -> Any:
    import transformers

    return getattr(transformers, f"AutoModel{head}").from_pretrained(name).train()


def own_loss(model: Any, batch: Any) -> torch.Tensor:
    return model(**batch).loss


def padded_text(config: Any, size: int, rng: torch.Generator, length: int = LENGTH) -> Any:
    """What a tokenizer returns. About one batch in five has no padding, which models look for."""
    from transformers import BatchEncoding

    lengths = torch.randint(length // 4, length, (size, 1), generator=rng)
    if torch.rand((), generator=rng) < 0.2:
        lengths.fill_(length)
    real = torch.arange(length) < lengths
    words = torch.randint(_FIRST_WORD, config.vocab_size, (size, length), generator=rng)
    words[~real] = config.pad_token_id or 0
    return BatchEncoding({"input_ids": words, "attention_mask": real.long()})


def without_padding(labels: torch.Tensor, text: Any) -> torch.Tensor:
    return labels.masked_fill(text["attention_mask"] == 0, IGNORED)


def target_text(config: Any, size: int, rng: torch.Generator, length: int = LENGTH) -> torch.Tensor:
    """Labels whose lengths have nothing to do with the input's."""
    text = padded_text(config, size, rng, length)
    return without_padding(text["input_ids"], text)


def images(size: int, rng: torch.Generator, side: int = IMAGE) -> torch.Tensor:
    return torch.randn(size, 3, side, side, generator=rng)
