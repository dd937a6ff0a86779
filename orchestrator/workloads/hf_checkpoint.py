"""Reads a Hugging Face checkpoint a module at a time, for a model that was built on `meta`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestrator.core.errors import InvalidTrial

_ONE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, name: str, model: Any) -> None:
        from safetensors import safe_open
        from transformers.utils import cached_file

        self._name, self._model, self._open = name, model, safe_open
        try:
            index = cached_file(name, _INDEX)
            parts = set(json.loads(Path(str(index)).read_bytes())["weight_map"].values())
        except OSError:
            parts = {_ONE_FILE}
        try:
            files = [str(cached_file(name, part)) for part in sorted(parts)]
        except OSError:
            raise InvalidTrial(f"workload.meta=true needs {name} in safetensors files") from None
        self._files = {key: file for file in files for key in safe_open(file, "pt").keys()}  # noqa: SIM118
        self._untie_what_differs()
        # A tied weight may be stored under only one of its names.
        self._names: dict[nn.Module, dict[str, list[str]]] = defaultdict(dict)
        for names in _aliases(model):
            for path, _, attribute in (name.rpartition(".") for name in names):
                self._names[model.get_submodule(path)][attribute] = names

    def load(self, module: nn.Module) -> None:
        for attribute, names in self._names[module].items():
            if (key := next(filter(None, map(self._key_of, names)), None)) is None:
                raise InvalidTrial(
                    f"workload.meta=true reads weights by their names, and {self._name} has no "
                    f"{names[0]}; without it, transformers converts the checkpoint"
                )
            stored = self._read(key)
            if stored.shape != (own := getattr(module, attribute)).shape:
                raise InvalidTrial(
                    f"{key} has the shape {tuple(stored.shape)} in {self._name}, and "
                    f"{tuple(own.shape)} in the model"
                )
            own.copy_(stored)

    def _untie_what_differs(self) -> None:
        """As `from_pretrained` does. T5's class ties its head, and Flan-T5 has one of its own."""
        for names in _aliases(self._model):
            stored = [(name, key) for name in names if (key := self._key_of(name))]
            if len(stored) < 2:
                continue
            first = self._read(stored[0][1])
            for name, key in stored[1:]:
                if not torch.equal(self._read(key), first):
                    path, _, attribute = name.rpartition(".")
                    untie(self._model.get_submodule(path), attribute)

    def _key_of(self, name: str) -> str | None:
        spellings = name, name.removeprefix(f"{self._model.base_model_prefix}.")
        return next(filter(self._files.__contains__, spellings), None)

    def _read(self, key: str) -> torch.Tensor:
        return self._open(self._files[key], "pt").get_tensor(key)


def untie(module: nn.Module, attribute: str) -> None:
    """Gives the module a tensor of its own, with no values yet."""
    tied = getattr(module, attribute)
    own = torch.empty_like(tied)
    is_parameter = isinstance(tied, nn.Parameter)
    setattr(module, attribute, nn.Parameter(own, tied.requires_grad) if is_parameter else own)


def _aliases(model: nn.Module) -> list[list[str]]:
    """The names of each tensor."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    return list(names.values())
