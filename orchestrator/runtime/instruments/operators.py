"""One step under `torch.profiler`: its operators, their costs, its launches and its trace."""

import base64
import gzip
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from orchestrator.host.redaction import redact
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.device import Stepping, device_at, is_accelerator, synchronize
from orchestrator.runtime.backend.torch_private import name_of, tensors_in
from orchestrator.runtime.flops.counter import Counter

_CUDA_LAUNCH = re.compile(r"cu(da)?(LaunchKernel|LaunchCooperative|GraphLaunch)")
_COMPILED = re.compile(r"Call CompiledFxGraph")
COMPILED_KERNELS = "compiled kernels"
PROFILED_STEPS = 3


@dataclass
class Operator:
    name: str
    calls: int = 0
    seconds: float = 0.0
    # None where the operator is not one that the eager step runs as often.
    flops: int | None = None
    bytes: int | None = None


class _Costs(Counter):
    """FLOPs, and bytes read and written, by operator."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
        # On the host's clock, of those that have FLOPs.
        self.seconds: dict[str, float] = defaultdict(float)
        self._started = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._started = time.perf_counter()
        return super().__torch_dispatch__(op, types, args, kwargs)

    def ran(self, op: Any, args: Any, result: Any, flops: int) -> None:
        if flops:
            self.seconds[name_of(op)] += time.perf_counter() - self._started
        if not op.is_view and op.namespace not in ("profiler", "prim"):
            tensors = [t for t in tensors_in((args, result)) if t.layout == torch.strided]
            costs = self.by_name[name_of(op)]
            for index, amount in enumerate((1, flops, sum(map(_stored_bytes, tensors)))):
                costs[index] += amount


def profiling(device: torch.device) -> Stepping[tuple[list[dict[str, Any]], int, str]]:
    """A step's operators, its number of launches, and its trace."""
    on_gpu, costs = is_accelerator(device), _Costs()
    with costs.watching():
        yield
    for _ in range(PROFILED_STEPS - 1):  # the first pass pays for the profiler's own start
        distributed.barrier(device)
        with profile(activities=device_at(device).profiler_activities) as profiler:
            yield
            synchronize(device)
    events = list(profiler.events() or [])
    operators = _operators(events, costs.by_name, on_gpu)
    if on_gpu:
        launches = sum(bool(_CUDA_LAUNCH.match(event.name)) for event in events)
    else:
        launches = sum(operator.calls for operator in operators)
        _separate_products(operators, costs)
    operators.sort(key=lambda operator: -operator.seconds)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        text = Path(folder, "trace.json").read_text(errors="replace")
    trace = gzip.compress(redact(text).encode(), compresslevel=3)
    return list(map(asdict, operators)), launches, base64.b64encode(trace).decode()


def _operators(events: list[Any], costs: dict[str, list[int]], on_gpu: bool) -> list[Operator]:
    found: dict[str, Operator] = {}
    roots = [e for e in events if e.cpu_parent is None and e.device_type == DeviceType.CPU]
    timings = list(_outermost(roots, costs, on_gpu))
    if on_gpu:
        kernels = [
            (event.name, event.device_time_total)
            for event in events
            if event.device_type == DeviceType.CUDA and not event.is_user_annotation
        ]
        # A replayed graph's kernels belong to no operator.
        if sum(spent for _, spent in timings) < 0.9 * sum(spent for _, spent in kernels):
            timings = kernels
    for name, microseconds in timings:
        operator = found.setdefault(name, Operator(name))
        operator.calls += 1
        operator.seconds += microseconds / 1e6
    for operator in found.values():
        if operator.name in costs and costs[operator.name][0] == operator.calls:
            _, operator.flops, operator.bytes = costs[operator.name]
    return list(found.values())


def _separate_products(operators: list[Operator], costs: _Costs) -> None:
    """Compiled code calls eager's products unseen, so they get the time that they took there."""
    seen = {operator.name: operator for operator in operators}
    hidden = {name: seconds for name, seconds in costs.seconds.items() if name not in seen}
    if (compiled := seen.get(COMPILED_KERNELS)) is None or not hidden:
        return
    share = min(1.0, compiled.seconds / sum(hidden.values()))
    for name, seconds in hidden.items():
        calls, flops, size = costs.by_name[name]
        operators.append(Operator(name, calls, share * seconds, flops, size))
        compiled.seconds = max(0.0, compiled.seconds - share * seconds)


def _outermost(
    events: Iterable[Any], names: dict[str, Any], on_gpu: bool
) -> Iterator[tuple[str, float]]:
    """The events that are one dispatch each, with the time of all that they call."""
    for event in events:
        whole = event.device_time_total if on_gpu else event.cpu_time_total
        if event.name in names:
            yield event.name, whole
            continue
        inner = list(_outermost(event.cpu_children, names, on_gpu))
        yield from inner
        if _COMPILED.search(event.name):
            yield COMPILED_KERNELS, whole - sum(spent for _, spent in inner)


def _stored_bytes(tensor: torch.Tensor) -> int:
    """A broadcast dimension is read once."""
    elements = 1
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        elements *= size if stride else min(size, 1)
    return elements * tensor.element_size()
