"""The search: each slot that comes free asks for a configuration, runs it and tells the result."""

import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.options import FUSED
from orchestrator.core.settings import settings_of
from orchestrator.core.space import Place, Space
from orchestrator.core.spec import Point, Spec
from orchestrator.core.study import metric_of
from orchestrator.core.trial import Trial
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.scheduler import Script
from orchestrator.driver.search.remeasure import remeasure_leaders
from orchestrator.driver.search.tune import derive
from orchestrator.driver.search.tune.effects import effects
from orchestrator.driver.search.tune.prior import Forecast, can_forecast, forecasts
from orchestrator.driver.search.tune.proposer import Proposer
from orchestrator.driver.search.tune.screen import Screen
from orchestrator.driver.trial.lifecycle import run_trial
from orchestrator.driver.trial.timing import seconds_of_a_run

USUAL_BUDGET = 24
# A first run this far behind a finished trial, in every objective, is not repeated.
_CLEARLY_BEHIND = 0.25
# With no budget given, a derived space gets this many times its first run, or these seconds.
_RUNS_WORTH, _FEWEST_SECONDS = 100, 300.0
# Of `tune.seconds`, the share in which trials start. The rest is for the finalists.
_SEARCHING = 0.75
# After this share of a search, a find far from the best could no longer be followed up.
_EXPLORING = 5 / 6
# A verification takes about so many of its trial's runs.
_RUNS_TO_VERIFY = 3
_MOST_FORECAST = 4096


class Search:
    def __init__(
        self,
        space: Space,
        campaign: Campaign,
        budget: int | None,
        seconds: float | None,
        started: float | None = None,
    ) -> None:
        """`started` is when the command did, by `time.monotonic`."""
        self._campaign, self._study = campaign, campaign.study
        self._started = time.monotonic() if started is None else started
        self._base = campaign.settle(space.point({})).spec
        self._screen = Screen(campaign, self._base)
        self._derived = not space.dimensions
        self._space = self._derive(space) if self._derived else space
        self._budget = budget or (math.inf if seconds else USUAL_BUDGET)
        self._seconds = _SEARCHING * seconds if seconds else math.inf
        self._deadline = self._started + seconds if seconds else None
        self._paced = self._derived and not (budget or seconds)
        self._proposer = Proposer(self._space.dimensions, self._base.seed, self._admit)
        self._points: dict[Place, Point] = {}
        # The place of each configuration that was resumed, run or is running.
        self._places: dict[str, Place] = {}
        self._skipped: dict[Place, str] = {}
        self._spent, self._exhausted, self._free_early = 0, False, False
        self._proposer.forecasts = self._forecast()
        self._first_choices = self._obvious_places()

    def run(self) -> None:
        campaign = self._campaign
        self._resume()
        campaign.observer.begin_search(self._space.keys, len(campaign.trials))
        if self._deadline:
            campaign.observer.ends_by(self._deadline)
        campaign.run(self._slots())
        skipped = Counter(self._skipped.values())
        if not campaign.trials:
            causes = "; ".join(f"{count}: {cause}" for cause, count in skipped.most_common(3))
            raise ConfigError(f"no configuration can run. {causes}")
        like_for_like = campaign.ranked(self._has_the_base_batch).best
        also = [like_for_like] if self._derived and like_for_like else []
        times = {"started": self._started, "deadline": self._deadline}
        remeasure_leaders(campaign, also, break_ties=not self._deadline, **times)
        self._study.search = {
            "size": self._space.size,
            "skipped": dict(skipped),
            "effects": self._effects(),
        }

    def _derive(self, space: Space) -> Space:
        base, screen = self._base, self._screen
        (step,) = self._campaign.run([screen.plan(base)])
        parameters = sum(w.elements for w in step.trace["weights"]) if step else math.inf
        shapes = self._campaign.cluster.shapes
        splits = step and derive.best_splits(space, base, shapes, parameters, screen)
        derived = derive.derive(space, base, shapes, parameters, splits or [])
        for key in derived.keys:
            levels = next(levels for levels in derived.dimensions if key in levels[0])
            values = ",".join(str(level[key]).lower().replace("none", "null") for level in levels)
            self._campaign.observer.say(f"Searching {key}={values}")
        return derived

    def _forecast(self) -> dict[Place, Forecast]:
        space, screen, goals = self._space, self._screen, self._study.goals
        if (
            self._base.kind != "model"
            or not can_forecast(goals)
            or space.size > 100 * _MOST_FORECAST
        ):
            return {}
        places = list(itertools.product(*(range(len(levels)) for levels in space.dimensions)))
        if self._derived:
            same_batch = derive.keeps_the_global_batch(space)
            worth = partial(derive.is_worth_trying, base=self._base, same_batch=same_batch)
            places = [place for place in places if worth(space.at(place))]
        if len(places) > _MOST_FORECAST:
            places = random.Random(self._base.seed).sample(places, _MOST_FORECAST)
        specs = {p: spec for p in places if not screen.objection(spec := self._point(p).spec)}
        planned = zip(specs.items(), screen.plan_all(list(specs.values())), strict=True)
        steps = {
            place: (spec, step)
            for (place, spec), step in planned
            if step
            and not screen.will_not_fit(spec, step)
            and screen.hardware(spec).flops(spec.precision)
        }
        if len({spec.device for spec, _ in steps.values()}) != 1:
            return {}
        return forecasts(steps, screen.hardware(next(iter(steps.values()))[0]), goals[0])

    def _obvious_places(self) -> list[Place]:
        """The baseline; and in a derived space with no forecast, what most often wins."""
        places = [(0,) * len(self._space.dimensions)]
        is_blind = self._derived and not self._proposer.forecasts
        for axis, levels in enumerate(self._space.dimensions if is_blind else []):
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
                trial = yield from run_trial(point, enough=self._is_enough, go_on=self._may_repeat)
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
        place = self._proposer.ask(wanted, near_best=self._is_closing())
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

    def _is_closing(self) -> bool:
        elapsed = time.monotonic() - self._started
        return max(self._spent / self._budget, elapsed / self._seconds) > _EXPLORING

    def _holds_the_batch(self) -> bool:
        """A derived space is searched at the given global batch first: that changes no training."""
        elapsed = time.monotonic() - self._started
        first_half = 2 * self._spent <= self._budget and 2 * elapsed <= self._seconds
        return self._derived and (
            derive.keeps_the_global_batch(self._space) or (first_half and not self._free_early)
        )

    def _has_the_base_batch(self, trial: Trial) -> bool:
        return Spec.from_config(trial.config).samples_per_step == self._base.samples_per_step

    def _is_enough(self, trial: Trial) -> bool:
        """Whether to leave it at its first run, unverified."""
        if self._deadline and self._campaign.ranked().best:
            spec = Spec.from_config(trial.config)
            run = seconds_of_a_run(spec, trial) - trial.runs[-1].get("capture_time_s", 0.0)
            if time.monotonic() + _RUNS_TO_VERIFY * spec.verify * run > self._deadline:
                return trial.position > 0
        return self._is_a_clear_loser(trial)

    def _may_repeat(self) -> bool:
        return not self._deadline or time.monotonic() < self._deadline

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
