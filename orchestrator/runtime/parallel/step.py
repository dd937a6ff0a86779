"""The step of a model that is laid out over ranks: eager, compiled by blocks, or harvested."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.capture.graphs.devices import graphs_for
from orchestrator.runtime.capture.modes.compile import compile_notes
from orchestrator.runtime.capture.modes.eager import EagerStep, needs_closure
from orchestrator.runtime.capture.step import mean
from orchestrator.runtime.capture.update.captured import CapturedUpdate
from orchestrator.runtime.capture.update.static import ADVICE, LossScale, gradient_factor
from orchestrator.runtime.model.assembly import build_recipe
from orchestrator.runtime.parallel.layout import Layout
from orchestrator.runtime.parallel.weights import Piece, Weights


class ShardedStep(EagerStep):
    def __init__(self, layout: Layout, weights: Weights) -> None:
        group = weights.data_parallel if weights.uses_ddp else None
        held = [piece.weight for piece in weights.pieces]
        recipe = build_recipe(layout.spec, layout.workload, held, group)
        recipe.loss = layout.loss
        if needs_closure(recipe.optimizer):
            name = type(recipe.optimizer).__name__
            raise InvalidTrial(f"{name} needs the whole model on each rank; use parallel=ddp alone")
        super().__init__(recipe)
        self._layout, self._pieces = layout, weights
        self.name = self._mode = layout.spec.capture["name"]
        self.steps_to_settle = {"eager": 1, "compile": 1, "harvest": 2}[self._mode]
        self._scale = LossScale(recipe.device) if recipe.precision.scales_loss else None
        self._needs_norm = self._scale is not None or recipe.clip_grad_norm is not None
        self._graphs = graphs_for(recipe.device, "harvest", compiled=False)
        self._update: CapturedUpdate | None = None
        if self._mode == "harvest":
            self._update = CapturedUpdate(recipe, self._graphs, self.grad_norm)
            self._scale = self._update.scale
        self._squares = torch.zeros((), device=recipe.device)

    @property
    def captures(self) -> int:
        return self._update.captures if self._update else inductor.graphs_compiled()

    @property
    def loss_scale(self) -> float:
        return float(self._scale.value) if self._scale else 1.0

    def zero_grad(self) -> None:
        for piece in self._pieces.pieces:
            piece.weight.grad = None
        self.recipe.model.zero_grad()

    def notes(self) -> list[str]:
        compiled = compile_notes() if self._mode == "compile" else []
        return self._layout.notes + self._graphs.notes + compiled

    def __call__(self, *batches: Any) -> Any:
        layout = self._layout
        result = super().__call__(*batches)
        if layout.attention:
            layout.attention.check_used()
        if layout.pipeline and self.recipe.optimizer is None and layout.workload.infer is None:
            last = layout.pipeline.stage.is_last
            losses = (result if len(batches) > 1 else [result]) if last else [self._squares]
            return layout.pipeline.from_last_stage(mean(losses).float().clone())
        return result

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss * self._scale.value if self._scale else loss

    def _infer(self, batch: Any) -> Any:
        pipeline = self._layout.pipeline
        return pipeline.infer(self.recipe, batch) if pipeline else super()._infer(batch)

    def _train(self, batches: Sequence[Any]) -> Tensor:
        if pipeline := self._layout.pipeline:
            self.zero_grad()
            loss = pipeline.train(
                self.recipe, batches, self._scaled, self._begin_micro_batch, self._begin
            )
        else:
            loss = self._gradients(batches)
        with torch.no_grad():
            self._begin("communication")
            pieces = self._pieces.finish_gradients()
            self._begin("optimizer")
            if self._update is None:
                self._eager_update(pieces)
            else:
                self._harvested_update(self._update, pieces)
            self._begin("communication")
            self._pieces.share()
        return loss

    def _eager_update(self, pieces: list[Piece]) -> None:
        if self._needs_norm:
            gradients: list[Any] = [piece.weight.grad for piece in pieces]
            # Each piece counts once in the global norm, however many ranks hold it.
            squares = [
                g.float().square().sum() / p.copies for g, p in zip(gradients, pieces, strict=True)
            ]
            self._squares.copy_(sum(squares, torch.zeros_like(self._squares)))
            dist.all_reduce(self._squares)
            limit = self.recipe.clip_grad_norm
            factor, overflowed = gradient_factor(self._squares, limit, self._scale, self.grad_norm)
            for gradient in gradients:
                gradient.mul_(factor)
            if self._scale is not None and overflowed is not None:
                self._scale.update(overflowed)
                if overflowed:
                    return
        self._optimizer.step()

    def _harvested_update(self, update: CapturedUpdate, pieces: list[Piece]) -> None:
        gradients: dict[Tensor, Any] = {piece.weight: piece.weight.grad for piece in pieces}
        self.recipe.model.zero_grad()
        self.recipe.copies = self.recipe.copies or {piece.weight: piece.copies for piece in pieces}
        update.begin_step(weights_may_have_changed=False)
        static = update.static or update.hold(gradients)
        if gradients.keys() != set(static.parameters):
            raise InvalidTrial(
                "capture=harvest needs the same parameters to get a gradient in every step. "
                + ADVICE
            )
        static.receive(gradients, add=False)
        update.finish_step()
