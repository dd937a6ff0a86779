"""What a step computes, whichever way it is captured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.options import FP32, Precision
from orchestrator.core.spec import CaptureOptions, ParallelOptions
from orchestrator.runtime.backend.torch_private import NORMS
from orchestrator.runtime.model.precision import dtype_of


class PipelineSchedule(Protocol):
    """Takes a step's micro-batches through this rank's stage."""

    def train(
        self,
        recipe: "Recipe",
        batches: Sequence[Any],
        scaled: Callable[[Tensor], Tensor],
        before_micro_batch: Callable[[int], None],
        begin: Callable[[str], None],
    ) -> Tensor: ...

    def infer(self, recipe: "Recipe", batch: Any) -> Any: ...


class Shards(Protocol):
    """What a step needs to know of a model that is laid out over ranks."""

    # The optimizer's weights, which have to stay where they are, and how many ranks update each.
    copies: dict[Tensor, int]
    # The fp32 copies that the optimizer holds in place of low-precision parameters.
    masters: dict[Tensor, Tensor]
    data_parallel: dist.ProcessGroup | None

    @property
    def parameters(self) -> list[Tensor]:
        """The model's own that are trained, on any rank."""

    @property
    def averaged_over(self) -> dist.ProcessGroup | None:
        """The ranks that hold all of those alike."""

    @property
    def pipeline(self) -> PipelineSchedule | None: ...

    def reduce_gradients(self, *, averaged: bool = False) -> None:
        """The sums that backward left undone."""

    def gradients(self) -> dict[Tensor, Tensor]:
        """Of the optimizer's weights, from those of the model."""

    def broadcast_weights(self) -> None:
        """After the update, where other ranks need its results."""


@dataclass
class Recipe:
    """Without an optimizer the step is inference, and `loss` may return any pytree."""

    model: nn.Module
    loss: Callable[[Any, Any], Any]
    optimizer: torch.optim.Optimizer | None
    precision: Precision = FP32
    clip_grad_norm: float | None = None
    master_weights: bool = False
    # The data-parallel replicas, if there are several.
    group: dist.ProcessGroup | None = None
    capture: CaptureOptions = field(default_factory=CaptureOptions)
    parallel: ParallelOptions = field(default_factory=ParallelOptions)
    shards: Shards | None = None
    # Then a mode that compiles leaves the loss as it is.
    has_compiled_modules: bool = False

    def __post_init__(self) -> None:
        anchor = next(self.model.parameters(), next(self.model.buffers(), None))
        default = torch.device("cpu")
        self.device = default if anchor is None else anchor.device
        self._dtype, context = dtype_of(self.precision), self.precision.context
        self._context = None if context is None else resolve_name(context)
        # Each low-precision parameter's fp32 copy, which takes its place in the optimizer.
        self.masters: dict[Tensor, Tensor] = {}
        self.copies = self.shards.copies if self.shards else {}
        if self.master_weights:
            self._lower_the_model()

    @property
    def replicas(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def all_masters(self) -> dict[Tensor, Tensor]:
        return self.shards.masters if self.shards else self.masters

    def forward(
        self,
        model: nn.Module,
        batch: Any,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        cache_casts: bool = True,
    ) -> Any:
        """`model` and `loss` may be wrapped forms of the recipe's own."""
        loss = loss or self.loss
        if self._context is None:
            result = loss(model, batch)
        else:
            with self._context(self.device, self._dtype, cache_casts):
                result = loss(model, batch)
        if self.optimizer is None:
            return result
        if not isinstance(result, Tensor) or result.numel() != 1:
            got = (
                f"shape {tuple(result.shape)}"
                if isinstance(result, Tensor)
                else type(result).__name__
            )
            raise OrchestratorError(f"`loss` must return one number as a tensor, not {got}")
        return result.reshape(()) if result.dim() else result

    def trained(self) -> list[Tensor]:
        """The model's own tensors that the optimizer updates, directly or through a master."""
        return [parameter for parameter in self.held() if parameter.requires_grad]

    def held(self) -> list[Tensor]:
        """Those, and the frozen ones that are in the optimizer."""
        self.add_masters()
        originals = {master: parameter for parameter, master in self.masters.items()}
        groups = self.optimizer.param_groups if self.optimizer else []
        return [originals.get(weight, weight) for group in groups for weight in group["params"]]

    def check_sized(self, mode: str) -> None:
        for name, parameter in self.model.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise InvalidTrial(
                    f"capture={mode} needs the size of {name}, which is lazy; call the model once "
                    "on a batch when you build it"
                )

    @torch.no_grad()
    def publish_masters(self) -> None:
        for parameter, master in self.masters.items():
            parameter.copy_(master)

    def _lower_the_model(self) -> None:
        for parameter in lowerable(self.model):
            if self.optimizer and parameter.requires_grad:
                self.masters[parameter] = _master_of(parameter)
            parameter.data = parameter.data.to(self._dtype)
        self.add_masters()

    def add_masters(self) -> None:
        """Also for a parameter that is thawed, or joins the optimizer, in mid-training."""
        for group in self.optimizer.param_groups if self.optimizer and self.master_weights else []:
            for index, weight in enumerate(group["params"]):
                if weight.dtype == self._dtype and weight.requires_grad:
                    if weight not in self.masters:
                        self.masters[weight] = _master_of(weight)
                    group["params"][index] = self.masters[weight]


def lowerable(model: nn.Module) -> list[Tensor]:
    """Normalisation kernels want their affine weights in the type of their statistics."""
    kept = {p for m in model.modules() if isinstance(m, NORMS) for p in m.parameters()}
    return [p for p in model.parameters() if p.is_floating_point() and p not in kept]


def _master_of(parameter: Tensor) -> Tensor:
    return parameter.detach().to(torch.float32, copy=True).requires_grad_()
