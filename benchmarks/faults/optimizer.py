"""Right gradients, and a wrong update."""

import torch
from torch.optim.lr_scheduler import ExponentialLR
from torch.optim.optimizer import register_optimizer_step_pre_hook

from orchestrator.runtime.capture.update.eager import EagerUpdate

from .registry import TWO_RANKS, classifier, fault, in_the_trial, split, wrap


def _before_each_step(change):
    if in_the_trial():
        register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: change(optimizer))
    return classifier()


def _with(**settings):
    return _before_each_step(lambda optimizer: optimizer.param_groups[0].update(settings))


@fault(**TWO_RANKS)
def wrong_beta1():
    return _with(betas=(0.85, 0.999))


@fault(**TWO_RANKS)
def wrong_beta2():
    return _with(betas=(0.9, 0.95))


@fault(**TWO_RANKS)
def wrong_epsilon():
    return _with(eps=1e-6)


@fault(**TWO_RANKS)
def no_weight_decay():
    return _with(weight_decay=0.0)


@fault(**TWO_RANKS)
def decay_through_the_gradient():
    return _with(decoupled_weight_decay=False)


@fault(**TWO_RANKS, optimizer=("sgd", {"momentum": 0.9}))
def nesterov_for_plain_momentum():
    return _with(nesterov=True)


@fault(**TWO_RANKS)
def state_lost_between_steps():
    return _before_each_step(lambda optimizer: optimizer.state.clear())


@fault(**TWO_RANKS, clip_grad_norm=1.0)
def measured_but_not_clipped():
    def measure(update):
        gradients = [parameter.grad for parameter in update._recipe.model.parameters()]
        update.grad_norm = torch.nn.utils.get_total_norm(gradients)

    if in_the_trial():
        EagerUpdate.clip = measure
    return classifier()


@fault(**TWO_RANKS, schedule="exponential")
def schedule_steps_once_a_rank():
    if in_the_trial():
        wrap(ExponentialLR, "get_lr", lambda plain, s: [rate * s.gamma for rate in plain(s)])
    return classifier()


def adafactor(weights, **settings):
    return torch.optim.Adafactor(weights)


@fault(**split("fsdp"), optimizer={"_target_": f"{__name__}.adafactor"})
def adafactor_on_shards():
    return classifier()
