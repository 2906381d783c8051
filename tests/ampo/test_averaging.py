"""Under the joint defaults, the policy that acts is a running average of the iterates."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, MDPO
from sb3_ampo.ampo.averaging import average_into, read_weights, write_weights
from sb3_ampo.learning.networks import ScaledMlp
from tests.support.envs import Cue, build
from tests.support.runs import weights


def seasoned(agent=AMPO, **options):
    """A model that is old enough for 93% of its average to outlast 256 steps."""
    model = build(agent, Cue(action_space=spaces.Box(-1, 1, (2,))), n_steps=128, **options).learn(128)
    model._steps_learned = 10**6
    return model.learn(256)


def test_a_linear_networks_outputs_are_averaged_whatever_their_units():
    th.manual_seed(0)
    earlier, network = (ScaledMlp(3, 2, [], th.nn.ReLU, False) for _ in range(2))
    for each, scale in ((earlier, 2.0), (network, 7.0)):
        th.nn.init.normal_(each.head.weight)
        each.rescale(scale, th.randn(2), preserve=False)
    inputs = th.randn(5, 3)
    before, after = earlier.outputs(inputs), network.outputs(inputs)
    iterates = average_into(network, read_weights(earlier), kept=0.75)
    th.testing.assert_close(network.outputs(inputs), 0.75 * before + 0.25 * after)
    write_weights(network, iterates.latest)
    assert th.equal(network.outputs(inputs), after)


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_the_fit_goes_on_from_the_iterate_and_the_average_follows_it(agent, monkeypatch):
    model, starts, fit, layer = seasoned(agent), [], agent._fit_scores, "hidden.0.weight"
    earlier = model._iterates
    assert not np.allclose(earlier.latest[layer], earlier.average[layer])

    def recording_fit(self, *arguments):
        starts.append(read_weights(self.policy.score_net))
        return fit(self, *arguments)

    monkeypatch.setattr(agent, "_fit_scores", recording_fit)
    model.learn(128)
    np.testing.assert_array_equal(starts[0][layer], earlier.latest[layer])
    kept = 0.93**0.5
    expected = kept * earlier.average[layer] + (1 - kept) * model._iterates.latest[layer]
    np.testing.assert_allclose(read_weights(model.policy.score_net)[layer], expected, atol=1e-6)


def test_stored_log_probabilities_are_those_of_the_average_that_acted():
    model = seasoned()
    acted = copy.deepcopy(model.policy)
    rollout = model.learn(128).rollout_buffer.rollout()
    expected = acted.get_distribution(rollout.observations).log_prob(acted.layout.to_env(rollout.choices))
    np.testing.assert_allclose(model.rollout_buffer.log_probs.ravel(), expected.detach(), atol=1e-5)


@pytest.mark.parametrize("options", [{"step_size": 0.3}, AMPO.LITERAL])
def test_a_given_step_and_the_literal_update_are_taken_whole(options):
    assert seasoned(**options)._iterates is None


@pytest.mark.parametrize("option", ["step_size", "learning_rate"])
def test_the_average_stands_still_with_the_iterate(option):
    model = seasoned()
    before = model.action_probabilities(observation := model.observation_space.sample())
    setattr(model, option, 0.0)
    np.testing.assert_allclose(model.learn(256).action_probabilities(observation), before, atol=1e-6)


def test_weights_that_a_user_sets_are_the_place_to_go_on_from():
    model = seasoned()
    with th.no_grad():
        model.policy.score_net.hidden[0].bias += 5
    model.learn(128)
    assert model._iterates.latest["hidden.0.bias"].min() > 4


def test_a_saved_model_goes_on_from_its_iterate(tmp_path):
    model = seasoned(replay_size=0)
    model.save(tmp_path / "model")
    first, second = (AMPO.load(tmp_path / "model", Cue(action_space=model.action_space)) for _ in range(2))
    assert first._iterates.belong_to(read_weights(first.policy.score_net))
    second._iterates = None
    assert not th.allclose(weights(first.learn(128)), weights(second.learn(128)))
