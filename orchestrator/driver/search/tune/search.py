"""The search: each slot that comes free asks for a configuration, runs it and tells the result."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.options import FUSED
from orchestrator.core.space import Place, Space
from orchestrator.core.spec import Point, Spec, settings_of
from orchestrator.core.study import metric_of
from orchestrator.core.trial import Trial
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.scheduler import Script
from orchestrator.driver.search.remeasure import remeasure_leaders
from orchestrator.driver.search.tune import derive
from orchestrator.driver.search.tune.effects import effects
from orchestrator.driver.search.tune.proposer import Proposer
from orchestrator.driver.search.tune.screen import Screen
from orchestrator.driver.trial.lifecycle import run_trial

USUAL_BUDGET = 24
# A first run this far behind a finished trial, in every objective, is not repeated.
_CLEARLY_BEHIND = 0.25
# With no budget given, a derived space gets this many times its first run, or these seconds.
_RUNS_WORTH, _FEWEST_SECONDS = 100, 300.0


class Search:
    def __init__(
        self, space: Space, campaign: Campaign, budget: int | None, seconds: float | None
    ) -> None:
        self._campaign, self._study, self._started = campaign, campaign.study, time.monotonic()
        self._screen = Screen(campaign.cluster, self._study.limits.get("peak_memory_bytes"))
        self._base = campaign.settle(space.point({})).spec
        self._derived = not space.dimensions
        self._space = self._derive(space) if self._derived else space
        self._budget = budget or (math.inf if seconds else USUAL_BUDGET)
        self._seconds = seconds or math.inf
        self._paced = self._derived and not (budget or seconds)
        self._may_overrun = not seconds
        self._proposer = Proposer(self._space.dimensions, self._base.seed, self._admit)
        self._points: dict[Place, Point] = {}
        # The place of each configuration that was resumed, run or is running.
        self._places: dict[str, Place] = {}
        self._skipped: dict[Place, str] = {}
        self._spent, self._exhausted, self._free_early = 0, False, False
        self._first_choices = self._obvious_places()

    def run(self) -> None:
        campaign = self._campaign
        self._resume()
        campaign.observer.begin_search(self._space.keys, len(campaign.trials))
        campaign.run(self._slots())
        skipped = Counter(self._skipped.values())
        if not campaign.trials:
            causes = "; ".join(f"{count}: {cause}" for cause, count in skipped.most_common(3))
            raise ConfigError(f"no configuration can run. {causes}")
        like_for_like = campaign.ranked(self._has_the_base_batch).best
        also = [like_for_like] if self._derived and like_for_like else []
        remeasure_leaders(campaign, also, break_ties=self._may_overrun)
        self._study.search = {
            "size": self._space.size,
            "skipped": dict(skipped),
            "effects": self._effects(),
        }

    def _derive(self, space: Space) -> Space:
        (planned,) = self._campaign.run([self._screen.plan(self._base)])
        shapes, parameters = self._campaign.cluster.shapes, planned.get("parameters", math.inf)
        derived = derive.derive(space, self._base, shapes, parameters)
        for levels in derived.dimensions:
            (key,) = levels[0]
            values = ",".join(str(level[key]).lower().replace("none", "null") for level in levels)
            self._campaign.observer.say(f"Searching {key}={values}")
        return derived

    def _obvious_places(self) -> list[Place]:
        """The baseline; and in a derived space, what most often wins."""
        places = [(0,) * len(self._space.dimensions)]
        for axis, levels in enumerate(self._space.dimensions if self._derived else []):
            if (fused := {"capture": FUSED.name}) in levels:
                places.append((*places[0][:axis], levels.index(fused), *places[0][axis + 1 :]))
        return places

    def _resume(self) -> None:
        for trial in list(self._campaign.stored.values()):
            settings = settings_of(trial.config, trial.choices)
            place = tuple(
                next((i for i, level in enumerate(levels) if _is_in(level, settings)), 0)
                for levels in self._space.dimensions
            )
            spec = self._point(place).spec
            if spec.id == trial.id and self._campaign.resume(spec, even_cut=True):
                self._places[trial.id], self._spent = place, self._spent + 1
                self._proposer.ask(place)
                self._tell(place, trial)

    def _slots(self) -> Iterator[Script[None]]:
        while self._spent < self._budget and not self._exhausted and self._has_time():
            self._spent += 1
            yield self._slot()

    def _slot(self) -> Script[None]:
        while (place := self._ask()) is not None:
            point = self._point(place)
            spec = point.spec
            if trial := self._campaign.resume(spec, even_cut=True):
                return self._tell(place, trial)
            if self._screen.will_not_fit(spec, (yield from self._screen.plan(spec))):
                self._skipped[place] = "will not fit, by its plan"
                self._screen.ran_out_of_memory(spec)
            elif reason := self._screen.objection(spec):  # found out while it was being planned
                self._skipped[place] = reason
            elif self._has_time():
                self._campaign.observer.introduce(point)
                trial = yield from run_trial(point, enough=self._is_a_clear_loser)
                return self._tell(place, self._campaign.record(spec, trial))
            self._proposer.tell(place, [])
            if not self._has_time():
                return None
        self._exhausted = True
        return None

    def _ask(self) -> Place | None:
        wanted = None
        while self._first_choices and wanted is None:
            wanted = next(filter(self._admit, [self._first_choices.pop(0)]), None)
        place = self._proposer.ask(wanted)
        if place is None and self._holds_the_batch():
            self._free_early = True
            place = self._proposer.ask()
        if place is not None:
            self._places[self._point(place).spec.id] = place
        return place

    def _tell(self, place: Place, trial: Trial) -> None:
        if trial.status == "oom":
            self._screen.ran_out_of_memory(self._point(place).spec)
        if trial.status == "ok":
            self._check_the_metrics(trial)
            if self._paced and self._seconds == math.inf:
                steps = self._base.measure.warmup + self._base.measure.steps
                run = trial.metrics.get("setup_time_s", 0) + steps * trial.metrics["step_time_s"]
                self._seconds = max(_FEWEST_SECONDS, _RUNS_WORTH * run)
        can_win = trial.runs and not trial.failed_comparison
        self._proposer.tell(place, self._study.scores(trial.metrics) if can_win else [])

    def _check_the_metrics(self, trial: Trial) -> None:
        """Else the whole budget would go before a mistyped name showed."""
        names = {*trial.metrics, *trial.metrics.get("reported", {})} - {"reported"}
        for name in [goal.metric for goal in self._study.goals] + list(self._study.limits):
            if name not in names:
                raise ConfigError(f"tune: trials have no metric '{name}'; {suggest(name, names)}")
            if name == "joules_per_sample" and metric_of(trial.metrics, name) is None:
                raise ConfigError("tune: energy is measured only on a GPU, through NVML")

    def _admit(self, place: Place) -> bool:
        if place in self._skipped:
            return False
        if self._derived and not derive.is_worth_trying(
            self._space.at(place), self._base, same_batch=self._holds_the_batch()
        ):
            return False
        spec = self._point(place).spec
        if spec.id in self._places:
            return False
        if reason := self._screen.objection(spec):
            self._skipped[place] = reason
        return reason is None

    def _holds_the_batch(self) -> bool:
        """A derived space is searched at the given global batch first: that changes no training."""
        elapsed = time.monotonic() - self._started
        first_half = 2 * self._spent <= self._budget and 2 * elapsed <= self._seconds
        return self._derived and (
            derive.keeps_the_global_batch(self._space) or (first_half and not self._free_early)
        )

    def _has_the_base_batch(self, trial: Trial) -> bool:
        return Spec.from_config(trial.config).samples_per_step == self._base.samples_per_step

    def _is_a_clear_loser(self, trial: Trial) -> bool:
        mine = self._study.scores(trial.metrics)
        if trial.position == 0 or not mine:
            return trial.position > 0
        rivals = self._campaign.ranked().contenders
        if self._derived and self._has_the_base_batch(trial):
            rivals = list(filter(self._has_the_base_batch, rivals))
        return any(
            all(own < top - _CLEARLY_BEHIND * abs(top) for own, top in zip(mine, tops, strict=True))
            for tops in (self._study.scores(rival.metrics) for rival in rivals)
        )

    def _has_time(self) -> bool:
        return not self._campaign.trials or time.monotonic() < self._started + self._seconds

    def _point(self, place: Place) -> Point:
        if place not in self._points:
            position = 0
            for index, levels in zip(place, self._space.dimensions, strict=True):
                position = position * len(levels) + index
            point = self._campaign.settle(self._space.point(self._space.at(place)))
            self._points[place] = replace(point, position=position)
        return self._points[place]

    def _effects(self) -> list[dict[str, Any]]:
        ranked, goal = self._campaign.ranked(), self._study.goals[0]
        if ranked.best is None or ranked.baseline is None or ranked.best is ranked.baseline:
            return []
        scores = {
            self._places[trial.id]: score
            for trial in ranked
            if trial.runs and (score := goal.score(trial.metrics)) is not None
        }
        ends = (self._places[trial.id] for trial in (ranked.best, ranked.baseline))
        return effects(self._space, scores, *ends)


def _is_in(level: dict[str, Any], settings: dict[str, Any]) -> bool:
    return all(
        value == (found := settings.get(key.removeprefix("labels.")))
        or str(value).lower() == str(found).lower()
        for key, value in level.items()
    )
