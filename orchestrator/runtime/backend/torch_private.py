"""The private parts of eager torch, and of Python, that we use. Inductor's are in inductor.py."""

import atexit
import copy
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from typing import Any, cast

import torch
import torch._dynamo  # loaded before ranks fork: the first optimizer would import it
from torch._C._dynamo.guards import dict_version
from torch._ops import HigherOrderOperator, OpOverload
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.data import DataLoader

from orchestrator.core.trace import HOLLOW
from orchestrator.host.patching import replaced

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode", "dict_version", "pytree"]

# Functional collectives, which the compiler can trace.
COLLECTIVES = torch.ops._c10d_functional
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_div_ = torch._foreach_div_
# ATen's operators with private names.
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default
GROUPED_MM = torch.ops.aten._grouped_mm.default
# What every module has, which is no state of the user's.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules", *_MODULE_HOOKS)
BATCH_NORMS = torch.nn.modules.batchnorm._NormBase
NORMS = (BATCH_NORMS, torch.nn.LayerNorm, torch.nn.GroupNorm)
LOADER_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter
# How a key ends that is what `get_extra_state` returned.
EXTRA_STATE = torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX
# What torch itself notes on an optimizer as it steps.
OPTIMIZER_FLAGS = ("_opt_called", "_warned_capturable_if_run_uncaptured")
# The autograd node that this thread is executing, or None.
running_backward_node: Callable[[], Any] = torch._C._current_autograd_node
# Each gives a tensor's hooks by their number, or None.
GRADIENT_HOOKS = attrgetter("_backward_hooks")
ACCUMULATION_HOOKS = attrgetter("_post_accumulate_grad_hooks")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def operands(args: Any, kwargs: dict[Any, Any] | None = None) -> list[torch.Tensor]:
    """`tensors_in` for an operator's arguments, which nest only in lists. It is much quicker."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += operands(value)
    return found


def is_pytree_node(value: Any) -> bool:
    return pytree._get_node_type(value) in pytree.SUPPORTED_NODES


@cache
def name_of(op: OpOverload) -> str:
    """Such as `aten::addmm`, for every overload."""
    return op._schema.name


def returns_an_alias(op: OpOverload) -> bool:
    """As a view does, and an operator that works in place."""
    return op._schema.is_mutable or op.is_view


@cache
def only_views(op: OpOverload) -> bool:
    """It touches no values: a view, a change of shape in place, or a question about a tensor."""
    if op.is_view or op is UNSAFE_VIEW or torch.Tag.inplace_view in op.tags:
        return True
    return op.namespace in ("prim", "profiler") or name_of(op).endswith("::wait_tensor")


def arguments_by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = op._schema.arguments
    defaults = {item.name: item.default_value for item in declared}
    return defaults | dict(zip((item.name for item in declared), args, strict=False)) | kwargs


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an operator changes in place: tensors, or the nodes of a graph."""
    # The batch-norm kernels update their running statistics without declaring it.
    undeclared = "batch_norm" in name_of(op) and "backward" not in name_of(op)
    if not (op._schema.is_mutable or undeclared):
        return
    given = arguments_by_name(op, args, kwargs)
    for item in op._schema.arguments:
        declared = item.alias_info is not None and item.alias_info.is_write
        if declared or (undeclared and item.name.startswith("running_")):
            yield from (leaf for leaf in pytree.tree_leaves(given[item.name]) if leaf is not None)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Schedulers warn if `step` was never called, and a replay does not call it."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_step_hooks(optimizer: torch.optim.Optimizer, besides: Any) -> bool:
    """Whether `optimizer.step` runs any code but its class's, a scheduler's and `besides`."""
    if (patch := vars(optimizer).get("step")) and (
        not hasattr(patch, "_wrapped_by_lr_sched") or patch.__wrapped__ is not type(optimizer).step
    ):
        return True
    return bool(
        # A wrapper around another optimizer may have no such tables.
        getattr(optimizer, "_optimizer_step_pre_hooks", None)
        or getattr(optimizer, "_optimizer_step_post_hooks", None)
        or _global_optimizer_post_hooks
        or any(hook is not besides for hook in _global_optimizer_pre_hooks.values())
    )


def tables_of(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Its own parameters, buffers and children, and the hooks that run in a step."""
    return [vars(module)[name] for name in _MODULE_TABLES]


def hooks_registered() -> int:
    """Grows with each hook that is registered anywhere: on a module, a tensor or an optimizer."""
    return torch.utils.hooks.RemovableHandle.next_id


def global_module_hooks() -> list[dict[Any, Any]]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS]


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Its hooks and its forward, whatever `route_calls` has put in their way."""
    return module._call_impl(*args, **kwargs)


def route_of(module: torch.nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def route_calls(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """As `Module.compile` does. Neither a copy of the module nor a pickle of it keeps this."""
    module._compiled_call_impl = call


def packs_saved_tensors() -> bool:
    """Whether this runs under hooks for saved tensors, as inside `checkpoint`."""
    return packer_of_saved_tensors() is not None


def packer_of_saved_tensors() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread creates."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def when_gradients_are_computed(loss: torch.Tensor, callback: Callable[[], None]) -> None:
    """Calls back at the end of backward, before DDP or FSDP waits for its collectives."""
    loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(callback))


def like_grouped_product(left: torch.Tensor, right: torch.Tensor, groups: int) -> torch.Tensor:
    batch = [groups] if left.dim() == right.dim() else []
    return left.new_empty(*batch, left.shape[-2], right.shape[-1])


class _GroupedProductsInAnyType(TorchDispatchMode):
    """Mixtures of experts use them, and torch's fake kernel takes only bf16."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is GROUPED_MM:
            offsets = arguments_by_name(op, args, kwargs or {})["offs"]
            return like_grouped_product(
                args[0], args[1], len(args[0] if offsets is None else offsets)
            )
        return op(*args, **(kwargs or {}))


def fake_mode() -> Callable[[], Any]:
    """Gives a context, again and again, in which tensors have shapes and devices but no memory."""
    from torch._subclasses import FakeTensorMode

    mode = FakeTensorMode(allow_non_fake_inputs=True)

    @contextmanager
    def faking() -> Iterator[Any]:
        with mode, _GroupedProductsInAnyType():
            yield mode

    return faking


@contextmanager
def fake_tensors() -> Iterator[Any]:
    """`fake_mode` for building a model too."""

    def take_over(parameter: torch.Tensor, converted: torch.Tensor) -> None:
        parameter.data = converted.data

    # `Module.to` swaps fake parameters, which the mode's own weak references forbid.
    with fake_mode()() as mode, replaced(torch.utils, swap_tensors=take_over):
        yield mode


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def real_tensors() -> Any:
    """Suspends `fake_tensors` and every other dispatch mode."""
    return _disable_current_modes()


def has_values(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    storage = tensor.untyped_storage()
    return not hasattr(storage, HOLLOW) and storage.device.type != "meta"


def join_fake_group(rank: int, world_size: int) -> None:
    """Makes this process one rank of a group whose collectives do nothing."""
    import torch.distributed._tools.fake_collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group(
        "fake", rank=rank, world_size=world_size, store=FakeStore()
    )


def group_named(name: str) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(cast(Any, name))


def group_of(arguments: dict[str, Any]) -> torch.distributed.ProcessGroup:
    """A collective operator's process group."""
    c10d = torch.distributed.distributed_c10d
    group = arguments["process_group" if "process_group" in arguments else "group_name"]
    if isinstance(group, torch.ScriptObject):
        group = c10d.ProcessGroup.unbox(group)
    return group_named(group) if isinstance(group, str) else group


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard, with no autograd or dispatch; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def loader_with(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A copy of the same class. A loader lets no one change these, and a subclass has its own
    constructor.
    """
    changed = copy.copy(loader)
    vars(changed).update(settings, _iterator=None)
    return changed


def set_on_loader(loader: DataLoader[Any], **settings: Any) -> None:
    vars(loader).update(settings)


def run_exit_handlers() -> None:
    """What Python does as it exits, and a forked rank does not: loggers flush, files close."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()


def hide_from_transformers(model: torch.nn.Module) -> None:
    """It runs the layers that it should skip if it finds FSDP's mark, to keep ranks in step."""
    for module in model.modules():
        if not isinstance(module, torch.distributed.fsdp.FSDPModule):
            vars(module).pop("_is_fsdp_managed_module", None)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What a view is a view of."""
    return tensor._base


def slots_of(
    model: torch.nn.Module, *, recurse: bool = True
) -> list[tuple[str, dict[str, Any], str]]:
    """Each parameter's and buffer's path, with the dict and the key that hold it."""
    return [
        (f"{path}.{key}" if path else key, table, key)
        for path, module in (model.named_modules() if recurse else [("", model)])
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None
    ]


def buffer_tables(model: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._buffers for module in model.modules() if module._buffers]


def move_own_tensors(module: torch.nn.Module, device: torch.device) -> None:
    if device.type != "cpu":
        module._apply(lambda tensor: tensor.to(device), recurse=False)


def inputs_needing_gradients(count: int) -> list[bool]:
    """Of the running backward node; outside autograd, `count` inputs that all need one."""
    node = running_backward_node()
    return [edge is not None for edge, _ in node.next_functions] if node else [True] * count


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def allocations(profile: torch.autograd.profiler.profile) -> list[int]:
    """Bytes taken (positive) and freed (negative) on the CPU, in order."""
    events: list[Any] = profile.kineto_results.events()  # type: ignore[union-attr]
    memory = [event for event in events if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(memory, key=lambda event: event.start_ns())]
