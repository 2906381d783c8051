"""The quick way to act samples the policy, and gives way to a user's changes."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, NPGLogLinear
from tests.support.callbacks import At
from tests.support.envs import Cue, build, build_incurious, every_agent
from tests.support.maps import Softplus


@pytest.mark.parametrize("spec", ["entropy", "l2", "tsallis:0.5", Softplus()])
def test_the_fast_path_samples_the_policy(spec):
    model = build(AMPO, Cue(action_space=spaces.MultiDiscrete([3, 2])), mirror_map=spec, n_steps=3000, step_size=0)
    model.policy.score_net.head.bias.data[:] = th.tensor([0.6, -0.9, 0.2, 0.0, 0.4, 9.0])
    choices = model.learn(1).rollout_buffer.actions[:, 0]
    frequencies = np.concatenate([np.bincount(choices[:, 0], minlength=3), np.bincount(choices[:, 1])]) / 3000
    expected = model.action_probabilities(np.zeros(2))
    np.testing.assert_allclose(frequencies, expected, atol=0.03)
    assert ((frequencies == 0) == (expected == 0)).all()


def forbidding_policies(base):
    """Each way of keeping a policy from action 2."""
    penalty = th.tensor([0.0, 0.0, -50.0])

    class Forward(base):
        def forward(self, obs, deterministic=False):
            actions, values, log_probs = super().forward(obs, deterministic)
            return actions.clamp(max=1), values, log_probs

    class Probabilities(base):
        def probabilities(self, obs, legal=None):
            return super().probabilities(obs, penalty == 0)

    class Scores(base):
        def scores(self, obs):
            return super().scores(obs) + penalty

    class ScoresFrom(base):
        def scores_from(self, *arguments):
            return super().scores_from(*arguments) + penalty

    return [Forward, Probabilities, Scores, ScoresFrom]


@every_agent
@pytest.mark.parametrize("way", range(4))
def test_acting_honours_a_subclass(agent, way):
    base = agent.policy_aliases["LinearPolicy" if agent is NPGLogLinear else "MlpPolicy"]
    env, taken = Cue(), []
    model = build_incurious(agent, env, policy=forbidding_policies(base)[way])
    model.learn(320, lambda variables, _: taken.extend(variables["actions"]) or True)
    assert set(taken) == {0, 1}
    assert model.rollout_buffer.actions.ravel().tolist() == taken[-64:]
    assert model.predict(env.cues[0], deterministic=True)[0] == 0


def test_acting_honours_hooks_and_predict_honours_its_override():
    model = build(AMPO, Cue())
    model.policy.score_net.head.register_forward_hook(lambda _, __, output: output + th.tensor([0.0, 50.0, 0.0]))
    model.policy._predict = lambda obs, deterministic: th.tensor([2])
    assert (model.learn(64).rollout_buffer.actions == 1).all()
    assert model.predict(np.zeros(2))[0] == 2


@every_agent
def test_weights_set_during_a_rollout_act_at_once(agent):
    def prefer_action_1(model):
        policy = model.policy
        (policy.theta[0] if agent is NPGLogLinear else policy.score_net.head.bias.data)[1] = 1000

    assert (build(agent, Cue()).learn(64, At(step=prefer_action_1)).rollout_buffer.actions[1:] == 1).all()
