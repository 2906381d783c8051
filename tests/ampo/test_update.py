"""Each formula that the defaults add to the paper's update, against an answer worked out by hand."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_ampo.ampo.defaults import Glide
from sb3_ampo.ampo.exploration import bound_gaps, decay_scores, solve_decay
from sb3_ampo.learning.table import PolicyTable
from scipy import special
from stable_baselines3.common.monitor import Monitor

from benchmarks.envs import RecallCue
from sb3_ampo import AMPO, MDPO, NPGLogLinear, exact
from sb3_ampo.ampo import update
from sb3_ampo.ampo.joint_critic import JointCritic
from sb3_ampo.features.scaling import RunningMoments
from sb3_ampo.learning.stepping import Step, Stepper
from tests.ampo.test_ampo import with_exact_critic
from tests.support.envs import AGENTS, Cue, Scripted, build
from tests.support.maps import BUILT_IN
from tests.support.runs import logged, reaches, weights


def bandit(rewards):
    return exact.TabularMDP(np.ones((1, len(rewards), 1)), [rewards], 0.0, [1.0])


def test_advantages_are_clipped_at_a_multiple_of_their_spread(monkeypatch):
    advantages = np.array([1.0, 0.4, 0.0, 0.0, 0.0]) - 0.28
    options = {"learning_rate": 0.8, "step_size": 2.0, "action_weighting": "uniform", "advantage_clip": 1.0}
    model = with_exact_critic(AMPO, bandit([1.0, 0.4, 0.0, 0.0, 0.0]), monkeypatch, baseline=True, **options)
    spread = np.sqrt(np.mean(advantages**2))
    assert advantages[1] < spread < advantages[0]
    np.testing.assert_allclose(
        model.learn(64).action_probabilities(0), special.softmax(2 * advantages.clip(max=spread)), atol=1e-3
    )


@pytest.mark.parametrize(("delay", "cap"), [(0, 1.0), (3, 0.5), (15, 0.25)])
def test_states_without_a_choice_tighten_the_cap_on_a_step(delay, cap, tmp_path):
    model = build(AMPO, RecallCue(delay), step_size="divergence:1e6", gamma=0.0)
    assert logged(model, tmp_path, 64 * 4)["train/step_size"][-1] == pytest.approx(cap * model.policy.score_unit)


def test_a_fixed_decay_shrinks_the_old_scores(monkeypatch):
    rewards = np.array([1.0, 0.5, 0.0])
    options = {"learning_rate": 0.5, "step_size": 1.5, "action_weighting": "uniform", "score_decay": 0.25}
    model = with_exact_critic(AMPO, bandit(rewards), monkeypatch, **options).learn(192)
    np.testing.assert_allclose(model.action_probabilities(0), special.softmax(1.5 * (1 + 0.75 + 0.75**2) * rewards), atol=1e-3)


def test_the_correction_follows_the_divergence_that_was_really_moved():
    stepper = Stepper(None, None, 0.02, correction=1.5)
    assert stepper.next_correction(Step(1, 0.02), moved=0.32) == pytest.approx(0.75)
    assert stepper.next_correction(Step(1, 0.02), moved=0.02 / 16) == pytest.approx(3)
    assert stepper.next_correction(Step(1, 0.02), moved=1e-9) == 4
    assert stepper.next_correction(Step(1, 0.02, capped=True), moved=1e-9) == 1.5
    assert stepper.next_correction(Step(1), moved=0.32) == 1.5


def test_the_correction_makes_up_for_a_fit_that_falls_short(monkeypatch, tmp_path):
    """One step of SGD covers half of the way to the target, and so a quarter of the divergence."""
    options = {"learning_rate": 0.25, "step_size": "divergence:1e-5", "action_weighting": "uniform", "baseline": True}
    model = with_exact_critic(AMPO, bandit([1.0, 0.0]), monkeypatch, **options)
    model.n_epochs, model.policy.optimizer.param_groups[0]["momentum"] = 1, 0
    moved = logged(model, tmp_path, 64 * 10)["train/divergence"]
    assert (moved[0], moved[-1]) == (pytest.approx(0.25e-5, rel=0.05), pytest.approx(1e-5, rel=0.05))
    assert model._step_correction == pytest.approx(2, rel=0.03)


def table_of(spec, scores, legal=None):
    policy = build(AMPO, Cue(action_space=spaces.Discrete(scores.shape[-1])), mirror_map=spec).policy
    scores = scores * policy.score_unit
    return policy, PolicyTable.of(policy, scores, legal, th.full((len(scores),), 1 / len(scores)))


@pytest.mark.parametrize("spec", BUILT_IN)
def test_the_solved_decay_holds_the_wanted_entropy_under_any_map(spec):
    generator = th.Generator().manual_seed(0)
    legal = (th.rand(200, 1, 5, generator=generator) < 0.7) | th.eye(5, dtype=th.bool)[0]
    policy, old = table_of(spec, 2 * th.randn(200, 1, 5, generator=generator), legal)

    def share_at(decay):
        probabilities = policy.mirror_map.project((1 - decay) * old.scores, legal)
        return special.entr(probabilities.numpy()).sum() / np.log(legal.sum(-1).numpy()).sum()

    def solved(share, ceiling=1):
        return solve_decay(policy.mirror_map, old, lambda decay: (1 - decay) * old.scores, share, ceiling, 0.2)

    assert solved(share_at(0.07)) == pytest.approx(0.07, abs=0.003)
    assert (solved(share_at(0) - 0.01), solved(share_at(0.2) + 0.01)) == (0, 0.2)
    assert solved(0, ceiling=share_at(0) - 0.01) < 0 == solved(0, ceiling=share_at(0) + 0.01)


def test_gaps_are_bounded_from_the_best_legal_score():
    _, old = table_of("entropy", th.zeros(1, 1, 4), th.tensor([[[True, True, True, False]]]))
    assert bound_gaps(old, th.tensor([[[3.0, 1.0, -20.0, 99.0]]]), 5).tolist() == [[[3, 1, -2, 0]]]


def test_sharpening_widens_the_gaps_and_leaves_the_best_legal_score():
    _, old = table_of("entropy", th.zeros(1, 1, 4), th.tensor([[[True, True, True, False]]]))
    scores = th.tensor([[[50.0, 48.0, 46.0, 99.0]]])
    assert decay_scores(old, scores, -0.5)[0, 0, :3].tolist() == [50, 47, 44]
    assert decay_scores(old, scores, 0.5)[0, 0, :3].tolist() == [25, 24, 23]


def test_the_defaults_follow_experience_and_not_the_budget():
    assert Glide(0.7, 0.1, 1000)(2000) == pytest.approx(0.25)
    whole, pieces = build(AMPO, "CartPole-v1").learn(640), build(AMPO, "CartPole-v1")
    for _ in range(5):
        pieces.learn(128, reset_num_timesteps=False)
    assert th.equal(weights(whole), weights(pieces))
    assert pieces.learn(64).learning_rate < whole.learning_rate < build(AMPO, "CartPole-v1").learning_rate


class Quadratic(JointCritic):
    """Q = −‖M·a − s‖², in which the best value of one component depends on the other."""

    MIXING = th.tensor([[1.0, 0.8], [0.0, 0.5]])

    def normalised_q(self, features, actions):
        return -(actions @ self.MIXING.T - features).square().sum(1)


def test_the_joint_critic_reads_each_components_q_as_the_mean_over_the_others():
    layout = build(AMPO, Cue(action_space=spaces.Box(-1, 1, (2,))), n_bins=9).policy.layout
    critic, state = Quadratic(2, layout, [], th.nn.ReLU, False), th.tensor([[0.5, -0.3]])
    policy = th.softmax(-((th.arange(9) - th.tensor([[3.0], [5.5]])) ** 2) / 2, -1)
    pairs = th.cartesian_prod(th.arange(9), th.arange(9))
    q_table = critic.normalised_q(state, critic.describe(policy, pairs)).reshape(9, 9)
    expected = th.stack([q_table @ policy[1], policy[0] @ q_table])
    rows = (state.expand(20_000, 2), policy.expand(20_000, 2, 9))
    found = critic.action_values(*rows, np.random.default_rng(0))[1].mean(0)
    th.testing.assert_close(found - found[:, :1], expected - expected[:, :1], atol=0.1, rtol=0)
    values, q_taken, _ = critic.backup_values(*rows, pairs, np.random.default_rng(0))
    assert values.mean().item() == pytest.approx((policy[0] @ q_table @ policy[1]).item(), abs=0.02)
    th.testing.assert_close(q_taken, q_table.ravel())


@pytest.mark.parametrize(("options", "caution"), [({}, 0.5), (AMPO.LITERAL, 0.0)])
def test_caution_lowers_v_by_a_share_of_qs_deviation(monkeypatch, options, caution):
    """Q is the first action's bin, from −2 to 2. Under the uniform policy its mean is 0, and its mean size 10/9."""
    monkeypatch.setattr(JointCritic, "normalised_q", lambda self, features, actions: actions[:, 0])
    model = build(AMPO, Cue(action_space=spaces.Box(-1, 1, (2,))), n_steps=4096, **options)
    monkeypatch.setattr(AMPO, "train", lambda self: None)
    values = model.learn(4096)._estimate(model.rollout_buffer.rollout()).values
    assert values.mean().item() == pytest.approx(-caution * 10 / 9, abs=0.02)


class Together(gym.Env):
    """Two joints pay only by their product, so each alone looks worthless to a uniform policy."""

    observation_space, action_space = spaces.Discrete(1), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action[0] * action[1]), True, False, {}


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_the_joint_critic_learns_that_two_joints_must_move_together(agent):
    model = build(agent, Together(), n_steps=128).learn(4096)
    corners = th.tensor([[0, 0], [0, 8], [8, 0], [8, 8]])
    with th.no_grad():
        q_values = model.policy.critic.q_taken(th.ones(4, 1), corners)
    np.testing.assert_allclose(q_values, [1, -1, -1, 1], atol=0.3)
    assert model.predict(0, deterministic=True)[0].prod() > 0.5


@pytest.mark.parametrize("size", [1e3, 1e30])
@pytest.mark.parametrize("first", [True, False])
def test_one_outlier_leaves_the_statistics_of_observations_usable(size, first):
    moments, batches = RunningMoments((2,)), th.randn(4, 512, 2, generator=th.Generator().manual_seed(0))
    batches[0 if first else 2, 7] = size
    for batch in batches:
        moments.update(batch)
    assert moments.mean.abs().max() < 0.1 and moments.gain.min() > 0.75


def test_a_lasting_change_of_scale_is_no_outlier():
    moments, batches = RunningMoments((1,)), th.randn(2, 512, 1, generator=th.Generator().manual_seed(0))
    batches[1] *= 1000
    for batch in batches:
        moments.update(batch)
    assert moments.variance.item() == pytest.approx(batches.var(correction=0).item(), rel=1e-4)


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


@pytest.mark.parametrize(("where", "size"), [("observation", 1e6), ("observation", 1e30), ("reward", -1e9)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_cartpole_is_learned_despite_a_glitch(where, size):
    env = Glitch(Monitor(gym.make("CartPole-v1")), where, size)
    assert reaches(AMPO("MlpPolicy", env, seed=0, stats_window_size=5).learn(8000), 300, 40_000)


def test_a_wild_reward_is_believed_more_when_it_comes_again():
    env = Glitch(gym.make("CartPole-v1"), "reward", -1e9)
    model = AMPO("MlpPolicy", env, seed=0).learn(1024)
    for multiple in (3, 100):
        size, env.steps = model.policy.value_moments[1].sqrt().item(), 2900
        stretches = model.learn(512, reset_num_timesteps=False).replay.stretches
        assert min(stretch.rewards.min().item() for stretch in stretches) == pytest.approx(-multiple * size)


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_huge_observation_that_overflows_is_named(agent):
    raw = {"policy_kwargs": {"normalize_observations": False}} | ({"features": "linear"} if agent is NPGLogLinear else {})
    env = Scripted([1.0, 2.0, 3.0])
    model = build(agent, env, **raw).learn(64)
    env.observe = lambda step: 1e30 if step == 1 else step
    with pytest.raises(ValueError, match=r"observation of 1e\+30"):
        model.learn(256)


@pytest.mark.parametrize(("agent", "spec"), [(AMPO, "entropy"), (AMPO, "l2"), (MDPO, "entropy")])
def test_a_changed_task_is_relearned(agent, spec):
    env = Cue()
    model = agent("MlpPolicy", env, mirror_map=spec, seed=0).learn(8192)
    assert model.replay.size() == 8192
    env.answers.reverse()
    assert model.learn(1, reset_num_timesteps=False).replay.size() == 512
    model.learn(12_288, reset_num_timesteps=False)
    assert model.action_probabilities(np.array(env.cues))[[0, 1], [2, 0]].min() > 0.8


def test_the_literal_options_switch_the_safeguards_off(monkeypatch):
    for name in ("solve_decay", "bound_gaps"):
        monkeypatch.delattr(update, name)
    model = build(AMPO, Cue(spaces.Box(0, 1, (300,))), **AMPO.LITERAL).learn(128)
    assert (model._robustness(), model.replay.size()) == (0, 0)
    assert build(AMPO, Cue(spaces.Box(0, 1, (300,))), score_decay=0).learn(128)._robustness() > 0
