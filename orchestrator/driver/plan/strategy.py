"""The settings of a spec that decide its time and memory, beyond those that its trace has."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.core.options import FP32, SELECTIVE
from orchestrator.core.partitioning import BUCKET_MB
from orchestrator.core.spec import Spec
from orchestrator.core.trace import FULLY, PLAIN, SELECTIVELY

_LOW_SIZE = 2
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class Group(NamedTuple):
    ranks: int
    # From one of its ranks to the next.
    stride: int


@dataclass(frozen=True)
class Strategy:
    precision: str
    trains: bool
    micro_batches: int
    # By the axis that a message names.
    groups: dict[str, Group]
    # None for as many as the hardware has.
    ranks_per_node: int | None
    threads: int
    keeps_all_in_flight: bool
    checkpointing: bool | float | str

    shards_parameters: bool
    reshards: bool
    partitions_optimizer: bool
    has_masters: bool
    # Bytes an element of a gradient that is kept, and of one that travels. None is the weight's.
    gradient_size: int | None
    wire_size: int | None
    bucket_bytes: float
    broadcasts_buffers: bool
    reduces_norm: bool

    compiles_blocks: bool
    compiles_the_rest: bool
    replays: bool
    captures_update: bool
    expands_segments: bool

    @classmethod
    def of(cls, spec: Spec) -> "Strategy":
        options, mode, sharding = spec.parallel_options, spec.capture_mode, spec.sharding
        tensor, context, stages = map(spec.degree, ("tensor", "context", "pipeline"))
        data = spec.data_parallel_size
        shard = options.shard or data
        is_split = spec.ranks_per_replica > 1 or sharding.shards_parameters
        blocks_alone = (spec.capture_options.blocks or is_split) and not mode.replays_whole_step
        trains = spec.mode == "train"
        return cls(
            precision=spec.precision,
            trains=trains,
            micro_batches=spec.accumulation,
            groups={
                "tensor": Group(tensor, 1),
                "context": Group(context, tensor),
                "data": Group(data, tensor),
                "shard": Group(shard, tensor),
                "replicate": Group(data // shard, tensor * shard),
                "pipeline": Group(stages, spec.world_size // stages),
                "world": Group(spec.world_size, 1),
            },
            ranks_per_node=spec.nodes and spec.world_size // spec.nodes,
            threads=spec.cpus_per_rank or 1,
            keeps_all_in_flight=options.schedule == "gpipe",
            # A script's trace has it already.
            checkpointing=trains and spec.kind != "script" and spec.checkpointing,
            shards_parameters=sharding.shards_parameters,
            # In a stage each block is an outermost module, and those keep their weights.
            reshards=options.reshard and stages == 1,
            partitions_optimizer=sharding.partitions_optimizer and data > 1,
            has_masters=spec.master_weights and not sharding.shards_parameters,
            gradient_size=None,
            wire_size=_LOW_SIZE if options.wire else None,
            bucket_bytes=(options.bucket_mb or BUCKET_MB) * 2**20,
            broadcasts_buffers=trains and spec.broadcasts_buffers and data > 1,
            reduces_norm=trains and spec.sharded and spec.clip_grad_norm is not None,
            compiles_blocks=mode.compiles,
            compiles_the_rest=mode.compiles and not blocks_alone,
            replays=mode.replays_whole_step,
            captures_update=mode.captures_update,
            expands_segments=any(
                "expandable_segments:True" in str(spec.env.get(name)).replace(" ", "")
                for name in _ALLOCATOR_SETTINGS
            ),
        )

    def ranks(self, axis: str) -> int:
        return self.groups[axis].ranks

    @property
    def overlaps_averaging(self) -> bool:
        """Whether gradients are averaged while the last backward pass still runs."""
        return self.ranks("pipeline") == 1 and not (self.replays and self.micro_batches > 1)

    def in_flight(self, stage: int) -> int:
        """The most micro-batches whose activations a stage holds."""
        stages = self.ranks("pipeline")
        if not self.trains or stages == 1:
            return 1
        return min(
            self.micro_batches, self.micro_batches if self.keeps_all_in_flight else stages - stage
        )

    def keeps(self, position: int, blocks: int) -> str:
        """What the block at that place among a stage's keeps for backward."""
        if self.checkpointing == SELECTIVE:
            return SELECTIVELY
        if isinstance(self.checkpointing, float):
            return FULLY if position < max(1, round(self.checkpointing * blocks)) else PLAIN
        return FULLY if self.checkpointing else PLAIN


def gathers_low(spec: Spec) -> bool:
    """Whether FSDP hands the model its weights in the low precision."""
    is_low = spec.number_format.is_low and spec.parallel_options.gather != FP32.name
    return is_low and spec.sharding.shards_parameters
