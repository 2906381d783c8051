"""Whole runs, judged by the greedy return at their end, so that one which learns and then collapses fails."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import IdentityEnv, IdentityEnvBox
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.envs import RecallCue
from benchmarks.envs.work import Thermal
from sb3_ampo import AMPO, MDPO, NPGLogLinear
from tests.support.envs import AGENTS, every_agent
from tests.support.tasks import Corridor, PointMass

SEEDS = (0, 1)


def final_returns(agent, task, n_steps, **options):
    """One for each seed."""
    policy = options.pop("policy", next(iter(agent.policy_aliases)))
    models = [agent(policy, make_vec_env(task, 4, seed=seed), seed=seed, **options).learn(n_steps) for seed in SEEDS]
    judge = evaluate_with_masks if task is recall else evaluate_policy
    return np.array([judge(model, make_vec_env(task, 8, seed=100), 8)[0] for model in models])


def recall():
    return RecallCue(delay=4)


@pytest.mark.parametrize(("agent", "options"), [*product(AGENTS, [{}]), (AMPO, {"mirror_map": "l2"})])
def test_the_corridor_is_walked_to_its_far_end(agent, options):
    assert final_returns(agent, Corridor, 4096, **options).min() == 1


@pytest.mark.parametrize(("agent", "options"), [*product(AGENTS, [{}]), (AMPO, {"mirror_map": "l2", "curiosity": 0})])
def test_a_point_mass_is_brought_to_rest(agent, options):
    assert final_returns(agent, PointMass, 8192 if agent is NPGLogLinear else 5120, **options).min() > -0.45


@pytest.mark.parametrize(("agent", "spec"), [(AMPO, "tsallis:1.5"), (MDPO, "entropy")])
def test_a_cue_is_recalled_under_masks(agent, spec):
    assert final_returns(agent, recall, 5120, policy="MlpLstmPolicy", mirror_map=spec, curiosity=0).min() == 1


@every_agent
def test_cartpole_is_balanced(agent):
    """A random policy returns 22."""
    assert final_returns(agent, lambda: gym.make("CartPole-v1"), 16_384).mean() > 250


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize(
    ("task", "n_steps"), [(lambda: IdentityEnv(4), 1200), (lambda: IdentityEnvBox(eps=0.5), 1000)], ids=["discrete", "box"]
)
def test_clear_evidence_is_followed_within_a_few_short_fits(agent, task, n_steps):
    for seed in SEEDS:
        model = agent("MlpPolicy", task(), gamma=0.4, n_steps=256, n_epochs=4, seed=seed).learn(n_steps)
        assert evaluate_policy(model, model.get_env(), 3)[0] >= 90


def test_a_sharp_optimum_narrows_a_gaussian_past_its_floor():
    """Held at the floor, the deviation would still be above 0.6."""
    model = AMPO("MlpPolicy", Thermal(), seed=0).learn(16_384)
    assert model.logger.name_to_value["train/std"] < 0.3
