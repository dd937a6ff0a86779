"""The trial's named mesh. Tensor-parallel ranks are neighbours, and so share a node."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.options import MESH_AXES
from orchestrator.core.spec import Spec
from orchestrator.runtime.backend.torch_private import real_tensors
from orchestrator.runtime.parallel.collectives import AxisGroup

AXES = tuple(MESH_AXES)


class ParallelDims:
    """Made on first use, which all ranks reach together: each axis costs new process groups."""

    def __init__(self, spec: Spec, device_type: str) -> None:
        self._spec, self._device_type = spec, device_type
        self.sizes = {axis: spec.degree(axis) for axis in AXES}
        self.position, rank = {}, dist.get_rank()
        for axis in reversed(AXES):
            rank, self.position[axis] = divmod(rank, self.sizes[axis])
        self.asked_for = False
        self.unsharded = False

    @cached_property
    def whole(self) -> DeviceMesh:
        return self._mesh(self.sizes, AXES)

    @cached_property
    def alone(self) -> DeviceMesh:
        """The same axes with this rank alone on each."""
        return self._mesh({"rank": self._spec.world_size} | dict.fromkeys(AXES, 1), AXES)

    @cached_property
    def data_parallel(self) -> DeviceMesh:
        """The ranks that hold the same parameters and average their gradients."""
        return self._within({"data_parallel": self.data_parallel_size})

    @cached_property
    def for_fsdp(self) -> DeviceMesh:
        shard = self._shard_size
        if shard == self.data_parallel_size:
            return self.data_parallel
        return self._within({"replicate": self.data_parallel_size // shard, "shard": shard})

    @cached_property
    def shard_axis(self) -> AxisGroup:
        mesh = self.for_fsdp
        return AxisGroup.of(mesh, "shard" if mesh.ndim > 1 else "data_parallel")

    def for_checkpoints(self) -> DeviceMesh:
        """The axes that split a weight, in the order in which they do it."""
        ranks = torch.arange(self._spec.world_size).view(-1, self._shard_size, self.sizes["tensor"])
        names = ("copy", "tensor", "shard")
        return DeviceMesh(self._device_type, ranks.mT, mesh_dim_names=names)["tensor", "shard"]

    @property
    def _shard_size(self) -> int:
        return self._spec.parallel_options.shard or self.data_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return self._spec.data_parallel_size

    def _within(self, inner: dict[str, int]) -> DeviceMesh:
        sizes = {"pipeline": self.sizes["pipeline"], **inner, "tensor": self.sizes["tensor"]}
        return self._mesh(sizes, tuple(inner))

    def _mesh(self, sizes: dict[str, int], kept: tuple[str, ...]) -> DeviceMesh:
        with real_tensors():
            shape, names = tuple(sizes.values()), tuple(sizes)
            mesh = init_device_mesh(self._device_type, shape, mesh_dim_names=names)
            return mesh if kept == names else mesh[kept]


_trials: list[ParallelDims] = []


def set_current_dims(dims: ParallelDims) -> None:
    _trials[:] = [dims]


def current_dims() -> ParallelDims:
    if not _trials:
        raise OrchestratorError(
            "current_mesh() is for a workload's code, inside a trial; to use it while the "
            "workload is built, give build_step the function that builds it"
        )
    return _trials[0]


@contextmanager
def unsharded() -> Iterator[None]:
    """For doing a whole replica's work on one rank."""
    dims = current_dims()
    before, dims.unsharded = dims.unsharded, True
    try:
        yield
    finally:
        dims.unsharded = before


def current_mesh() -> DeviceMesh:
    """The running trial's mesh, with the axes "pipeline", "data", "context" and "tensor"."""
    dims = current_dims()
    dims.asked_for = True
    return dims.alone if dims.unsharded else dims.whole
