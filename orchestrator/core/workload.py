"""The protocol between a model and the rest of the package."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from orchestrator.core.errors import OrchestratorError

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader, Dataset


@dataclass
class Workload:
    """A model, its data and its loss.

    Attributes:
        model: Built on the CPU or on `meta`; it is moved to the trial's device.
        batch: `batch(size, rng)` returns one micro-batch, CPU tensors in any container.
        loss: `loss(model, batch)` returns the mean loss over the micro-batch.
        data: A dataset or `DataLoader`, in place of `batch`. Waiting for it is timed.
        infer: `infer(model, batch)` is what `mode=infer` runs in place of `loss`.
        blocks: The repeated submodules, for checkpointing and per-block compilation.
            By default, the members of its outermost `nn.Sequential`s and `nn.ModuleList`s.
        tokens_per_sample: Adds tokens a second to the results, if batches have no `input_ids`.
        stages: The submodules, in order of execution, that a pipeline divides among its stages.
            By default, the blocks.
        rules: What `parallel.rules` is when the user gives none. They are trusted to leave
            code between a layer split by outputs and one split by inputs working on slices.
        heads: The number of key and value heads, which the degrees have to divide.
        init: `init(module)` sets the own tensors of one module of a model built on `meta`,
            after its `reset_parameters`.
        metrics: `metrics(model)` returns numbers by name, after the timed steps.
        phases: `phases(model, batch)` prepares parts of inference that are timed apart. It
            returns, by name, a function like `infer` and the tokens of a sample that it handles.
        optimizer: `optimizer(model)` returns the optimizer, or what Lightning's
            `configure_optimizers` does. A config that names an optimizer replaces it.
        schedule: `schedule(optimizer)` returns a scheduler, which is stepped after each step.
        notes: What a reader of the results should know. They become notes of the trial's row.
    """

    model: torch.nn.Module
    batch: Callable[[int, torch.Generator], Any] | None = None
    loss: Callable[[Any, Any], torch.Tensor] | None = None
    data: Dataset[Any] | DataLoader[Any] | None = None
    infer: Callable[[Any, Any], Any] | None = None
    blocks: Sequence[torch.nn.Module] | None = None
    tokens_per_sample: int | None = None
    stages: Sequence[torch.nn.Module] | None = None
    rules: Sequence[Mapping[str, Any]] | None = None
    heads: int | None = None
    init: Callable[[torch.nn.Module], None] | None = None
    metrics: Callable[[Any], Mapping[str, float]] | None = None
    phases: Callable[[Any, Any], Mapping[str, tuple[Callable[[Any, Any], Any], int]]] | None = None
    optimizer: Callable[[Any], Any] | None = None
    schedule: Callable[[Any], Any] | None = None
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.notes, str) or not all(isinstance(note, str) for note in self.notes):
            raise OrchestratorError("a Workload's `notes` must be a list of strings")
        if (self.batch is None) == (self.data is None):
            raise OrchestratorError("a Workload needs exactly one of `batch` and `data`")
        if self.loss is None and self.infer is None:
            raise OrchestratorError("a Workload needs `loss`, or `infer` for mode=infer alone")


class Peers(Protocol):
    """The tensor-parallel ranks, for a model that divides its own work among them.

    Such a model has `split_over(peers)`, which returns the modules that then see only a part of
    the batch. Parameters that the model holds itself reach it as slices.
    """

    @property
    def size(self) -> int: ...

    @property
    def position(self) -> int: ...

    def own_rows(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of dimension 0."""

    def all_rows(self, own: torch.Tensor) -> torch.Tensor:
        """Every rank's part, joined along dimension 0."""

    def shared(self, whole: torch.Tensor) -> torch.Tensor:
        """Marks a tensor that each rank puts to a different use, so that its gradients add up."""
