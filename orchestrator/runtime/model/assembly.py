"""Building what a spec describes: the workload, its optimizer and its schedule."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.core.errors import InvalidTrial, OrchestratorError, suggest
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.model.blocks import find_blocks, recompute
from orchestrator.runtime.model.feed import sample_batch
from orchestrator.runtime.model.materialize import Materializer
from orchestrator.runtime.model.recipe import Recipe


def build_workload(spec: Spec) -> Workload:
    _target("workload", spec.workload)  # importing it may draw random numbers
    seeds.seed_host(spec.seed)
    torch.manual_seed(spec.seed)
    workload = call_target("workload", spec.workload)
    if not isinstance(workload, Workload) or not isinstance(workload.model, torch.nn.Module):
        raise OrchestratorError(
            f"{spec.workload['_target_']} must return a Workload around an nn.Module, "
            f"not {type(getattr(workload, 'model', workload)).__name__}"
        )
    if spec.data.get("_target_"):
        workload = replace(workload, batch=None, data=_dataset(spec))
    # Training leaves the modules' modes as built, so that a frozen batch norm stays frozen.
    if spec.mode == "infer":
        workload.model.eval()
    elif not workload.model.training:
        workload.model.train()
    if any(map(torch.nn.parameter.is_lazy, workload.model.parameters())):
        _size_lazy_modules(workload, spec)
    return workload


@torch.no_grad()
def _size_lazy_modules(workload: Workload, spec: Spec) -> None:
    """In eval mode, so that no statistics move."""
    modes = {module: module.training for module in workload.model.modules()}
    forward_of(workload, spec)(workload.model.eval(), sample_batch(workload, spec.batch_size))
    for module, training in modes.items():
        module.training = training


def call_target(group: str, node: dict[str, Any]) -> Any:
    return _target(group, node)(**{key: value for key, value in node.items() if key != "_target_"})


def _dataset(spec: Spec) -> Any:
    data = call_target("data", spec.data)
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not (indexed or isinstance(data, DataLoader | IterableDataset)):
        raise OrchestratorError(
            f"data._target_={spec.data['_target_']} must return a dataset or a DataLoader, "
            f"not {type(data).__name__}"
        )
    return data


def build_whole(spec: Spec) -> Workload:
    """The workload with all its weights on this rank's host."""
    workload = build_workload(spec)
    Materializer(workload.model, workload.init, spec.seed).fill(workload.model.modules())
    if spec.checkpointing and spec.mode == "train":
        recompute(find_blocks(workload.model, workload.blocks, "checkpointing=true"))
    return workload


def forward_of(workload: Workload, spec: Spec) -> Callable[[Any, Any], Any]:
    forward = workload.infer or workload.loss if spec.mode == "infer" else workload.loss
    if forward is None:
        raise InvalidTrial("mode=train needs a `loss`, and this Workload has only `infer`")
    return forward


def build_recipe(
    spec: Spec, workload: Workload, weights: Iterable[torch.Tensor], group: Any
) -> Recipe:
    """`weights` are for the optimizer, and `group` is the data-parallel one."""
    return Recipe(
        model=workload.model,
        loss=forward_of(workload, spec),
        optimizer=_build_optimizer(spec, weights),
        precision=spec.number_format,
        clip_grad_norm=spec.clip_grad_norm,
        master_weights=spec.master_weights,
        group=group,
        blocks=workload.blocks,
        capture=spec.capture_options,
        parallel=spec.parallel_options,
    )


def _build_optimizer(spec: Spec, weights: Iterable[torch.Tensor]) -> torch.optim.Optimizer | None:
    if spec.mode == "infer":
        return None
    trained = [weight for weight in weights if weight.requires_grad]
    if not trained:
        raise InvalidTrial("mode=train needs a parameter that requires a gradient; use mode=infer")
    return _target("optimizer", spec.optimizer)(trained, **_arguments(spec.optimizer))


def build_schedule(spec: Spec, optimizer: torch.optim.Optimizer | None) -> Any:
    if optimizer is None or spec.schedule.get("_target_") is None:
        return None
    return _target("schedule", spec.schedule)(optimizer, **_arguments(spec.schedule))


def _arguments(node: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key != "_target_" and value is not None}


def _target(group: str, node: dict[str, Any]) -> Any:
    parts = node["_target_"].split(".")
    found: Any = importlib.import_module(parts[0])
    for depth, name in enumerate(parts[1:], 1):
        if not hasattr(found, name):
            path = ".".join(parts[: depth + 1])
            try:
                importlib.import_module(path)
            except ModuleNotFoundError as error:
                if error.name != path:
                    raise
                public = [item for item in dir(found) if not item.startswith("_")]
                raise OrchestratorError(
                    f"{group}._target_: there is no {path}; {suggest(name, public)}"
                ) from None
        found = getattr(found, name)
    return found
