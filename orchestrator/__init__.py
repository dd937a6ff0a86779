"""Find the fastest correct way to run a PyTorch model on a Ray cluster, and why.

Names load on first use, so importing the package imports neither torch nor Ray.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api import plan, run, sweep, tune
    from orchestrator.core.errors import ConfigError, OrchestratorError
    from orchestrator.core.trial import Trial
    from orchestrator.core.workload import Workload
    from orchestrator.remote import Job
    from orchestrator.report.results import Results
    from orchestrator.runtime.flops.counter import count_flops
    from orchestrator.runtime.flops.registry import register_flops
    from orchestrator.runtime.instruments.modules import profile_model
    from orchestrator.runtime.own_loop.capture_step import capture_step
    from orchestrator.runtime.parallel.mesh import current_mesh
    from orchestrator.runtime.parallel.rules import P
    from orchestrator.runtime.parallel.shard_map import (
        all_gather,
        axis_index,
        pmean,
        psum,
        psum_scatter,
        shard_map,
    )
    from orchestrator.session import load
    from orchestrator.submission import submit
    from orchestrator.winner import apply, build_step

__all__ = [
    "ConfigError",
    "Job",
    "OrchestratorError",
    "P",
    "Results",
    "Trial",
    "Workload",
    "all_gather",
    "apply",
    "axis_index",
    "build_step",
    "capture_step",
    "count_flops",
    "current_mesh",
    "load",
    "plan",
    "pmean",
    "profile_model",
    "psum",
    "psum_scatter",
    "register_flops",
    "run",
    "shard_map",
    "submit",
    "sweep",
    "tune",
]

_HOMES = {
    "api": ("plan", "run", "sweep", "tune"),
    "core.errors": ("ConfigError", "OrchestratorError"),
    "core.trial": ("Trial",),
    "core.workload": ("Workload",),
    "remote": ("Job",),
    "report.results": ("Results",),
    "runtime.own_loop.capture_step": ("capture_step",),
    "runtime.flops.counter": ("count_flops",),
    "runtime.flops.registry": ("register_flops",),
    "runtime.parallel.mesh": ("current_mesh",),
    "runtime.parallel.rules": ("P",),
    "runtime.parallel.shard_map": (
        "all_gather",
        "axis_index",
        "pmean",
        "psum",
        "psum_scatter",
        "shard_map",
    ),
    "runtime.instruments.modules": ("profile_model",),
    "session": ("load",),
    "submission": ("submit",),
    "winner": ("apply", "build_step"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return resolve_name(f"{__name__}.{module}:{name}")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
