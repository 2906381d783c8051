"""What a release saved opens whole, predicts the same, keeps its user's options, and learns on.

Never regenerate a format's files. A new format gets a folder of its own, and a migration.
"""

import json
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch as th

from sb3_ampo import AMPO, NPGLogLinear
from tests.fixtures.cases import CASES, REPLAYS, SAVED_ALONE, predictions

FIXTURES = Path(__file__).parent / "fixtures"
WITH_OPTIMIZERS = {
    folder: [name for name, case in cases.items() if case[0] is not NPGLogLinear] for folder, cases in CASES.items()
}


def each_of(names):
    return pytest.mark.parametrize(("folder", "name"), [(folder, name) for folder in names for name in names[folder]])


def load(folder, name):
    agent, _, make_env, _ = CASES[folder][name]
    return agent.load(FIXTURES / folder / name, make_env(), device="cpu")


def recorded(folder, name):
    return json.loads((FIXTURES / folder / "predictions.json").read_text())[name]


def predicted(policy, folder, name):
    return predictions(policy, CASES[folder][name][2]())


def assert_predicts_as_recorded(policy, folder, name):
    expected, found = recorded(folder, name), predicted(policy, folder, name)
    assert found["actions"] == expected["actions"]
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)
    np.testing.assert_allclose(found["values"], expected["values"], atol=1e-4)
    assert bool(policy.trained_with_masks) == ("masks" in name)


def assert_has_its_options(model, folder, name):
    """They must read as those of a new model that is given them."""
    agent, policy, make_env, options = CASES[folder][name]
    new = agent(policy, make_env(), **options)
    for option in options.keys() - {"policy_kwargs"}:
        assert repr(getattr(model, option)) == repr(getattr(new, option)), option
    for option, value in options.get("policy_kwargs", {}).items():
        kept = model.policy_kwargs[option]
        assert kept.items() >= value.items() if isinstance(value, dict) else kept == value, option


def mean_return(model):
    return np.mean([episode["r"] for episode in model.ep_info_buffer])


def step_counts(model):
    return np.array([int(state["step"]) for state in model.policy.optimizer.state.values()])


@pytest.mark.parametrize(("folder", "name"), [("format-1", "sparse"), ("format-2", "masks")])
def test_old_weights_bring_their_relus_into_a_new_model(folder, name, tmp_path):
    agent, policy, make_env, options = CASES[folder][name]
    model = agent(policy, make_env(), **options, device="cpu")
    assert model.policy.architecture.tanh_scores
    model.set_parameters(FIXTURES / folder / name, device="cpu")
    model.save(tmp_path / "again")
    for opened in (model, agent.load(tmp_path / "again", device="cpu")):
        assert_predicts_as_recorded(opened.policy, folder, name)


@each_of(CASES)
def test_a_model_predicts_the_same_and_keeps_its_options_also_when_saved_again(folder, name, tmp_path):
    model = load(folder, name)
    model.save(tmp_path / "again")
    for opened in (model, type(model).load(tmp_path / "again", device="cpu")):
        assert_predicts_as_recorded(opened.policy, folder, name)
        assert_has_its_options(opened, folder, name)


@each_of(CASES)
def test_a_model_learns_on(folder, name):
    model = load(folder, name)
    optimized = name in WITH_OPTIMIZERS[folder]
    before, counts = mean_return(model), step_counts(model) if optimized else None
    model.learn(512, reset_num_timesteps=False)
    assert mean_return(model) > before - 0.1
    assert not np.allclose(predicted(model.policy, folder, name)["values"], recorded(folder, name)["values"], atol=1e-4)
    assert_has_its_options(model, folder, name)
    if optimized and counts.size:  # SGD counts no steps
        assert (step_counts(model) > counts).all()


@each_of(WITH_OPTIMIZERS)
def test_a_model_has_its_own_optimizer_and_all_its_state(folder, name):
    def contents(states):
        return sorted(
            [(key, float(th.as_tensor(state[key]).double().abs().sum())) for key in sorted(state)] for state in states
        )

    with ZipFile(FIXTURES / folder / f"{name}.zip") as archive:
        saved = th.load(BytesIO(archive.read("policy.optimizer.pth")))["state"]
    policy, given = load(folder, name).policy, CASES[folder][name][3].get("policy_kwargs", {}).get("optimizer_class")
    assert type(policy.optimizer).__name__ == (given.__name__ if given else "Soap")
    assert contents(policy.optimizer.state.values()) == contents(saved.values())
    assert set(policy.optimizer.state) <= set(policy.parameters())
    for weight, state in policy.optimizer.state.items():
        assert state.get("mean", state.get("exp_avg")).shape == weight.shape


def test_a_model_of_the_papers_update_trains_on_with_nothing_added():
    with ZipFile(FIXTURES / "format-2" / "joint.zip") as archive, ZipFile(literal := BytesIO(), "w") as edited:
        data = json.loads(archive.read("data")) | {"advantage_clip": None, "baseline": False}
        for name in archive.namelist():
            edited.writestr(name, json.dumps(data) if name == "data" else archive.read(name))
    literal.seek(0)
    model = AMPO.load(literal, device="cpu")
    assert (model.settings, model.curiosity) == (AMPO.LITERAL["settings"], 0)


@each_of(SAVED_ALONE)
def test_a_policy_saved_alone_predicts_the_same(folder, name):
    agent, alias, *_ = CASES[folder][name]
    assert_predicts_as_recorded(agent.policy_aliases[alias].load(FIXTURES / folder / f"{name}.pth", "cpu"), folder, name)


@each_of(REPLAYS)
def test_a_replay_loads_with_all_its_rows_and_is_learned_from(folder, name):
    def after_a_rollout(with_replay):
        model, n_rows = load(folder, name), recorded(folder, name)["replay_rows"] if with_replay else 0
        if with_replay:
            model.load_replay_buffer(FIXTURES / folder / f"{name}_replay.pkl")
        assert model.replay.size() == n_rows
        model.set_random_seed(0)
        model.learn(64, reset_num_timesteps=False)
        assert model.replay.size() >= max(n_rows, 64)  # NPG's is full already
        return predicted(model.policy, folder, name)

    assert after_a_rollout(False) == after_a_rollout(False) != after_a_rollout(True)
