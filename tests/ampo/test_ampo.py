"""AMPO's and MDPO's updates."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_ampo.ampo.defaults import LEAST_SCORE_SHARE
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from benchmarks.envs import PixelCatch
from sb3_ampo import AMPO, MDPO, GridExtractor, exact
from sb3_ampo.ampo import update
from sb3_ampo.ampo.critic import ADVANTAGE_GAIN
from tests.support.envs import Cue, MaskedBandit, build
from tests.support.maps import BUILT_IN, ShiftedExp, Softplus
from tests.support.runs import reaches


def with_exact_critic(agent, mdp, monkeypatch, critic_error=0.0, episode_steps=1, **options):
    """An agent on a table of scores, whose critic's fit is replaced by the true Q of its policy, plus any error."""

    def write_exact_q(policy, *_, **__):
        probabilities = policy.action_probabilities(np.arange(mdp.n_states))
        table = np.column_stack([mdp.values(probabilities), (mdp.q_values(probabilities) + critic_error) / ADVANTAGE_GAIN])
        policy.critic.head.weight.data[:] = th.as_tensor(table.T)
        return 0.0

    monkeypatch.setattr(update, "fit_critic", write_exact_q)
    sgd = {"net_arch": [], "optimizer_class": th.optim.SGD, "optimizer_kwargs": {"momentum": 0.7}}
    options["learning_rate"] /= LEAST_SCORE_SHARE
    return build(agent, mdp.to_env(episode_steps), gamma=mdp.gamma, n_epochs=150, policy_kwargs=sgd, **AMPO.LITERAL | options)


@pytest.mark.parametrize("spec", [*BUILT_IN, ShiftedExp()])
@pytest.mark.parametrize("ent_coef", [0.0, 0.3])
def test_the_literal_update_is_the_mirror_descent_step(spec, ent_coef, monkeypatch):
    mdp = exact.random_mdp(3, 3, gamma=0.6, seed=0)
    options = {"mirror_map": spec, "step_size": 1.5, "ent_coef": ent_coef}
    model = with_exact_critic(AMPO, mdp, monkeypatch, learning_rate=0.5, action_weighting="uniform", **options)
    for expected in exact.ampo(mdp, n_iterations=2, **options).policies[1:]:
        np.testing.assert_allclose(model.learn(64).action_probabilities(np.arange(3)), expected, atol=1e-3)


@pytest.mark.parametrize("doubly_robust", [True, False])
def test_a_doubly_robust_step_survives_a_wrong_critic(doubly_robust, monkeypatch):
    mdp = exact.random_mdp(3, 3, gamma=0.3, seed=0)
    options = {"action_weighting": "uniform", "step_size": 1.0, "gae_lambda": 1.0, "n_steps": 8000, "batch_size": 8000}
    model = with_exact_critic(
        AMPO, mdp, monkeypatch, np.eye(3), episode_steps=100, learning_rate=0.5, doubly_robust=doubly_robust, **options
    )
    model.n_epochs = 40
    # The second step starts from a policy that is not uniform, so its importance weights differ by action.
    for expected in exact.ampo(mdp, "entropy", 1.0, 2).policies[1:]:
        error = np.abs(model.learn(1).action_probabilities(np.arange(3)) - expected).max()
        assert error < 0.04 if doubly_robust else error > 0.15  # sampling noise is up to 0.015


@pytest.mark.parametrize(("agent", "spec"), [(AMPO, "entropy"), (AMPO, "l2"), (MDPO, "entropy")])
def test_doubly_robust_targets_learn_under_masks(agent, spec):
    model = build(agent, MaskedBandit((5, 3)), mirror_map=spec, gamma=0.5, doubly_robust=True).learn(2000)
    mask = np.isin(np.arange(8), [0, 3, 5, 7])
    assert model.action_probabilities(np.zeros(1), mask)[[3, 7]].min() > 0.7


def test_doubly_robust_targets_refuse_a_regression_on_taken_actions():
    with pytest.raises(ValueError, match=r"doubly_robust.*action_weighting"):
        build(AMPO, Cue(), doubly_robust=True, action_weighting="taken")


@pytest.mark.parametrize("spec", BUILT_IN)
def test_mdpo_on_a_table_reaches_the_same_step(spec, monkeypatch):
    mdp = exact.random_mdp(3, 3, gamma=0.6, seed=0)
    model = with_exact_critic(MDPO, mdp, monkeypatch, learning_rate=0.5, mirror_map=spec, step_size=0.15)
    expected = exact.ampo(mdp, spec, 0.15, 1).policy
    assert np.abs(expected - 1 / 3).max() > 0.01
    np.testing.assert_allclose(model.learn(64).action_probabilities(np.arange(3)), expected, atol=1e-3)


def test_mdpo_follows_the_gradient_of_its_surrogate(monkeypatch):
    """From a uniform policy, one SGD step on ⟨ηQ, π⟩ − KL moves each logit by its weight · π · η · advantage."""
    bandit = exact.TabularMDP(np.ones((1, 3, 1)), [[1.0, 0.5, 0.0]], 0.0, [1.0])
    model = with_exact_critic(MDPO, bandit, monkeypatch, learning_rate=0.1, step_size=3.0)
    model.n_epochs = 1
    moved = model.learn(64).policy.score_net.head.bias.detach()
    th.testing.assert_close(moved, 0.1 / 3 * 3.0 * th.tensor([0.5, 0.0, -0.5]))


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize("spec", [*BUILT_IN, "hyperbolic:100", Softplus()])
def test_every_map_learns_with_the_default_step(agent, spec):
    env = Cue()
    model = build(agent, env, mirror_map=spec).learn(1500)
    assert model.action_probabilities(np.array(env.cues))[[0, 1], [0, 2]].min() > 0.7


@pytest.mark.parametrize("weighting", ["taken", "Policy", "uniform", "mixture: 0.3"])
def test_every_regression_distribution_learns(weighting):
    env = Cue()
    model = build(AMPO, env, action_weighting=weighting, state_weighting="discounted").learn(1500)
    assert model.action_probabilities(np.array(env.cues))[[0, 1], [0, 2]].min() > 0.7


def test_the_regression_distributions():
    model = build(AMPO, Cue()).learn(512)
    transitions = model.rollout_buffer.rollout()
    table = model._evaluate(transitions, 64, model.rng).table
    for model.action_weighting, expected in {
        "taken": th.eye(3)[transitions.choices],
        "policy": table.probabilities,
        "uniform": th.full_like(table.probabilities, 1 / 3),
        "mixture:0.3": 0.7 * table.probabilities + 0.1,
    }.items():
        th.testing.assert_close(model._action_weights(table, transitions.choices), expected)


@pytest.mark.parametrize("spec", ["entropy", "l2", "tsallis:0.5", Softplus()])
def test_the_fast_path_samples_the_policy(spec):
    model = build(AMPO, Cue(action_space=spaces.MultiDiscrete([3, 2])), mirror_map=spec, n_steps=3000, step_size=0)
    model.policy.score_net.head.bias.data[:] = th.tensor([0.6, -0.9, 0.2, 0.0, 0.4, 9.0])
    choices = model.learn(1).rollout_buffer.actions[:, 0]
    frequencies = np.concatenate([np.bincount(choices[:, 0], minlength=3), np.bincount(choices[:, 1])]) / 3000
    expected = model.action_probabilities(np.zeros(2))
    np.testing.assert_allclose(frequencies, expected, atol=0.03)
    assert ((frequencies == 0) == (expected == 0)).all()


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.GELU])
def test_acting_computes_the_scores_that_training_does(activation):
    model = build(AMPO, gym.make("CartPole-v1"), policy_kwargs={"activation_fn": activation}).learn(256)
    observations = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
    expected = model.policy.scores(th.as_tensor(observations)).detach()
    assert expected.abs().max() > 0.01
    np.testing.assert_allclose(model.policy.scorer()(observations), expected, atol=1e-5)


def test_rescaling_keeps_the_outputs():
    critic, features = build(AMPO, Cue()).learn(128).policy.critic, th.randn(5, 2)
    before = critic.outputs(features)
    critic.rescale(37.0, th.tensor([5.0, 0, 0, 0]))
    th.testing.assert_close(critic.outputs(features), before)


class Dense(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim):
        super().__init__(observation_space, features_dim)
        self.net = nn.Sequential(nn.Linear(2, features_dim), nn.BatchNorm1d(features_dim), nn.Tanh())

    def forward(self, observations):
        return self.net(observations)


@pytest.mark.parametrize("shared", [True, False])
def test_custom_extractors(shared):
    extractor = {"features_extractor_class": Dense, "features_extractor_kwargs": {"features_dim": 8}}
    policy_kwargs = extractor | {"share_features_extractor": shared, "net_arch": {"pi": [16], "vf": [32]}}
    env = Cue()
    model = build(AMPO, env, policy_kwargs=policy_kwargs).learn(1500)
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]
    assert sum(isinstance(module, Dense) for module in model.policy.modules()) == (1 if shared else 2)
    before = model.action_probabilities(np.array(env.cues))
    model.step_size = 0
    np.testing.assert_array_equal(model.learn(128).action_probabilities(np.array(env.cues)), before)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (10, 10, 4), bool), spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Box(-1, 1, (2, 5, 7))]
)
def test_cnn_policy_takes_small_grids(space):
    env = Cue(space)
    model = build(AMPO, env, policy="CnnPolicy").learn(1000)
    assert isinstance(model.policy.features_extractor, GridExtractor)
    assert model.policy.features_extractor.convolution.in_channels == min(space.shape) * (13 if space.dtype == np.uint8 else 1)
    assert model.predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 2]


@pytest.mark.parametrize("layer_norm", [True, False])
def test_a_push_that_would_kill_every_grid_feature_leaves_a_normalised_extractor_alive(layer_norm):
    env = Cue(spaces.Box(0, 1, (5, 5, 3), bool))
    policy = build(AMPO, env, policy="CnnPolicy", policy_kwargs={"layer_norm": layer_norm}).policy
    policy.features_extractor.dense.bias.data -= 100
    assert bool(policy.extract_features(th.as_tensor(np.array(env.cues))).any()) == layer_norm


@pytest.mark.parametrize("normalize", [True, False])
def test_only_the_often_lit_cells_of_a_boolean_grid_are_centred(normalize):
    policy = build(AMPO, Cue(spaces.Box(0, 1, (1, 1, 3), bool)), policy_kwargs={"normalize_observations": normalize}).policy
    seen = (th.arange(10)[:, None] < th.tensor([2, 4, 8])).reshape(10, 1, 1, 3)
    policy.update_statistics(seen)
    th.testing.assert_close(policy.encoder(seen), seen.float() - th.tensor([0, 0.3, 0.8]) * normalize)


def test_cnn_policy_learns_from_pixels():
    model = build(AMPO, PixelCatch(), policy="CnnPolicy", n_steps=256).learn(6000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_the_defaults_learn_cartpole(agent):
    assert reaches(agent("MlpPolicy", "CartPole-v1", seed=0, stats_window_size=10), 300, 30_000)


def test_replay_keeps_a_bounded_window():
    model = build(AMPO, Cue(), replay_size=200).learn(1000)
    assert model.replay.size() == 192
    assert build(AMPO, Cue(), replay_size=0).learn(200).replay.size() == 0
