"""The two promises: what a release saved still opens, and what it accepted is still accepted.

Never regenerate a format's files. A new format gets a folder of its own, and a migration.
"""

import inspect
import json
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

from sb3_ampo.common.saving import saved_fields
from tests.fixtures.cases import CASES, SAVED_ALONE, predictions

FORMATS = sorted((Path(__file__).parent / "fixtures").glob("format-*"))
every_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def assert_predicts_as_recorded(policy, folder, name):
    expected, found = json.loads((folder / "predictions.json").read_text())[name], predictions(policy, CASES[name][2]())
    assert found["actions"] == expected["actions"]
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)
    np.testing.assert_allclose(found["values"], expected["values"], atol=1e-4)


@every_format
@pytest.mark.parametrize("name", CASES)
def test_a_saved_model_predicts_the_same_and_learns_on(folder, name, tmp_path):
    agent, _, make_env, _ = CASES[name]
    model = agent.load(folder / name, make_env())
    assert_predicts_as_recorded(model.policy, folder, name)
    assert bool(model.policy.trained_with_masks) == ("masks" in name)
    model.save(tmp_path / "again")
    model = agent.load(tmp_path / "again", make_env())
    assert_predicts_as_recorded(model.policy, folder, name)
    before = np.mean([episode["r"] for episode in model.ep_info_buffer])
    model.learn(2048, reset_num_timesteps=False)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > before - 0.1
    assert predictions(model.policy, make_env()) != predictions(agent.load(folder / name).policy, make_env())


@every_format
@pytest.mark.parametrize("name", SAVED_ALONE)
def test_a_policy_saved_alone_predicts_the_same(folder, name):
    agent, alias, *_ = CASES[name]
    policy = agent.policy_aliases[alias].load(folder / f"{name}.pth", "cpu")
    assert_predicts_as_recorded(policy, folder, name)
    assert bool(policy.trained_with_masks) == ("masks" in name)


def recorded_calls(description):
    """The shortest call that a recorded signature took, the longest by position, and the longest by name."""
    kinds = inspect.Parameter
    parameters = [(name, int(kind[0]), kind.endswith("?")) for name, kind in (p.split(":") for p in description.split())]
    named = [p for p in parameters if p[1] not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)]
    for chosen, last_positional in (
        ([p for p in named if not p[2]], kinds.POSITIONAL_OR_KEYWORD),
        (named, kinds.POSITIONAL_OR_KEYWORD),
        (named, kinds.POSITIONAL_ONLY),
    ):
        yield [p[0] for p in chosen if p[1] <= last_positional], {p[0]: p[0] for p in chosen if p[1] > last_positional}


@every_format
def test_every_recorded_call_is_still_accepted(folder):
    for path, description in json.loads((folder / "signatures.json").read_text()).items():
        for positional, keywords in recorded_calls(description):
            bound = inspect.signature(resolve_name(path)).bind(*positional, **keywords).arguments
            # Each argument is its own name, so this shows that none has moved, or fallen into **unknown.
            assert all(bound.get(name) == name for name in [*positional, *keywords]), (path, bound)


def test_a_model_of_format_1_keeps_the_defaults_that_it_was_trained_under(tmp_path):
    agent, alias, make_env, _ = CASES["box"]
    agent.load(FORMATS[0] / "box", make_env()).learn(512).save(tmp_path / "again")
    old, new = agent.load(tmp_path / "again", make_env()).learn(512), agent(alias, make_env())
    assert saved_fields(tmp_path / "again")["format_version"] == 2
    assert (old.policy.critic_kind, old.policy.layout.width, old.score_decay) == ("dueling", 7, 0.03)
    assert (old._stepper().amount, old._critic_epochs(), old._replay_capacity()) == (0.02, 4, 16_384)
    assert old.policy.optimizer.param_groups[0]["taper"] == 0
    assert (new.policy.critic_kind, new.score_decay) == ("joint", None)
