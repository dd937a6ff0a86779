"""One spec's step, put together from a trace."""

from functools import cached_property

from orchestrator.core.collectives import Collectives, busiest
from orchestrator.core.errors import InvalidTrial
from orchestrator.core.hardware import Hardware
from orchestrator.core.trace import Trace
from orchestrator.driver.plan.costs import Costs
from orchestrator.driver.plan.memory import memory_of
from orchestrator.driver.plan.reserve import reserve_of
from orchestrator.driver.plan.stages import stages_of
from orchestrator.driver.plan.strategy import Strategy
from orchestrator.driver.plan.timing import Breakdown, step_time
from orchestrator.driver.plan.traffic import collectives_of


class PlannedStep:
    def __init__(self, trace: Trace, strategy: Strategy) -> None:
        """Raises `InvalidTrial` if a run would."""
        if strategy.shards_parameters and trace["derivatives"] > 1:
            raise InvalidTrial(
                "parallel=fsdp cannot take a second derivative, as of a gradient penalty; use "
                "parallel=zero1"
            )
        if strategy.checkpointing and not trace["blocks"]:
            raise InvalidTrial(
                "checkpointing works on a model's blocks, and this one has no nn.Sequential or "
                "nn.ModuleList; name them with Workload(blocks=...)"
            )
        self.trace, self.strategy = trace, strategy
        self.stages = stages_of(trace, strategy)

    @cached_property
    def _memories(self) -> list[dict[str, int]]:
        return [memory_of(self.trace, self.strategy, s, n) for n, s in enumerate(self.stages)]

    @property
    def memory(self) -> dict[str, int]:
        """Of the rank that needs most."""
        return max(self._memories, key=lambda parts: parts["peak_memory_bytes"])

    @property
    def collectives(self) -> Collectives:
        return busiest([collectives_of(self.strategy, stage) for stage in self.stages])

    def reserved_bytes(self, hardware: Hardware) -> int:
        """The stages between the ends are alike, so the one that needs most stands for them."""
        peaks = [parts["peak_memory_bytes"] for parts in self._memories]
        if not hardware.is_gpu:
            return max(peaks)
        return max(
            peaks[n]
            + reserve_of(self.trace, self.strategy, self.stages[n], n, hardware.memory - peaks[n])
            for n in {0, peaks.index(max(peaks)), len(peaks) - 1}
        )

    def time(self, hardware: Hardware) -> Breakdown:
        return step_time(self.trace, self.strategy, self.stages, Costs(hardware, self.strategy))
