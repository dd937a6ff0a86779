"""The user's optimizer, made replayable: its rate is a tensor and its state stays in place."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from orchestrator.runtime.backend.torch_private import OPTIMIZER_FLAGS, tensors_in, write_count
from orchestrator.runtime.capture.flat import Flat
from orchestrator.runtime.capture.update.scalars import ScalarsAsTensors

_ELEMENTWISE = (SGD, Adam, AdamW)
# Weights, gradients and two moments of this size each stay in a core's cache, so passes are cheap.
_CACHED_BYTES = 2**18


@dataclass
class Bucket:
    """The weights of one parameter group and type, as the optimizer holds them."""

    group: dict[str, Any]
    weights: list[Tensor]
    gradients: Flat
    rate: Tensor


def step_plainly(optimizer: Optimizer, overflowed: Tensor | None) -> bool:
    """The optimizer's own step, with its hooks. Returns whether it was taken."""
    if overflowed is not None and overflowed:
        return False
    groups = optimizer.param_groups
    fusable = type(optimizer) in (Adam, AdamW) and all(
        not (group["differentiable"] or weight.is_complex())
        and optimizer.state.get(weight, {}).get("step", weight).device == weight.device
        for group in groups
        for weight in group["params"]
    )
    with _setting([(group, {"fused": True, "foreach": False}) for group in groups if fusable]):
        optimizer.step()
    return True


def _wants_fused_kernel(buckets: Sequence[Bucket]) -> bool:
    """It makes one pass over memory, as compiled code does, but rounds otherwise than eager."""
    wholes = [bucket.gradients.whole for bucket in buckets]
    if any(whole.is_complex() for whole in wholes):
        return False
    in_cache = wholes[0].is_cpu and sum(whole.nbytes for whole in wholes) <= _CACHED_BYTES
    return not in_cache or any(bucket.group.get("fused") for bucket in buckets)


def python_state(optimizer: Optimizer) -> dict[str, Any]:
    """The plain values that it keeps outside its groups, such as a count of steps."""
    if type(optimizer) in _ELEMENTWISE:
        return {}
    tables = [vars(optimizer), *optimizer.state.values()]
    found = defaultdict(list)
    for key, value in chain.from_iterable(table.items() for table in tables):
        if isinstance(value, int | float) and key not in OPTIMIZER_FLAGS:
            found[key].append(value)
    return dict(found)


def step_count(optimizer: Optimizer, weight: Tensor) -> float:
    count = optimizer.state.get(weight, {}).get("step", 0)
    return float(count) if type(optimizer) in _ELEMENTWISE else 0.0


@contextmanager
def _setting(changes: list[tuple[dict[str, Any], dict[str, Any]]]) -> Iterator[None]:
    """Changes the keys that each group has, for a while."""
    own = [{key: group[key] for key in new if key in group} for group, new in changes]
    for (group, new), old in zip(changes, own, strict=True):
        group.update({key: new[key] for key in old})
    try:
        yield
    finally:
        for (group, _), old in zip(changes, own, strict=True):
            group.update(old)


class AnyOptimizer:
    """Calls the optimizer itself, tensor by tensor."""

    def __init__(self, optimizer: Optimizer, buckets: Sequence[Bucket], *, compiled: bool) -> None:
        self._optimizer, self._buckets = optimizer, buckets
        self._fused = not compiled and _wants_fused_kernel(buckets)
        self._weights = [weight for bucket in buckets for weight in bucket.weights]
        # Optimizers make their state in their first step, which therefore cannot be captured.
        self.ready = False

    def step(self, overflowed: Tensor | None) -> None:
        changes = []
        for bucket in self._buckets:
            replayable = {"lr": bucket.rate, "foreach": False, "capturable": not bucket.rate.is_cpu}
            if type(self._optimizer) in _ELEMENTWISE:
                replayable["fused"] = self._fused
            changes.append((bucket.group, replayable))
        with _setting(changes):
            _step_unless(overflowed, self._optimizer, self._weights)

    def adopt_state(self) -> None:
        for weight, state in self._optimizer.state.items():
            state.update(
                {k: v.to(weight.device) for k, v in state.items() if isinstance(v, Tensor)}
            )
        self.ready = True

    def after_replay(self) -> None:
        """It has nothing to keep track of."""

    def follows_the_counts(self) -> bool:
        return True


class FlatOptimizer:
    """Runs a twin of an elementwise optimizer over each bucket as one tensor.

    The user's optimizer keeps views of the twin's state, so `state_dict` stays true.
    """

    ready = True

    def __init__(self, optimizer: Optimizer, buckets: Sequence[Bucket], *, compiled: bool) -> None:
        self._fused = not compiled and _wants_fused_kernel(buckets)
        self._step_counts: list[tuple[Tensor, Tensor]] = []
        groups, states = [], {}
        for bucket in buckets:
            whole = Flat.adopting(bucket.weights).whole
            whole.grad = bucket.gradients.whole
            settings = {"params": [whole], "lr": bucket.rate, "foreach": False}
            settings |= {"fused": self._fused, "capturable": self._fused and not whole.is_cpu}
            groups.append(bucket.group | settings)
            states[whole] = self._adopt_state(optimizer, bucket)
        self._weights = list(states)
        self._twin = type(optimizer)(groups)  # type: ignore[call-arg]
        self._twin.state.update(states)
        self.after_replay()

    @staticmethod
    def can_take(optimizer: Optimizer, buckets: Sequence[Bucket]) -> bool:
        if type(optimizer) not in _ELEMENTWISE:
            return False
        # With dampening, SGD's first step differs from a step on zero momentum.
        return not any(b.group.get("dampening") or b.weights[0].is_complex() for b in buckets)

    def after_replay(self) -> None:
        self._writes = [write_count(shown) for shown, _ in self._step_counts]

    def follows_the_counts(self) -> bool:
        """Catches up with steps that were not replays. False if they left some weights out."""
        if self._writes == [write_count(shown) for shown, _ in self._step_counts]:
            return True
        for shown, count in self._step_counts:
            if shown.min() != shown.max():
                return False
            count.copy_(shown[0])
        self.after_replay()
        return True

    def step(self, overflowed: Tensor | None) -> None:
        if not self._fused:
            _step_unless(overflowed, self._twin, self._weights)
        else:
            if overflowed is not None:  # as GradScaler tells a fused optimizer
                vars(self._twin).update(found_inf=overflowed.float(), grad_scale=None)
            self._twin.step()
        for shown, count in self._step_counts:
            shown.copy_(count)

    def _adopt_state(self, optimizer: Optimizer, bucket: Bucket) -> dict[str, Tensor]:
        states = [optimizer.state[weight] for weight in bucket.weights]
        shared = {}
        if isinstance(optimizer, SGD):
            names = ["momentum_buffer"] if bucket.group["momentum"] else []
        else:
            names = ["exp_avg", "exp_avg_sq"]
            if bucket.group["amsgrad"]:
                names.append("max_exp_avg_sq")
            count = torch.tensor(float(states[0].get("step", 0)), device=bucket.rate.device)
            shown = count.repeat(len(states))
            for state, entry in zip(states, shown, strict=True):
                state["step"] = entry
            self._step_counts.append((shown, count))
            shared["step"] = count
        for name in names:
            flat = Flat(bucket.weights)
            for state, view in zip(states, flat.views, strict=True):
                state[name] = view if state.get(name) is None else view.copy_(state[name])
            shared[name] = flat.whole
        return shared


def _step_unless(skip: Tensor | None, optimizer: Optimizer, weights: list[Tensor]) -> None:
    """A graph cannot branch, so it steps and then takes the step back."""
    changed = [] if skip is None else [*weights, *tensors_in(list(optimizer.state.values()))]
    before = [tensor.clone() for tensor in changed]
    with ScalarsAsTensors():
        optimizer.step()
    for tensor, old in zip(changed, before, strict=True):
        assert skip is not None
        tensor.copy_(torch.where(skip, old, tensor))
