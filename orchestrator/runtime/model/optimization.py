"""The optimizer and its schedule: the workload's own, unless the config names one."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.model.targets import call_target


class Optimization:
    def __init__(
        self, spec: Spec, workload: Workload, stand_ins: Mapping[Tensor, Tensor] | None
    ) -> None:
        """`stand_ins` are this rank's parts of the parameters, if the model is laid out."""
        self._spec, self._workload = spec, workload
        self.optimizer: Optimizer | None = None
        self.notes: list[str] = []
        self._scheduler: Any = None
        self._steps_schedule = True
        has = [part for part in ("optimizer", "schedule") if getattr(workload, part)]
        self._is_own = {part: part not in spec.overrules for part in has}
        self.environment = {"workload_has": has} if has else {}
        if spec.mode == "infer":
            return
        self.notes += [
            f"the config's {part} replaces the Workload's own"
            for part in has
            if part in spec.overrules
        ]
        model = workload.model
        weights = [*stand_ins.values()] if stand_ins is not None else [*model.parameters()]
        if not (trained := [weight for weight in weights if weight.requires_grad]):
            raise InvalidTrial(
                "mode=train needs a parameter that requires a gradient; use mode=infer"
            )
        if self._is_own.get("optimizer"):
            self.optimizer = self._own_optimizer(stand_ins)
        else:
            self.optimizer = call_target("optimizer", _given(spec.optimizer), trained)

    def schedule(self) -> Any:
        """Call it once."""
        spec, own = self._spec, self._workload.schedule
        if self.optimizer is None:
            return None
        if own and self._is_own["schedule"]:
            return own(self.optimizer)
        if spec.schedule.get("_target_") is None:
            return None if "schedule" in spec.overrules else self._scheduler
        self._steps_schedule = True
        return _scheduler_of(spec.schedule, self.optimizer)

    def step_schedule(self, schedule: Any) -> None:
        # One waits for a validation metric. Another has an end, and a trial takes further steps.
        is_over = getattr(schedule, "last_epoch", 0) >= getattr(schedule, "total_steps", math.inf)
        if self._steps_schedule and not (is_over or isinstance(schedule, ReduceLROnPlateau)):
            schedule.step()

    def like_that_of(self, weight: Tensor, twin: Tensor) -> Optimizer:
        """A new optimizer that treats `twin` as this one does `weight`."""
        if not self._is_own.get("optimizer") or self.optimizer is None:
            return call_target("optimizer", _given(self._spec.optimizer), [twin])
        group = next(g for g in self.optimizer.param_groups if weight in set(g["params"]))
        settings = {key: value for key, value in group.items() if key != "param_names"}
        return type(self.optimizer)([settings | {"params": [twin]}])  # type: ignore[call-arg]

    def _own_optimizer(self, stand_ins: Mapping[Tensor, Tensor] | None) -> Optimizer:
        spec, model, make = self._spec, self._workload.model, self._workload.optimizer
        if spec.optimizer.get("fused"):
            raise InvalidTrial("optimizer.fused has no effect on the Workload's own optimizer")
        assert make is not None
        optimizer, own = self._unpacked(make(model)), set[Tensor](model.parameters())
        for group in optimizer.param_groups:
            if spec.world_size > 1 and not own.issuperset(group["params"]):
                raise InvalidTrial(
                    "the Workload's optimizer has weights outside its model, whose gradients the "
                    "ranks would not average; make them part of the model"
                )
            if stand_ins is not None:
                group["params"] = [stand_ins[w] for w in group["params"] if w in stand_ins]
                group.pop("param_names", None)
        return optimizer

    def _unpacked(self, made: Any) -> Optimizer:
        """From any form that Lightning's `configure_optimizers` has. Keeps its scheduler."""
        scheduler, interval = None, "epoch"
        if isinstance(made, list | tuple) and len(made) == 2 and not _is_optimizer(made[1]):
            made, scheduler = made
            interval = "epoch" if isinstance(made, list | tuple) else "step"
        made, scheduler = _only(made, "optimizers"), _only(scheduler, "schedulers")
        if isinstance(made, Mapping):
            made, scheduler = made.get("optimizer"), made.get("lr_scheduler")
        if isinstance(scheduler, Mapping):
            scheduler, interval = scheduler["scheduler"], scheduler.get("interval", interval)
        if not isinstance(made, Optimizer):
            raise OrchestratorError(
                f"Workload.optimizer must return an optimizer, not {type(made).__name__}"
            )
        self._scheduler = scheduler
        if scheduler is not None and interval != "step" and not self._workload.schedule:
            self._steps_schedule = False
            self.notes.append("its scheduler goes by epochs, so it was not stepped")
        return made


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Optimizer) or (isinstance(value, Mapping) and "optimizer" in value)


def _only(value: Any, what: str) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if len(value) > 1:
        raise InvalidTrial(
            f"Workload.optimizer returns {len(value)} {what}, and a Workload has one; "
            "workload=script takes several"
        )
    return value[0] if value else None


def _scheduler_of(node: dict[str, Any], optimizer: Optimizer) -> Any:
    """One that is made of others, as SequentialLR is, gets them built on the same optimizer."""
    node = _given(node)
    if parts := node.get("schedulers"):
        node |= {"schedulers": [_scheduler_of(part, optimizer) for part in parts]}
        return call_target("schedule", node | {"optimizer": optimizer})
    return call_target("schedule", node, optimizer)


def _given(node: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in node.items() if value is not None}
