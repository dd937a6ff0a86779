"""Shares out a mixture's experts among the ranks of the "tensor" axis.

Those ranks see the same tokens and route them alike. Each runs its own experts, and the results are
summed, so the model's routing code stays as it is.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import has_values
from orchestrator.runtime.parallel import collectives as c
from orchestrator.runtime.parallel.collectives import AxisGroup, with_backward
from orchestrator.runtime.parallel.dropout import on_this_rank_alone
from orchestrator.runtime.parallel.hollow import hollow_out

_STACKED_DIMS = 3


class Experts:
    def __init__(self, model: nn.Module, axis: AxisGroup) -> None:
        self._axis = axis
        mixtures = dict(mixtures_in(model))
        if not mixtures:
            raise InvalidTrial(
                f"parallel.expert={axis.size} finds no experts: a list of modules, or a module of "
                "stacked weights, whose name ends in 'experts'"
            )
        for path, module in mixtures.items():
            if _count(module) % axis.size:
                raise InvalidTrial(
                    f"parallel.expert={axis.size} does not divide the {_count(module)} experts of "
                    f"{path}"
                )
        self._mixtures = [(path, module, _count(module)) for path, module in mixtures.items()]
        self.modules = {module for each in mixtures.values() for module in each.modules()}
        named = {path: dict(module.named_parameters(path)) for path, module in mixtures.items()}
        # By name: the weights that are split by expert, and those that only one rank holds.
        self.stacked = {n for p, m in mixtures.items() if not _is_list(m) for n in named[p]}
        self.unshared = {n for p, m in mixtures.items() if _is_list(m) for n in named[p]}

    def share_out(self, device: torch.device) -> None:
        """The stacked weights are sliced like any others, once they have values."""
        for path, mixture, count in self._mixtures:
            each = count // self._axis.size
            if not _is_list(mixture):
                mixture.num_experts = each  # type: ignore[assignment]
                mixture.forward = partial(self._stacked, mixture.forward, each)
                continue
            for number, expert in enumerate(mixture.children()):
                expert.forward = _OneExpert(
                    f"{path}.{number}", expert.forward, self._axis, number // each
                )
                if number // each != self._axis.position:
                    hollow_out(expert, set(), device)

    def _stacked(
        self, plain: Callable[..., Tensor], count: int, *args: Tensor, **kwargs: Tensor
    ) -> Tensor:
        """As transformers calls them: tokens, each one's experts, and their weights."""
        given = [*args, *kwargs.values()]
        if len(given) != _STACKED_DIMS or given[1].is_floating_point() or given[0].dim() != 2:
            raise InvalidTrial(
                "parallel.expert needs stacked experts to be called with the tokens, the numbers "
                "of their experts, and the weights of those"
            )
        tokens, weights = (
            with_backward(t, c.identity, c.all_reduce, self._axis) for t in given[::2]
        )
        numbers = given[1].flatten() - self._axis.position * count
        is_own = (numbers >= 0) & (numbers < count)
        if has_values(numbers):  # with the first in any case, so that no rank is left with none
            picked = (is_own | (torch.arange(len(numbers), device=numbers.device) == 0)).nonzero()
        else:  # a plan takes the routing to be even
            picked = torch.arange(len(numbers) // self._axis.size)[:, None]
        rows = picked[:, 0] // given[1].shape[1]
        own_weights = weights.flatten()[picked] * is_own[picked]
        results = plain(tokens[rows], numbers[picked].clamp(0, count - 1), own_weights)
        total = results.new_zeros(len(tokens), results.shape[-1]).index_add(0, rows, results)
        return with_backward(total, c.all_reduce, c.identity, self._axis)


class _OneExpert:
    """Its owner runs it and hands the result to the others."""

    def __init__(
        self, name: str, plain: Callable[..., Tensor], axis: AxisGroup, owner: int
    ) -> None:
        self._name = name
        self._plain, self._axis, self._is_own = plain, axis, owner == axis.position
        # The last size and the type of its result, with and without autocast.
        self._forms: dict[bool, tuple[int, torch.dtype]] = {}

    def __call__(self, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            raise InvalidTrial("parallel.expert needs experts that take one tensor, their tokens")
        # So that every rank has a backward pass here, even if only the expert is trained.
        anchor = tokens.new_zeros((), requires_grad=torch.is_grad_enabled())
        tokens = with_backward(tokens + anchor, c.identity, c.all_reduce, self._axis)
        result = None
        if self._is_own:
            # What it draws must not put its owner out of step with the others.
            with seeds.branched(tokens.device, self._name), on_this_rank_alone():
                result = self._plain(tokens, *args, **kwargs)
        width, dtype = self._form(tokens, result)
        if result is None:
            result = (tokens[..., :0].sum(-1, keepdim=True)).expand(*tokens.shape[:-1], width)
        return with_backward(result.to(dtype), c.all_reduce, c.identity, self._axis)

    def _form(self, tokens: Tensor, result: Any) -> tuple[int, torch.dtype]:
        if result is not None and getattr(result, "shape", (0,))[:-1] != tokens.shape[:-1]:
            raise InvalidTrial("parallel.expert needs experts that return one row for each token")
        if not has_values(tokens):
            return (tokens.shape[-1], tokens.dtype) if result is None else _form_of(result)
        key = torch.is_autocast_enabled(tokens.device.type)
        if key not in self._forms:
            by_rank = c.gather_objects(result is not None and _form_of(result), self._axis)
            self._forms[key] = next(filter(None, by_rank))
        return self._forms[key]


def _form_of(result: Tensor) -> tuple[int, torch.dtype]:
    return result.shape[-1], result.dtype


def mixtures_in(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        if name.endswith("experts") and "shared" not in name and _count(module) > 1:
            yield path, module


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _count(module: nn.Module) -> int:
    if _is_list(module):
        return len(list(module.children()))
    weights, count = list(module.parameters()), getattr(module, "num_experts", 0)
    is_stacked = any(weight.dim() == _STACKED_DIMS for weight in weights)
    return count if is_stacked and all(weight.shape[:1] == (count,) for weight in weights) else 0
