"""The time left in a sweep's progress, on a cluster with a clock of its own."""

import re

from benchmarks.harness.replay import Replay, grid_of, run_campaign
from orchestrator.driver.search.grid import run_sweep
from orchestrator.report import forecast


def test_it_goes_by_the_trials_so_far_and_says_so(monkeypatch):
    cluster, said = Replay(lambda spec: 20.0, slots=1), []
    monkeypatch.setattr(forecast, "time", cluster)

    def sweep(campaign):
        monkeypatch.setattr(campaign.observer, "say", said.append)
        run_sweep(grid_of("seed=range(5)", "measure.repeats=1").points, campaign)

    run_campaign(cluster, sweep)
    left = dict(re.findall(r"\[(\d)/5\].*about (\d+) s left at this pace", "\n".join(said)))
    assert left.keys() == {"2", "3", "4"}
    for done, seconds in left.items():
        assert int(seconds) == 20 * (5 - int(done))
