"""Traces one step of a script that runs on hollow tensors.

A script may take several passes in a step, in any order. So its trace is one unit with all of
them, and the settings that a workload's plan works out afterwards are applied as it runs.
"""

import gc
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.reports import PlanReport
from orchestrator.core.script import TrainingScript
from orchestrator.core.spec import Spec
from orchestrator.core.trace import PLAIN, Call, Footprint, Passes, Requests, Trace, Unit, Update
from orchestrator.runtime.backend.device import Stepping
from orchestrator.runtime.backend.torch_private import operands, running_backward_node
from orchestrator.runtime.instruments.step_flops import uncounted_note
from orchestrator.runtime.script.settings import PLAIN_STEPS, Settings
from orchestrator.runtime.tasks.plan.fusion import fuse
from orchestrator.runtime.tasks.plan.lives import Levels, Lives, events_of, lives_of
from orchestrator.runtime.tasks.plan.summary import work_of
from orchestrator.runtime.tasks.plan.traced_step import group_as_on_a_gpu, weight_of
from orchestrator.runtime.tasks.plan.tracer import Op, Tracer
from orchestrator.runtime.tasks.script import census
from orchestrator.runtime.tasks.script.timeline import Timeline, Training

_PLAIN = (Tensor, torch.nn.Parameter)
_KINDS = ("model", "executed", "elementwise")
# What an operator belongs to. Evaluation and logging are the rest.
_PASSES, _UPDATE, _REST = range(3)
_ALONE = (
    "the script was traced alone, for one step; each rank is taken to do the same, and to average "
    "its gradients as DDP does. Where it reads a tensor's values, random ones stood in"
)
_ON_A_CPU = (
    "the script was traced on a CPU, and ran in {}; if it chooses otherwise where it finds a GPU, "
    "say so with precision=..."
)


class _Tracer(Tracer):
    def follow_backward(self) -> None:
        self.is_backward = running_backward_node() is not None


class ScriptTrace:
    # A setting that has no effect is refused by then.
    steps_needed = PLAIN_STEPS + 1

    def __init__(self, spec: Spec, settings: Settings, timeline: Timeline) -> None:
        self._spec, self._settings, self._timeline = spec, settings, timeline
        self._tracer = _Tracer({})

    def steps(self) -> Stepping[None]:
        """It begins after the script's first step."""
        timeline, tracer = self._timeline, self._tracer
        while self._settings.steps < PLAIN_STEPS:
            yield
        if self._spec.on_gpus:
            group_as_on_a_gpu(list(timeline.optimizers))
        for number, parameter in enumerate(self._parameters):
            tracer.buffer(parameter).weight = number
        # They count until the script lets them go.
        tracer.hold([p.grad for p in self._parameters if p.grad is not None])
        metering = timeline.metering(
            lambda: [len(tracer.ops), *(getattr(tracer.count, kind) for kind in _KINDS)]
        )
        with metering, tracer.watching():
            yield

    def report(self) -> PlanReport:
        timeline, tracer, step = self._timeline, self._tracer, self._timeline.steps[-2]
        if not any(event.trains for event in step):
            raise OrchestratorError("no nn.Module of the script is called and differentiated")
        training = Training(timeline.steps[1:-1])
        spans = [(_PASSES, *span) for span in training.spans(step)]
        spans += [(_UPDATE, event.start, event.end) for event in step if event.kind == "update"]
        flops = self._label(spans)
        updating = [op for op in tracer.ops if op.call == _UPDATE]
        states = {w: state for each in timeline.optimizers for w, state in each.state.items()}
        trained = {w for o in timeline.optimizers for g in o.param_groups for w in g["params"]}
        weights = [
            weight_of(p, p, states, is_trained=p.requires_grad and p in trained)
            for p in self._parameters
        ]
        precision = self._settings.own_precision or self._spec.precision
        notes = [_ALONE, *[_ON_A_CPU.format(precision)] * self._spec.on_gpus]
        batch_dim = TrainingScript.of(self._spec).batch_dim
        trace = Trace(
            units=[self._unit()],
            calls=[Call(0, None, False, list(range(len(weights))))],
            weights=weights,
            blocks=0,
            has_experts=False,
            buffer_bytes=sum(buffer.nbytes for buffer in self._model.buffers()),
            batch_bytes=self._other_bytes(states),
            samples=census.samples_per_step([step], training, batch_dim, timeline.sequence_first),
            tokens=census.tokens_per_step([step]),
            # Its temporaries are in the unit's peak.
            update=Update(work=work_of(updating), temporary_bytes=0, is_grouped=tracer.is_grouped),
            flops=flops,
            derivatives=0,
            obstacle=None,
            own_precision=self._settings.own_precision,
            notes=notes + uncounted_note(tracer.count.uncounted),
        )
        return {"traces": [trace]}

    @property
    def _model(self) -> torch.nn.Module:
        return torch.nn.ModuleList(self._timeline.modules)

    @property
    def _parameters(self) -> list[Tensor]:
        return list(self._model.parameters())

    def _other_bytes(self, states: dict[Tensor, Any]) -> int:
        """Of what outlives a step. Beside a GPU, all but modules is taken to stay on the host."""
        objects = gc.get_objects()
        tensors = [
            each for each in objects if type(each) in _PLAIN and each.layout == torch.strided
        ]
        if self._spec.on_gpus:
            modules = (each for each in objects if issubclass(type(each), torch.nn.Module))
            tensors = [t for m in modules for t in (*m.parameters(False), *m.buffers(False))]
        counted = [*self._parameters, *self._model.buffers()]
        counted += [tensor for state in states.values() for tensor in operands([], state)]
        buffers = set(map(self._tracer.buffer, tensors)) - set(map(self._tracer.buffer, counted))
        return sum(buffer.size for buffer in buffers if buffer.born is None)

    def _label(self, spans: list[tuple[int, int, int]]) -> dict[str, float]:
        """Tells each operator what it belongs to, and returns the FLOPs of the passes."""
        ops, readings = self._tracer.ops, self._timeline.readings
        flops = dict.fromkeys(_KINDS, 0.0)
        for op in ops:
            op.call = _REST
        for part, start, end in spans:  # an update lies within the passes' span
            for op in ops[readings[start][0] : readings[end][0]]:
                op.call = part
            for kind, low, high in zip(_KINDS, readings[start][1:], readings[end][1:], strict=True):
                flops[kind] += high - low if part == _PASSES else low - high
        return flops

    def _unit(self) -> Unit:
        ops = self._tracer.ops
        # A compiler does not reach the optimizer, and what it leaves alone is not fused.
        apart = [op if op.call == _PASSES else replace(op, is_opaque=True) for op in ops]
        return Unit(
            eager=_passes(ops, lives_of(ops)),
            fused=_passes(*fuse(apart)),
            forward_flops=0,
            recomputed_flops={PLAIN: 0},
            crossing=[],
            casts=0,
        )


def _passes(ops: list[Op], lives: Lives) -> Passes:
    own = [op for op in ops if op.call == _PASSES and not op.message]
    peak = Levels(lives, len(ops)).peak(range(len(ops)))
    sizes = [event.size for events in events_of(lives, len(ops)) for event in events]
    return Passes(
        forward=work_of(op for op in own if not op.is_backward),
        backward=work_of(op for op in own if op.is_backward),
        recomputed={PLAIN: work_of([])},
        memory={PLAIN: Footprint(0, peak, 0, 0, 0)},
        requests={PLAIN: Requests(sizes, [], [])},
    )
