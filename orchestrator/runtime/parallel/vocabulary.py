"""Cross-entropy over logits that are split by class, without gathering them.

Torch's `loss_parallel` takes over every cross-entropy, and fails on a second, unsplit one.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from orchestrator.runtime.parallel import collectives as c
from orchestrator.runtime.parallel.collectives import AxisGroup, with_backward
from orchestrator.runtime.parallel.interception import intercept


@cache
def intercept_cross_entropy() -> None:
    """It stays as it is for logits that are not split."""
    plain = F.cross_entropy

    def cross_entropy(input: Tensor, target: Tensor, *args: Any, **options: Any) -> Tensor:
        if not isinstance(input, DTensor):
            return plain(input, target, *args, **options)
        usual = {"weight": None, "reduction": "mean", "label_smoothing": 0.0}
        simple = not args and all(options.get(key, value) == value for key, value in usual.items())
        if simple and input.placements == (Shard(1),) and target.dim() == 1:
            axis = AxisGroup.of(input.device_mesh, "tensor")
            return _mean_loss(input.to_local(), target, axis, options.get("ignore_index", -100))
        return plain(input.full_tensor(), target, *args, **options)

    intercept("cross_entropy", cross_entropy)


def _mean_loss(logits: Tensor, target: Tensor, axis: AxisGroup, ignored: int) -> Tensor:
    logits, classes = logits.float(), logits.shape[1]
    own = target - axis.position * classes
    chosen = logits.gather(1, own.clamp(0, classes - 1)[:, None])[:, 0] * (
        (own >= 0) & (own < classes)
    )
    # Two numbers a row travel, in place of the row.
    both = torch.stack([logits.logsumexp(1), chosen])[None]
    normalisers, chosen = with_backward(both, c.all_gather, c.split, axis).unbind(1)
    counted = target != ignored
    return ((normalisers.logsumexp(0) - chosen.sum(0)) * counted).sum() / counted.sum()
