"""Many tensors in one buffer, so that a step touches them all with one operator."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from orchestrator.core.partitioning import FLAT_ALIGNMENT, FLAT_ROW, flat_length
from orchestrator.runtime.backend.torch_private import has_values

# Each flat buffer that holds weights, by the storages of its parts.
_WHOLES: "WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]" = WeakKeyDictionary()


def is_large(tensor: Tensor) -> bool:
    """Whether its memory costs more than an operator's launch does."""
    return tensor.numel() >= 2**17


def storage_around(part: torch.UntypedStorage) -> torch.UntypedStorage:
    return _WHOLES.get(part, part)


class Flat:
    """`whole` is zeros at first; `views` are its parts, shaped and laid out as `like`.

    `small` is the start of it, up to the first large part.
    """

    def __init__(self, like: Sequence[Tensor]) -> None:
        self._gaps = [-tensor.numel() % FLAT_ALIGNMENT for tensor in like]
        starts = [0, *accumulate(t.numel() + gap for t, gap in zip(like, self._gaps, strict=True))]
        length = flat_length([tensor.numel() for tensor in like])
        self.whole = like[0].new_zeros(length, requires_grad=False)
        self.views = [
            self._part(start, torch.empty_like(tensor, device="meta"))
            for tensor, start in zip(like, starts, strict=False)
        ]
        self.small_count = len(list(takewhile(lambda tensor: not is_large(tensor), like)))
        self.small = self._part(0, torch.empty(starts[self.small_count], device="meta"))

    def _part(self, start: int, like: Tensor) -> Tensor:
        """With a storage of its own over the same bytes, so that savers take it to be separate."""
        if not has_values(self.whole):  # in a plan, where a storage cannot be cut
            return self.whole.as_strided(like.shape, like.stride(), start)
        width = self.whole.element_size()
        own = self.whole.untyped_storage()[start * width : (start + like.numel()) * width]
        return self.whole.new_empty(0).set_(own, 0, like.shape, like.stride())

    def fill_small(self, tensors: Sequence[Tensor], *, add: bool) -> None:
        pieces = []
        for tensor, view, gap in zip(tensors, self.views, self._gaps, strict=False):
            order = sorted(range(view.dim()), key=view.stride, reverse=True)
            pieces.append((tensor if view.is_contiguous() else tensor.permute(order)).reshape(-1))
            if gap:
                pieces.append(tensor.new_zeros(gap))
        (self.small.add_ if add else self.small.copy_)(torch.cat(pieces))

    @classmethod
    def adopting(cls, tensors: Sequence[Tensor]) -> "Flat":
        """Moves the tensors' data into a new buffer. They stay the same Python objects."""
        flat = cls(tensors)
        for tensor, view in zip(tensors, flat.views, strict=True):
            tensor.data = view.copy_(tensor.detach())
            _WHOLES[view.untyped_storage()] = flat.whole.untyped_storage()
        return flat

    def squared_norm(self) -> Tensor:
        """In two stages: one fp32 sum over a whole model loses the small terms."""
        values = torch.view_as_real(self.whole) if self.whole.is_complex() else self.whole
        precise = torch.promote_types(values.dtype, torch.float32)
        rows = torch.linalg.vector_norm(values.view(-1, FLAT_ROW), dim=1, dtype=precise)
        return rows.square().sum()
