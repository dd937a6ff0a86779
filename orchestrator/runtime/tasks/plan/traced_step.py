"""One step's `Trace`, from the operators that a workload ran."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from orchestrator.core.spec import Spec
from orchestrator.core.trace import Call, Trace, Unit, Update, Weight
from orchestrator.runtime.backend.torch_private import local, operands, running_backward_node
from orchestrator.runtime.instruments.step_flops import uncounted_note
from orchestrator.runtime.tasks.plan.lives import Levels, lives_of
from orchestrator.runtime.tasks.plan.summary import units_of, work_of
from orchestrator.runtime.tasks.plan.tracer import Tracer


class TracedStep:
    def __init__(self, parameters: Sequence[Tensor], axes: dict[str, str]) -> None:
        self.tracer, self._parameters = Tracer(axes), parameters
        for number, parameter in enumerate(parameters):
            self.tracer.buffer(local(parameter)).weight = number
        # Of each call: its block, and whether a pipeline may cut before it.
        self._calls: list[tuple[int | None, bool]] = [(None, False)]
        self._depth = 0
        self._entered: set[nn.Module] = set()
        self._trained: set[Tensor] = set()

    def enter(self, block: int | None, may_cut: bool, module: nn.Module, args: Any) -> None:
        if not self._depth and running_backward_node() is None:
            self._begin(block, may_cut and module not in self._entered)
            self._entered.add(module)
        self._depth += block is not None and running_backward_node() is None

    def leave(self, *_: Any) -> None:
        if running_backward_node() is None:
            self._depth -= 1
            if not self._depth:
                self._begin(None, False)

    def end(self) -> None:
        """While the gradients are there."""
        for parameter in self._parameters:
            if parameter.grad is not None:
                self._trained.add(parameter)
                self.tracer.buffer(local(parameter.grad)).is_gradient = True

    def trace(
        self,
        *,
        blocks: Sequence[nn.Module],
        held: Mapping[Tensor, Tensor],
        optimizers: Sequence[Optimizer],
        partial: Collection[Tensor],
        guessed_at: str | None,
    ) -> Trace:
        """`held` gives what the optimizer has in place of each parameter."""
        ops, count = self.tracer.ops, self.tracer.count
        read: list[set[int]] = [set() for _ in self._calls]
        for op in ops:
            read[op.call].update(b.weight for b in op.reads if b.weight is not None)
        first_block = next((n for n, call in enumerate(self._calls) if call[0] is not None), 0)
        busy = {op.call for op in ops}
        units: dict[str, tuple[int, Unit]] = {}
        calls = []
        for n, unit in enumerate(units_of(ops, len(self._calls), first_block)):
            if n in busy or self._calls[n] != (None, False):
                number, _ = units.setdefault(json.dumps(unit), (len(units), unit))
                calls.append(Call(number, *self._calls[n], sorted(read[n])))
        owners: dict[Tensor, int] = {
            p: number for number, block in enumerate(blocks) for p in block.parameters()
        }
        states = {w: state for each in optimizers for w, state in each.state.items()}
        weights = [
            weight_of(p, held.get(p, p), states, is_trained=p in self._trained)._replace(
                block=owners.get(p), is_partial=p in partial
            )
            for p in self._parameters
        ]
        return Trace(
            units=[unit for _, unit in units.values()],
            calls=calls,
            weights=weights,
            blocks=len(blocks),
            has_experts=False,
            buffer_bytes=0,
            batch_bytes=0,
            samples=0,
            tokens=None,
            update=None,
            flops={kind: getattr(count, kind) for kind in ("model", "executed", "elementwise")},
            derivatives=self.tracer.derivatives,
            obstacle=None,
            own_precision=None,
            notes=_assumptions(self.tracer, guessed_at),
        )

    def _begin(self, block: int | None, may_cut: bool) -> None:
        self._calls.append((block, may_cut))
        self.tracer.begin_call()


def weight_of(
    parameter: Tensor, held: Tensor, states: Mapping[Tensor, Any], *, is_trained: bool
) -> Weight:
    return Weight(
        elements=local(parameter).numel(),
        rows=len(local(parameter)) if parameter.dim() else 1,
        size=parameter.element_size(),
        built_size=held.element_size(),
        is_trained=is_trained,
        state=sum(tensor.nbytes for tensor in operands([], states.get(held, {}))),
        block=None,
        is_partial=False,
    )


def _assumptions(tracer: Tracer, guessed_at: str | None) -> list[str]:
    notes = uncounted_note(tracer.count.uncounted)
    if guessed_at:
        notes.append(
            f"{guessed_at} goes by values that a plan does not have; random ones stood in, so any "
            "routing is taken to be even"
        )
    return notes


def group_as_on_a_gpu(optimizers: Sequence[Optimizer]) -> None:
    """Torch's default there takes many weights at once, with larger temporaries."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True


def trace_update(optimizers: Sequence[Optimizer], spec: Spec) -> Update:
    """Of weights that have their gradients. The optimizers have their state afterwards."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if spec.on_gpus:
        group_as_on_a_gpu(optimizers)
    for optimizer in optimizers:
        if not optimizer.state:
            optimizer.step()
    tracer = Tracer({})
    with tracer.watching():
        if spec.clip_grad_norm is not None:
            weights = [weight for group in groups for weight in group["params"]]
            foreach = spec.on_gpus or None
            torch.nn.utils.clip_grad_norm_(weights, spec.clip_grad_norm, foreach=foreach)
        for optimizer in optimizers:
            optimizer.step()
    ops = tracer.ops
    return Update(
        work=work_of(ops),
        temporary_bytes=Levels(lives_of(ops), len(ops)).peak(range(len(ops))),
        is_grouped=tracer.is_grouped,
    )
