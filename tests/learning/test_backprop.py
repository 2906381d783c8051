"""The fit without autograd, against the fit with it."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ampo import AMPO
from sb3_ampo.learning.backprop import Backprop, can_backprop, readout_error, weighted_error
from sb3_ampo.learning.networks import ScaledMlp
from tests.support.envs import Cue, build
from tests.support.runs import STATES, weights

LOSSES = {
    weighted_error: ((7, 3), lambda outputs, targets, importance: (importance * (outputs - targets) ** 2).mean()),
    readout_error: ((7,), lambda outputs, readout, targets: (((outputs * readout).sum(1) - targets) ** 2).mean()),
}


@pytest.mark.parametrize("error", LOSSES)
@pytest.mark.parametrize("widths", [[], [5], [6, 4]])
@pytest.mark.parametrize(("activation", "layer_norm"), [(nn.ReLU, True), (nn.ReLU, False), (nn.Tanh, True)])
def test_the_gradients_are_those_of_autograd(error, widths, activation, layer_norm):
    th.manual_seed(0)
    network = ScaledMlp(2, 3, widths, activation, layer_norm).double()
    for weight in network.parameters():
        nn.init.normal_(weight)
    last_shape, loss = LOSSES[error]
    inputs, *columns = (th.randn(shape, dtype=th.float64) for shape in ((7, 2), (7, 3), last_shape))
    expected = loss(network(inputs), *columns)
    gradients = th.autograd.grad(expected, list(network.parameters()))
    assert can_backprop(network)
    backprop = Backprop(network)
    with th.inference_mode():
        backprop(error, 1 - inputs, *columns)  # gradients must not add up
        found = backprop(error, inputs, *columns)
    th.testing.assert_close([found, *(weight.grad for weight in network.parameters())], [expected, *gradients])


@pytest.mark.parametrize("share", [0.02, 0.6])
def test_dropout_is_independent_keeps_the_mean_and_ends_with_the_fit(share):
    network = ScaledMlp(1, 1, [2], nn.ReLU, layer_norm=False)
    for layer in (network.first_layer, network.head):
        nn.init.ones_(layer.weight)
        nn.init.zeros_(layer.bias)
    with network.dropping(share, np.random.default_rng(0)):
        n_kept = network(th.ones(100_000, 1)).ravel() * (1 - share)
    binomial = th.distributions.Binomial(2, th.tensor(1 - share)).log_prob(th.arange(3.0)).exp()
    th.testing.assert_close(n_kept.round().long().bincount() / 100_000, binomial, atol=0.005, rtol=0)
    assert (network(th.ones(100, 1)) == 2).all()


@pytest.mark.parametrize(
    ("action_space", "options"),
    [
        (spaces.Discrete(3), {}),
        (spaces.Box(-1, 1, (2,)), {}),
        (spaces.Box(-1, 1, (2,)), {"n_bins": 3}),
        (spaces.Box(-1, 1, (2,)), {"settings": {"dropout": 0.3, "pessimism": 1}}),
        (spaces.MultiDiscrete([2, 40]), {"max_grad_norm": 0.01}),
        (spaces.Discrete(3), {"policy_kwargs": {"optimizer_class": th.optim.SGD}}),
    ],
)
def test_an_update_is_the_same_either_way(action_space, options, monkeypatch):
    def run():
        model = build(AMPO, Cue(action_space=action_space), n_epochs=1, replay_ratio=2, **options).learn(128)
        return weights(model), [model.logger.name_to_value[f"train/{name}"] for name in ("loss", "value_loss")]

    with monkeypatch.context() as patch:
        patch.delattr(th.Tensor, "backward")
        quick = run()
    monkeypatch.setattr("sb3_ampo.learning.fitting.can_backprop", lambda network: False)
    th.testing.assert_close(quick, run(), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize(
    "watch",
    [
        lambda policy, hook: policy.critic.head.weight.register_hook(hook),
        lambda policy, hook: policy.score_net.head.bias.register_post_accumulate_grad_hook(hook),
        lambda policy, hook: policy.score_net.head.register_full_backward_hook(hook),
        lambda policy, hook: policy.optimizer.register_step_post_hook(hook),
    ],
)
def test_hooks_on_gradients_and_steps_are_called(watch):
    model, calls = build(AMPO, "CartPole-v1"), []
    watch(model.policy, lambda *arguments: calls.append(arguments))
    model.learn(128)
    assert len(calls) >= model.n_epochs


def test_a_frozen_layer_computes_what_it_did():
    model = build(AMPO, "CartPole-v1").learn(64)
    policy, states = model.policy, th.as_tensor(STATES)
    frozen, free = policy.critic.hidden[0].requires_grad_(False), policy.score_net.hidden[0]
    before = [layer(policy.encoder(states)) for layer in (frozen, free)]
    model.learn(128)
    th.testing.assert_close(frozen(policy.encoder(states)), before[0])
    assert (free(policy.encoder(states)) - before[1]).abs().max() > 1e-3


def test_other_layers_and_tied_weights_are_left_to_autograd():
    tied = ScaledMlp(2, 3, [4, 4, 4], nn.ReLU, False)
    tied.hidden[4].weight = tied.hidden[2].weight
    assert not can_backprop(tied)
    assert not can_backprop(ScaledMlp(2, 3, [4], nn.ELU, False))
