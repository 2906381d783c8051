import optuna
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_ampo import AMPO
from sb3_ampo.zoo.search import SearchSpace, to_options
from tests.support.envs import AGENTS, Cue, build


@pytest.mark.filterwarnings("error:Fixed parameter")  # Optuna's word for a value outside its range
@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    ("n_envs", "options"), [(1, {}), (3, {}), (64, {}), (1, {"gamma": 1, "gae_lambda": 0.2}), (2, {"n_steps": 4096})]
)
def test_the_search_starts_from_the_models_settings_and_every_trial_builds(agent, n_envs, options):
    env, options = make_vec_env(Cue, n_envs), {"n_steps": None} | options
    model, study = build(agent, env, **options), optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    space = SearchSpace(model)
    study.enqueue_trial(space.start())
    first = space.sample(study.ask())
    assert first and first == {name: getattr(model, name) for name in first}
    assert not {"step_size", "score_decay"} & set(first)
    for trial in (study.ask() for _ in range(3)):
        sampled = space.sample(trial)
        assert sampled == to_options(trial.params) != first
        build(agent, env, **options | sampled)


def test_adaptive_defaults_are_drawn_too_and_fixed_options_never_are():
    space, study = SearchSpace(build(AMPO, Cue()), ["gamma"]), optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    trials = [space.sample(study.ask()) for _ in range(30)]
    assert len({("step_size" in trial, "score_decay" in trial) for trial in trials}) == 4
    assert not any("gamma" in trial for trial in trials)
