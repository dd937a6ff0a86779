"""Convolutions for compiled code on a CPU: channels last throughout, and some as matrix products.

Left alone, Inductor runs forward channels-last and backward as it was recorded, and transposes
every activation between them. These are decompositions: `NotImplemented` keeps the operator.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

_ATEN = torch.ops.aten
_LAST = torch.channels_last


def forward(image: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if windows := _Windows.of(image, weight, *options):
        rows = F.linear(windows.gather(image), weight.flatten(1), bias)
        return rows.view(*windows.grid, -1).permute(0, 3, 1, 2)
    if _are_last(image):
        return NotImplemented
    return _ATEN.convolution(image.contiguous(memory_format=_LAST), weight, bias, *options)


def backward(gradient: Tensor, image: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> Any:
    *options, wanted = rest
    if windows := _Windows.of(image, weight, *options):
        rows = gradient.permute(0, 2, 3, 1).flatten(0, 2)
        return (
            windows.scatter(rows @ weight.flatten(1)) if wanted[0] else None,
            (rows.t() @ windows.gather(image)).view(weight.shape) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )
    if _are_last(gradient, image):
        return NotImplemented
    gradient, image = (tensor.contiguous(memory_format=_LAST) for tensor in (gradient, image))
    return _ATEN.convolution_backward(gradient, image, weight, bias_shape, *rest)


DECOMPOSITIONS = {_ATEN.convolution.default: forward, _ATEN.convolution_backward.default: backward}


def _are_last(*images: Tensor) -> bool:
    return all(image.dim() != 4 or image.is_contiguous(memory_format=_LAST) for image in images)


class _Windows:
    """The patches of an image that a kernel is laid over, one to a row."""

    def __init__(self, image: Tensor, weight: Tensor, stride: Any, padding: Any) -> None:
        self._shape, self._kernel = image.shape, weight.shape[2:]
        self._stride, self._padding = (stride[0], stride[-1]), (padding[0], padding[-1])
        sides = zip(image.shape[2:], self._kernel, self._stride, self._padding, strict=True)
        self.grid = image.shape[0], *((n + 2 * p - k) // s + 1 for n, k, s, p in sides)

    @classmethod
    def of(cls, image: Tensor, weight: Tensor, *options: Any) -> "_Windows | None":
        """None unless a product is quicker.

        oneDNN reorders the weights in every call. Gathering the patches moves less memory than that
        if they are single pixels, or are no more than the kernels.
        """
        stride, padding, dilation, transposed, _, groups = options
        if image.dim() != 4 or transposed or groups != 1 or set(dilation) != {1}:
            return None
        windows = cls(image, weight, stride, padding)
        batch, height, width = windows.grid
        few = statically_known_true(batch * height * width <= weight.shape[0])
        return windows if few or weight.shape[2:] == (1, 1) else None

    def gather(self, image: Tensor) -> Tensor:
        high, wide = self._padding
        padded = F.pad(image.permute(0, 2, 3, 1), (0, 0, wide, wide, high, high))
        pixels = [padded[:, rows, columns] for rows, columns in self._slices()]
        return torch.stack(pixels, -1).flatten(3).flatten(0, 2)

    def scatter(self, patches: Tensor) -> Tensor:
        """The transpose of `gather`."""
        (batch, channels, height, width), (high, wide) = self._shape, self._padding
        pixels = patches.view(*self.grid, channels, -1).unbind(-1)
        blank = patches.new_zeros(batch, height + 2 * high, width + 2 * wide, channels)
        parts = [
            _placed(_placed(pixel, blank[:, rows], 2, columns), blank, 1, rows)
            for pixel, (rows, columns) in zip(pixels, self._slices(), strict=True)
        ]
        padded = sum(parts[1:], parts[0])
        return padded[:, high : high + height, wide : wide + width].permute(0, 3, 1, 2)

    def _slices(self) -> list[tuple[slice, ...]]:
        sides = zip(self._kernel, self._stride, self.grid[1:], strict=True)
        return list(
            product(*([slice(i, i + s * (n - 1) + 1, s) for i in range(k)] for k, s, n in sides))
        )


def _placed(part: Tensor, blank: Tensor, dim: int, where: slice) -> Tensor:
    return blank.slice_scatter(part, dim, where.start, where.stop, where.step)
