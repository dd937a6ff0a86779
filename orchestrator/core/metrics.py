"""Every metric of a row. docs/metrics.md defines them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.core import units
from orchestrator.core.collectives import busiest, sent_bytes
from orchestrator.core.options import Table


def plain(value: float) -> str:
    return f"{value:.4g}"


def _bandwidth(value: float) -> str:
    return units.count(value, "B/s")


def _total(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


def _largest(values: list[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


@dataclass(frozen=True)
class Metric:
    name: str
    # With a title, it has a column in the results table.
    title: str | None = None
    show: Callable[[Any], str] = plain
    # It comes from the timed steps, so a trial that fails has none.
    is_timed: bool = False
    # 1 if it is proportional to a run's speed, and -1 if to its time. It then has intervals.
    speed_power: int = 0
    # From `(trainer, timing)` to one rank's value, after the first run's timed steps.
    instrument: str | None = None
    # From the ranks' values to the row's.
    combine: Callable[[list[Any]], Any] = _largest


def _rate(name: str, title: str | None = None, show: Callable[[Any], str] = plain) -> Metric:
    return Metric(name, title, show, is_timed=True, speed_power=1)


def _time(name: str, title: str | None = None, speed_power: int = 0) -> Metric:
    return Metric(name, title, units.seconds, is_timed=True, speed_power=speed_power)


_INSTRUMENTS = "orchestrator.runtime.instruments"
# In the order of the table's columns.
METRICS = Table(
    "metric",
    Metric("parameters", "parameters", units.count, instrument=f"{_INSTRUMENTS}.sizes:parameters"),
    _rate("samples_per_s", "samples/s", units.rate),
    _rate("bus_bytes_per_s", "bus bandwidth", _bandwidth),
    _rate("algorithm_bytes_per_s", "algorithm bandwidth", _bandwidth),
    _time("step_time_s", "step", speed_power=-1),
    _time("prefill_time_s", "prefill"),
    _time("decode_time_s", "decode"),
    Metric("predicted_step_time_s", "predicted step", units.seconds),
    Metric("model_flops_per_step", "FLOPs/step", units.count),
    _rate("mfu", "MFU", units.percent),
    Metric("peak_memory_bytes", "memory", units.size),
    Metric(
        "collectives",
        "sent",
        lambda collectives: units.size(sent_bytes(collectives)),
        instrument=f"{_INSTRUMENTS}.traffic:collectives",
        combine=busiest,
    ),
    Metric(
        "joules_per_sample", instrument=f"{_INSTRUMENTS}.energy:joules_per_sample", combine=_total
    ),
    _rate("hfu"),
    _rate("samples_per_s_per_device", show=units.rate),
    *(_rate(f"{part}tokens_per_s", show=units.rate) for part in ("", "prefill_", "decode_")),
    *(_time(f"step_time_{end}_s") for end in ("low", "high")),
    *(_time(f"latency_p{percent}_s") for percent in (50, 90, 99)),
    _time("input_wait_s"),
    _time("between_steps_s"),
    Metric("cost_per_million_samples", is_timed=True, speed_power=-1),
    Metric("payback_steps", is_timed=True),
    *(Metric(f"{kind}_flops_per_step", show=units.count) for kind in ("executed", "elementwise")),
    *(
        Metric(f"{part}_bytes", show=units.size)
        for part in ("peak_reserved", "parameter", "gradient", "optimizer", "activation")
    ),
    *(Metric(f"{kind}_bytes", show=units.size) for kind in ("algorithm", "bus")),
    *(Metric(f"{phase}_time_s", show=units.seconds) for phase in ("setup", "capture")),
    *map(Metric, ("peak_flops", "peak_bandwidth", "peak_source", "capture_cache")),
    *map(
        Metric, ("samples_per_step", "tokens_per_sample", "reported", "largest_that_fits", "fits")
    ),
    Metric("returned"),
    *(Metric(f"predicted_{kind}_per_s", show=units.rate) for kind in ("samples", "tokens")),
    *(
        Metric(f"predicted_{part}_s", show=units.seconds)
        for part in ("compute", "communication", "bubble")
    ),
    *(Metric(f"predicted_{share}", show=units.percent) for share in ("mfu", "error")),
    *(Metric(f"predicted_{total}") for total in ("days", "cost", "cost_per_million_samples")),
    Metric("predicted_reserved_bytes", show=units.size),
)


def described(name: str) -> Metric:
    """Also one that a workload names itself, of which nothing more is known."""
    return METRICS.get(name) or Metric(name)
