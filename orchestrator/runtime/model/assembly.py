"""Building the workload that a spec describes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import loader_with
from orchestrator.runtime.model.feed import sample_batch
from orchestrator.runtime.model.loading import bare_loader, loader_changes
from orchestrator.runtime.model.targets import call_target, resolve_target

# A workload, or a function that makes one.
Source = Workload | Callable[[], Workload]


def build_workload(spec: Spec, source: Source | None = None) -> Workload:
    """`source` stands for `spec.workload`."""
    if source is None:
        resolve_target("workload", spec.workload)  # importing it may draw random numbers
    seeds.seed_host(spec.seed)
    torch.manual_seed(spec.seed)
    if source is None:
        maker, workload = spec.workload["_target_"], call_target("workload", spec.workload)
    else:
        maker, workload = "the function", source() if callable(source) else source
    if not isinstance(workload, Workload) or not isinstance(workload.model, torch.nn.Module):
        raise OrchestratorError(
            f"{maker} must return a Workload around an nn.Module, "
            f"not {type(getattr(workload, 'model', workload)).__name__}"
        )
    if spec.data.get("_target_"):
        workload = replace(workload, batch=None, data=_dataset(spec))
    if workload.data is not None and not isinstance(workload.data, DataLoader):
        pinned = torch.accelerator.is_available() and spec.on_gpus  # a plan may have none
        workload = replace(workload, data=bare_loader(workload.data, pinned=pinned))
    if spec.loader_settings:
        workload = replace(workload, data=_loader(workload, spec))
    if spec.transform:
        workload = replace(workload, model=transformed(workload.model, spec.transform))
    if spec.mode == "infer":
        workload.model.eval()
    if any(map(torch.nn.parameter.is_lazy, workload.model.parameters())):
        with torch.no_grad(), evaluating(workload.model):
            forward_of(workload, spec)(workload.model, sample_batch(workload, spec.batch_size))
    return workload


def settle_training_mode(model: torch.nn.Module) -> list[str]:
    """Modes stay as built, so that a frozen batch norm stays frozen. Returns notes."""
    if model.training:
        return []
    if hasattr(model, "from_pretrained"):
        model.train()
        return [
            "the model was put in train() mode, since from_pretrained leaves it in eval(); to keep "
            "its modules' modes, set model.training = True"
        ]
    return ["the model trains in eval() mode, as it was built: dropout is off, and statistics stay"]


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode for a while, so that no statistics move and nothing is drawn."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def transformed(model: torch.nn.Module, node: dict[str, Any]) -> torch.nn.Module:
    """A function that patches the model in place may return nothing."""
    result = call_target("transform", node, model)
    if not isinstance(result, torch.nn.Module | None):
        raise OrchestratorError(
            f"transform._target_={node['_target_']} must return a model, "
            f"not {type(result).__name__}"
        )
    return model if result is None else result


def _loader(workload: Workload, spec: Spec) -> DataLoader[Any]:
    loader = workload.data
    if not isinstance(loader, DataLoader):
        raise InvalidTrial(
            f"loader.{next(iter(spec.loader_settings))} needs a Workload whose data is a dataset "
            "or a DataLoader"
        )
    return loader_with(loader, **loader_changes(loader, spec.loader))


def _dataset(spec: Spec) -> Any:
    data = call_target("data", spec.data)
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not (indexed or isinstance(data, DataLoader | IterableDataset)):
        raise OrchestratorError(
            f"data._target_={spec.data['_target_']} must return a dataset or a DataLoader, "
            f"not {type(data).__name__}"
        )
    return data


def forward_of(workload: Workload, spec: Spec) -> Callable[[Any, Any], Any]:
    forward = workload.infer or workload.loss if spec.mode == "infer" else workload.loss
    if forward is None:
        raise InvalidTrial("mode=train needs a `loss`, and this Workload has only `infer`")
    return forward
