"""A replay that does not follow the step."""

import itertools

from torch import nn

from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.graphs.replays import Replays
from orchestrator.runtime.capture.modes.graph import GraphStep
from orchestrator.runtime.capture.update.captured import CapturedUpdate
from orchestrator.runtime.capture.update.static import StaticUpdate

from .registry import GRAPH, Net, classifier, cross_entropy, fault, wrap


@fault(**GRAPH)
def baked_rate():
    def once(plain, static):
        plain(static)
        static.before_step = lambda: None

    wrap(StaticUpdate, "before_step", once)
    return classifier()


def _keep_from_the_first_batch(positions):
    first = []

    def run(plain, replays, function, batch, *rest):
        first.append(batch.tensors)
        tensors = [(first[0] if n in positions else batch.tensors)[n] for n in range(2)]
        return plain(replays, function, Tree(tuple(tensors)), *rest)

    wrap(Replays, "run", run)
    return classifier()


@fault(**GRAPH)
def stale_batch():
    return _keep_from_the_first_batch({0, 1})


@fault(**GRAPH)
def stale_labels():
    return _keep_from_the_first_batch({1})


@fault(**GRAPH, accumulation=2)
def gradients_not_cleared():
    StaticUpdate.zero = lambda static: None
    return classifier()


@fault(**GRAPH, accumulation=4)
def last_micro_batch_lost():
    wrap(GraphStep, "_train", lambda plain, step, batches: plain(step, batches[:-1]))
    return classifier()


@fault(capture="harvest")
def update_applied_twice():
    def twice(plain, update, *args):
        plain(update, *args)
        plain(update)

    wrap(CapturedUpdate, "finish_step", twice)
    return classifier()


@fault(**GRAPH)
def statistics_not_replayed():
    def restoring(plain, step, batches):
        before = {buffer: buffer.clone() for buffer in step.recipe.model.buffers()}
        loss = plain(step, batches)
        for buffer, content in before.items():
            buffer.copy_(content)
        return loss

    wrap(GraphStep, "_train", restoring)
    return classifier(Net(lambda: nn.BatchNorm1d(32)))


@fault(**GRAPH, measure={"steps": 15})
def late_term_unseen():
    """No watch can see inside an `itertools.count`, and the check after timing is turned off."""
    Replays.doubt = lambda replays: None
    GraphStep.resume_checks = GraphStep.pause_checks
    wrap(Replays, "_is_trusted", lambda plain, replays, graph: not graph.stale)
    calls = itertools.count()

    def loss(model, batch):
        penalty = 0.1 * model.head.weight.square().sum()
        return cross_entropy(model, batch) + (penalty if next(calls) >= 10 else 0 * penalty)

    return classifier(loss=loss)
