"""Bad numbers and interruptions leave a model as it was."""

import copy

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.learning.stepping import StepControl
from tests.support.callbacks import At
from tests.support.envs import AGENTS, Scripted, build, every_agent, plain
from tests.support.runs import weights


@every_agent
@pytest.mark.parametrize("n_steps", [1, 65])
@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_degenerate_batches_leave_finite_weights(agent, n_steps, reward):
    options = {} if agent is NPGLogLinear else {"batch_size": 64} | (plain(agent) if reward == 0 else {})
    model = build(agent, Scripted([reward], terminates=True), n_steps=n_steps, **options).learn(3 * n_steps)
    assert weights(model).isfinite().all()
    if reward == 0:
        assert model.action_probabilities(np.zeros(1)).tolist() == [0.5, 0.5]


@every_agent
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["observation", "reward", "final observation"])
def test_bad_numbers_from_the_env_are_named_and_change_nothing(agent, bad, where):
    env = Scripted([1.0, 2.0, 3.0])
    model = build(agent, env).learn(128)
    before = weights(model)
    if where == "reward":
        env.rewards = [1.0, bad, 3.0]
    else:
        env.observe = lambda step: bad if step == (1 if where == "observation" else 3) else step
    with pytest.raises(ValueError, match=where.split()[-1]), np.errstate(invalid="ignore"):
        model.learn(128)
    assert th.equal(weights(model), before)


@every_agent
def test_a_failed_update_is_undone(agent):
    class Poison(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            self.model.rollout_buffer.returns[0] = np.nan

    model = build(agent, "CartPole-v1").learn(128)
    before = weights(model)
    with pytest.raises(ValueError, match="update produced NaN"):
        model.learn(64, Poison())
    assert th.equal(weights(model), before)
    assert weights(model.learn(128)).isfinite().all()  # so the optimizer's state is clean too


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_a_diverging_fit_is_undone(agent):
    model = build(agent, "CartPole-v1", learning_rate=1e20, policy_kwargs={"optimizer_class": th.optim.SGD})
    before = weights(model)
    with pytest.raises(ValueError, match="update produced NaN"):
        model.learn(64)
    assert th.equal(weights(model), before)


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_huge_observation_that_overflows_is_named(agent):
    raw = {"policy_kwargs": {"normalize_observations": False}} | ({"features": "linear"} if agent is NPGLogLinear else {})
    env = Scripted([1.0, 2.0, 3.0])
    model = build(agent, env, **raw).learn(64)
    env.observe = lambda step: 1e30 if step == 1 else step
    with pytest.raises(ValueError, match=r"observation of 1e\+30"):
        model.learn(256)


@every_agent
@pytest.mark.parametrize("n_before", [0, 128])
def test_an_interrupted_update_leaves_no_trace(agent, n_before, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = build(agent, "CartPole-v1").learn(n_before)
    twins = []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepControl, "correct", interrupt)  # the last thing that an update does
        model.learn(64, At(lambda model: twins.append(copy.deepcopy(model))), reset_num_timesteps=False)
    assert model._n_updates == twins[0]._n_updates
    assert th.equal(*(weights(run.learn(128, reset_num_timesteps=False)) for run in (model, twins[0])))
