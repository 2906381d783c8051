"""The policy that acts is a running average of the iterates."""

import copy
import io

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_ampo import AMPO, MDPO
from sb3_ampo.ampo.averaging import Averaging
from sb3_ampo.learning.networks import ScaledMlp
from sb3_ampo.learning.settings import USUAL_ROLLOUT
from tests.support.envs import Cue, build

KEPT = 0.8


def averaging(agent=AMPO, **options):
    return build(agent, Cue(), n_steps=128, settings={"averaging": KEPT}, **options).learn(256)


def first_weights(model):
    """Of the score network: the average's, and the iterate's."""
    average = model.policy.score_net.hidden[0].weight.detach().ravel().clone()
    return average, average + model.averaging.lead[: len(average)]


@pytest.mark.parametrize("scales", [(2.0, 7.0), (th.tensor([1.0, 3.0]), th.tensor([5.0, 0.5]))])
def test_a_linear_networks_outputs_are_averaged_whatever_their_units(scales):
    th.manual_seed(0)
    network, inputs = ScaledMlp(3, 2, [], nn.ReLU, False), th.randn(5, 3)
    network.scale, network.offset = th.as_tensor(scales[0]).clone(), th.randn(2)
    averager, average = Averaging(network), network.outputs(inputs)
    iterate = average
    for scale in (scales[1], scales[0], scales[1]):
        with averager.iterate(network, kept=0.75):
            th.testing.assert_close(network.outputs(inputs), iterate)
            network.rescale(scale, network.offset)
            for weight in network.parameters():
                nn.init.normal_(weight)
            iterate = network.outputs(inputs)
        average = 0.75 * average + 0.25 * iterate
        th.testing.assert_close(network.outputs(inputs), average)


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_the_fit_goes_on_from_the_iterate_and_the_average_follows_it(agent, monkeypatch):
    model, seen, fit = averaging(agent, policy_kwargs={"normalize_observations": False}), [], agent._fit_scores
    average, iterate = first_weights(model)
    assert (average - iterate).abs().max() > 1e-4

    def recording_fit(self, *arguments):
        seen.append(first_weights(self)[0])
        loss = fit(self, *arguments)
        seen.append(first_weights(self)[0])
        return loss

    monkeypatch.setattr(agent, "_fit_scores", recording_fit)
    model.learn(128)
    kept = KEPT ** (128 / USUAL_ROLLOUT)
    th.testing.assert_close(seen[0], iterate)
    th.testing.assert_close(first_weights(model), (kept * average + (1 - kept) * seen[1], seen[1]))


def test_stored_log_probabilities_are_those_of_the_average_that_acted():
    model = averaging()
    acted = copy.deepcopy(model.policy)
    rollout = model.learn(128).rollout_buffer.rollout()
    expected = acted.get_distribution(rollout.observations).log_prob(acted.layout.to_env(rollout.choices))
    np.testing.assert_allclose(model.rollout_buffer.log_probs.ravel(), expected.detach(), atol=1e-5)


@pytest.mark.parametrize("option", ["step_size", "learning_rate"])
def test_the_average_stands_still_with_the_iterate(option):
    model = averaging()
    before = model.action_probabilities(observation := model.observation_space.sample())
    setattr(model, option, 0.0)
    np.testing.assert_allclose(model.learn(128).action_probabilities(observation), before, atol=1e-6)


def test_weights_that_a_user_sets_are_the_place_to_go_on_from():
    model = averaging(policy_kwargs={"normalize_observations": False})
    model.policy.score_net.hidden[0].weight.data.fill_(5)
    assert min(part.min() for part in first_weights(model.learn(128))) > 4


def test_once_it_is_switched_off_the_iterate_acts():
    model = averaging()
    model.settings = {"averaging": 0}
    assert model.averaging.lead.any() and not model.learn(128).averaging.lead.any()


def test_a_saved_model_goes_on_from_its_iterate():
    (model := averaging()).save(file := io.BytesIO())
    assert th.equal(AMPO.load(file).averaging.lead, model.averaging.lead) and model.averaging.lead.any()
