"""Tensor-parallel rules for a model that was given none: its own plan, or inferred ones."""

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from orchestrator.runtime.parallel.survey.flow import Flow

_SPLIT_BY = {"colwise": 0, "rowwise": 1}


@dataclass
class Pair:
    """Linear layers whose outputs reach nothing but one further linear layer, by their paths."""

    columns: list[str]
    row: str
    # The parameters that are used on the way, such as those of a norm of each head.
    between: set[Tensor]


def own_plan(model: nn.Module, degree: int) -> list[dict[str, Any]]:
    """That of a transformers model, if it splits plain layers by outputs and by inputs alone."""
    config = getattr(model, "config", None)
    plan = dict(getattr(config, "base_model_tp_plan", None) or {})
    heads = getattr(config, "num_key_value_heads", getattr(config, "num_attention_heads", None))
    embeddings = [path for path, style in plan.items() if style == "embedding_rowwise"]
    plan = {path: style for path, style in plan.items() if path not in embeddings}
    if not plan or not set(plan.values()) <= _SPLIT_BY.keys() or (heads or degree) % degree:
        return []
    rules = [{"match": f"*{path}.weight", "spec": ["tensor"]} for path in embeddings]
    for pattern, style in plan.items():
        layers = {p: m for p, m in model.named_modules() if fnmatchcase(p, f"*{pattern}")}
        if not layers or any(type(layer) is not nn.Linear for layer in layers.values()):
            return []  # an adapter has wrapped them
        rules += [
            r for path, layer in layers.items() for r in _rules(path, layer, _SPLIT_BY[style])
        ]
    return rules


def find_pairs(model: nn.Module, flow: Flow, degree: int, left_out: set[nn.Module]) -> list[Pair]:
    layers = {path: model.get_submodule(path) for path in flow.inputs}
    readers = Counter(source for each in (*flow.inputs.values(), flow.into_loss) for source in each)
    holders = Counter[Any](weight for _, weight in model.named_parameters(remove_duplicate=False))
    free = {p for p, m in layers.items() if m not in left_out and holders[m.weight] == 1}
    pairs = []
    for row, sources in flow.inputs.items():
        columns = [path for path in layers if path in sources]
        outputs, inputs = _sizes(layers[row])
        fits = free >= {row, *columns} and all(readers[path] == 1 for path in columns)
        widths = [inputs, *(_sizes(layers[path])[0] for path in columns)]
        # An adapter's bottleneck has too little work in it to pay for a collective.
        if columns and fits and 2 * inputs >= outputs and not any(n % degree for n in widths):
            between = {source for source in sources if isinstance(source, Tensor)}
            pairs.append(Pair(columns, row, between))
            free -= {row, *columns}
    return pairs


def rules_for(model: nn.Module, pairs: list[Pair]) -> list[dict[str, Any]]:
    sides = [(path, int(path == pair.row)) for pair in pairs for path in (*pair.columns, pair.row)]
    return [rule for path, side in sides for rule in _rules(path, model.get_submodule(path), side)]


def _sizes(layer: Any) -> tuple[int, int]:
    """Of its output and its input."""
    rows, columns = layer.weight.shape
    return (rows, columns) if isinstance(layer, nn.Linear) else (columns, rows)


def _rules(path: str, layer: Any, side: int) -> list[dict[str, Any]]:
    """`side` is 0 for a split by outputs, and 1 by inputs."""
    dim = side if isinstance(layer, nn.Linear) else 1 - side
    rules = [{"match": f"{path}.weight", "spec": [None] * dim + ["tensor"]}]
    if side == 0 and layer.bias is not None:
        rules.append({"match": f"{path}.bias", "spec": ["tensor"]})
    return rules
