"""A Hugging Face model from the hub or a folder, on random inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from orchestrator.core.errors import OrchestratorError, suggest
from orchestrator.core.trace import HOLLOW
from orchestrator.core.workload import Workload
from orchestrator.workloads.hf_checkpoint import Checkpoint, untie
from orchestrator.workloads.hf_tasks import Batch, Inputs, choose_task


def build(
    name: str,
    pretrained: bool,
    task: Literal[
        "auto",
        "causal-lm",
        "masked-lm",
        "seq2seq-lm",
        "speech-seq2seq",
        "image-classification",
        "text-classification",
        "token-classification",
        "question-answering",
    ],
    seq_len: int,
    image_size: int | None,
    config: dict[str, Any],
    meta: bool = False,
) -> Workload:
    transformers = _import_transformers()
    settings = _load_config(transformers, str(name), config)
    chosen, notes = choose_task(transformers, settings, task)
    auto = getattr(transformers, f"AutoModelFor{chosen.auto}")
    blank = torch.empty(0).untyped_storage()  # counting and planning need no weights
    loads = pretrained and blank.device.type != "meta" and not hasattr(blank, HOLLOW)
    init = None
    # Always fp32, whatever the checkpoint's type: `precision` decides the rest.
    if meta:
        with torch.device("meta"):
            model = auto.from_config(settings, dtype=torch.float32)
        init = _initialiser(model, Checkpoint(str(name), model) if loads else None)
    elif loads:
        model = auto.from_pretrained(str(name), config=settings, dtype=torch.float32).train()
    else:
        model = auto.from_config(settings, dtype=torch.float32)
    if pretrained and not loads:
        _untie_as_saved(transformers, str(name), model)

    def loss(model: torch.nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss

    inputs = Inputs(settings, seq_len, image_size)
    batch = partial(chosen.batch, inputs)
    if not chosen.has_tokens:
        return Workload(model, batch, loss, init=init, notes=notes)
    inputs.check_length()
    return Workload(
        model,
        batch,
        loss,
        tokens_per_sample=seq_len,
        init=init,
        heads=getattr(
            settings, "num_key_value_heads", getattr(settings, "num_attention_heads", None)
        ),
        notes=notes,
    )


def _untie_as_saved(transformers: Any, name: str, model: Any) -> None:
    """Some classes, such as T5's, ignore this key, and untie the head only as its weights load."""
    saved, _ = transformers.PreTrainedConfig.get_config_dict(name)
    head = model.get_output_embeddings()
    weight = getattr(head, "weight", None)
    holders = sum(each is weight for _, each in model.named_parameters(remove_duplicate=False))
    if saved.get("tie_word_embeddings") is False and holders > 1:
        untie(head, "weight")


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
