"""Reads a Hugging Face checkpoint a module at a time, for a model that was built on `meta`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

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
        # A tied weight is stored under only one of its names.
        aliases = defaultdict(list)
        for key, tensor in model.state_dict(keep_vars=True).items():
            aliases[tensor].append(key)
        self._names: dict[nn.Module, dict[str, list[str]]] = defaultdict(dict)
        for names in aliases.values():
            for path, _, attribute in (name.rpartition(".") for name in names):
                self._names[model.get_submodule(path)][attribute] = names

    def load(self, module: nn.Module) -> None:
        for attribute, names in self._names[module].items():
            prefix = f"{self._model.base_model_prefix}."
            spellings = (key for name in names for key in (name, name.removeprefix(prefix)))
            if (key := next(filter(self._files.__contains__, spellings), None)) is None:
                raise InvalidTrial(
                    f"workload.meta=true reads weights by their names, and {self._name} has no "
                    f"{names[0]}; without it, transformers converts the checkpoint"
                )
            stored = self._open(self._files[key], "pt").get_tensor(key)
            if stored.shape != (own := getattr(module, attribute)).shape:
                raise InvalidTrial(
                    f"{key} has the shape {tuple(stored.shape)} in {self._name}, and "
                    f"{tuple(own.shape)} in the model"
                )
            own.copy_(stored)
