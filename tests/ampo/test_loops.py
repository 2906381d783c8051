"""Actions that change nothing: which steps count, what their loops lose, and what is left alone."""

from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy

import benchmarks.envs  # noqa: F401
from sb3_ampo import AMPO, MDPO
from sb3_ampo.ampo.loops import loop_losses
from tests.support.envs import Scripted, build
from tests.support.runs import weights


class Shelves(gym.Env):
    """A move fills a place on a shelf, which pays 1, or 2 on the shelf that is asked for. A full shelf changes nothing."""

    observation_space = spaces.Box(0, 4, (6,))

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.filled, self.asked = np.zeros(5), self.np_random.integers(5)
        return np.float32([*self.filled, self.asked]), {}

    def step(self, action):
        shelf, reward = np.ravel(action)[-1], 0.0
        if self.filled[shelf] < 4:
            self.filled[shelf] += 1
            reward, self.asked = 1.0 + (shelf == self.asked), self.np_random.integers(5)
        return np.float32([*self.filled, self.asked]), reward, bool(self.filled.sum() == 20), False, {}


def shelves(action_space=None):
    return gym.wrappers.TimeLimit(Shelves(action_space), 60)


def losses(steps, value, gamma=0.9, ends=()):
    """Each step is a state, a choice and a reward. ``ends`` are the rows that terminate."""
    states, choices, rewards = th.tensor(steps).T
    rollout = build(AMPO, Scripted([0.0] * 99), n_steps=len(steps)).learn(len(steps)).rollout_buffer.rollout()
    terminated = th.isin(th.arange(len(steps)), th.tensor(ends))
    rollout = replace(
        rollout,
        choices=choices[:, None],
        rewards=rewards.float(),
        terminated=terminated,
        continues=rollout.continues & ~terminated,
    )
    values = th.full((len(steps),), value)
    return loop_losses(SimpleNamespace(backup=SimpleNamespace(steps=rollout), features=states[:, None], values=values), gamma)


STUCK, ONWARD = [(0, 0, -1)] * 10, [(0, 1, 0), (1, 0, 0), (2, 0, 0)]


@pytest.mark.parametrize(("value", "loss"), [(5.0, 15.0), (-4.0, 6.0), (-12.0, 0.0)])
def test_a_loop_loses_the_value_less_its_geometric_sum(value, loss):
    np.testing.assert_allclose(losses(STUCK + ONWARD, value), [loss] * 10 + [0] * 3, rtol=1e-5)


def test_a_loop_that_a_time_limit_terminates_is_a_shorter_sum():
    """One repeat in ten ends the episode."""
    found = losses([*STUCK, STUCK[0], *ONWARD], 0.0, ends=[10])
    np.testing.assert_allclose(found, [sum((0.9 * 0.9) ** np.arange(999))] * 10 + [0] * 4, rtol=1e-5)


@pytest.mark.parametrize(
    "steps",
    [[*STUCK, *STUCK[:1], *ONWARD[1:]], [*STUCK, (0, 0, -2), *ONWARD], STUCK[:4] + ONWARD],
    ids=["waiting led on", "another reward", "too few repeats"],
)
def test_nothing_is_a_loop_unless_all_repeats_were_the_same(steps):
    assert losses(steps, 5.0) is None


def test_waiting_for_a_reward_at_the_end_is_no_loop():
    assert losses([*STUCK, (0, 0, 50), *ONWARD], 5.0, ends=[10]) is None


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", "Queues-v0", "Stock-v0"])
def test_a_run_without_sure_loops_is_as_it_is_without_impatience(env):
    first, second = (build(AMPO, env, n_steps=512, settings=given).learn(2048) for given in (None, {"impatience": 0}))
    assert th.equal(weights(first), weights(second))


def test_it_enters_neither_the_rewards_nor_the_critic():
    eager, plain = (build(AMPO, shelves(), n_steps=512, settings={"impatience": most}) for most in (6, 0))
    for model in (eager, plain):
        model.policy.critic.offset[0] = 10  # so that a loop loses something from the first update on
        model.learn(512)
    assert th.equal(eager.replay.everything().rewards, plain.replay.everything().rewards)
    assert all(map(th.equal, eager.policy.critic.parameters(), plain.policy.critic.parameters()))
    assert not th.equal(weights(eager), weights(plain))


@pytest.mark.parametrize(
    ("agent", "space"), [(AMPO, spaces.Discrete(5)), (MDPO, spaces.Discrete(5)), (AMPO, spaces.MultiDiscrete([2, 5]))]
)
def test_the_greedy_policy_does_not_get_stuck(agent, space):
    """A game takes 20 moves, and a policy that is stuck takes all 60."""
    model = agent("MlpPolicy", shelves(space), seed=0).learn(15_000)
    assert np.mean(evaluate_policy(model, model.env, 20, return_episode_rewards=True)[1]) < 30


def test_staying_where_it_pays_is_not_marked_down():
    class Home(gym.Env):
        """Choice 0 stays, and choice 1 goes to the other place. Only staying at place 1 pays."""

        observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.place = 0
            return np.float32([0]), {}

        def step(self, action):
            self.place ^= action
            return np.float32([self.place]), float(self.place and not action), False, False, {}

    model = AMPO("MlpPolicy", gym.wrappers.TimeLimit(Home(), 20), seed=0).learn(5000)
    places = np.float32([[0], [1]])
    shares = model.loops.network(model.policy.critic_features(th.tensor(places))).sigmoid()
    np.testing.assert_allclose(shares.detach(), [[1, 0], [0, 0]], atol=0.1)
    assert model.predict(places, deterministic=True)[0].tolist() == [1, 0]


def test_a_saved_model_keeps_the_classifier(tmp_path):
    model = build(AMPO, shelves(), n_steps=512).learn(2048)
    model.save(tmp_path / "model")
    assert not model.loops.network.is_blank
    assert all(map(th.equal, model.loops.parameters(), AMPO.load(tmp_path / "model", device="cpu").loops.parameters()))


def test_a_gaussian_refuses_it():
    with pytest.raises(ValueError, match=r"impatience.*n_bins"):
        AMPO("MlpPolicy", "Pendulum-v1", settings={"impatience": 1})
