"""The device interface: make a recording runnable, and capture what is runnable as one graph."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, fx

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.options import DEVICES
from orchestrator.runtime.backend.failures import is_out_of_memory
from orchestrator.runtime.backend.torch_private import foreach_copy_
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.graphs import masks
from orchestrator.runtime.capture.graphs.programs import MOST_COMPILATIONS, Programs
from orchestrator.runtime.capture.graphs.tracing import Traced, trace
from orchestrator.runtime.capture.recording.hazards import Hazard, location_of
from orchestrator.runtime.capture.recording.peers import APART, WithoutPeers
from orchestrator.runtime.capture.recording.recorder import record
from orchestrator.runtime.capture.recording.recording import Fixed, Recording, difference
from orchestrator.runtime.capture.recording.undo import Undo, leaving_no_trace

Function = Callable[[], Any]
_ATEN = torch.ops.aten
_CUDA_WARMUP_RUNS = 3


@dataclass(frozen=True)
class Part:
    """A function of fixed memory. A collective is neither recorded nor rehearsed."""

    function: Function
    collective: bool = False


class Graphs:
    """The CPU's: a traced ATen graph for each part, with collectives run between them."""

    def __init__(self, device: torch.device, mode: str, *, compiled: bool) -> None:
        self.device, self.mode, self.compiled = device, mode, compiled
        self.programs = Programs(device)
        self.notes: list[str] = []

    def capture(self, recording: Recording, function: Function) -> Function:
        """The replay of `function`'s recording. It returns what `trace` says.

        Nothing is changed until it is called. A replay may overwrite the last one's result.
        """
        run = self._runnable(recording, function, self.compiled)
        if torch.is_autocast_enabled(self.device.type):  # the recording has its casts already
            run = torch.autocast(self.device.type, enabled=False)(run)
        return self._freeze(run, run, recording.written)

    def capture_parts(self, parts: Sequence[Part], *, compiled: bool) -> Function:
        """The replay of all parts in turn, for their effects."""
        whole, rehearsed, written = [], [], []
        with leaving_no_trace(self.device) as undo:
            for part in parts:
                if part.collective:
                    whole.append(part.function)
                    continue
                recording = self._repeatable(part.function, undo)
                # Muon's products gain nothing, and it magnifies what compiling rounds otherwise.
                multiplies = any(call.op is _ATEN.mm.default for call in recording.calls)
                whole.append(self._runnable(recording, part.function, compiled and not multiplies))
                rehearsed.append(whole[-1])
                written += recording.written
        return self._freeze(in_sequence(whole), in_sequence(rehearsed), written)

    def capture_call(
        self, traced: Traced, written: list[Fixed], examples: Sequence[Tensor] = ()
    ) -> Callable[..., Sequence[Tensor]]:
        """It takes tensors like `examples` after the graph's own. Its results are not reused."""
        return self._from_trace(traced, self.compiled)

    def recording(self) -> AbstractContextManager[None]:
        """Around every recording of the user's code."""
        return nullcontext()

    def refuse(self, hazard: Hazard, advice: str) -> InvalidTrial:
        return InvalidTrial(f"capture={self.mode} cannot replay this step: {hazard}. {advice}")

    def note(self, text: str) -> None:
        """For the row of a sweep, and as a warning for a user's own loop. Once each."""
        if (text := f"capture={self.mode} {text}") not in self.notes:
            self.notes.append(text)
            warnings.warn(text, stacklevel=2)

    def _repeatable(self, function: Function, undo: Undo) -> Recording:
        first, second = (record(function, undo, self.device) for _ in range(2))
        # The first run may have filled a cache.
        hazard = difference(first, second) and difference(
            second, record(function, undo, self.device)
        )
        if hazard:
            raise hazard
        return second

    def _runnable(self, recording: Recording, function: Function, compiled: bool) -> Function:
        return self._from_trace(trace(recording, self.device, to_compile=compiled), compiled)

    def _from_trace(self, traced: Traced, compiled: bool) -> Callable[..., Any]:
        if compiled:
            if program := self._compile(traced.graph):
                run, numbers = program
                bound = partial(run, *numbers, *traced.inputs)
                if not traced.draws or self.device.type != "cpu":
                    return _after_drawing(bound, traced)
                draw = masks.drawing(traced.draws)
                return lambda: bound(*draw())
            self.note(f"has compiled {MOST_COMPILATIONS} graphs, and replays the rest uncompiled")
        return uncompiled(traced)

    def _compile(self, graph: fx.Graph) -> tuple[Callable[..., Any], list[Any]] | None:
        if _has(graph, _ATEN.mkldnn_rnn_layer_backward.default):
            raise InvalidTrial(
                f"capture={self.mode}: Inductor cannot compile the CPU's LSTM kernel. Use "
                "capture=graph"
            )
        if any("cudnn_rnn_backward" in str(node.target) for node in graph.nodes):
            raise InvalidTrial(
                f"capture={self.mode}: Inductor cannot compile cuDNN's recurrent kernels. Use "
                "capture=graph"
            )
        try:
            return self.programs.compiled(graph)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = traceback.format_exception_only(error)[0].splitlines()[0]
            raise OrchestratorError(
                f"capture={self.mode}: Inductor cannot compile this step ({cause}). capture=graph "
                "and capture=harvest do without it"
            ) from error

    def _freeze(self, whole: Function, rehearsal: Function, written: list[Fixed]) -> Function:
        return whole


class CudaGraphs(Graphs):
    """One `torch.cuda.CUDAGraph` for all the parts, NCCL's kernels included."""

    def __init__(self, device: torch.device, mode: str, *, compiled: bool) -> None:
        super().__init__(device, mode, compiled=compiled)
        self._stream = torch.cuda.Stream(device)
        # Safe to share: graphs never run at once, and results are copied out after each replay.
        self._pool = torch.cuda.graph_pool_handle()

    def capture_call(
        self, traced: Traced, written: list[Fixed], examples: Sequence[Tensor] = ()
    ) -> Callable[..., Sequence[Tensor]]:
        inputs = [example.clone() for example in examples]
        run = partial(super().capture_call(traced, written), *inputs)
        replay = self._freeze(run, run, written)

        def call(*given: Tensor) -> list[Tensor]:
            if given:
                foreach_copy_(inputs, given)
            results = replay()
            copies = [torch.empty_like(result) for result in results]
            foreach_copy_(copies, results)
            return copies

        return call

    def _runnable(self, recording: Recording, function: Function, compiled: bool) -> Function:
        if recording.unseen_kernel and not (compiled or recording.guards):
            # The Python function itself is captured, so kernels that are not operators are too.
            kind = self.device.type
            casts = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
            return torch.autocast(kind, *casts)(lambda: Tree(function()).tensors)
        return super()._runnable(recording, function, compiled)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """On the capture's stream: an autograd node that the model keeps remembers its stream."""
        outer = torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    def _freeze(self, whole: Function, rehearsal: Function, written: list[Fixed]) -> Function:
        # Libraries make their handles and workspaces on first use, which a capture cannot do.
        alone = WithoutPeers() if APART else nullcontext()
        with leaving_no_trace(self.device, written), self.recording(), alone:
            for _ in range(_CUDA_WARMUP_RUNS):
                rehearsal()
        graph = torch.cuda.CUDAGraph()
        # thread_local: NCCL's watchdog and a loader's pinning thread may call CUDA meanwhile.
        capturing = torch.cuda.graph(
            graph, self._pool, self._stream, capture_error_mode="thread_local"
        )
        try:
            with _no_collection(), capturing:
                result = whole()
        except RuntimeError as error:
            first = error.__context__ or error  # ending a broken capture raises again
            if is_out_of_memory(first):
                raise first from None
            hazard = Hazard(f"CUDA refused it ({str(first).splitlines()[0]})", location_of(first))
            raise self.refuse(hazard, "capture=compile would work") from error

        def replay(keep_alive: Function = whole) -> Any:
            graph.replay()
            return result

        return replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph in the middle of a capture breaks that capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def graphs_for(device: torch.device, mode: str, *, compiled: bool) -> Graphs:
    return resolve_name(DEVICES[device.type].graphs)(device, mode, compiled=compiled)


def uncompiled(traced: Traced) -> Function:
    run: Any = partial(fx.GraphModule({}, traced.graph).forward, *traced.inputs)
    # The CPU's LSTM kernel returns what its backward needs only while gradients are enabled.
    if _has(traced.graph, _ATEN.mkldnn_rnn_layer.default):
        run = torch.enable_grad()(run)  # no input requires a gradient, so nothing is taped
    return _after_drawing(run, traced)


def _has(graph: fx.Graph, op: Any) -> bool:
    return any(node.target is op for node in graph.nodes)


def _after_drawing(run: Callable[..., Sequence[Tensor]], traced: Traced) -> Function:
    draws = traced.draws
    return (lambda: run(*[draw() for draw in draws])) if draws else run


def in_sequence(functions: Sequence[Function]) -> Function:
    def run() -> None:
        for function in functions:
            function()

    return run if len(functions) > 1 else functions[0]
