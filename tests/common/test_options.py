"""Options are checked whenever they are given, and take effect whenever they are assigned."""

import io

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import configure

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.common.options import options_of
from sb3_ampo.common.saving import saved_fields
from tests.support.callbacks import At
from tests.support.envs import Cue, build, every_agent
from tests.support.runs import logged, weights

SHARED_CHANGES = {"step_size": 0.5, "n_steps": 32, "gamma": 0.5, "gae_lambda": 0.3, "ent_coef": 0.5, "baseline": False}
NEURAL_CHANGES = {"learning_rate": 1e-5, "n_epochs": 1, "batch_size": 16, "mirror_map": "l2", "score_decay": 0.5}
NEURAL_CHANGES |= {"replay_size": 0, "doubly_robust": True, "max_grad_norm": 1e-9, "advantage_clip": 0.1}
NEURAL_CHANGES |= {"replay_ratio": 1.5, "settings": {"divergence": 1e-5}}
CHANGES = [(agent, *change) for agent in (AMPO, NPGLogLinear) for change in SHARED_CHANGES.items()]
CHANGES += [(AMPO, *change) for change in NEURAL_CHANGES.items()]
CHANGES += [(MDPO, "step_size", 0.5), (NPGLogLinear, "oracle", "lstd"), (NPGLogLinear, "ridge", 1.0)]


@pytest.mark.parametrize(("agent", "name", "value"), CHANGES)
def test_an_assigned_option_does_what_the_argument_does(agent, name, value):
    def run(assign, **options):
        model = build(agent, "CartPole-v1", **options)
        if assign:
            setattr(model, name, value)
        return th.cat([weight.ravel() for weight in model.learn(128).policy.parameters()])

    assigned = run(True)
    assert th.equal(assigned, run(False, **{name: value}))
    assert not th.equal(assigned, run(False))


@every_agent
def test_a_callback_may_assign_options(agent, tmp_path):
    def change(model):
        model.step_size, model.n_steps = model.step_size / 2, model.n_steps // 2

    model = build(agent, "CartPole-v1", step_size=0.4)
    model.set_logger(configure(str(tmp_path), []))
    model.learn(64 + 32 + 16, At(change))
    assert (model.num_timesteps, model.rollout_buffer.buffer_size) == (112, 16)
    assert model.logger.name_to_value["train/step_size"] == 0.05


def test_the_later_of_lr_schedule_and_learning_rate_wins(tmp_path):
    model = build(AMPO, Cue())
    model.lr_schedule = lambda _: 0.25e-3
    assert logged(model, tmp_path, 64)["train/learning_rate"] == [0.25e-3]
    model.learning_rate = "5e-4"
    assert logged(model, tmp_path, 64)["train/learning_rate"] == [5e-4]


@every_agent
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("gamma", 2, ValueError),
        ("n_bins", 3, ValueError),
        ("clip_range", 0.1, AttributeError),
        ("policy_kwargs", {1: 2}, ValueError),
    ],
)
def test_an_assignment_that_cannot_take_effect_is_refused(agent, name, value, error):
    model = build(agent, Cue(action_space=spaces.Box(-1, 1, (1,))))
    with pytest.raises(error, match=name):
        setattr(model, name, value)
    assert getattr(model, name, None) != value


@every_agent
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step_size": -1}, ValueError, "step_size must be"),
        ({"gamma": 1.5}, ValueError, "gamma"),
        ({"gae_lambda": "high"}, ValueError, "gae_lambda"),
        ({"n_steps": 0}, ValueError, "n_steps"),
        ({"n_steps": 10**12}, ValueError, "the limit is 16 GiB"),
        ({"ent_coef": -1}, ValueError, "ent_coef"),
        ({"learning_rate": "divergence:1"}, ValueError, "learning_rate"),
        ({"state_weighting": "odd"}, ValueError, "visits, discounted"),
        ({"policy": "RnnPolicy"}, ValueError, "policy must be one of"),
        ({"clip_range": 0.2}, TypeError, "step_size"),
        ({"target_kl": 0.2}, TypeError, "divergence"),
        ({"use_sde": True}, TypeError, "entropy floor"),
        ({"vf_coef": 0.5}, TypeError, "learning_rate"),
        ({"stepsize": 1}, TypeError, "Did you mean 'step_size'"),
        ({"policy_kwargs": {"log_std_init": 0}}, TypeError, "log_std_init"),
        ({"policy_kwargs": {"n_bins": 3}}, ValueError, "not of policy_kwargs"),
    ],
)
def test_bad_options(agent, options, error, message):
    with pytest.raises(error, match=message):
        build(agent, Cue(), **options)


def test_options_as_typed_equal_the_clean_ones():
    clean = build(AMPO, Cue(), learning_rate=3e-4, n_steps=100, mirror_map="tsallis:1.5", normalize_advantage=False)
    expected = weights(clean.learn(200))
    typed = {"learning_rate": "3e-4", "n_steps": "1e2", "mirror_map": " Tsallis: 1.5", "normalize_advantage": "False"}
    assert th.equal(weights(build(AMPO, Cue(), policy="mlppolicy", **typed).learn(2e2)), expected)


@every_agent
def test_vars_shows_the_options_in_force_and_a_file_those_that_were_given(agent):
    model = build(agent, "CartPole-v1", n_steps=None)
    fit = ["ridge"] if agent is NPGLogLinear else ["learning_rate", "batch_size", "n_epochs", "replay_ratio"]
    for name in ["n_steps", "gamma", "gae_lambda", "ent_coef", "replay_size", *fit]:
        assert vars(model)[name] == getattr(model, name) is not None
    model.save(file := io.BytesIO())
    assert [saved_fields(file)[name] for name in ("n_steps", *fit)] == [None] * (1 + len(fit))
    model.n_steps = 100_000
    assert all(vars(model)[option.name] == getattr(model, option.name) for option in options_of(agent))
