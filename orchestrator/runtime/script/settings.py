"""A spec's settings, applied to a script's modules, optimizers and loaders from outside.

Only calls that record gradients are changed, so evaluation runs as the script wrote it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.options import FP32, PRECISIONS, SELECTIVE
from orchestrator.core.spec import Spec
from orchestrator.host.patching import replaced
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.torch_private import (
    call_module,
    packs_saved_tensors,
    set_on_loader,
)
from orchestrator.runtime.backend.trees import map_tensors
from orchestrator.runtime.capture.graphs.devices import Graphs, graphs_for
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.flops.counter import is_counting
from orchestrator.runtime.model.assembly import transformed
from orchestrator.runtime.model.blocks import members
from orchestrator.runtime.model.loading import loader_changes
from orchestrator.runtime.model.precision import dtype_of
from orchestrator.runtime.model.recompute import chosen, recomputing_forward
from orchestrator.runtime.script.captured import CapturedModule
from orchestrator.runtime.script.tail import Tail

# They run uncaptured: lazy state is made in them, and each optimizer is found.
PLAIN_STEPS = 2


class Settings:
    def __init__(self, spec: Spec, refuse: Callable[[str], None]) -> None:
        """`refuse` is told why a setting cannot be applied. If it returns, that is left out."""
        self.spec, self.refuse, self.steps = spec, refuse, 0
        # Whether graphs are recorded again from time to time.
        self.checks = True
        # The keys that have had an effect.
        self.applied: set[str] = set()
        self._graphs: dict[torch.device, Graphs] = {}
        self._modules = WeakSet[_Module]()
        self._tails = WeakKeyDictionary[Optimizer, Tail | None]()
        self._has_loader = False
        # What the script has chosen itself.
        self.script_compiles = False
        self.own_precision: str | None = None
        self.device = torch.device("cpu")
        self._mode = spec.capture_mode
        if spec.compiles:
            inductor.require_compiler(spec.capture_mode.name)
            inductor.draw_random_numbers_as_eager()

    def for_module(self, module: nn.Module, plain: Callable[..., Any]) -> "_Module":
        self._modules.add(applied := _Module(self, module, plain))
        return applied

    def graphs_on(self, device: torch.device) -> Graphs:
        if device not in self._graphs:
            mode = self.spec.capture_mode
            self._graphs[device] = graphs_for(device, mode.name, compiled=mode.compiles)
        return self._graphs[device]

    @property
    def captures(self) -> int:
        """Grows whenever anything is captured or compiled, by the script too."""
        count = inductor.graphs_compiled()
        if self._mode.captures_update:
            count += sum(tail.update.captures for tail in self._tails.values() if tail)
            count += sum(module.captured.captures for module in self._modules if module.captured)
        return count

    def notes(self) -> list[str]:
        return [note for graphs in self._graphs.values() for note in graphs.notes]

    def after_step(self) -> None:
        self.steps += 1
        if self.steps == PLAIN_STEPS:
            self.script_compiles = bool(inductor.graphs_compiled())
        elif self.steps == PLAIN_STEPS + 1:
            self._check_all_applied()

    def update(self, optimizer: Optimizer, plain: Any, closure: Callable[[], Any] | None) -> Any:
        tail = self._tail_of(optimizer, closure) if self._mode.captures_update else None
        if tail is None:
            return plain(closure=closure) if closure else plain()
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            tail.step(plain)
        except InvalidTrial as error:
            self._tails[optimizer] = None
            self.refuse(str(error))
            plain()
        return loss

    def apply_to_loader(self, loader: DataLoader[Any]) -> None:
        self._has_loader = True
        try:
            changes = loader_changes(loader, self.spec.loader)
        except InvalidTrial as error:
            self.refuse(str(error))
            return
        if any(getattr(loader, name) != value for name, value in changes.items()):
            self.applied.add("loader")
        set_on_loader(loader, **changes)

    def _tail_of(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Tail | None:
        mode = self._mode
        if self.steps < PLAIN_STEPS:
            return None
        if optimizer not in self._tails:
            self._tails[optimizer] = None
            try:
                if closure and not type(optimizer).__module__.startswith("torch.optim."):
                    raise InvalidTrial(
                        f"capture={mode.name} cannot tell when {type(optimizer).__name__} calls "
                        "its closure. Use capture=compile"
                    )
                device = optimizer.param_groups[0]["params"][0].device
                self._tails[optimizer] = Tail(optimizer, self.graphs_on(device))
            except InvalidTrial as error:
                self.refuse(str(error))
        return self._tails[optimizer]

    def _check_all_applied(self) -> None:
        spec, mode = self.spec, self.spec.capture_mode
        no_call = "no module of the script is called with gradients enabled, outside torch.compile"
        loader = " ".join(f"loader.{k}={str(v).lower()}" for k, v in spec.loader_settings.items())
        no_loader = "the script already sets that" if self._has_loader else "it has no DataLoader"
        missing = {
            "capture": (mode.compiles or mode.replays_whole_step) and (mode.name, no_call),
            "precision": spec.number_format is not FP32 and (spec.precision, no_call),
            "checkpointing": spec.checkpointing
            and (
                str(spec.checkpointing).lower(),
                "the model has no nn.Sequential or nn.ModuleList of blocks",
            ),
            "transform": spec.transform and (spec.transform["_target_"], no_call),
        }
        for key, reason in missing.items():
            if reason and key not in self.applied:
                self.refuse(f"{key}={reason[0]} has no effect: {reason[1]}")
        if loader and "loader" not in self.applied:
            self.refuse(f"{loader} has no effect: {no_loader}")


class _Module:
    """One outermost module."""

    def __init__(self, settings: Settings, module: nn.Module, plain: Callable[..., Any]) -> None:
        self._settings, self._spec, self._module = settings, settings.spec, module
        self._plain = self._inner = plain
        self._parameters = list(module.parameters())
        self._device = self._parameters[0].device
        self._is_set_up = self._casts = False
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.captured: CapturedModule | None = None
        mode = self._spec.capture_mode
        self._to_capture = mode.compiles or mode.replays_whole_step
        # What stands for the module's call.
        self.run: Callable[..., Any] = self._call

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._plain(*args, **kwargs)
        if not self._is_set_up:
            return self._first_call(args, kwargs)
        if self._to_capture and self._settings.steps >= PLAIN_STEPS:
            self._begin_capturing()
        if not (self.captured or self._forwards or self._casts):
            if self._inner is self._plain and not self._to_capture:
                self.run = self._plain
            return self._inner(*args, **kwargs)
        if self.captured is None or is_counting() or packs_saved_tensors():
            return self._run(*args, **kwargs)
        try:
            return self.captured(args, kwargs, checks=self._settings.checks)
        except Hazard as hazard:
            self.captured, name = None, self._spec.capture_mode.name
            self._refuse(
                f"capture={name} cannot replay {type(self._module).__name__}: {hazard}. Use "
                "capture=compile_harvest or capture=harvest, or change that code"
            )
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._forwards or self._casts):
            return self._inner(*args, **kwargs)
        with self._recomputing(), self._precision():
            output = self._inner(*args, **kwargs)
        return map_tensors(_widened, output) if self._casts else output

    def _first_call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Also finds out whether the script makes one of the settings itself."""
        self._is_set_up, spec = True, self._spec
        self._device = self._settings.device = self._parameters[0].device
        self._note_precision(self._device.type)
        if packs_saved_tensors() and (spec.number_format is not FP32 or spec.checkpointing):
            self._refuse(f"the script already checkpoints {type(self._module).__name__}")
            return self._plain(*args, **kwargs)
        if spec.transform:
            self._transform()
        if spec.checkpointing:
            self._checkpoint()
        if spec.number_format is not FP32:
            self._set_precision()
        found: set[str] = set()
        with self._recomputing(), self._precision(), self._surveying(found):
            output = self._inner(*args, **kwargs)
        output = map_tensors(_widened, output) if self._casts else output
        if self._casts and "precision" in found:
            self._casts = False
            self._refuse(f"precision={spec.precision}: the script already uses autocast")
        if "checkpointing" in found:
            self._forwards = {}
            self._refuse("checkpointing=true: the script already checkpoints its blocks")
        return output

    def _transform(self) -> None:
        self._settings.applied.add("transform")
        model = transformed(self._module, self._spec.transform)
        if set(model.parameters()) != set(self._parameters):
            raise InvalidTrial(
                f"transform._target_={self._spec.transform['_target_']} makes other parameters "
                "than the script's optimizer holds"
            )
        if model is not self._module:
            self._inner = partial(call_module, model)

    def _checkpoint(self) -> None:
        kind = self._spec.checkpointing
        self._forwards = {
            block: recomputing_forward(block, selective=kind == SELECTIVE)
            for block in chosen(members(self._module), kind)
        }
        if self._forwards:
            self._settings.applied.add("checkpointing")

    def _set_precision(self) -> None:
        precision, kind = self._spec.number_format, self._device.type
        self._settings.applied.add("precision")
        types = {weight.dtype for weight in self._parameters if weight.is_floating_point()}
        if torch.is_autocast_enabled(kind):
            self._refuse(f"precision={precision.name}: the script already uses autocast")
        elif types != {torch.float32}:
            odd = next(iter(types - {torch.float32}), None)
            self._refuse(f"precision={precision.name}: the script's weights are {odd}, not fp32")
        elif precision.allows_tf32 and torch.backends.cuda.matmul.allow_tf32:
            self._refuse(f"precision={precision.name}: the script already allows it")
        elif precision.allows_tf32:  # for the whole process, since backward needs it too
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        else:
            self._casts = True

    def _note_precision(self, kind: str) -> None:
        casts = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if casts else self._parameters[0].dtype
        for precision in PRECISIONS.values():
            if precision.is_low and not precision.convert and dtype_of(precision) == dtype:
                self._settings.own_precision = precision.name

    def _begin_capturing(self) -> None:
        self._to_capture, mode, options = False, self._spec.capture_mode, self._spec.capture_options
        self._settings.applied.add("capture")
        if self._settings.script_compiles:
            self._refuse(
                f"capture={mode.name}: the script already calls torch.compile. Turn that off, or "
                "use capture=harvest"
            )
        elif len(getattr(self._module, "device_ids", ())) > 1:
            self._refuse(f"capture={mode.name} cannot take nn.DataParallel on several GPUs")
        elif mode.replays_whole_step:
            graphs = self._settings.graphs_on(self._device)
            self.captured = CapturedModule(self._module, self._run, graphs)
        elif options.blocks:
            for block in members(self._module):
                forward = self._forwards.get(block, block.forward)
                self._forwards[block] = torch.compile(forward, mode=options.mode)
            if not self._forwards:
                self._refuse("capture.blocks: the model has no nn.Sequential or nn.ModuleList")
        else:
            inner = self._inner
            compiled = torch.compile(lambda *args, **kw: inner(*args, **kw), mode=options.mode)
            self._inner = inductor.true_to_eager(compiled)

    def _refuse(self, reason: str) -> None:
        self._settings.refuse(reason)

    def _precision(self) -> Any:
        if not self._casts:
            return ExitStack()
        dtype = dtype_of(self._spec.number_format)
        return torch.autocast(self._device.type, dtype, cache_enabled=self.captured is None)

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """Only during the call, so that a copy or a checkpoint of the model keeps none of it."""
        own = {block: vars(block).get("forward") for block in self._forwards}
        for block in own:
            vars(block)["forward"] = self._forwards[block]
        try:
            yield
        finally:
            for block, forward in own.items():
                del vars(block)["forward"]
                vars(block).update({"forward": forward} if forward else {})

    @contextmanager
    def _surveying(self, found: set[str]) -> Iterator[None]:
        enter = torch.autocast.__enter__

        def entered(context: torch.autocast) -> Any:
            result = enter(context)
            if torch.is_autocast_enabled(context.device):
                found.add("precision")
                self._note_precision(context.device)
            return result

        def before_block(*_: Any) -> None:
            if packs_saved_tensors() or not torch.is_grad_enabled():
                found.add("checkpointing")

        with ExitStack() as stack:
            if not inductor.is_compiled(self._module):  # a compiler would trace the patch
                stack.enter_context(replaced(torch.autocast, __enter__=entered))
            for block in self._forwards:
                if any(weight.requires_grad for weight in block.parameters()):
                    stack.enter_context(block.register_forward_pre_hook(before_block))
            yield


def _widened(tensor: Tensor) -> Tensor:
    """The script's loss gets the type that it was written for."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
