"""The options of AMPO and MDPO."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ampo import AMPO, MDPO
from sb3_ampo.common.options import options_of
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.replay import Replay
from sb3_ampo.learning.settings import TUNED
from tests.support.envs import Cue, build, build_incurious
from tests.support.runs import settings_of, weights


@pytest.mark.parametrize(
    "options",
    [
        {"mirror_map": "softmax"},
        {"action_weighting": "mixture:2"},
        {"batch_size": 0.5},
        {"replay_size": 10**12},
        {"score_decay": 2},
        {"max_grad_norm": 0},
        {"replay_ratio": 0},
        {"settings": {"averaging": 2}},
        {"settings": {"averageing": 0}},
        {"settings": "averaging=0"},
    ],
)
def test_bad_neural_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build(AMPO, Cue(), **options)


def test_doubly_robust_targets_refuse_a_regression_on_taken_actions():
    with pytest.raises(ValueError, match=r"doubly_robust.*action_weighting"):
        build(AMPO, Cue(), doubly_robust=True, action_weighting="taken")


@pytest.mark.parametrize("options", [{"doubly_robust": False}, {"doubly_robust": True}, {"action_weighting": "taken"}])
def test_sampling_gives_way_to_the_options_that_rule_it_out_unless_it_was_asked_for(options):
    def samples(**options):
        models = (build(AMPO, Cue(), settings={"half_life": 1} | off, **options) for off in ({}, {"sampling": 0}))
        return not th.equal(*(weights(model.learn(192)) for model in models))

    assert samples() and not samples(**options)
    with pytest.raises(ValueError, match="sampling"):
        build(AMPO, Cue(), settings={"sampling": 1}, **options)


def test_assigned_options_that_clash_are_refused_before_any_step():
    model = build(AMPO, Cue(), doubly_robust=True)
    model.action_weighting = "taken"
    with pytest.raises(ValueError, match="doubly_robust"):
        model.learn(64)
    assert model.num_timesteps == 0


SPACES = [spaces.Discrete(3), spaces.Box(-1, 1, (2,))]
OTHER_VALUES = {
    "learning_rate": 0.0123, "batch_size": 17, "n_epochs": 23, "replay_ratio": 2.5, "gamma": 0.123, "gae_lambda": 0.123,
    "ent_coef": 0.123, "score_decay": 0.123, "normalize_advantage": False, "advantage_clip": None, "baseline": False,
    "action_weighting": "policy", "max_grad_norm": 0.123, "curiosity": 0.123, "step_size": 0.123, "replay_size": 0,
    "state_weighting": "discounted", "doubly_robust": True,
}  # fmt: skip


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_giving_everything_the_value_that_it_has_changes_nothing(agent, space):
    usual = agent("MlpPolicy", make_vec_env(lambda: Cue(action_space=space), 4), seed=0)
    policy, given = usual.policy, {option.name: getattr(usual, option.name) for option in options_of(agent)}
    given["settings"] = {name: tuned[isinstance(space, spaces.Box)] for name, tuned in TUNED.items()}
    given["policy_kwargs"] = {
        "net_arch": policy.net_arch,
        "critic": policy.architecture.critic,
        "normalize_observations": True,
    }
    spelled_out = agent("MlpPolicy", make_vec_env(lambda: Cue(action_space=space), 4), **given)
    assert th.equal(*(weights(model.learn(3 * 4 * usual.n_steps)) for model in (usual, spelled_out)))


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_no_option_or_setting_switches_another(space, policy):
    def in_force(**options):
        model = build(AMPO, Cue(action_space=space), policy=policy, **options)
        shown = {option.name: getattr(model, option.name) for option in options_of(AMPO) if option.name != "settings"}
        return shown | vars(settings_of(model))

    usual = in_force()
    changes = [(name, {name: value}) for name, value in OTHER_VALUES.items()]
    refused = {"memory_decay": "Lstm" not in policy, "impatience": isinstance(space, spaces.Box)}
    changes += [(name, {"settings": {name: 0.123}}) for name in TUNED if not refused.get(name)]
    for name, options in changes:
        changed = {key for key, value in in_force(**options).items() if value != usual[key]}
        assert changed == {name}


@pytest.fixture
def fits(monkeypatch):
    """Makes a model, and tells of the first update's two fits: rows, rows in a minibatch, and the learning rate."""
    seen, descend = [], Fitter._descend

    def recording(self, *arguments):
        seen.append((self.n_samples, self.batch_size, self.optimizer.param_groups[0]["lr"]))
        return descend(self, *arguments)

    def run(**options):
        build_incurious(AMPO, Cue(), **options).learn(1)
        return dict(zip(("critic", "scores"), np.array(seen[-2:]), strict=True))

    monkeypatch.setattr(Fitter, "_descend", recording)
    return run


def test_more_epochs_and_a_higher_replay_ratio_are_more(fits):
    for n_epochs, replay_ratio in ((4, 3), (8, 3), (8, 6)):
        found = fits(n_epochs=n_epochs, replay_ratio=replay_ratio)
        assert (found["scores"][0], found["critic"][0]) == (64 * n_epochs, 64 * replay_ratio)


def test_the_scores_rate_follows_the_learning_rate(fits):
    for rate in (1e-5, 6e-4, 3e-3):
        found = fits(learning_rate=rate, settings={"score_rate": 0.5, "haste": 1})
        assert (found["critic"][2], found["scores"][2]) == pytest.approx((rate, rate / 2))


@pytest.mark.parametrize(("n_epochs", "factor"), [(1, 3), (4, 2), (8, 1), (16, 1)])
def test_a_fit_of_few_gradient_steps_takes_longer_ones(fits, n_epochs, factor):
    found = fits(n_steps=64, batch_size=64, n_epochs=n_epochs, learning_rate=1e-3, settings={"score_rate": 1, "haste": 3})
    assert found["scores"][2] == pytest.approx(factor * 1e-3)


def test_minibatches_are_sized_for_the_given_rollout(fits):
    assert fits(n_steps=10)["critic"][1] == 10
    short, long = (build(AMPO, Cue(), n_steps=n_steps) for n_steps in (None, 50_000))
    assert long.batch_size > short.batch_size and long.n_epochs < short.n_epochs


@pytest.mark.parametrize(("n_envs", "options"), [(256, {"n_steps": None}), (1, {"n_epochs": 1})])
def test_a_replay_that_is_stored_is_drawn(n_envs, options, monkeypatch):
    drawn, sample = [], Replay.sample
    monkeypatch.setattr(Replay, "sample", lambda *arguments: drawn.append(sample(*arguments)) or drawn[-1])
    model = build_incurious(AMPO, DummyVecEnv([Cue] * n_envs), **options)
    model.learn(2 * n_envs * model.n_steps)
    assert len(drawn[0]) == n_envs * model.n_steps


def test_what_needs_bins_is_refused_on_a_gaussian_head():
    model = build(AMPO, env := Cue(action_space=SPACES[1]))
    with pytest.raises(ValueError, match="needs bins"):
        model.mirror_map = "l2"
    with pytest.raises(ValueError, match="needs bins"):
        build(AMPO, env, action_weighting="uniform")
    with pytest.raises(ValueError, match="need bins"):
        model.predict(np.zeros(2), action_masks=np.ones(14))


def test_a_high_replay_ratio_shortens_only_the_default_traces_that_are_not_cut():
    def trace(space, **options):
        return settings_of(build(AMPO, Cue(action_space=space), **options)).gae_lambda

    table, box = SPACES
    assert trace(box, replay_ratio=8) == trace(box) > trace(box, replay_ratio=256) > trace(box, replay_ratio=2048) > 0
    assert trace(box, replay_ratio=256, gae_lambda=0.9) == 0.9 and trace(table, replay_ratio=256) == trace(table)


def test_other_defaults_follow_a_high_replay_ratio_without_a_jump():
    def numbers(space, multiple, **options):
        ratio = multiple * build(AMPO, Cue(action_space=space), n_steps=None, **options).replay_ratio
        s = settings_of(build(AMPO, Cue(action_space=space), n_steps=None, replay_ratio=ratio, **options))
        return np.array([s.n_epochs, s.divergence, s.dropout, s.pessimism, s.learning_rate, s.memory_decay])

    table, box = SPACES
    assert (numbers(box, 0.25) == numbers(box, 1)).all() and not numbers(box, 1)[2:4].any()
    assert numbers(box, 1.001)[1:] == pytest.approx(numbers(box, 1)[1:], abs=1e-3)
    assert numbers(box, 8) == pytest.approx([120, 0.36, 0.02, 0.75, 3e-4, 0])
    assert numbers(table, 8) == pytest.approx(numbers(table, 1) * [4, 1, 1, 1, 1, 1])
    assert numbers(box, 8, policy="MlpLstmPolicy") == pytest.approx([120, 0.12, 0, 0, 3e-4, 0.8])
    assert numbers(table, 8, policy="MlpLstmPolicy") == pytest.approx([67, 0.025, 0, 0, 2e-3, 0.8])
    assert numbers(table, 1, policy="MlpLstmPolicy")[-1] == 0
    given = {"n_epochs": 3, "learning_rate": 0.01, "settings": {"divergence": 0.05, "dropout": 0, "pessimism": 0.1}}
    assert numbers(box, 8, **given) == pytest.approx([3, 0.05, 0, 0.1, 0.01, 0])


def test_a_high_replay_ratio_raises_the_whole_course_of_pessimism():
    model = build(AMPO, Cue(action_space=SPACES[1]), replay_ratio=256)
    model.steps.steps_learned.fill_(100_000)
    assert model.settings_in_force["pessimism"] == pytest.approx(1 - 0.6 / 4)


def test_the_longer_steps_of_a_high_replay_ratio_may_decay_as_much_as_so_many_short_ones():
    usual, long = (settings_of(build(AMPO, Cue(action_space=SPACES[1]), replay_ratio=ratio)) for ratio in (32, 256))
    assert 1 - long.max_decay == pytest.approx((1 - usual.max_decay) ** (long.divergence / usual.divergence))
    assert build(AMPO, Cue(action_space=SPACES[1]), replay_ratio=65_536).settings_in_force["max_decay"] < 1


class Noise(gym.Env):
    def __init__(self, observation_space, draw, action_space=SPACES[0]):
        self.observation_space, self.action_space = observation_space, action_space
        self.draw, self.rng = draw, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.left = 10
        return self.draw(self.rng), {}

    def step(self, action):
        self.left -= 1
        return self.draw(self.rng), 1.0, not self.left, False, {}


def numbers(n_varying, unit=1.0, **kwargs):
    """100 numbers, of which the others are constant."""
    units = unit * (np.arange(100) < n_varying)
    return Noise(spaces.Box(-np.inf, np.inf, (100,)), lambda rng: (units * rng.uniform(size=100)).astype("f"), **kwargs)


def cells(share_lit):
    return Noise(spaces.Box(0, 1, (4, 4, 4), bool), lambda rng: rng.random((4, 4, 4)) < share_lit)


@pytest.mark.parametrize(
    ("env", "options", "rate"),
    [
        (numbers(8), {}, 2e-3),
        (numbers(16), {}, 1e-3),
        (numbers(32, unit=1e-3), {}, 5e-4),
        (numbers(100), {}, 3e-4),
        (numbers(100), {"learning_rate": 2e-3}, 2e-3),
        (numbers(32, action_space=SPACES[1]), {}, 3e-4),
        (cells(0.05), {}, 2e-3),
        (cells(0.5), {}, 1e-3),  # 64 cells, with a variance of ¼ each
    ],
)
def test_the_default_learning_rate_falls_with_the_inputs_that_vary(env, options, rate, tmp_path):
    model = build_incurious(AMPO, env, n_steps=256, replay_ratio=1, **options)
    model.learn(256).save(tmp_path / "model")
    first_update = model.logger.name_to_value["train/learning_rate"]
    in_force = [first_update, vars(model)["learning_rate"], AMPO.load(tmp_path / "model").learning_rate]
    assert in_force == pytest.approx([rate] * 3, rel=0.02)
