"""What people call on any agent's policy."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, NPGLogLinear
from tests.support.envs import Cue, MaskedBandit, build, every_agent
from tests.support.runs import weights


@every_agent
def test_predict_refuses_bad_observations(agent):
    with pytest.raises(ValueError, match="NaN"):
        build(agent, Cue()).predict(np.array([np.nan, 0]))
    with pytest.raises(ValueError, match="outside the observation space"):
        build(agent, Cue(spaces.Discrete(3, start=1))).predict(0)
    with pytest.raises(ValueError, match="observation alone"):
        build(agent, Cue()).predict(Cue().reset())


@every_agent
def test_the_policy_can_be_called_like_ppos(agent):
    policy = build(agent, Cue(action_space=spaces.MultiDiscrete([4, 2], start=[1, 1]))).policy
    actions, values, log_probs = policy(th.zeros(5, 2), deterministic=True)
    assert actions.tolist() == [[1, 1]] * 5 and values.shape == (5, 1)
    th.testing.assert_close(log_probs, th.full((5,), 1 / 8).log())


@every_agent
def test_every_entry_of_the_state_dict_can_be_averaged_and_perturbed(agent):
    model, other = build(agent, MaskedBandit()).learn(128), build(agent, MaskedBandit())
    other.set_parameters(model.get_parameters())
    assert other.policy.trained_with_masks
    state = model.policy.state_dict()
    mean = {key: th.stack([value, value]).mean(0) + 1e-3 * th.randn_like(value) for key, value in state.items()}
    model.policy.load_state_dict(mean)
    assert model.policy.trained_with_masks
    assert weights(model.learn(64)).isfinite().all()


def test_a_moment_that_a_perturbation_has_made_negative_does_no_harm():
    model = build(AMPO, "CartPole-v1").learn(64)
    model.policy.encoder.fourth_moment.fill_(-1e3)
    assert weights(model.learn(64)).isfinite().all()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("agent", "action_space", "options"),
    [(AMPO, None, {}), (AMPO, spaces.Box(-1, 1, (2,)), {"mirror_map": "tsallis:1.5"}), (NPGLogLinear, None, {})],
)
def test_a_policy_can_be_traced_as_sb3s_export_guide_does_it(agent, action_space, options):
    class Greedy(th.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, observation):
            return self.policy(observation, deterministic=True)

    module, file = Greedy(build(agent, Cue(action_space=action_space), **options).learn(256).policy).eval(), io.BytesIO()
    th.jit.save(th.jit.optimize_for_inference(th.jit.freeze(th.jit.trace(module, th.randn(1, 2)))), file)
    observations = th.randn(7, 2)
    th.testing.assert_close(th.jit.load(io.BytesIO(file.getvalue()))(observations), module(observations), atol=1e-4, rtol=0)
