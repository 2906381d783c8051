"""Runs that a guard could get wrong: rare rewards and inputs, glitches, changed tasks, and a policy cloned elsewhere."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ampo import AMPO, MDPO
from tests.support.runs import logged


class Bandit(gym.Env):
    """One step. ``observe`` and ``pay`` are functions of the env, which counts its steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, pay, observe=lambda env: [0.0], size=1):
        self.observation_space, self.pay, self.observe, self.steps = spaces.Box(-99, 99, (size,)), pay, observe, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32(self.observe(self))
        return self.seen, {}

    def step(self, action):
        self.steps += 1
        return self.seen, float(self.pay(self, action)), True, False, {}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_rare_huge_reward_counts_at_its_true_weight(sign):
    """Action 1 pays ±50,000 on its 100th try and on every 1,000th after it. Otherwise it is the other way round."""
    tries = [900]

    def pay(env, action):
        tries[0] += action
        return sign * (50_000 * (tries[0] % 1000 == 0) if action else 1)

    model = AMPO("MlpPolicy", Bandit(pay), seed=0).learn(10_000)
    assert model.action_probabilities([0.0])[int(sign > 0)] > 0.8


def test_a_rare_reward_is_in_every_batch_and_leaves_the_mean_as_it_is():
    model = AMPO("MlpPolicy", Bandit(lambda env, _: 1e4 * (env.steps == 700)), n_steps=4096, step_size=0, seed=0).learn(4096)
    draws = [model.replay.sample(1024, model.rng) for _ in range(200)]
    assert all(draw.rewards.max() == 1e4 for draw in draws)
    assert np.mean([(draw.rewards * draw.weights).mean() for draw in draws]) == pytest.approx(1e4 / 4096, rel=0.1)


def test_two_rare_values_of_an_input_get_their_own_actions():
    def observe(env):
        return [env.np_random.integers(1, 3) * (env.np_random.random() < 0.01)]

    def pay(env, action):
        return 0 if env.seen[0] == 0 else 10 if action == env.seen[0] - 1 else -10

    model = AMPO("MlpPolicy", make_vec_env(lambda: Bandit(pay, observe), 8, seed=0), seed=0).learn(30_000)
    assert model.predict(np.array([[1.0], [2.0]]), deterministic=True)[0].tolist() == [0, 1]


def contexts(best, noise):
    def pay(env, action):
        return (action == best[env.seen.argmax()]) + noise(env) * env.np_random.normal()

    return make_vec_env(lambda: Bandit(pay, lambda env: np.eye(4)[env.np_random.integers(4)], size=4), 8, seed=0)


@pytest.mark.parametrize(("agent", "noise", "changed"), [(AMPO, 0.0, [0]), (MDPO, 0.5, [0, 1, 2, 3])])
def test_a_changed_task_is_relearned(agent, noise, changed):
    best = np.array([0, 1, 0, 1])
    model = agent("MlpPolicy", contexts(best, lambda _: noise), seed=0).learn(16_000)
    best[changed] ^= 1
    assert model.learn(8_000, reset_num_timesteps=False).predict(np.eye(4), deterministic=True)[0].tolist() == best.tolist()


def test_a_noisy_phase_of_an_unchanged_task_keeps_the_replay(tmp_path):
    model = AMPO("MlpPolicy", contexts([0, 1, 0, 1], lambda env: 5.0 * (env.steps // 256 % 2)), seed=0)
    assert np.median(logged(model, tmp_path, 12_288)["train/disagreement"]) < 0.1
    assert model.replay.size() == 12_288 and model.replay.horizon > 0.7 * 12_288


class Glitch(gym.Wrapper):
    def __init__(self, env, where, size):
        super().__init__(env)
        self.where, self.size, self.steps = where, size, 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps != 3000:
            return observation, reward, *rest
        return (observation, self.size, *rest) if self.where == "reward" else (observation * 0 + self.size, reward, *rest)


@pytest.mark.parametrize(("where", "size", "n_steps"), [("observation", 1e30, 20_000), ("reward", -1e6, 150_000)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_glitch_may_cost_time_but_not_the_run(where, size, n_steps):
    """A reward counts for as long as it is in the replay, since nothing tells a glitch from a real one."""
    model = AMPO("MlpPolicy", Glitch(gym.make("CartPole-v1"), where, size), seed=0).learn(n_steps)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 8, seed=1), 8)[0] > 300


@pytest.mark.parametrize(
    ("usual", "replay_size", "settings", "restarts"),
    [
        (1, 2048, {"half_life": 1000}, True),
        (1, 8192, {"half_life": 1000}, False),  # the reward is still in the replay
        (1, 2048, {}, False),  # the replay is too short to show that it is gone
        (0, 2048, {"half_life": 1000}, False),  # it is the only reward ever found
        (1, 2048, {"half_life": 1000, "forgetting": 0}, False),
    ],
)
def test_the_critic_starts_anew_only_when_a_huge_reward_is_gone(usual, replay_size, settings, restarts):
    env = Bandit(lambda env, action: 1e6 if env.steps == 100 else usual)
    model = AMPO("MlpPolicy", env, replay_size=replay_size, settings=settings, seed=0).learn(4096)
    assert (model.policy.critic.scale.item() < 100) == (model.steps.n_learned < 2048) == restarts
    if restarts:
        assert model.policy.predict_values(th.zeros(1, 1)).item() == pytest.approx(usual, abs=0.05)


def test_a_policy_that_an_outside_loop_has_cloned_keeps_its_skill():
    observations = th.randn(2048, 4, generator=th.Generator().manual_seed(0)) * th.tensor([0.5, 0.5, 0.05, 0.3])
    actions = (observations @ th.tensor([0.05, 0.3, 3, 1]) > 0).long()
    model, env = AMPO("MlpPolicy", "CartPole-v1", seed=0), make_vec_env("CartPole-v1", 4, seed=1)
    optimizer = th.optim.Adam(model.policy.parameters(), 3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        (-model.policy.evaluate_actions(observations, actions)[1].mean()).backward()
        optimizer.step()
    assert min(evaluate_policy(model.learn(2048, reset_num_timesteps=False), env, 4)[0] for _ in range(2)) > 450


class Counter(gym.Env):
    """One step. Action 1 costs 10 in all states but one, where it pays 20."""

    observation_space, action_space = spaces.Discrete(100), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(100))
        return self.state, {}

    def step(self, action):
        return self.state, float(action) * (20 if self.state == 7 else -10), True, False, {}


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_a_penalty_in_most_numbered_states_does_not_hide_the_one_that_pays(agent, tmp_path):
    agent("MlpPolicy", Counter(), seed=0).learn(6000).save(tmp_path / "model")
    model = agent.load(tmp_path / "model")
    assert model.policy.is_table
    assert list(np.flatnonzero(model.predict(np.arange(100), deterministic=True)[0])) == [7]


def test_a_given_net_arch_replaces_the_table():
    policy = AMPO("MlpPolicy", Counter(), policy_kwargs={"net_arch": [8]}).policy
    assert not policy.is_table
    assert policy.extract_features(th.tensor([3])).sum() == 1
