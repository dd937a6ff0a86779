"""Leaves outputs split from the layers that are split by outputs to the next one split by inputs.

Whether that is right depends on the code between them, so each kind of pair is tried on a batch.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from orchestrator.runtime.backend.torch_private import has_values
from orchestrator.runtime.parallel import collectives as c
from orchestrator.runtime.parallel.pairs import Pair
from orchestrator.runtime.parallel.tensor import TensorParallel

# A batch's result under the key None, and the gradient of each trained parameter.
Gradients = Callable[[], dict[Tensor | None, Tensor]]
_COUNTS_HEADS = re.compile(r"(.*_)?heads?")
_SPREAD = 0.02


@dataclass
class Pairing:
    # The patterns of the layers before which outputs have to be gathered.
    gathered: list[str] = field(default_factory=list)
    # Replicated parameters that see only a slice, so that their gradients add up.
    partial: set[Tensor] = field(default_factory=set)


def trust(tensor: TensorParallel, pairs: list[Pair]) -> None:
    for pair in pairs:
        tensor.leave_split(pair.columns, True)


def by_pattern(pairs: list[Pair]) -> dict[str, list[Pair]]:
    alike = defaultdict(list)
    for pair in pairs:
        alike[re.sub(r"(?<![^.])\d+(?=\.)", "*", pair.row)].append(pair)
    return alike


def try_pairs(
    tensor: TensorParallel, model: nn.Module, pairs: list[Pair], gradients: Gradients
) -> Pairing:
    found = Pairing()
    with _no_zero_weights(model):
        expected = gradients()
        for pattern, alike in by_pattern(pairs).items():
            columns = [path for pair in alike for path in pair.columns]
            partial = found.partial.union(*(pair.between for pair in alike))
            tensor.leave_split(columns, True)
            # Attention often reshapes by a number of heads or a width that it has stored.
            sizes = [size for pair in alike for size in _stored_sizes(model, pair, tensor)]
            for changed in [[], sizes] if sizes else [[]]:
                for module, name, size in changed:
                    setattr(module, name, size // tensor.axis.size)
                if _agrees(gradients, expected, partial, tensor.axis):
                    found.partial = partial
                    break
                for module, name, size in changed:
                    setattr(module, name, size)
            else:
                found.gathered.append(pattern)
                tensor.leave_split(columns, False)
    return found


@contextmanager
def _no_zero_weights(model: nn.Module) -> Iterator[None]:
    """A gate or an adapter that starts at zero would hide any fault behind it."""
    real = (p for p in model.parameters() if p.is_floating_point() and has_values(p))
    zeros = [parameter.detach() for parameter in real if not parameter.any()]
    for zero in zeros:
        generator = torch.Generator().manual_seed(0)
        zero.copy_(_SPREAD * torch.randn(zero.shape, generator=generator))
    try:
        yield
    finally:
        for zero in zeros:
            zero.zero_()


def _stored_sizes(
    model: nn.Module, pair: Pair, tensor: TensorParallel
) -> list[tuple[nn.Module, str, int]]:
    """Of the modules around the columns, up to the one that holds the row too."""
    width, degree = tensor.input_width(pair.row), tensor.axis.size
    paths = set()
    for path in pair.columns:
        while not f"{pair.row}.".startswith(f"{path}.") and path:
            paths.add(path := path.rpartition(".")[0])
    return [
        (module, name, value)
        for module in map(model.get_submodule, sorted(paths))
        for name, value in vars(module).items()
        if type(value) is int and value % degree == 0
        if value == width or _COUNTS_HEADS.fullmatch(name)
    ]


def _agrees(
    gradients: Gradients,
    expected: dict[Tensor | None, Tensor],
    partial: set[Tensor],
    axis: c.AxisGroup,
) -> bool:
    try:
        found = gradients()
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False  # a shape did not fit, alike on every rank
    if not has_values(expected[None]):
        return True
    found = {key: c.all_reduce(g, axis, 0) if key in partial else g for key, g in found.items()}
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 1e-5 * max(float(tensor.norm()) for tensor in expected.values())
    right = all((found[k] - g).norm() <= 1e-2 * g.norm() + floor for k, g in expected.items())
    return not c.all_reduce(expected[None].new_tensor(float(not right)), axis, 0)
