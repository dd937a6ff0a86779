"""Building what a spec describes: the workload, its optimizer and its schedule."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.core.errors import InvalidTrial, OrchestratorError, suggest
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.model.feed import sample_batch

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


def call_target(group: str, node: dict[str, Any]) -> Any:
    return resolve_target(group, node)(
        **{key: value for key, value in node.items() if key != "_target_"}
    )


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


def build_optimizer(spec: Spec, weights: Iterable[torch.Tensor]) -> torch.optim.Optimizer | None:
    if spec.mode == "infer":
        return None
    trained = [weight for weight in weights if weight.requires_grad]
    if not trained:
        raise InvalidTrial("mode=train needs a parameter that requires a gradient; use mode=infer")
    return resolve_target("optimizer", spec.optimizer)(trained, **_arguments(spec.optimizer))


def build_schedule(spec: Spec, optimizer: torch.optim.Optimizer | None) -> Any:
    if optimizer is None or spec.schedule.get("_target_") is None:
        return None
    return resolve_target("schedule", spec.schedule)(optimizer, **_arguments(spec.schedule))


def _arguments(node: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key != "_target_" and value is not None}


def resolve_target(group: str, node: dict[str, Any]) -> Any:
    """Not `pkgutil.resolve_name`: it takes a submodule in place of a function of the same name."""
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
