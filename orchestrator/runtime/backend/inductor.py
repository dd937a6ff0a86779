"""Dynamo and Inductor. Every use of their private modules is in this file."""

import contextlib
import os
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from orchestrator.core.errors import ConfigError, OrchestratorError
from orchestrator.core.settings import digest
from orchestrator.host import cache as cache_care
from orchestrator.host.fingerprints import fingerprint
from orchestrator.host.machine import cache_folder, cpu_name
from orchestrator.host.patching import replaced, updated
from orchestrator.runtime.backend import convolutions, rewrites

_ATEN = torch.ops.aten
# Inductor's CPU code for pooling works out its indices one at a time.
_FASTER_IN_ATEN = (
    _ATEN.max_pool2d_with_indices.default,
    _ATEN.max_pool2d_with_indices_backward.default,
)
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_ON_CPU = {"cpp_wrapper": True, "fallback_random": True, "size_asserts": False}


def preload() -> None:
    """For the fork server, so that no rank has to wait for it."""
    import torch._inductor.compile_fx  # noqa: F401
    from torch._inductor.codecache import torch_key

    torch_key()  # a hash of all of torch's source, which is part of each key in the cache
    with contextlib.suppress(ConfigError):  # the rank reports it
        _trim(cache_folder() / "inductor")


def configure_rank(threads: int) -> list[str]:
    """Returns warnings for the row."""
    from torch._inductor import config

    problems = _open_the_cache()
    allow_a_graph_for_each_block()
    config.compile_threads = threads
    # Otherwise Dynamo falls back to eager after a few recompilations, and the row would not say.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    return problems


def allow_a_graph_for_each_block() -> None:
    """Blocks of one class count together towards Dynamo's limit."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)


def use_the_sweeps_cache() -> None:
    """Unless the user has chosen a folder. It holds for the whole process."""
    for problem in _open_the_cache():
        warnings.warn(problem, stacklevel=2)


def _open_the_cache() -> list[str]:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    problems = [cache_care.make_ours_writable()]
    # Importing torch fills this variable with a default under /tmp, which does not last.
    if os.environ.get(_CACHE_VARIABLE) in (None, default_cache_dir()):
        os.environ[_CACHE_VARIABLE] = str(cache_folder() / "inductor")
    chosen = Path(os.environ[_CACHE_VARIABLE])
    problems.append(cache_care.make_writable(_CACHE_VARIABLE, chosen, "locks"))
    _trim(cache_folder() / "inductor")
    _remember_instruction_sets()
    _rebuild_damaged_files()
    return list(filter(None, problems))


@cache
def _trim(folder: Path) -> None:
    cache_care.trim(folder, cache_care.most_bytes())


@cache
def _rebuild_damaged_files() -> None:
    """Inductor takes any file that exists for whole, also after a full disk or a power cut."""
    from torch._inductor import codecache
    from torch.utils._filelock import FileLock

    write, build = codecache.write, codecache._worker_compile_cpp

    @wraps(write)
    def write_whole(content: str | bytes, *args: Any, **kwargs: Any) -> tuple[str, str]:
        key, path = write(content, *args, **kwargs)
        # The key leaves out the space around the content.
        data = (content if isinstance(content, bytes) else content.encode()).strip()
        if os.path.getsize(path) < len(data):
            codecache.write_atomic(path, content)
        return key, path

    @wraps(build)
    def build_whole(lock_path: str, builders: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        with FileLock(lock_path, timeout=codecache.LOCK_TIMEOUT):
            for path in (builder.get_target_file_path() for builder in builders):
                if sys.platform == "linux" and cache_care.is_damaged_binary(path):
                    print(f"{path} was damaged, and is built again", file=sys.stderr)
                    os.unlink(path)
        build(lock_path, builders, *args, **kwargs)

    vars(codecache).update(write=write_whole, _worker_compile_cpp=build_whole)


def cache_folders() -> list[str]:
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    return [cache_dir(), default_cache_dir()]


def is_compiled(model: torch.nn.Module) -> bool:
    return any(isinstance(module, torch._dynamo.OptimizedModule) for module in model.modules())


@cache
def _remember_instruction_sets() -> None:
    """Inductor tries out each vector instruction set in every process: most of a warm start."""
    from torch._inductor.cpu_vec_isa import VecISA

    check = VecISA.check_build
    compiler = os.stat(shutil.which(_compiler()) or os.devnull)
    toolchain = [cpu_name(), str(torch.__version__), compiler.st_size, compiler.st_mtime_ns]

    def remembered(isa: VecISA, code: str) -> bool:
        passed = cache_folder() / "isa" / digest([*toolchain, isa.build_arch_flags(), code])
        if not passed.exists() and check(isa, code):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
        return passed.exists()

    VecISA.check_build = remembered  # type: ignore[method-assign, assignment]


def _compiler() -> str:
    return os.environ.get("CXX", "g++")


def list_torchs_functions() -> None:
    """Before one is replaced, or Dynamo would take ours for torch's, and not look inside it."""
    from torch._dynamo.trace_rules import get_torch_obj_rule_map

    get_torch_obj_rule_map()


def draw_random_numbers_as_eager() -> None:
    from torch._inductor import config

    config.fallback_random = True


def true_to_eager(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would draw NumPy's random numbers from torch's generator, and miss a later hook."""
    return torch._dynamo.config.patch(trace_numpy=False, skip_nnmodule_hook_guards=False)(compiled)


def require_compiler(mode: str) -> None:
    compiler = _compiler()
    if shutil.which(compiler) is None:
        raise OrchestratorError(
            f"capture={mode} needs a C++ compiler, and '{compiler}' was not found. Install g++ "
            "or set CXX; capture=graph and capture=harvest need none"
        )


def compile_library(source: str) -> Any:
    """C++ as a ctypes library, built for this processor and kept in Inductor's cache."""
    from torch._inductor.codecache import CppCodeCache

    return CppCodeCache.load(source)


class Shapes:
    """Makes a graph's example inputs, whose sizes may be symbols."""

    def __init__(self, device: torch.device) -> None:
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.device, self.environment = device, ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.environment)
        self.symbols: list[Any] = []

    def symbol(self, value: int) -> Any:
        from torch._dynamo.source import LocalSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = LocalSource(f"number_{len(self.symbols)}")
        symbol = self.environment.create_symbol(
            value, source, DimDynamic.DYNAMIC, positive=True if value >= 0 else None
        )
        self.symbols.append(self.environment.create_symintnode(symbol, hint=value, source=source))
        return self.symbols[-1]

    def tensor(self, like: torch.Tensor, sizes: Any = None, order: Any = None) -> torch.Tensor:
        """Dense with these sizes in this order of dimensions, or else just as `like` is."""
        options: Any = {"dtype": like.dtype, "device": self.device if like.is_meta else like.device}
        if sizes is not None:
            with self.mode:
                return torch.empty_permuted(sizes, list(order), **options)
        elements = like.untyped_storage().nbytes() // like.element_size()
        with self.mode:
            whole = torch.empty(elements, **options)
            return whole.as_strided(like.shape, like.stride(), like.storage_offset()).detach()


@dataclass
class Compiled:
    run: Callable[..., Any]
    # Whether the code is right for these values of the symbols.
    admits: Callable[[Sequence[int]], bool]


class _Unwrapping:
    """Calls the generated code itself, if the first call shows that its wrappers change nothing.

    They take a tenth of a small model's step.
    """

    def __init__(self, wrapped: Callable[..., Any]) -> None:
        self._wrapped = wrapped
        self._call: Callable[[list[Any]], Any] = self._first_call

    def __call__(self, *inputs: Any) -> Any:
        if torch.autograd.profiler._is_profiler_enabled:  # it is the wrappers that it sees
            return self._wrapped(*inputs)
        return self._call(list(inputs))

    def _first_call(self, inputs: list[Any]) -> Any:
        from torch._inductor.output_code import CompiledFxGraph

        seen: list[Any] = []
        call = CompiledFxGraph.__call__

        def watched(graph: CompiledFxGraph, given: Any) -> Any:
            arguments, results = list(given), call(graph, given)
            seen.append((graph.current_callable, list(map(id, [*arguments, *results])), results))
            return results

        with replaced(CompiledFxGraph, __call__=watched):
            outputs = self._wrapped(*inputs)
        self._call = lambda inputs: self._wrapped(*inputs)
        if len(seen) == 1 and seen[0][1] == list(map(id, [*inputs, *outputs])):
            self._call = seen[0][0]
        return outputs


def _adding_afterwards(lowerings: dict[Any, Any]) -> Callable[..., Any]:
    """Lowers `addmm` so that the next kernel adds the bias, which ATen would first copy in."""
    addmm, mm = lowerings[_ATEN.addmm.default], lowerings[_ATEN.mm.default]
    add = lowerings[_ATEN.add.Tensor]

    def lower(bias: Any, left: Any, right: Any, **factors: Any) -> Any:
        # In a narrower type, rounding twice would show.
        if bias.get_dtype() == torch.float32 and all(factor == 1 for factor in factors.values()):
            return add(mm(left, right), bias)
        return addmm(bias, left, right, **factors)

    return lower


def compile_graph(graph: torch.fx.Graph, inputs: Sequence[Any], shapes: Shapes) -> Compiled:
    from torch._guards import TracingContext, tracing
    from torch._inductor import lowering, standalone_compile
    from torch._inductor.decomposition import decompositions
    from torch._inductor.inductor_prims import force_stride_order

    rewrites.hide_grouped_products(graph)
    free, options = rewrites.free_the_layouts(graph), {}
    with torch.no_grad(), updated(decompositions, {}), updated(lowering.lowerings, {}):
        # On a GPU the launches are replayed from a CUDA graph, so the wrapper's speed is no matter.
        if shapes.device.type == "cpu":
            # The C++ wrapper can call an all-reduce, and no other collective.
            gathers = any(
                re.search("all_gather|reduce_scatter", str(n.target)) for n in graph.nodes
            )
            options = {"config_patches": _ON_CPU | {"cpp_wrapper": not gathers}}
            rewrites.compute_small_values_once(graph, force_stride_order)
            decompositions.update(convolutions.DECOMPOSITIONS if free else {})
            lowering.lowerings[_ATEN.addmm.default] = _adding_afterwards(lowering.lowerings)
            for op in _FASTER_IN_ATEN:
                decompositions.pop(op, None)
                lowering.lowerings[op] = lowering.fallback_handler(op, False)
        module = torch.fx.GraphModule({}, graph)
        # The cache's key leaves decompositions and lowerings out.
        ours = (fingerprint(Path(file)) for file in (convolutions.__file__, __file__))
        tag = "".join([torch.compiler.config.cache_key_tag, *ours])
        with (
            torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
            tracing(TracingContext(shapes.mode)),
            torch.autocast(shapes.device.type, enabled=False),
        ):
            run: Callable[..., Any] = standalone_compile(
                module, list(inputs), dynamic_shapes="from_tracing_context", options=options
            )
    if shapes.device.type == "cpu":
        run = _Unwrapping(run)
    conditions = shapes.environment.produce_guards_expression(shapes.symbols, ignore_static=False)
    evaluate = shapes.environment.evaluate_guards_expression
    return Compiled(run, lambda values: not conditions or evaluate(conditions, values))


def graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"]


def graphs_given() -> int:
    """To Inductor, by anyone, whether it had them in its cache or not."""
    return sum(counters["inductor"][f"fxgraph_cache_{end}"] for end in ("hit", "miss", "bypass"))


def graph_breaks() -> int:
    return sum(counters["graph_break"].values())


def cache_state() -> str:
    """`warm` if every graph of this process came from the cache."""
    seen = counters["inductor"]
    missed = seen["fxgraph_cache_miss"] or seen["fxgraph_cache_bypass"]
    return "warm" if seen["fxgraph_cache_hit"] and not missed else "cold"
