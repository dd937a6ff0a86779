"""A Hugging Face model from the hub or a folder, on random inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from orchestrator.core.errors import InvalidTrial, OrchestratorError, suggest
from orchestrator.core.trace import HOLLOW
from orchestrator.core.workload import Workload
from orchestrator.workloads.hf_checkpoint import Checkpoint

# In order of preference, where the checkpoint does not say. BERT is a causal model too.
_TASKS = {
    "seq2seq-lm": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"),
    "masked-lm": ("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"),
    "causal-lm": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING"),
    "image-classification": (
        "AutoModelForImageClassification",
        "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    ),
}
_PREDICTED_SHARE = 0.15
_IGNORED_LABEL = -100
_USUAL_IMAGE_SIZE = 224

Batch = dict[str, Tensor]


def build(
    name: str,
    pretrained: bool,
    task: Literal["auto", "causal-lm", "masked-lm", "seq2seq-lm", "image-classification"],
    seq_len: int,
    image_size: int | None,
    config: dict[str, Any],
    meta: bool = False,
) -> Workload:
    transformers = _import_transformers()
    settings = _load_config(transformers, str(name), config)
    chosen = _choose_task(transformers, settings, task)
    auto = getattr(transformers, _TASKS[chosen][0])
    blank = torch.empty(0).untyped_storage()  # counting and planning need no weights
    pretrained &= blank.device.type != "meta" and not hasattr(blank, HOLLOW)
    init = None
    # Always fp32, whatever the checkpoint's type: `precision` decides the rest.
    if meta:
        with torch.device("meta"):
            model = auto.from_config(settings, dtype=torch.float32)
        init = _initialiser(model, Checkpoint(str(name), model) if pretrained else None)
    elif pretrained:
        model = auto.from_pretrained(str(name), config=settings, dtype=torch.float32).train()
    else:
        model = auto.from_config(settings, dtype=torch.float32)

    def loss(model: torch.nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss

    if chosen == "image-classification":
        return Workload(model, partial(_images, settings, image_size), loss, init=init)
    return Workload(
        model,
        _token_batches(settings, chosen, seq_len),
        loss,
        tokens_per_sample=seq_len,
        init=init,
        heads=getattr(
            settings, "num_key_value_heads", getattr(settings, "num_attention_heads", None)
        ),
    )


def _initialiser(model: Any, checkpoint: Checkpoint | None) -> Callable[[torch.nn.Module], None]:
    # Each module is set by the innermost model around it, as transformers does.
    owners = {
        module: owner
        for owner in model.modules()
        if hasattr(owner, "_init_weights")
        for module in owner.modules()
    }

    def init(module: torch.nn.Module) -> None:
        owners[module]._init_weights(module)  # a checkpoint lacks tables such as rotary angles
        if checkpoint:
            checkpoint.load(module)

    return init


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise OrchestratorError("workload=hf needs transformers: install the extra `hf`") from None
    transformers.logging.disable_progress_bar()
    return transformers


def _load_config(transformers: Any, name: str, changes: dict[str, Any]) -> Any:
    try:
        settings, unused = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=False, **changes
        )
    except (OSError, ValueError) as error:
        raise OrchestratorError(f"workload.name={name}: {str(error).splitlines()[0]}") from None
    for key in changes.keys() & unused.keys():
        hint = suggest(key, settings.to_dict())
        raise OrchestratorError(f"workload.config.{key} is no setting of {name}; {hint}")
    if hasattr(settings, "use_cache") and "use_cache" not in changes:
        settings.use_cache = False  # nothing is generated
    return settings


def _choose_task(transformers: Any, settings: Any, task: str) -> str:
    mappings = {name: getattr(transformers, mapping) for name, (_, mapping) in _TASKS.items()}
    able = {name: m[type(settings)] for name, m in mappings.items() if type(settings) in m}
    if task == "auto" and able:
        saved_as = settings.architectures or []
        matching = [
            name for name, kind in able.items() if getattr(kind, "__name__", "") in saved_as
        ]
        return (matching or list(able))[0]
    if task not in able:
        hint = suggest(task, able) if able else f"the tasks are {', '.join(_TASKS)}"
        raise OrchestratorError(f"workload.task={task} does not fit {settings.model_type}; {hint}")
    return task


def _token_batches(
    settings: Any, task: str, length: int
) -> Callable[[int, torch.Generator], Batch]:
    text = settings.get_text_config()
    longest = getattr(text, "max_position_embeddings", None)
    if longest and length > longest:
        raise InvalidTrial(f"workload.seq_len={length}, but the model has {longest} positions")

    def batch(size: int, rng: torch.Generator) -> Batch:
        tokens, others = torch.randint(text.vocab_size, (2, size, length), generator=rng)
        labels = tokens if task == "causal-lm" else others
        if task == "masked-lm":
            # The same number in every row, so that each has some and means can be averaged.
            order = torch.rand(size, length, generator=rng).argsort(dim=1)
            predicted = order < max(1, round(_PREDICTED_SHARE * length))
            labels = torch.where(predicted, labels, _IGNORED_LABEL)
        return {"input_ids": tokens, "labels": labels}

    return batch


def _images(settings: Any, side: int | None, size: int, rng: torch.Generator) -> Batch:
    sides = side or getattr(settings, "image_size", _USUAL_IMAGE_SIZE)
    height, width = sides if isinstance(sides, list | tuple) else (sides, sides)
    channels = getattr(settings, "num_channels", 3)
    return {
        "pixel_values": torch.randn(size, channels, height, width, generator=rng),
        "labels": torch.randint(settings.num_labels, (size,), generator=rng),
    }
