"""The drive toward what is new: what it counts, what it leaves alone, and when it gives way."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.envs import DeepSea
from benchmarks.envs.variants import JudgedAtTheEnd
from sb3_ampo import AMPO, MDPO
from sb3_ampo.learning.novelty import Frontier, novelty, predictability
from sb3_ampo.learning.scarcity import hard_costs
from tests.support.envs import Cue, Scripted, build
from tests.support.runs import logged, weights


def walk(n_rows, seed=0):
    """A slow signal beside one of pure noise."""
    generator = th.Generator().manual_seed(seed)
    return th.stack([th.linspace(0, 12, n_rows).sin(), th.randn(n_rows, generator=generator)], 1)


def test_novelty_is_one_over_the_root_of_a_count():
    states = th.tensor([0] * 400 + [1] * 100 + [2] * 25)
    found = novelty(th.eye(3)[states], th.arange(525) < 524, np.random.default_rng(0))[[0, 400, 500]]
    np.testing.assert_allclose(found, (1 + np.array([400, 100, 25])) ** -0.5, rtol=0.01)


def test_noise_is_not_new():
    features, continues = walk(1000), th.arange(1000) < 999
    np.testing.assert_allclose(predictability(features - features.mean(0), continues), [1, 0], atol=0.01)
    features[500, 1], features[200:205, 0] = 6.0, 3.0
    found = novelty(features, continues, np.random.default_rng(0))
    assert found[202] > 3 * found.median() and found[500] < 1.5 * found.median()


def test_the_frontier_prefers_the_way_to_an_untried_choice():
    """On a chain of four states, choice 1 moves on and choice 0 stays. Only the last state has an untried choice."""
    frontier, states, choices = Frontier(4, (1, 2)), th.tensor([0, 0, 1, 1, 2, 2, 3]), th.tensor([0, 1, 0, 1, 0, 1, 0])
    taken, nothing = th.eye(2)[choices][:, None], th.zeros(7, dtype=th.bool)
    frontier.visits.index_add_(0, states, 99 * taken)
    frontier.plan(states, taken, states + choices, nothing, nothing)
    assert frontier.preferences(th.arange(4)).argmax(2).ravel().tolist() == [1, 1, 1, 1]
    assert frontier.promise(th.arange(4)) > 1
    frontier.visits.fill_(99)
    frontier.onward.fill_(-np.inf)
    assert frontier.promise(th.arange(4)) == pytest.approx(0.1 * np.exp(0.5))


@pytest.mark.parametrize("make_env", [lambda: Scripted([0.0] * 5), lambda: DeepSea(6)])
def test_it_enters_neither_the_rewards_nor_the_critic(make_env):
    curious, plain = (build(AMPO, make_env(), curiosity=weight).learn(64) for weight in (8, 0))
    assert curious.logger.name_to_value["train/curiosity"] > 0 == plain.logger.name_to_value["train/curiosity"]
    assert th.equal(curious.replay.everything().rewards, plain.replay.everything().rewards)
    assert all(map(th.equal, curious.policy.critic.parameters(), plain.policy.critic.parameters()))
    assert not th.equal(weights(curious), weights(plain))


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_dense_rewards_leave_the_run_as_it_is_without_curiosity(env):
    assert th.equal(*(weights(build(AMPO, env, curiosity=weight).learn(256)) for weight in (None, 0)))


def test_it_fades_with_the_steps_learned(tmp_path):
    found = logged(build(AMPO, DeepSea(12), settings={"half_life": 256}), tmp_path, 1536)["train/curiosity"]
    assert max(found) > 0.3 and found[-1] == 0


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(-1, 1, (2,))])
def test_costs_alone_are_learned_once_nothing_is_left_to_find(space):
    env = Cue(space, spaces.Discrete(2), reward_scale=-1.0)
    model = build(AMPO, env).learn(2048)
    assert model.action_probabilities(np.array(env.cues))[[0, 1], [1, 0]].min() > 0.7


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_a_reward_that_random_actions_would_not_find_is_found(agent):
    """They would need about 4,000 episodes, and the run has 1,000."""
    model, env = agent("MlpPolicy", DeepSea(12), seed=0).learn(12_000), DeepSea(12)
    observation, total = env.reset()[0], 0.0
    for _ in range(12):
        observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
        total += reward
    assert total > 0.9


@pytest.mark.parametrize(
    ("rewards", "n_finds"), [([-1, -1, -1, -1], 16), ([-1, -1, -1, -50], 0), ([0, 0, 0, 0], 0), ([0, 1, 1, 0], 16)]
)
def test_where_every_step_costs_a_cheap_end_counts_as_a_find(rewards, n_finds):
    assert build(AMPO, Scripted(rewards, terminates=True, truncates=False)).learn(64).drive.finds == n_finds


@pytest.mark.parametrize(
    ("steps", "share"),
    [
        ([(0, 0, -1), (0, 1, 0)], 0),
        ([(0, 0, -1), (0, 1, -1), (1, 0, 0)], 1),
        ([(0, 0, -1), (0, 0, 0), (0, 1, 0)], 1),
        ([(0, 0, -9), (1, 0, -3), (1, 1, -3), (2, 0, -3), (0, 1, -2), (3, 0, 5)], 0.75),
        ([(0, 0, -1), (1, 1, -1), (2, 0, 4)], 0),
        ([(0, 1, -1), (0, 0, 0), (1, 1, -1), (1, 0, 0), (2, 1, -1), (2, 0, -9)], 1),
        ([(0, 1, -1), (0, 0, 0), (1, 1, 0), (1, 0, 0), (2, 1, -1), (2, 0, -9)], 2 / 3),
        ([(0, 1, -1), (0, 0, 0), (1, 0, -9)], 0.5),
    ],
    ids=[
        "a pit",
        "no way out",
        "bad luck",
        "measured from the cheapest",
        "equal costs",
        "put off",
        "a way round",
        "an untried way",
    ],
)
def test_a_cost_is_hard_unless_another_action_escapes_it(steps, share):
    """Each step is a state, a choice and a reward. The last one leads to a new state."""
    states, choices, rewards = th.tensor(steps).T
    model = build(AMPO, Scripted([0.0] * 9), n_steps=len(steps)).learn(len(steps))
    rollout = replace(model.rollout_buffer.rollout(), choices=choices[:, None], rewards=rewards.float())
    assert hard_costs(rollout, th.eye(4)[[*states.tolist(), 3]], model.policy.layout) == np.float32(share)


@pytest.mark.parametrize(
    ("make_env", "is_curious"),
    [
        (lambda: gym.make("Queues-v0"), False),
        (lambda: gym.make("Stock-v0"), False),
        (lambda: gym.make("CartPole-v1", sutton_barto_reward=True), False),
        (lambda: JudgedAtTheEnd("Reacher-v5", "reward_dist"), False),
        (lambda: gym.make("Pits-v0"), True),
        (lambda: gym.make("MountainCarContinuous-v0"), True),
        (lambda: gym.wrappers.FlattenObservation(DeepSea(12)), True),
        (lambda: DeepSea(20), True),
    ],
    ids=[
        "queues",
        "counted stock",
        "a fall",
        "a final distance",
        "pits",
        "a cost of the action",
        "a cost of the way",
        "counted",
    ],
)
def test_it_gives_way_to_costs_that_are_the_task_and_to_no_others(make_env, is_curious):
    model = AMPO("MlpPolicy", make_env(), n_steps=256, seed=0).learn(4096)
    assert (model.logger.name_to_value["train/curiosity"] > 0) == is_curious


def test_a_worn_part_is_replaced_before_it_fails():
    """Replacing is best from an age of about 17, and curiosity would run every part until it breaks."""
    model = AMPO("MlpPolicy", "Repair-v0", seed=0).learn(20_000)
    assert model.predict(np.array([[0], [5], [30]], np.float32), deterministic=True)[0].tolist() == [0, 0, 1]


def test_a_task_of_misses_is_learned():
    model = AMPO("MlpPolicy", "Misses-v0", seed=0).learn(25_000)
    assert evaluate_policy(model, model.env, 5)[0] > -2  # of 20 balls
