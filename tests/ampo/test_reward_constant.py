"""A constant in the rewards of a task that has no end."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, MDPO

BOX = spaces.Box(-1, 1, (1,))
CUES = np.float32([[-1], [1]])


class Signs(gym.Env):
    """It pays a constant, and ±``stake`` for an action of the cue's sign or the other. Episodes have 50 steps."""

    observation_space = BOX

    def __init__(self, action_space, constant, stake=1.0, terminates=False):
        self.action_space, self.constant, self.stake, self.terminates = action_space, constant, stake, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.choice(CUES)
        return self.cue, {}

    def step(self, action):
        reward = self.constant + self.stake * self.cue[0] * signed(self.action_space, action).item()
        self.t, self.cue = self.t + 1, self.np_random.choice(CUES)
        return self.cue, float(reward), self.t == 50 and self.terminates, self.t == 50 and not self.terminates, {}


def signed(space, actions):
    return np.ravel(actions if space is BOX else 2.0 * np.asarray(actions) - 1)


def value(model):
    return model.policy.predict_values(th.ones(1, 1)).item()


@pytest.mark.parametrize("constant", [1000, -1000])
@pytest.mark.parametrize(
    ("agent", "space", "settings"),
    [(AMPO, BOX, {}), (AMPO, BOX, {"pessimism": 1}), (AMPO, spaces.Discrete(2), {}), (MDPO, spaces.Discrete(2), {})],
)
def test_it_is_in_the_values_and_not_in_the_way(agent, space, settings, constant):
    model = agent("MlpPolicy", Signs(space, constant), settings=settings, seed=0).learn(2048)
    assert (signed(space, model.predict(CUES, deterministic=True)[0]) * CUES[:, 0]).min() > 0.5
    assert value(model) == pytest.approx(constant / (1 - 0.99), abs=1 / (1 - 0.99))


def test_logs_give_it_too_and_a_saved_model_keeps_it(tmp_path):
    rng = np.random.default_rng(0)
    cues, actions = rng.choice(CUES, 1001), rng.uniform(-1, 1, (1000, 1))
    outcomes = {
        "rewards": 1000 + (cues[:-1] * actions)[:, 0],
        "next_observations": cues[1:],
        "terminated": np.zeros(1000, bool),
    }
    AMPO("MlpPolicy", Signs(BOX, 1000), seed=0).pretrain(cues[:-1], actions, **outcomes, n_steps=100).save(tmp_path / "model")
    model = AMPO.load(tmp_path / "model", Signs(BOX, 1000)).learn(512)
    assert value(model) == pytest.approx(1e5, abs=100) and model.policy.critic.scale < 100


@pytest.mark.parametrize(
    ("env", "gamma"),
    [(Signs(BOX, 1000, terminates=True), 0.99), (Signs(BOX, -1, stake=0), 0.99), (Signs(BOX, 1), 0.99), (Signs(BOX, 1000), 1)],
    ids=["episodes end", "equal rewards", "a small constant", "no discount"],
)
def test_otherwise_the_critic_starts_at_zero(env, gamma):
    assert AMPO("MlpPolicy", env, gamma=gamma, seed=0).learn(256).policy.critic.origin == 0
