"""Models from `diffusers`, `peft` and `torch_geometric`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from orchestrator import Workload

from . import text
from .shared import CLASSES, DROPOUT, HEADS, IMAGE, LAYERS, LENGTH, WIDTH, Builder, Tensors

_LATENT = 16
_UNET = {"block_out_channels": (WIDTH // 2, WIDTH), "layers_per_block": 1, "dropout": DROPOUT}


def _denoiser(model: Any, conditions: Callable[[int, torch.Generator], Tensors]) -> Workload:
    from diffusers import DDPMScheduler

    scheduler, config = DDPMScheduler(), model.config
    shape = (config.in_channels, config.sample_size, config.sample_size)

    def batch(size: int, rng: torch.Generator) -> tuple[torch.Tensor, Tensors]:
        return torch.randn(size, *shape, generator=rng), conditions(size, rng)

    def loss(model: Any, batch: tuple[torch.Tensor, Tensors]) -> torch.Tensor:
        clean, given = batch
        noise = torch.randn_like(clean)
        steps = scheduler.config.num_train_timesteps
        times = torch.randint(steps, (len(clean),), device=clean.device)
        guess = model(scheduler.add_noise(clean, noise, times), timestep=times, **given).sample
        return F.mse_loss(guess, noise)

    return Workload(model.train(), batch, loss)


def _unet() -> Workload:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        **_UNET,
        sample_size=IMAGE,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=WIDTH // HEADS,
    )
    return _denoiser(model, lambda size, rng: {})


def _conditional_unet() -> Workload:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        **_UNET,
        sample_size=_LATENT,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=HEADS,  # this class takes it as the number of heads
        cross_attention_dim=WIDTH,
    )

    def prompts(size: int, rng: torch.Generator) -> Tensors:
        return {"encoder_hidden_states": torch.randn(size, LENGTH, WIDTH, generator=rng)}

    return _denoiser(model, prompts)


def _dit() -> Workload:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(
        sample_size=_LATENT,
        num_layers=LAYERS,
        num_attention_heads=HEADS,
        attention_head_dim=WIDTH // HEADS,
        num_embeds_ada_norm=CLASSES,
        dropout=DROPOUT,
    )
    return _denoiser(
        model, lambda size, rng: {"class_labels": torch.randint(CLASSES, (size,), generator=rng)}
    )


def _lora() -> Workload:
    from peft import LoraConfig, get_peft_model

    llama = text.SMALL["llama"]()
    adapted = get_peft_model(llama.model, LoraConfig(task_type="CAUSAL_LM", lora_dropout=DROPOUT))
    return dataclasses.replace(llama, model=adapted.train())


def _gcn() -> Workload:
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCN

    nodes, edges = 32, 128

    def graph(rng: torch.Generator) -> Data:
        return Data(
            x=torch.randn(nodes, WIDTH, generator=rng),
            edge_index=torch.randint(nodes, (2, edges), generator=rng),
            y=torch.randint(CLASSES, (nodes,), generator=rng),
        )

    return Workload(
        GCN(WIDTH, WIDTH, LAYERS, CLASSES, dropout=DROPOUT).train(),
        lambda size, rng: Batch.from_data_list([graph(rng) for _ in range(size)]),
        lambda model, graphs: F.cross_entropy(model(graphs.x, graphs.edge_index), graphs.y),
    )


SMALL: dict[str, Builder] = {
    "unet": _unet,
    "unet_conditional": _conditional_unet,
    "dit": _dit,
    "lora": _lora,
    "gcn": _gcn,
}
