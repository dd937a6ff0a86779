"""kernels.loss_chunk: a cross-entropy that holds the logits of only so many tokens at a time.

Inside the loss, the output layer returns a promise of its logits. Reshaping and slicing the tokens
of that is done to the layer's input, and `F.cross_entropy` computes it in checkpointed chunks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orchestrator.core.errors import InvalidTrial

_KEY = "kernels.loss_chunk"


def output_layer(model: nn.Module) -> nn.Linear:
    own = getattr(model, "get_output_embeddings", lambda: None)()
    layers = [own] if own is not None else [m for m in model.modules() if isinstance(m, nn.Linear)]
    if not layers or type(layers[-1]) is not nn.Linear:
        raise InvalidTrial(f"{_KEY} needs a model whose logits come from a plain nn.Linear")
    return layers[-1]


class ChunkedLoss:
    """Stands for the workload's loss."""

    def __init__(self, loss: Callable[[Any, Any], Any], layer: nn.Linear, tokens: int) -> None:
        self._loss, self._layer, self.tokens = loss, layer, tokens
        self._is_running = self.was_used = False
        layer.forward = self._promise  # type: ignore[method-assign]

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        self._is_running, self.was_used = True, False
        try:
            result = self._loss(model, batch)
        finally:
            self._is_running = False
        if not self.was_used:
            raise InvalidTrial(f"{_KEY} has no effect: the logits never reach F.cross_entropy")
        return result

    @torch.compiler.disable
    def _promise(self, hidden: Tensor) -> Any:
        layer = self._layer
        if not self._is_running:
            return F.linear(hidden, layer.weight, layer.bias)
        return Logits(hidden, layer.weight, layer.bias, self)


@dataclass(eq=False)
class Logits:
    """A dataclass, so that DDP and FSDP find the tensors in a model's output."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    owner: ChunkedLoss
    # What has been done to each logit by itself, such as a scaling.
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    # Whether the classes have been moved to dimension 1.
    classes_first: bool = False

    @property
    def shape(self) -> torch.Size:
        tokens, classes = self.hidden.shape[:-1], len(self.weight)
        return torch.Size(
            [tokens[0], classes, *tokens[1:]] if self.classes_first else [*tokens, classes]
        )

    @property
    def ndim(self) -> int:
        return self.hidden.dim()

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Logits":
        return self

    def float(self) -> "Logits":
        return self._then(Tensor.float)

    def to(self, *args: Any, **kwargs: Any) -> "Logits":
        return self._then(lambda logits: logits.to(*args, **kwargs))

    def tanh(self) -> "Logits":
        return self._then(Tensor.tanh)

    def __mul__(self, factor: Any) -> "Logits":
        return self._then(partial(torch.mul, other=self._number(factor)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Logits":
        return self._then(partial(torch.div, other=self._number(divisor)))

    def reshape(self, *shape: Any) -> "Logits":
        sizes = torch.empty(self.shape, device="meta").reshape(*shape).shape
        if sizes[-1] != len(self.weight) or self.classes_first:
            _refuse("are reshaped across their classes")
        return replace(self, hidden=self.hidden.reshape(*sizes[:-1], self.hidden.shape[-1]))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Logits":
        return self.reshape(
            torch.empty(self.shape, device="meta").flatten(start_dim, end_dim).shape
        )

    def transpose(self, first: int, second: int) -> "Logits":
        if self.ndim != 3 or {first % 3, second % 3} != {1, 2}:
            _refuse("are transposed")
        return replace(self, classes_first=not self.classes_first)

    def permute(self, *order: Any) -> "Logits":
        if tuple(order[0] if len(order) == 1 else order) != (0, 2, 1):
            _refuse("are permuted")
        return self.transpose(1, 2)

    def __getitem__(self, index: Any) -> "Logits":
        parts = index if isinstance(index, tuple) else (index,)
        masks = (p for p in parts if isinstance(p, Tensor) and p.dtype == torch.bool)
        covered = len(parts) + sum(mask.dim() - 1 for mask in masks)
        reaches_classes = covered >= self.ndim or any(part is Ellipsis for part in parts)
        keeps_all = isinstance(parts[-1], slice) and parts[-1] == slice(None)
        if self.classes_first or (reaches_classes and not (keeps_all or parts[-1] is Ellipsis)):
            _refuse("are indexed by class")
        return replace(self, hidden=self.hidden[index])

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(f"are asked for `{name}`")

    def _unsupported(self, *other: Any) -> NoReturn:
        _refuse("are added to or compared")

    __add__ = __radd__ = __sub__ = __rsub__ = __iadd__ = __neg__ = __gt__ = __lt__ = _unsupported

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", str(func))
        if not (args and isinstance(args[0], cls) and name in ("cross_entropy", "tanh", "flatten")):
            _refuse(f"are passed to `{name}`")
        return getattr(args[0], name)(*args[1:], **kwargs or {})

    @torch.compiler.disable
    def cross_entropy(self, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
        if target.is_floating_point() or (self.ndim > 2 and not self.classes_first):
            _refuse("are scored against probabilities, or along another dimension than the last")
        self.owner.was_used, size = True, self.owner.tokens
        chunks = zip(
            self.hidden.flatten(0, -2).split(size), target.flatten().split(size), strict=True
        )
        run = partial(checkpoint, self._chunk, use_reentrant=False, preserve_rng_state=False)
        each = torch.cat([run(*chunk, self.weight, self.bias, options) for chunk in chunks])
        if reduction != "mean":
            return each.view(target.shape) if reduction == "none" else each.sum()
        counted = target != options.get("ignore_index", -100)
        if (weights := options.get("weight")) is not None:
            counted = counted * weights[target * counted]
        return each.sum() / counted.sum()

    def _chunk(
        self, hidden: Tensor, target: Tensor, weight: Tensor, bias: Any, options: dict[str, Any]
    ) -> Tensor:
        logits = F.linear(hidden, weight, bias)
        for step in self.steps:
            logits = step(logits)
        return F.cross_entropy(logits, target, reduction="none", **options)

    def _then(self, step: Callable[[Tensor], Tensor]) -> "Logits":
        return replace(self, steps=(*self.steps, step))

    def _number(self, value: Any) -> Any:
        if isinstance(value, Logits) or math.prod(getattr(value, "shape", ())) != 1:
            _refuse("are scaled by a tensor")
        return value


def _refuse(what: str) -> NoReturn:
    raise InvalidTrial(f"{_KEY} needs logits that only reach F.cross_entropy, and these {what}")
