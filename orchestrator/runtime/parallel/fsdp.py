"""parallel=fsdp: which weights are sharded together, and in which types they travel."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.options import PRECISIONS
from orchestrator.core.spec import Spec
from orchestrator.runtime.backend.failures import is_out_of_memory
from orchestrator.runtime.backend.torch_private import BATCH_NORMS, NORMS, hide_from_transformers
from orchestrator.runtime.model.precision import dtype_of
from orchestrator.runtime.model.recipe import lowerable
from orchestrator.runtime.parallel.gathering import Gathering
from orchestrator.runtime.parallel.mesh import ParallelDims
from orchestrator.runtime.parallel.survey.flow import Flow, Scope


class Fsdp:
    def __init__(
        self,
        spec: Spec,
        dims: ParallelDims,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        flow: Flow,
        original_name: Callable[[str], str],
    ) -> None:
        """`flow` is of the model as it is now, before anything is split."""
        if flow.derivatives > 1:
            raise InvalidTrial(
                "parallel=fsdp cannot take a second derivative, as of a gradient penalty; use "
                "parallel=zero1"
            )
        if flow.checkpoints and spec.capture_mode.replays_whole_step:
            raise InvalidTrial(
                f"capture={spec.capture_mode.name} with parallel=fsdp cannot take the model's own "
                "checkpointing; turn that off, and set checkpointing=true"
            )
        self._spec, self._dims, self._model, self._rename = spec, dims, model, original_name
        options = spec.parallel_options
        low = spec.number_format.is_low and options.gather == "auto"
        self._gathered_as = dtype_of(spec.number_format) if low else None
        self._reduced_as = dtype_of(PRECISIONS[options.reduce])
        self._conditional, self._routes = flow.conditional, flow.routes
        self.notes: list[str] = []
        self._whole = self._names_left_whole(blocks, flow)
        # Those that got a gradient on this rank, since FSDP sends zeros for the others.
        self.used: set[str] = set()
        self._seen: set[nn.Module] = set()
        self._cast: set[nn.Module] = set()
        # By each of its names, the rows of each weight whose shard is a plain tensor.
        self.rows: dict[str, int] = {}

    def choose_type(self, run_with: Callable[[dict[Tensor, torch.dtype]], object]) -> None:
        """Code that autocast does not cover, such as `lerp`, may need its weights in fp32."""
        if (low := self._gathered_as) is None:
            return
        sharded = set(self._sharded_in(self._model).values())
        try:
            run_with({weight: low for weight in lowerable(self._model) if weight in sharded})
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._gathered_as = None
            self.notes.append(
                f"FSDP gathers fp32, since the model fails on {self._spec.precision} weights: "
                f"{str(error).splitlines()[0]}"
            )

    def before_checkpointing(self, module: nn.Module) -> None:
        """A replayed step has its collectives in the graph, where torch's FSDP cannot be."""
        if not self._spec.capture_mode.replays_whole_step or module in self._conditional:
            return
        own = {n: p for n, p in self._sharded_in(module).items() if n not in self.rows}
        rows = {parameter: len(parameter) for parameter in own.values()}
        named = self._model.named_parameters(remove_duplicate=False)
        self.rows |= {self._rename(name): rows[p] for name, p in named if p in rows}
        reshards = self._spec.parallel_options.reshard and module is not self._model
        types = self._gathered_as, self._reduced_as
        Gathering(module, list(own.values()), self._dims.shard_axis, *types, reshards=reshards)
        self._cast_for_norms(module)

    def after_compiling(self, module: nn.Module) -> None:
        if self._spec.capture_mode.replays_whole_step or module in self._conditional:
            return
        own = self._sharded_in(module)
        policy = MixedPrecisionPolicy(
            self._gathered_as,
            self._reduced_as if self._gathered_as or self._reduced_as != torch.float32 else None,
            cast_forward_inputs=False,  # autocast sees to them, and leaves time steps exact
        )
        sharded: Any = fully_shard(
            module,
            mesh=self._dims.for_fsdp,
            # By default the outermost module keeps its weights, since backward needs them first.
            reshard_after_forward=None if self._spec.parallel_options.reshard else False,
            mp_policy=policy,
            ignored_params=set(module.parameters()) - set(own.values()),
        )
        self._cast_for_norms(module)
        if self._conditional:
            hide_from_transformers(module)
        if not self._routes:
            return
        if not hasattr(sharded, "set_reduce_scatter_unused_params"):
            raise InvalidTrial(
                "parallel=fsdp needs torch 2.13 for a model whose ranks may use different weights"
            )
        sharded.set_reduce_scatter_unused_params(True)
        module.register_forward_pre_hook(self._watch_gathered)

    def prefetch_in_order(self, units: Sequence[nn.Module]) -> None:
        """For a stage, which has no outermost module to do that."""
        sharded = [m for unit in units for m in unit.modules() if isinstance(m, FSDPModule)]
        for module, following in pairwise(sharded):
            module.register_forward_pre_hook(partial(_start_gathering, following))

    def _named_in(self, module: nn.Module) -> dict[str, nn.Parameter]:
        own = set(module.parameters())
        return {self._rename(n): p for n, p in self._model.named_parameters() if p in own}

    def _sharded_in(self, module: nn.Module) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._named_in(module).items() if name not in self._whole}

    def _watch_gathered(self, module: nn.Module, args: Any) -> None:
        """FSDP keeps one object for each gathered weight, so one hook on it is enough."""
        for name, weight in self._sharded_in(module).items() if module not in self._seen else ():
            if type(weight) is nn.Parameter and weight.requires_grad:
                weight.register_post_accumulate_grad_hook(partial(self._note_use, name))
        self._seen.add(module)

    def _note_use(self, name: str, weight: Tensor) -> None:
        self.used.add(name)

    def _cast_for_norms(self, module: nn.Module) -> None:
        """A GPU's autocast gives a norm's input and weight one type, and a CPU's does not."""
        if self._gathered_as and not self._spec.on_gpus:
            for norm in set(module.modules()) - self._cast:
                if isinstance(norm, NORMS) and not isinstance(norm, BATCH_NORMS):
                    norm.register_forward_pre_hook(_as_its_weight)
                    self._cast.add(norm)

    def _names_left_whole(self, blocks: Sequence[nn.Module], flow: Flow) -> set[str]:
        named = dict(self._model.named_parameters())
        apart = [block for block in blocks if block not in flow.conditional]
        read = {weight for block in apart for weight in flow.borrowed(block)}
        read |= {weight for weight, readers in flow.readers.items() if Scope.LOSS in readers}
        causes = {"is read outside its module's call": read, "changes in forward": flow.written}
        whole = set()
        for cause, weights in causes.items():
            if names := [name for name, weight in named.items() if weight in weights]:
                more = f", and {len(names) - 1} more such" if names[1:] else ""
                self.notes.append(f"FSDP leaves {names[0]} whole, since it {cause}{more}")
                whole.update(names)
        if len(whole) == len(named) > 0:
            raise InvalidTrial(f"parallel=fsdp has nothing to shard: {self.notes[0]}")
        if sometimes := [p for p, m in self._model.named_modules() if m in flow.conditional]:
            self.notes.append(
                f"FSDP gathers {sometimes[0]} with the rest of the model, and not as a block, "
                "since it may not run on every rank"
            )
        # Batch norm's kernels want the weight in the type of the statistics.
        norms = (m for m in self._model.modules() if isinstance(m, BATCH_NORMS))
        exact = {weight for norm in norms for weight in norm.parameters() if self._gathered_as}
        return whole | {name for name, p in named.items() if p.dim() == 0 or p in exact}


def _start_gathering(module: FSDPModule, *_: Any) -> None:
    module.unshard(async_op=True)  # its own forward waits for it


def _as_its_weight(norm: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args if norm.weight is None or not args else (args[0].to(norm.weight.dtype), *args[1:])
