"""The largest value of a key that fits in memory: double it, then bisect."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.settings import settings_of
from orchestrator.core.space import Settings, Space
from orchestrator.core.spec import Point
from orchestrator.core.trial import Trial
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.scheduler import Script
from orchestrator.driver.trial.aggregate import as_largest
from orchestrator.driver.trial.lifecycle import run_trial


@dataclass
class Largest:
    key: str
    # Only multiples of this are tried.
    step: int
    most: int

    def start(self, point: Point) -> int:
        settings = settings_of(asdict(point.spec), point.choices)
        if self.key not in settings:
            raise ConfigError(f"largest.key={self.key} is no key; {suggest(self.key, settings)}")
        if type(value := settings[self.key]) is not int or value < 1:
            raise ConfigError(f"largest.key={self.key}: set it to the whole number to start from")
        return max(self.step, min(value, self.most) // self.step * self.step)

    def find(self, spaces: Sequence[Space], campaign: Campaign) -> None:
        """One search for each point of the grid."""
        keys = [*dict.fromkeys(key for space in spaces for key in space.keys), self.key]
        campaign.observer.begin_search(keys, 0)
        makers = {}
        for space in spaces:
            for settings in space:
                make = partial(self._point, campaign, space, settings)
                first = make(self.start(space.point(settings)))
                makers[first.spec.id] = make, first
        for index, (make, first) in enumerate(makers.values()):
            # One at a time: side by side, they would run out of each other's memory.
            campaign.run([self._search(campaign, make, self.start(first), index)])

    def _point(self, campaign: Campaign, space: Space, settings: Settings, value: int) -> Point:
        return campaign.settle(space.point(settings | {self.key: value}))

    def _search(
        self, campaign: Campaign, make: Callable[[int], Point], value: int, position: int
    ) -> Script[None]:
        fits, too_large, most = 0, None, self.most // self.step * self.step
        beyond = "is the largest that fits; largest.most ended the search"
        while value > fits:
            trial = yield from _measure(campaign, replace(make(value), position=position), True)
            if trial.status == "ok":
                fits = value
            elif trial.status == "oom":
                too_large, beyond = value, f"is the largest that fits; {value} does not"
            elif fits:
                too_large = value
                beyond = f"is the largest that ran; {value} ended as {trial.status}, not as oom"
            else:
                campaign.observer.say(f"No largest {self.key}: {value} ended as {trial.status}")
                return
            middle = (fits + too_large) // 2 if too_large else min(2 * fits, most)
            value = middle // self.step * self.step
        if not fits:
            return
        point = replace(make(fits), position=position)
        trial = yield from _measure(campaign, point, False)
        note = f"{self.key}={fits} {beyond}"
        if trial.status == "ok" and note not in trial.notes:
            campaign.record(point.spec, as_largest(trial, fits, note), announce=False)


def _measure(campaign: Campaign, point: Point, briefly: bool) -> Script[Trial]:
    campaign.observer.introduce(point)
    known = campaign.trials.get(point.spec.id) or campaign.resume(point.spec, even_cut=True)
    if known and (briefly or known.stage != "cut"):
        return known
    return campaign.record(point.spec, (yield from run_trial(point, enough=lambda _: briefly)))
