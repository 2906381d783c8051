"""The table of tuned numbers."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO, MDPO
from sb3_ampo.learning.settings import TUNED
from tests.support.envs import Cue, build, build_incurious
from tests.support.runs import weights
from tests.support.tasks import Corridor, PointMass


def test_the_defaults_follow_experience_and_not_the_budget():
    whole, pieces = build(AMPO, "CartPole-v1").learn(384), build(AMPO, "CartPole-v1")
    for _ in range(3):
        pieces.learn(128, reset_num_timesteps=False)
    assert th.equal(weights(whole), weights(pieces))


def test_a_pair_covers_half_of_its_remaining_way_in_each_half_life():
    model = build(AMPO, Cue(), settings={"half_life": 64, "entropy_floor": (0.7, 0.1)})
    seen = [model.settings_in_force["entropy_floor"]] + [model.learn(64).settings_in_force["entropy_floor"] for _ in range(2)]
    assert seen == pytest.approx([0.7, 0.4, 0.25])


def test_a_course_with_a_wait_holds_its_first_value_and_then_arrives_in_one_half_life():
    model = build(AMPO, Cue(), settings={"half_life": 128, "entropy_floor": (0.7, 0.1, "1.5")})
    seen = [model.learn(64).settings_in_force["entropy_floor"] for _ in range(6)]
    assert seen == pytest.approx([0.7, 0.7, 0.7, 0.4, 0.1, 0.1])


@pytest.mark.parametrize(("course", "cause"), [([0, 1, -1], "wait"), ([0, 2, 1], "pessimism"), ([0, 1, 1, 1], "pessimism")])
def test_a_bad_course_is_refused(course, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        build(AMPO, Cue(), settings={"pessimism": course})


BOX = spaces.Box(-1, 1, (1,))


def noise_after(n_steps, space=BOX, **options):
    model = build(AMPO, Cue(action_space=space), **options)
    model.steps.steps_learned.fill_(n_steps)
    floor = model.settings_in_force["entropy_floor"]
    return model.learn(1).logger.name_to_value["train/learning_rate"], floor


@pytest.mark.parametrize(("n_steps", "divisor"), [(50_000, 1), (300_000, 1), (1_200_000, 2), (2_700_000, 3), (10**9, 3)])
def test_a_long_run_settles_with_the_root_of_its_steps_and_not_without_end(n_steps, divisor):
    assert np.divide(noise_after(n_steps, settings={"settling": 1}), noise_after(n_steps)) == pytest.approx([divisor] * 2)


def test_settling_leaves_given_values_and_discrete_actions_alone():
    assert noise_after(10**9, learning_rate=1e-3, settings={"entropy_floor": 0.2}) == (1e-3, 0.2)
    assert noise_after(10**9, None) == noise_after(10**9, None, settings={"settling": 0})
    assert noise_after(10**9, None) != noise_after(10**9, None, settings={"settling": 2})


# For each mechanism: a value at which it acts at once, the action space to try it on, and what else it needs.
ACTING = {
    "reach": (1e-3, None, {}),
    "entropy_floor": (1, BOX, {"max_decay": 0.2}),
    "max_decay": (0.2, None, {"entropy_floor": 1}),
    "stray_share": (0.99, None, {}),
    "caution": (1, BOX, {}),
    "ratio_power": (0, None, {}),
    "averaging": (0.9, None, {}),
    "dropout": (0.1, BOX, {}),
    "pessimism": (1, BOX, {}),
    "recency": (5, None, {}),
    "sampling": (8, BOX, {}),
    "sampled_decay": (0.1, BOX, {"sampling": 8}),
}
ALL_OFF = {name: tuned.off for name, tuned in TUNED.items() if tuned.off is not None}


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize("space", [None, BOX])
def test_a_model_learns_with_every_mechanism_off(agent, space):
    env = Cue(action_space=space)
    model = build_incurious(agent, env, settings=ALL_OFF).learn(512)
    low, high = model.predict(np.array(env.cues), deterministic=True)[0].ravel()
    assert high - low > 0.5 and model.logger.name_to_value["train/score_decay"] == 0 and not model.averaging.lead.any()


@pytest.mark.parametrize("name", ALL_OFF)
@pytest.mark.parametrize("space", [None, BOX])
def test_each_mechanism_can_be_switched_off_alone(name, space):
    model = build(AMPO, Cue(action_space=space), settings={name: ALL_OFF[name]}).learn(128)
    assert weights(model).isfinite().all() and model.settings_in_force[name] == ALL_OFF[name]


@pytest.mark.parametrize("name", ACTING)
def test_each_setting_reaches_the_update(name):
    value, space, needed = ACTING[name]

    def run(value):
        env = Corridor() if space is None else PointMass()
        options = {"settings": ALL_OFF | needed | {name: value}, "replay_ratio": 2, "n_epochs": 2, "replay_size": 1000}
        return weights(build_incurious(AMPO, env, **options).learn(256))

    assert not th.equal(run(value), run(ALL_OFF[name]))


def test_doubly_robust_targets_reach_a_gaussians_update():
    options = {"settings": ALL_OFF, "replay_ratio": 2, "n_epochs": 2, "replay_size": 1000}
    models = (build_incurious(AMPO, PointMass(), doubly_robust=robust, **options) for robust in (True, False))
    assert not th.equal(*(weights(model.learn(256)) for model in models))


def test_settings_as_typed_equal_the_clean_ones():
    model = build(AMPO, Cue(), settings={" Entropy-Floor": ["7e-1", "0.1"], "averaging": "0"})
    assert model.settings == {"entropy_floor": [0.7, 0.1], "averaging": 0}


def test_a_clone_goes_on_with_the_settings_of_an_older_run():
    model = build(AMPO, "CartPole-v1", settings={"entropy_floor": (0.9, 0.1), "head_start": 2})
    model.pretrain(np.zeros((8, 4)), np.zeros(8, int), n_steps=1)
    assert model.settings_in_force["entropy_floor"] == pytest.approx(0.3)


def test_the_steps_of_a_table_of_states_do_not_tighten_unless_that_is_asked_for():
    def reach(env, **settings):
        return build(AMPO, env, settings={"half_life": 1} | settings).learn(64).settings_in_force["reach"]

    assert reach("FrozenLake-v1") > 5 * reach("CartPole-v1")
    assert reach("FrozenLake-v1", reach=0.5) == 0.5
