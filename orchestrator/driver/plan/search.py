"""`plan --search`: predicts every layout of a point, and keeps the fastest that fit."""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import starmap

from orchestrator.core.errors import ConfigError, InvalidTrial
from orchestrator.core.hardware import Hardware
from orchestrator.core.options import BF16, COMPILE, EAGER, FP32, PRECISIONS, SELECTIVE
from orchestrator.core.space import Settings
from orchestrator.core.spec import Spec
from orchestrator.core.trace import Trace
from orchestrator.driver.plan import layouts
from orchestrator.driver.plan.estimate import SAFE_SHARE, memory_share, obstacle, step_of
from orchestrator.driver.plan.layouts import divisors, with_settings
from orchestrator.driver.plan.planner import Planner
from orchestrator.driver.plan.traces import Unplanned
from orchestrator.driver.scheduler import Script

# From the least recomputation to the most.
_CHECKPOINTING = (False, SELECTIVE, 0.5, True)


@dataclass(eq=False)
class Candidate:
    settings: Settings
    spec: Spec
    samples_per_s: float
    # Over 1 if it will not fit.
    memory_share: float
    # The allocator's reserve is slow to work out, and can only set a layout back. So it is left
    # out, until this judges the layout again.
    with_reserve: Callable[[], "Candidate"] | None = None

    @property
    def rank(self) -> tuple[bool, float]:
        """Less is better. One that fits by less than the error of its memory may well not."""
        return self.memory_share > SAFE_SHARE, -self.samples_per_s

    def confirm(self) -> "Candidate":
        if self.with_reserve:
            vars(self).update(vars(self.with_reserve()))
        return self


def confirmed(choose: Callable[[], list[Candidate]]) -> list[Candidate]:
    """What it chooses, once each of those has been judged with the allocator's reserve."""
    while True:
        chosen = choose()
        if not any(each.with_reserve for each in chosen):
            return chosen
        for each in chosen:
            each.confirm()


@dataclass
class Found:
    candidates: list[Candidate] = field(default_factory=list)
    # Why layouts were left out.
    causes: dict[str, None] = field(default_factory=dict)


class LayoutSearch:
    def __init__(self, planner: Planner, base: Spec, given: Set[str], hardware: Hardware) -> None:
        self._planner, self._base, self._hardware = planner, base, hardware
        self._named = layouts.named_keys(base, given)
        if base.kind != "model":
            raise ConfigError(f"--search lays out a Workload; for workload={base.kind}, use `tune`")
        usual = min(hardware.devices_per_node, base.world_size)
        self._per_node = base.world_size // base.nodes if base.nodes else usual
        self._samples = base.global_batch or base.samples_per_step
        self.found = Found()

    def run(self) -> Found:
        contexts = (
            [{}]
            if "parallel.context" in self._named
            else [
                {"parallel.context": n}
                for n in divisors(self._base.world_size)
                if n.bit_count() == 1
            ]
        )
        # Splitting the sequence costs a trace each, and helps only where nothing else fits.
        for context in contexts:
            self._search(context if context.get("parallel.context") != 1 else {})
            if self._any_fits() or not self._activations_are_the_cause():
                break
        return self.found

    def _any_fits(self) -> bool:
        smallest_first = sorted(self.found.candidates, key=lambda each: each.memory_share)
        fitting = (each for each in smallest_first if each.memory_share <= 1)
        return any(each.confirm().memory_share <= 1 for each in fitting)

    def _search(self, context: Settings) -> None:
        """Each split is traced and judged as soon as it can be, so that no core waits."""
        kinds = [context | {"precision": name} for name in self._precisions()]
        whole = self._completions(kinds[0], self.found)
        wholes = [whole, *(self._completions(kind, Found()) for kind in kinds[1:])]
        splits = cache(partial(self._splits, whole))

        def try_split(kind: Settings, place: int, found: Found) -> Script[None]:
            yield from self._tracing(whole)  # whether there are experts shows only in a trace
            # A split needs its own kind's whole model too, and would trace that without its cuts.
            yield from self._tracing(wholes[kinds.index(kind)])
            split = kind | splits()[place]
            for refinement in layouts.refinements(self._named):
                every = self._completions(self._refined(split, refinement), found)
                yield from self._tracing(every)
                if sum(self._judge(one, found) for one in every) or not self._splits_layers(split):
                    return

        places = range(len(self._splits([])))
        parts = [(kind, place, Found()) for kind in reversed(kinds) for place in places]
        self._planner.say("Tracing the step, whole and split")
        list(self._planner.run([*map(self._tracing, wholes), *starmap(try_split, parts)]))
        # In an order that does not depend on which trace ended first.
        for *_, found in parts:
            self.found.candidates += found.candidates
            self.found.causes |= found.causes

    def _splits(self, whole: list[Settings]) -> list[Settings]:
        mixes = any(trace["has_experts"] for trace in self._traces(whole))
        return list(layouts.splits(self._base, self._named, self._per_node, has_experts=mixes))

    def _splits_layers(self, split: Settings) -> bool:
        return with_settings(self._base, split).parallel_options.tensor > 1

    def _refined(self, split: Settings, refinement: Settings) -> Settings:
        return split | {key: on and self._splits_layers(split) for key, on in refinement.items()}

    def _precisions(self) -> list[str]:
        if "precision" in self._named:
            return [self._base.precision]
        if not self._hardware.is_gpu:
            return [FP32.name, BF16.name]
        low = [p for p in PRECISIONS.values() if p.is_low and self._hardware.flops(p.name)]
        return [p.name for p in low if not (p.scales_loss and BF16 in low)] or [FP32.name]

    def _completions(self, split: Settings, found: Found) -> list[Settings]:
        legal = []
        for settings in self._layouts(split):
            if reason := obstacle(with_settings(self._base, settings)):
                found.causes[reason] = None
            else:
                legal.append(settings)
        return legal

    def _layouts(self, split: Settings) -> Iterator[Settings]:
        base, named = self._base, self._named
        ranks = with_settings(base, split).ranks_per_replica // base.degree("pipeline")
        depths = [{"parallel.pipeline": n} for n in divisors(base.world_size // ranks)]
        for depth in [{}] if "parallel.pipeline" in named else depths:
            spec = with_settings(base, split | depth)
            for sharding in layouts.shardings(spec, named, self._per_node):
                for batch in layouts.batches(spec, named, self._samples):
                    yield split | depth | sharding | batch

    def _tracing(self, every: list[Settings]) -> Script[None]:
        specs = (with_settings(self._base, one) for one in every)
        for script in self._planner.fetching(specs, scale=True):
            yield from script

    def _traces(self, every: list[Settings]) -> Iterator[Trace]:
        for settings in every:
            try:
                yield self._planner.traces.of(with_settings(self._base, settings))
            except Unplanned as error:
                self.found.causes[str(error)] = None

    def _judge(self, settings: Settings, found: Found) -> bool:
        """Adds it with the least checkpointing that fits. False if it cannot run."""
        base, named = self._base, self._named
        captures = [{"capture": mode.name} for mode in (EAGER, COMPILE)]
        levels = [{"checkpointing": level} for level in _CHECKPOINTING]
        try:
            has_blocks = self._planner.traces.of(with_settings(base, settings))["blocks"]
            is_open = "checkpointing" not in named and base.mode == "train" and has_blocks
            for capture in [{}] if "capture" in named else captures:
                options = [settings | capture | level for level in (levels if is_open else [{}])]
                best = self._fitting(options)
                best.with_reserve = partial(self._fitting_with_reserve, options)
                found.candidates.append(best)
        except (Unplanned, InvalidTrial) as error:
            found.causes[str(error)] = None
            return False
        return True

    def _fitting(self, options: list[Settings]) -> Candidate:
        tightest = self._candidate(options[-1])
        if tightest.memory_share > 1:
            return tightest
        found = []
        for settings in options[:-1]:
            candidate = self._candidate(settings)
            if candidate.memory_share <= SAFE_SHARE:
                found.append(candidate)
                if not settings["checkpointing"]:
                    break
        return min([*found, tightest], key=lambda each: each.rank)

    def _fitting_with_reserve(self, options: list[Settings]) -> Candidate:
        """The reserve changes no speed, so the fastest that still fits is the answer."""
        judged = cache(lambda n: self._candidate(options[n], reserve=True))
        plain = list(map(self._candidate, options))
        safe = (n for n, each in enumerate(plain) if each.memory_share <= SAFE_SHARE)
        for n in sorted(safe, key=lambda n: plain[n].rank):
            if judged(n).memory_share <= SAFE_SHARE:
                return judged(n)
        return judged(len(options) - 1)

    def _candidate(self, settings: Settings, *, reserve: bool = False) -> Candidate:
        spec = with_settings(self._base, settings)
        step = step_of(spec, self._planner.traces)
        share = memory_share(spec, step, self._hardware, reserve=reserve)
        seconds = sum(step.time(self._hardware)) if share <= 1 else math.inf
        return Candidate(settings, spec, spec.samples_per_step / seconds, share)

    def _activations_are_the_cause(self) -> bool:
        if not self.found.candidates:
            return False
        nearest = min(self.found.candidates, key=lambda each: each.memory_share)
        memory = step_of(nearest.spec, self._planner.traces).memory
        rest = 1 - memory["activation_bytes"] / memory["peak_memory_bytes"]
        return rest * nearest.memory_share < 1
