"""All that follows backward, at fixed addresses and with no host sync.

Low-precision gradients are copied to fp32 ones, unscaled, measured and clipped; the optimizer
steps unless they overflowed; the masters are copied back; the loss scale moves.
"""

import gc
import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any, cast
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.device import is_accelerator
from orchestrator.runtime.backend.torch_private import (
    dict_version,
    foreach_add_,
    foreach_copy_,
    mark_as_stepped,
    tensors_in,
)
from orchestrator.runtime.capture.flat import Flat, is_large
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.capture.update.eager import needs_closure
from orchestrator.runtime.capture.update.optimizers import (
    AnyOptimizer,
    Bucket,
    FlatOptimizer,
    python_state,
    step_count,
    step_plainly,
)
from orchestrator.runtime.model.recipe import Recipe

ADVICE = "capture=compile and capture=eager leave the optimizer as it is"
_NOT_SETTINGS = {"params": None, "lr": None, "initial_lr": None}
_GRAD = attrgetter("grad")


class LossScale:
    """`torch.amp.GradScaler`'s rule and defaults, as tensor operators."""

    _GROW_AFTER = 2000

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), 2.0**16, device=device)
        self.clean_steps = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        clean = torch.where(overflowed, 0, self.clean_steps + 1)
        grow = clean == self._GROW_AFTER
        self.value.mul_(torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0)))
        self.clean_steps.copy_(torch.where(grow, 0, clean))


def _gradient_factor(
    squared_norm: Tensor, limit: float | None, scale: LossScale | None, grad_norm: Tensor
) -> tuple[Any, Tensor | None]:
    """What unscales and clips the gradients, and whether they overflowed. Sets `grad_norm`."""
    norm = squared_norm.sqrt()
    factor: Any = 1.0
    if scale is not None:
        factor = scale.value.reciprocal()
        norm = norm * factor
    if limit is not None:
        factor = factor * (limit / (norm + 1e-6)).clamp(max=1.0)  # as clip_grad_norm_ does
        grad_norm.copy_(norm)
    return factor, None if scale is None else ~norm.isfinite()


# The static updates in use. Weights and state that one has moved into its buffers stay there.
_LIVE: "WeakSet[StaticUpdate]" = WeakSet()


class StaticUpdate:
    def __init__(
        self,
        recipe: Recipe,
        used: Sequence[Tensor],
        scale: LossScale | None,
        grad_norm: Tensor,
        *,
        compiled: bool,
    ) -> None:
        """`used` are the parameters that get a gradient. `grad_norm` is written at each step."""
        self._recipe, self._scale, self._grad_norm = recipe, scale, grad_norm
        optimizer = self.optimizer = cast(torch.optim.Optimizer, recipe.optimizer)
        self.needs_norm = scale is not None or recipe.clip_grad_norm is not None
        self._buckets: list[Bucket] = []
        # Where backward's results go: the model's parameters, and their gradients' buffer.
        self._inboxes: list[tuple[list[Tensor], Flat]] = []
        self._lowered: list[tuple[list[Tensor], list[Tensor]]] = []
        for group, parameters in _in_buckets(recipe, used):
            self._add_bucket(group, parameters)
        self.parameters = [parameter for members, _ in self._inboxes for parameter in members]
        self.gradients = [view for _, flat in self._inboxes for view in flat.views]
        self._gradient_of = dict(zip(self.parameters, self.gradients, strict=True))
        self._attached = dict(self._gradient_of)  # and the masters
        for bucket in self._buckets:
            self._attached |= zip(bucket.weights, bucket.gradients.views, strict=True)
        self.outboxes = [*self.gradients, *(flat.small for _, flat in self._inboxes)]
        sharers = _sharing(optimizer, self._gradient_of.keys())
        self.shares_the_optimizer = any(other.optimizer is optimizer for other in sharers)
        self._rule: FlatOptimizer | AnyOptimizer
        if recipe.copies or sharers or not FlatOptimizer.can_take(optimizer, self._buckets):
            self._rule = AnyOptimizer(optimizer, self._buckets, compiled=compiled)
        else:
            self._rule = FlatOptimizer(optimizer, self._buckets, compiled=compiled)
        self.compiled = compiled
        self._rates: list[Any] = [None] * len(self._buckets)
        self._settings, self._trained = self.settings(), recipe.trained()
        self._addresses = self._current_addresses()
        self._note_contents()
        self.attach()
        mark_as_stepped(optimizer)
        _LIVE.add(self)

    @property
    def ready(self) -> bool:
        """False while the next step has to run uncaptured."""
        return self._rule.ready

    def retire(self) -> None:
        _LIVE.discard(self)

    def is_outdated(self, weights_may_have_changed: bool) -> bool:
        """Whether the optimizer has other groups or state, or its weights were moved or frozen."""
        if not self._is_untouched():
            if not _identical(self._current_contents(), self._contents):
                return True
            self._note_contents()
        if weights_may_have_changed and not (
            self._current_addresses() == self._addresses
            and _identical(self._recipe.trained(), self._trained)
        ):
            return True
        return not self._rule.follows_the_counts()

    def settings(self) -> list[dict[str, Any]]:
        groups = [group | _NOT_SETTINGS for group in self.optimizer.param_groups]
        return [*groups, python_state(self.optimizer)]

    def changed_setting(self) -> str | None:
        """The name of one that a replay would get wrong."""
        if (settings := self.settings()) == self._settings:
            return None
        pairs = zip(settings, self._settings, strict=True)
        keys = (key for now, was in pairs for key in now | was if now.get(key) != was.get(key))
        return next(keys, None)

    def before_step(self) -> None:
        """The host's part: passes the schedule's rate on."""
        for index, bucket in enumerate(self._buckets):
            rate = bucket.group.get("lr", 0.0)
            if isinstance(rate, Tensor) or rate != self._rates[index]:
                bucket.rate.fill_(rate)
                self._rates[index] = None if isinstance(rate, Tensor) else rate

    def attach_after_zero_grad(self) -> None:
        if self.parameters[0].grad is not self.gradients[0]:
            self.attach()

    def after_replay(self) -> None:
        self._rule.after_replay()

    def zero(self) -> None:
        for _, flat in self._inboxes:
            flat.whole.zero_()

    def receive(
        self, gradients: Mapping[Tensor, Tensor], *, add: bool, in_a_graph: bool = True
    ) -> None:
        """`gradients` are by parameter."""
        compiled = self.compiled and in_a_graph
        rest = dict(gradients)
        for members, flat in self._inboxes if compiled else ():
            small = members[: flat.small_count]
            if small and all(parameter in rest for parameter in small):
                flat.fill_small([rest.pop(parameter) for parameter in small], add=add)
        targets, values = [self._gradient_of[p] for p in rest], list(rest.values())
        if compiled:  # which can then compute each in its place
            for target, value in zip(targets, values, strict=True):
                (target.add_ if add else target.copy_)(value)
        elif targets:
            (foreach_add_ if add else foreach_copy_)(targets, values)

    def take_back_gradients(self) -> list[Tensor]:
        """After hooks, which may have put a new `.grad` in place. Returns those left with none."""
        if self._is_attached():
            return []
        now = {p: p.grad for p, own in self._gradient_of.items() if p.grad is not own}
        for parameter, gradient in now.items():
            own = self._gradient_of[parameter]
            own.zero_() if gradient is None else own.copy_(gradient.detach())
        self.attach()
        return [parameter for parameter, gradient in now.items() if gradient is None]

    def skip(self, unreached: Collection[Tensor]) -> None:
        """Makes the optimizer's own step pass over these."""
        for parameter in unreached:
            self._gradient_of[parameter].zero_()
            parameter.grad = self._recipe.masters.get(parameter, parameter).grad = None

    def all_reduce(self) -> None:
        for _, flat in self._inboxes:
            dist.all_reduce(flat.whole, group=self._recipe.group)

    def run(self, *, replayable: bool) -> None:
        for bucket, (_, inbox) in zip(self._buckets, self._inboxes, strict=True):
            if inbox is not bucket.gradients:
                bucket.gradients.whole.copy_(inbox.whole)
        self.apply(self.squared_norm() if self.needs_norm else None, replayable=replayable)

    def squared_norm(self) -> Tensor:
        """This rank's share of it, if the weights are shards."""
        squares = []
        for bucket in self._buckets:
            copies = self._recipe.copies.get(bucket.weights[0], 1)
            square = bucket.gradients.squared_norm()
            squares.append(square if copies == 1 else square / copies)
        return sum(squares[1:], squares[0])

    def apply(self, squared_norm: Tensor | None, *, replayable: bool) -> None:
        overflowed = None
        if squared_norm is not None:
            limit = self._recipe.clip_grad_norm
            factor, overflowed = _gradient_factor(squared_norm, limit, self._scale, self._grad_norm)
            for bucket in self._buckets:
                bucket.gradients.whole.mul_(factor)
        if replayable:
            self._rule.step(overflowed)
        elif step_plainly(self.optimizer, overflowed):
            self._after_plain_step()
        for parameters, masters in self._lowered:
            foreach_copy_(parameters, masters)
        if self._scale is not None and overflowed is not None:
            self._scale.update(overflowed)

    def attach(self) -> None:
        """Makes the buffers the parameters' `.grad`."""
        if self._is_attached():
            return
        # The optimizer would apply an old gradient of a parameter that is not here.
        for parameter in self._trained:
            parameter.grad = None
        self.optimizer.zero_grad()
        for tensor, gradient in self._attached.items():
            tensor.grad = gradient

    def _after_plain_step(self) -> None:
        if isinstance(self._rule, AnyOptimizer) and not self._rule.ready:
            self._rule.adopt_state()
            self._note_contents()

    def _is_attached(self) -> bool:
        return all(map(is_, map(_GRAD, self._attached), self._attached.values()))

    def _add_bucket(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        weights = [self._recipe.masters.get(parameter, parameter) for parameter in parameters]
        # A Python float's precision, except where fused kernels insist on less.
        precise = torch.float32 if is_accelerator(self._recipe.device) else torch.float64
        rate = torch.zeros((), dtype=precise, device=self._recipe.device)
        self._buckets.append(bucket := Bucket(group, weights, Flat(weights), rate))
        has_masters = weights[0] is not parameters[0]
        self._inboxes.append((parameters, Flat(parameters) if has_masters else bucket.gradients))
        if has_masters:
            self._lowered.append((parameters, weights))

    def _note_contents(self) -> None:
        optimizer = self.optimizer
        self._contents = self._current_contents()
        self._tables = [optimizer.state, *optimizer.state.values()]
        self._writes = sum(map(dict_version, self._tables))
        self._groups = [(group, list(group["params"])) for group in optimizer.param_groups]

    def _is_untouched(self) -> bool:
        """Far quicker than comparing the contents."""
        optimizer = self.optimizer
        if optimizer.state is not self._tables[0] or len(optimizer.param_groups) != len(
            self._groups
        ):
            return False
        for group, (was, weights) in zip(optimizer.param_groups, self._groups, strict=True):
            if group is not was or not _identical(group["params"], weights):
                return False
        return sum(map(dict_version, self._tables)) == self._writes

    def _current_contents(self) -> list[Any]:
        """The optimizer's groups, their weights, and each tensor of its state."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        weights = chain.from_iterable(map(itemgetter("params"), groups))
        return [*groups, *weights, *tensors_in(list(state.values()))]

    def _current_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.parameters))


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _sharing(optimizer: torch.optim.Optimizer, parameters: Set[Tensor]) -> list[StaticUpdate]:
    def find() -> list[StaticUpdate]:
        return [
            static
            for static in _LIVE
            if static.optimizer is optimizer or parameters & set(static.parameters)
        ]

    if find():
        gc.collect()  # a step that the user has dropped may still be in a cycle
    return find()


def check_optimizer(recipe: Recipe, mode: str) -> None:
    if needs_closure(recipe.optimizer):
        step = inspect.unwrap(cast(Any, type(recipe.optimizer)).step).__code__
        hazard = Hazard(
            f"{type(recipe.optimizer).__name__} evaluates the loss again and decides on the host "
            "how often",
            ((step.co_filename, step.co_firstlineno),),
        )
        raise InvalidTrial(f"capture={mode} cannot replay this step: {hazard}. {ADVICE}")


def _in_buckets(
    recipe: Recipe, used: Sequence[Tensor]
) -> list[tuple[dict[str, Any], list[Tensor]]]:
    """Those of one group, type and count of steps can be updated as one tensor."""
    optimizer = cast(torch.optim.Optimizer, recipe.optimizer)
    by_weight = {recipe.masters.get(parameter, parameter): parameter for parameter in used}
    found = []
    for group in optimizer.param_groups:
        by_type = defaultdict(list)
        for weight in group["params"]:
            if (parameter := by_weight.get(weight)) is not None:
                kind = parameter.dtype, weight.dtype, recipe.copies.get(weight)
                by_type[kind, step_count(optimizer, weight)].append(parameter)
        found += [(group, sorted(parameters, key=is_large)) for parameters in by_type.values()]
    if not found:
        raise InvalidTrial("the loss depends on none of the optimizer's parameters")
    return found
