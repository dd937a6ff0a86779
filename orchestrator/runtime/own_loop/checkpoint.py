"""A trainer's state in a form that does not depend on its layout.

"model" and "optimizer" have the form that torch's `get_state_dict` gives a plain model. A tensor
that is split is a DTensor over this rank's own memory, so that DCP can reshard it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from orchestrator.core.errors import ConfigError, OrchestratorError, suggest
from orchestrator.runtime.backend.torch_private import EXTRA_STATE, local
from orchestrator.runtime.capture.update.eager import needs_closure
from orchestrator.runtime.own_loop.stage_copies import StageCopies
from orchestrator.runtime.parallel.layout import Region
from orchestrator.runtime.trainer import Trainer

_PARTS = ("model", "optimizer", "schedule", "steps", "loss_scale")
# Settings of an optimizer that choose its kernels. They stay as the row has them.
_KERNEL_SETTINGS = ("fused", "foreach", "capturable")


class Checkpoint:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._layout = trainer, trainer.layout
        self._mesh = trainer.dims.for_checkpoints() if trainer.shards else None
        self._stages = StageCopies(trainer) if self._layout.pipeline else None
        self._begins_with_state = bool(trainer.optimizer and trainer.optimizer.state)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        precise = trainer.shards.precise_weights() if trainer.shards else trainer.recipe.masters
        if self._stages:
            self._stages.synchronize(precise)
        state: dict[str, Any] = {"model": {}, "steps": trainer.steps_taken}
        for key, value in trainer.model.state_dict(keep_vars=True).items():
            name = self._layout.original_name(key)
            if isinstance(value, Tensor):
                own = local(precise.get(value, value)).detach()
                value = self._shared(own, self._layout.region(name, value))
            state["model"][name] = value
        if trainer.optimizer is not None:
            state["optimizer"] = self._optimizer_state(trainer.optimizer)
            state["loss_scale"] = trainer.step.update.scale_state
        if trainer.schedule is not None:
            state["schedule"] = trainer.schedule.state_dict()
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for part in state.keys() - set(_PARTS):
            raise ConfigError(f"a step's state has no part '{part}'; {suggest(part, _PARTS)}")
        # All is checked first, so that a state that does not fit changes nothing.
        model = self._own_model_state(state["model"]) if "model" in state else None
        optimizer = None
        if trainer.optimizer is not None and "optimizer" in state:
            optimizer = self._own_optimizer_state(trainer.optimizer, state["optimizer"])
        if model is not None:
            self._load_model(model)
        if trainer.optimizer is not None and optimizer is not None:
            trainer.optimizer.load_state_dict(optimizer)
        if trainer.optimizer is not None and state.get("loss_scale"):
            trainer.step.update.load_scale_state(*state["loss_scale"])
        if trainer.schedule is not None and "schedule" in state:
            trainer.schedule.load_state_dict(state["schedule"])
        trainer.steps_taken = state.get("steps", trainer.steps_taken)

    def _shared(self, own: Tensor, region: Region) -> Tensor:
        if not region.is_split:
            return own
        placements = [
            Replicate() if region.tensor_dim is None else Shard(region.tensor_dim),
            Shard(0) if region.fsdp_ranks > 1 else Replicate(),
        ]
        stride = torch.empty(region.whole_shape, device="meta").stride()
        return DTensor.from_local(
            own, self._mesh, placements, shape=region.whole_shape, stride=stride
        )

    def _own_part(self, name: str, value: Tensor, region: Region) -> Tensor:
        if value.shape != region.whole_shape:
            raise ConfigError(
                f"{name} has the shape {tuple(value.shape)} in the state, and "
                f"{tuple(region.whole_shape)} in the model"
            )
        if isinstance(value, DTensor):
            if value.device_mesh is self._mesh:
                return value.to_local()
            value = value.full_tensor()
        return value[region.slices] if region.is_split else value

    def _own_model_state(self, given: dict[str, Any]) -> dict[str, Any]:
        own, names = {}, set()
        for key, tensor in self._trainer.model.state_dict(keep_vars=True).items():
            names.add(name := self._layout.original_name(key))
            if name not in given:
                raise ConfigError(f"the state's model lacks '{name}'; {suggest(name, given)}")
            own[key] = given[name]
            if isinstance(tensor, Tensor) and not key.endswith(EXTRA_STATE):
                own[key] = self._own_part(name, given[name], self._layout.region(name, tensor))
        for name in (
            () if self._layout.pipeline else given.keys() - names - self._layout.unshared_names
        ):
            raise ConfigError(f"the state has '{name}', which the model lacks")
        return own

    def _load_model(self, own: dict[str, Any]) -> None:
        model, recipe = self._trainer.model, self._trainer.recipe
        if not self._trainer.shards:
            model.load_state_dict(own)
        # In place: FSDP's own loading may move a shard, and the optimizer holds its memory.
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key.endswith(EXTRA_STATE):
                module = model.get_submodule(key.rpartition(".")[0])
                module.set_extra_state(own[key])
                continue
            if self._trainer.shards:
                local(tensor).detach().copy_(own[key])
            if tensor in recipe.all_masters:
                recipe.all_masters[tensor].copy_(own[key])
        if self._stages:
            self._stages.forget_changes()

    def _weights(self, optimizer: Optimizer) -> dict[Tensor, tuple[str, Region]]:
        """The name and the region of each that the optimizer holds."""
        if needs_closure(optimizer):
            raise OrchestratorError(
                f"{type(optimizer).__name__} keeps no state by parameter, so it has no such "
                "checkpoint; save step.model.state_dict() and step.optimizer.state_dict()"
            )
        if shards := self._trainer.shards:
            found = {piece.weight: (piece.name, piece.region) for piece in shards.pieces}
        else:
            masters = self._trainer.recipe.masters
            found = {
                masters.get(parameter, parameter): (name, self._layout.region(name, parameter))
                for name, parameter in self._trainer.model.named_parameters()
            }
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        if not found.keys() >= set(held):
            raise OrchestratorError("the optimizer has a weight that is not one of the model's")
        return {weight: found[weight] for weight in held}

    def _optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        weights, by_name = self._weights(optimizer), {}
        for weight, (name, region) in weights.items():
            if self._stages and name in self._stages.trained_elsewhere:
                continue
            by_name[name] = state = dict(optimizer.state.get(weight) or self._blank_state(weight))
            for key, value in state.items():
                if not (region.is_split and isinstance(value, Tensor) and value.dim()):
                    continue
                if value.shape != weight.shape:
                    raise OrchestratorError(
                        f"{type(optimizer).__name__}'s {key} describes a whole shard of {name}, "
                        "so it cannot be saved for other layouts"
                    )
                state[key] = self._shared(value, region)
        groups = [
            group | {"params": [weights[weight][0] for weight in group["params"]]}
            for group in optimizer.param_groups
        ]
        if self._trainer.shards:  # every rank has to tell the same
            groups[0]["params"] = list(self._layout.trained_names)
        return {"state": by_name, "param_groups": groups}

    def _blank_state(self, weight: Tensor) -> dict[str, Any]:
        """DCP loads only into tensors that exist, and an optimizer makes them in its first step."""
        twin = torch.zeros_like(weight).requires_grad_()
        optimizer = self._trainer.optimization.like_that_of(weight, twin)
        gradient = torch.zeros_like(twin)
        twin.grad = gradient.to_sparse(1) if type(optimizer) is torch.optim.SparseAdam else gradient
        optimizer.step()
        state = optimizer.state[twin]
        return state | {"step": 0 * state["step"]} if "step" in state else state

    def _own_optimizer_state(self, optimizer: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        """In the form that the optimizer's own `load_state_dict` takes."""
        own = optimizer.state_dict()
        if len(given["param_groups"]) != len(own["param_groups"]):
            raise ConfigError(
                f"the state has {len(given['param_groups'])} parameter groups, and the optimizer "
                f"has {len(own['param_groups'])}"
            )
        for group, saved in zip(own["param_groups"], given["param_groups"], strict=True):
            group.update({k: v for k, v in saved.items() if k not in ("params", *_KERNEL_SETTINGS)})
        own["state"] = {}
        for index, (name, region) in enumerate(self._weights(optimizer).values()):
            state = dict(given["state"].get(name, {}))
            for key, value in state.items():
                if isinstance(value, Tensor):
                    is_split = value.dim() and (region.is_split or isinstance(value, DTensor))
                    part = self._own_part(f"{name}'s {key}", value, region) if is_split else value
                    state[key] = part.clone()
            if self._begins_with_state or not _is_blank(state):
                own["state"][index] = state
        return own


def _is_blank(state: dict[str, Any]) -> bool:
    if "step" in state:
        return bool(state["step"] == 0)
    return not any(not isinstance(value, Tensor) or value.any() for value in state.values())
