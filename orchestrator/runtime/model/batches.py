"""What is in a batch, whatever its container: its samples, its tokens, and a digest."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from orchestrator.runtime.backend.trees import PLAIN, Tree


def samples_in(batch: Any) -> int | None:
    """The length that most of its tensors have."""
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):  # its tensors count nodes
        return graphs
    lengths = Counter(len(tensor) for tensor in Tree(batch).tensors if tensor.dim())
    return lengths.most_common(1)[0][0] if lengths else None


def texts_in_one_row(batch: Any) -> int | None:
    """A collator that joins texts in place of padding them starts each one's positions anew."""
    positions = _field(batch, "position_ids")
    if isinstance(positions, Tensor) and positions.dim() == 2 and len(positions) == 1:
        return 1 + int((positions.diff() <= 0).sum())
    return None


def tokens_in(batch: Any, *, guess: bool) -> int | None:
    """Without padding, by a tokenizer's names. `guess` takes any first table of whole numbers."""
    words, mask = (_field(batch, name) for name in ("input_ids", "attention_mask"))
    if isinstance(words, Tensor):
        has_mask = isinstance(mask, Tensor) and mask.shape == words.shape
        return int(mask.count_nonzero()) if has_mask else words.numel()
    tables = (t for t in Tree(batch).tensors if t.dim() == 2 and not t.is_floating_point())
    return next((table.numel() for table in tables), None) if guess else None


def digest_of(batch: Any) -> str:
    """Equal for equal tensors, arrays and plain values."""
    tree, digest = Tree(batch), hashlib.blake2b(digest_size=8)
    for part in _contents([tree.tensors, tree.values]):
        digest.update(part)
    return digest.hexdigest()


def _field(batch: Any, name: str) -> Any:
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        if value.is_nested:
            yield from _contents(value.unbind())
        elif value.layout != torch.strided:
            entries = value.to_sparse().coalesce()
            yield from _contents([entries.indices(), entries.values()])
        else:
            flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
            yield from _contents([tuple(value.shape), flat.view(torch.uint8).numpy()])
    elif isinstance(value, numpy.ndarray | numpy.generic):
        yield from _contents(value.tolist()) if value.dtype == object else [value.tobytes()]
    elif isinstance(value, PLAIN):
        yield repr(value).encode()
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(part)
