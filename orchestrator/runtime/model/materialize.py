"""Gives a model that was built on `meta` its values on the device, a few modules at a time."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import has_values


class Materializer:
    """Each module is seeded by its path, so the weights are the same in every layout."""

    def __init__(
        self,
        model: nn.Module,
        init: Callable[[nn.Module], None] | None,
        seed: int,
        device: torch.device,
    ) -> None:
        self._init, self._seed, self._device = init, seed, device
        self._paths = {module: path for path, module in model.named_modules()}
        self.needed = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        # So that tied weights stay tied.
        self._made: dict[Tensor, Tensor] = {}

    def fill(self, modules: Iterable[nn.Module]) -> None:
        allocated = [module for module in modules if self._allocate(module)]
        for module in allocated:
            path = self._paths[module]
            seeds.seed_libraries(seed := seeds.derive("init", self._seed, path))
            for generator in seeds.generators(self._device):
                generator.manual_seed(seed)
            with torch.no_grad():
                for name in ("reset_parameters", "_reset_parameters"):
                    getattr(module, name, lambda: None)()
                if self._init is not None:
                    self._init(module)
            for name, tensor in _own_tensors(module):
                if has_values(tensor) and tensor.isnan().any():
                    raise InvalidTrial(
                        f"{path}.{name} was built on meta and nothing initialised it; give its "
                        "module a reset_parameters(), or pass Workload(init=...)".lstrip(".")
                    )

    def _allocate(self, module: nn.Module) -> bool:
        empty = [(name, tensor) for name, tensor in _own_tensors(module) if tensor.is_meta]
        for name, tensor in empty:
            if tensor not in self._made:
                # NaN, so that a tensor that nothing initialises cannot pass for a weight.
                start = torch.nan if tensor.is_floating_point() else 0
                made = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._device
                ).fill_(start)
                is_parameter = isinstance(tensor, nn.Parameter)
                self._made[tensor] = (
                    nn.Parameter(made, tensor.requires_grad) if is_parameter else made
                )
            setattr(module, name, self._made[tensor])
        return bool(empty)

    def forget(self) -> None:
        """Lets go of the whole tensors, once they have been sharded."""
        self._made.clear()


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
