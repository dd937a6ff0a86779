"""Notes on a loss that is trained otherwise than its author may expect."""

import gc
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator.core import units
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.torch_private import local
from orchestrator.runtime.capture.recording.hazards import Location, current_location
from orchestrator.runtime.flops.counter import uncaptured
from orchestrator.runtime.trainer import Trainer

_MOST_STEPS = 4
_DIVISIONS = ("div", "__truediv__", "true_divide")
_UNEVEN_MEAN = (
    "the loss is a mean over a count that differs between micro-batches, such as their tokens. "
    "Each micro-batch weighs the same, so dividing the global batch otherwise trains otherwise"
)


def untrained_parameters(trainer: Trainer) -> list[str]:
    """Those outside the model, such as a criterion's, are known by the gradient left on them."""
    if trainer.optimizer is None:
        return []
    own = {*trainer.model.parameters(), *trainer.recipe.held()}
    every = (item for item in gc.get_objects() if type(item) is nn.Parameter)
    if not (count := sum(p.grad is not None and p not in own for p in every)):
        return []
    return [
        f"the loss depends on {units.several(count, 'parameter')} outside the model, which no "
        "optimizer trains; to train a criterion, make it a submodule of the model"
    ]


def uneven_means(trainer: Trainer, timed: range, *, shapes_vary: bool) -> list[str]:
    spec = trainer.spec
    if trainer.optimizer is None or spec.accumulation * spec.replicas == 1:
        return []
    with trainer.rewound(timed.start):
        return [_UNEVEN_MEAN] if _counts_differ(trainer, shapes_vary) else []


def _counts_differ(trainer: Trainer, shapes_vary: bool) -> bool:
    for _ in range(_MOST_STEPS):
        with uncaptured(), _Counts() as counts:
            trainer.advance()
        seen = counts.by_micro_batch(trainer.spec.accumulation), counts.may_vary or shapes_vary
        by_rank = distributed.gathered(seen)
        pairs = set().union(*(found for found, _ in by_rank))
        if len(pairs) > len({place for place, _ in pairs}):
            return True
        if not any(may_vary for _, may_vary in by_rank):
            break
    return False


class _Counts(TorchFunctionMode):
    """What a step's means divide by, where the data decides it."""

    def __init__(self) -> None:
        super().__init__()
        # By the line that divides.
        self._by_place: dict[Location, list[float]] = {}
        self.may_vary = False

    def by_micro_batch(self, micro_batches: int) -> set[tuple[Location, tuple[float, ...]]]:
        """A line may divide several times in one, as for each of several heads."""
        return {
            (place, tuple(counts[start : start + each]))
            for place, counts in self._by_place.items()
            for each in [max(1, len(counts) // micro_batches)]
            for start in range(0, len(counts), each)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (count := self._count(name, args, kwargs)) is not None:
            self._by_place.setdefault(current_location(), []).append(count)
        return func(*args, **kwargs)

    def _count(self, name: str, args: Any, kwargs: dict[str, Any]) -> float | None:
        if name in ("nll_loss", "cross_entropy"):
            if kwargs.get("reduction") != "mean" or (target := local(args[1])).is_floating_point():
                return None
            counted = int((target != kwargs["ignore_index"]).sum())
            self.may_vary |= counted < target.numel()
            return counted
        scalars = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() == 0]
        if name in _DIVISIONS and len(scalars) == 2 and scalars[0].requires_grad:
            self.may_vary = True
            return None if scalars[1].requires_grad else float(scalars[1])
        return None
