"""Dropout masks that are shared, lost or wrong."""

from functools import partial

import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from orchestrator.runtime.backend import seeds
from orchestrator.runtime.model import recompute
from orchestrator.runtime.parallel.dropout import SplitMasks
from orchestrator.runtime.trainer import Trainer

from .registry import TWO_RANKS, dropping, fault, in_the_trial, language_model, split, wrap


def _forget_the_generator():
    recompute.checkpoint = partial(checkpoint, preserve_rng_state=False)


@fault(checkpointing=True)
def recomputed_with_another_mask():
    _forget_the_generator()
    return dropping()


@fault(**split(context=2), checkpointing=True)
def split_and_recomputed_with_another_mask():
    _forget_the_generator()
    return language_model(dropout=0.1)


@fault(**split(pipeline=2))
def stages_share_masks():
    if in_the_trial():
        seeds.next_stream = lambda device: None
    return dropping()


@fault(**split(context=2))
def sequence_halves_share_masks():
    SplitMasks.places_where_split = lambda masks, input: []
    return language_model(dropout=0.1)


@fault(**split(tensor=2))
def heads_share_masks():
    SplitMasks.places_where_split = lambda masks, input: []
    return language_model(dropout=0.1)


@fault(**split(tensor=2))
def one_activation_gets_two_masks():
    SplitMasks.places_where_split = lambda masks, input: [masks._groups[0].rank()]
    return language_model(dropout=0.1)


@fault(**TWO_RANKS)
def replicas_share_masks():
    if in_the_trial():
        Trainer.seed_of = lambda t, position: seeds.derive("model", 0, t.steps_taken, position)
    return dropping()


@fault(**TWO_RANKS)
def steps_share_masks():
    if in_the_trial():
        Trainer.seed_of = lambda t, n: seeds.derive("model", 0, 0, t.own_micro_batches[n])
    return dropping()


@fault(**TWO_RANKS)
def dropout_is_off():
    if in_the_trial():
        F.dropout = lambda x, *rest, **more: x
    return dropping()


@fault(**TWO_RANKS)
def dropout_does_not_rescale():
    if in_the_trial():
        wrap(F, "dropout", lambda plain, x, p, *rest, **more: plain(x, p, *rest, **more) * (1 - p))
    return dropping()
