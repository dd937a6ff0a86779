"""The spec of a trial's reference, and smaller ones for when that does not fit in memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from orchestrator.core.options import AUTO, CPU, EAGER, FP32
from orchestrator.core.spec import Kernels, LoaderOptions, Measure, Spec


class Pair(NamedTuple):
    trial: Spec
    reference: Spec
    # What was changed to make the reference fit.
    concession: str | None = None


def is_reference(spec: Spec) -> bool:
    plain = spec.capture_mode is EAGER and spec.number_format is FP32
    plain = plain and not (spec.checkpointing or spec.transform or spec.kernel_settings)
    if spec.kind == "script":
        return plain and not spec.loader_settings
    return plain and spec.world_size == 1 and not spec.sharded


def reference_of(spec: Spec) -> Spec:
    """The same training on one rank. Settings that cannot matter are reset, so trials share it.

    A script stays on its own ranks, and is the trial that a sweep has of it untouched.
    """
    spec = replace(spec, precision=FP32.name, checkpointing=False, transform={})
    spec = replace(spec, attention=AUTO, kernels=Kernels())
    if spec.kind == "script":
        return replace(spec.captured_as(EAGER), loader=LoaderOptions())
    return replace(
        spec.on_one_rank(),
        accumulation=spec.accumulation * spec.replicas,
        global_batch=None,
        nodes=None,
        placement=replace(spec.placement, exclusive=False),
        master_weights=False,
        loader=replace(spec.loader, prefetch=False),
        measure=Measure(),
        peak_tflops=None,
        labels={},
    )


def in_fp32(spec: Spec) -> Spec | None:
    """A coarser trial's layout and capture in fp32, less any compiling, if that is no reference."""
    plain = spec.captured_as(EAGER) if spec.compiles else spec
    plain = replace(plain, attention=AUTO)  # some back ends take only low precisions
    parallel = spec.parallel | ({"compress": "none"} if spec.parallel_options.wire else {})
    parallel |= {"reduce": FP32.name} if "reduce" in parallel else {}
    exact = replace(plain, precision=FP32.name, master_weights=False, parallel=parallel)
    is_coarser = spec.number_format is not FP32 or spec.parallel_options.wire
    return exact if is_coarser and not is_reference(exact) else None


def pairs_for(spec: Spec) -> Iterator[Pair]:
    """The most faithful first."""
    whole = reference_of(spec)
    yield Pair(spec, whole)
    if spec.mode == "train":
        yield Pair(spec, replace(whole, checkpointing=True), "with a checkpointed reference")
    # Batch norm needs two samples.
    sizes = {spec.batch_size // 2, spec.batch_size // 8, 2, 1} & set(range(1, spec.batch_size))
    for size in sorted(sizes, reverse=True):
        smaller = replace(spec, batch_size=size, global_batch=None)
        yield Pair(smaller, reference_of(smaller), f"at batch_size={size}")
    if spec.on_gpus:
        smaller = replace(spec, batch_size=min(spec.batch_size, 2), global_batch=None)
        placement = replace(whole.placement, accelerator=None)
        on_host = replace(reference_of(smaller), device=CPU.name, placement=placement)
        yield Pair(smaller, on_host, f"against the CPU, at batch_size={smaller.batch_size}")
