"""Scheduling policy and placement arithmetic, apart from Ray."""

import random
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cluster.node.cores import CoreClaim
from orchestrator.cluster.ray import placement
from orchestrator.core.spec import Spec
from orchestrator.core.task import Failure, Finished, Outcome, Placed, Task
from orchestrator.driver.scheduler import Request, Scheduler


class FourCpus:
    def __init__(self, seed, oversubscribed=False):
        self.rng, self.oversubscribed = random.Random(seed), oversubscribed
        self.pending, self.running, self.history = deque(), [], []

    def start(self, task):
        self.pending.append(task)

    def next_event(self):
        used = sum(task.spec.world_size for task in self.running)
        if self.pending and used + self.pending[0].spec.world_size <= 4:
            self.running.append(self.pending.popleft())
            self.history.append(list(self.running))
            return Placed(self.running[-1])
        return Finished(self.running.pop(self.rng.randrange(len(self.running))), Outcome())


def task(seed, world_size=1, capture="eager"):
    return Task("measure", Spec(seed=seed, world_size=world_size, capture={"name": capture}))


def script(*requests):
    for request in requests:  # noqa: UP028
        yield request
    return requests[0].task.spec.seed


def run(cluster, scripts):
    return list(Scheduler(cluster, lambda event: None).run(scripts))


@given(st.lists(st.integers(1, 4), max_size=12), st.integers())
def test_every_trial_ends_once_and_none_is_overtaken(sizes, seed):
    cluster = FourCpus(seed)
    shared = Request(task(-1), keep=True)
    ended = run(cluster, (script(Request(task(n, size)), shared) for n, size in enumerate(sizes)))
    assert sorted(ended) == list(range(len(sizes)))
    started = [running[-1].spec.seed for running in cluster.history]
    assert started.count(-1) == bool(sizes)
    assert [seed for seed in started if seed >= 0] == list(range(len(sizes)))


@pytest.mark.parametrize("oversubscribed", [False, True])
def test_trials_run_side_by_side_but_never_on_a_compilers_cores(oversubscribed):
    cluster = FourCpus(0, oversubscribed)
    modes = ["eager", "eager", "fused", "eager"]
    run(cluster, (script(Request(task(n, capture=mode))) for n, mode in enumerate(modes)))
    with_compiler = [len(tasks) for tasks in cluster.history if any(t.spec.compiles for t in tasks)]
    assert max(map(len, cluster.history)) == (2 if oversubscribed else 4)
    assert max(with_compiler) == (1 if oversubscribed else 4)


class ShortOfMemory(FourCpus):
    """Trial 0 fills the node, which ends every run that is there with it."""

    def next_event(self):
        event = super().next_event()
        together = [tasks for tasks in self.history[self.since :] if task(0) in tasks]
        if isinstance(event, Finished) and any(event.task in tasks for tasks in together):
            event.outcome.failure = Failure("oom", "the node ran out of memory", retry=True)
        if not self.running:
            self.since = len(self.history)
        return event

    since = 0


@given(st.integers())
def test_only_the_trial_that_runs_out_of_memory_alone_is_blamed(seed):
    def trial(n):
        outcome = yield Request(task(n))
        return n, outcome.failure and outcome.failure.status, outcome.retries

    ended = run(ShortOfMemory(seed), map(trial, range(3)))
    assert sorted(ended) == [(0, "oom", 1), (1, None, 1), (2, None, 1)]


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 20))
def test_a_gang_takes_as_few_nodes_as_hold_it(cpus, world_size):
    nodes = [placement.Node(str(n), "", count, 0) for n, count in enumerate(cpus)]
    spec = Spec(world_size=world_size, cpus_per_rank=1, device="cpu")
    if world_size > sum(cpus):
        with pytest.raises(
            placement.DoesNotFit, match=f"needs {world_size} CPUs.*has {sum(cpus)} CPUs"
        ):
            placement.bundles(spec, nodes)
        return
    bundles = placement.bundles(spec, nodes)
    assert sum(bundle.ranks for bundle in bundles) == world_size
    assert sum(sorted(cpus, reverse=True)[: len(bundles) - 1]) < world_size
    assert placement.fit(bundles, spec, nodes)


def test_runs_get_cores_of_their_own_and_hear_of_sharing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})
    first, second = CoreClaim(1, pin=True), CoreClaim(1, pin=True)
    assert sorted(first.cores + second.cores) == [0, 1]
    assert not second.release()
    crowd = CoreClaim(2, pin=True)
    assert (crowd.release(), first.release()) == (True, True)
    assert not CoreClaim(2, pin=True).release()
