"""Which traces some specs need, and getting them: one for each way to split a replica."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from orchestrator.core.options import AUTO, BF16, DDP, EAGER
from orchestrator.core.spec import LoaderOptions, Measure, ParallelOptions, Placement, Spec
from orchestrator.core.task import Failure, Task, Tracing
from orchestrator.core.trace import MEMORY, Kernel, Passes, Requests, Trace, restored
from orchestrator.driver.plan.strategy import gathers_low
from orchestrator.driver.scheduler import Request, Script

# A batch of one takes other paths through torch, so scaling starts from two.
_SMALLEST_SCALED, _LARGEST_TRACED = 2, 16
_SPLITTING = ("tensor", "context", "expert", "sequence", "vocab", "rules")


class Unplanned(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.status = failure.status


def subject_of(spec: Spec) -> Spec:
    """The eager replica whose trace stands for it. Many specs have the same."""
    subject = replace(
        spec.captured_as(EAGER),
        world_size=1,
        nodes=None,
        placement=Placement(),
        cpus_per_rank=1,
        loader=LoaderOptions(),
        measure=Measure(),
        verify=False,
        peak_tflops=None,
        price=None,
        max_memory=None,
    )
    if spec.kind == "script":
        return subject
    usual = ParallelOptions()
    split = {k: v for k, v in spec.parallel.items() if k in _SPLITTING and v != getattr(usual, k)}
    return replace(
        subject,
        world_size=spec.degree("tensor") * spec.degree("context"),
        parallel={"name": DDP.name} | (split if spec.splits_activations else {}),
        batch_size=1,
        accumulation=1,
        global_batch=None,
        checkpointing=False,
        # fp16 has bf16's sizes, and a loss scaler that looks at values.
        precision=BF16.name if spec.number_format.scales_loss else spec.precision,
        master_weights=spec.master_weights or gathers_low(spec),
        # The fused kernels hold alike, and a CPU has only one of them.
        attention=AUTO if spec.on_gpus and spec.attention != "math" else spec.attention,
    )


def unsplit(spec: Spec) -> Spec:
    """Whose FLOPs and parameters are those of the whole model."""
    if not spec.splits_activations:
        return spec
    parallel = {key: value for key, value in spec.parallel.items() if key not in _SPLITTING}
    return replace(spec, parallel=parallel | {"pipeline": 1})


class Traces:
    def __init__(self, task: Callable[[Spec, Tracing], Task] | None = None) -> None:
        """`task` says where a subject is traced, if not wherever the cluster likes."""
        self._task = task or _task
        # By the subject's id, and then by the batch size.
        self._found: dict[str, dict[int, Trace | Failure]] = defaultdict(dict)
        self._subjects: dict[str, str] = {}

    def fetching(self, specs: Iterable[Spec], *, scale: bool = False) -> Iterator[Script[None]]:
        """With `scale`, a few batch sizes stand for all that run the same operators."""
        wanted: dict[str, tuple[Spec, set[int], list[Spec]]] = {}
        for spec in specs:
            key = self._key(spec)
            _, sizes, users = wanted.setdefault(key, (spec, set(), []))
            sizes.add(spec.batch_size)
            users.append(spec)
        for key, (spec, sizes, users) in wanted.items():
            if missing := sizes - self._found[key].keys():
                cuts = any(user.degree("pipeline") > 1 for user in users)
                may_widen = all(gathers_low(user) and not user.master_weights for user in users)
                subject = subject_of(spec)
                yield self._fetch(
                    key, subject, missing, cuts=cuts, scale=scale, may_widen=may_widen
                )

    def of(self, spec: Spec) -> Trace:
        if isinstance(found := self._found[self._key(spec)][spec.batch_size], Failure):
            raise Unplanned(found)
        return found

    def _key(self, spec: Spec) -> str:
        """An id is slow to work out, and a search asks for thousands."""
        if (text := repr(subject := subject_of(spec))) not in self._subjects:
            self._subjects[text] = subject.id
        return self._subjects[text]

    def _fetch(
        self, key: str, subject: Spec, sizes: set[int], *, cuts: bool, scale: bool, may_widen: bool
    ) -> Script[None]:
        ends = _SMALLEST_SCALED, min(max(sizes), _LARGEST_TRACED)
        scales = scale and len(sizes - {1}) > len(ends)
        first = {*ends, *sizes & {1}} if scales else sizes
        found = yield from self._trace(subject, first, cuts)
        if may_widen and all(isinstance(each, Failure) for each in found.values()):
            subject = replace(subject, master_weights=False)  # as FSDP does, if 16 bits fail
            found = yield from self._trace(subject, first, cuts)
        # Another script may have waited for the same trace, and scaled it already.
        rest = sizes - found.keys() - self._found[key].keys()
        if all(isinstance(each, Failure) for each in found.values()):
            found |= dict.fromkeys(rest, found[max(found)])
        elif rest:
            try:
                found |= {size: scaled(ends, [found[end] for end in ends], size) for size in rest}
            except ValueError:
                found |= yield from self._trace(subject, rest, cuts)
        self._found[key] = found | self._found[key]  # what has been judged on a trace stays true

    def _trace(
        self, subject: Spec, sizes: set[int], cuts: bool
    ) -> Script[dict[int, Trace | Failure]]:
        ordered = tuple(sorted(sizes))
        if subject.kind != "script":  # it is built for one of them, and not for a batch of one
            subject = replace(subject, batch_size=ordered[:2][-1])
        outcome = yield Request(self._task(subject, Tracing(ordered, cuts)), keep=True)
        if outcome.failure:
            return dict.fromkeys(sizes, outcome.failure)
        found: dict[int, Trace | Failure] = {}
        for size, each in zip(ordered, outcome.reports[0]["traces"], strict=True):
            found[size] = Failure(**each["failure"]) if "failure" in each else restored(each)
        return found


def _task(subject: Spec, tracing: Tracing) -> Task:
    return Task("plan", subject.on_one_rank(), subject=subject, tracing=tracing)


def scaled(sizes: tuple[int, int], traces: list[Any], size: int) -> Trace:
    """Along the line through two traces. Raises `ValueError` if they differ in more than size."""
    share = (size - sizes[0]) / (sizes[1] - sizes[0])

    def between(small: Any, large: Any) -> Any:
        if small == large or isinstance(large, bool):
            return large
        if isinstance(small, int | float) and isinstance(large, int | float):
            return small + share * (large - small)
        if isinstance(small, list | tuple) and isinstance(large, list | tuple):
            return [between(*pair) for pair in zip(small, large, strict=True)]
        if isinstance(small, dict) and isinstance(large, dict):
            if "kernels" in large and len(small["kernels"]) != len(large["kernels"]):
                count = round(between(len(_light(small)), len(_light(large))))
                small, large = _evened(small, count), _evened(large, count)
            if "requests" in large and _lengths(small) != _lengths(large):
                small = small | {"requests": _shrunk(large["requests"], sizes[0] / sizes[1])}
            return {key: between(small[key], large[key]) for key in large}
        raise ValueError

    if (
        any(isinstance(each, Failure) for each in traces)
        or traces[0]["calls"] != traces[1]["calls"]
    ):
        raise ValueError
    return restored(between(*traces))


def _light(work: Any) -> list[Kernel]:
    return [kernel for kernel in work["kernels"] if kernel.kind == MEMORY]


def _evened(work: Any, count: int) -> Any:
    """With that many memory-bound kernels. Code that works in chunks has more in a larger batch."""
    one = Kernel(MEMORY, "", 0, sum(kernel.bytes for kernel in _light(work)) / max(1, count))
    return work | {"kernels": [k for k in work["kernels"] if k.kind != MEMORY] + [one] * count}


def _lengths(passes: Passes) -> list[int]:
    return [len(each) for requests in passes["requests"].values() for each in requests]


def _shrunk(every: dict[str, Requests], factor: float) -> dict[str, Requests]:
    """For code that works in chunks, all but the gradients is taken to go with the batch."""
    return {
        keeps: Requests(
            [factor * size for size in forward],
            [size if n in gradients else factor * size for n, size in enumerate(backward)],
            gradients,
        )
        for keeps, (forward, backward, gradients) in every.items()
    }
