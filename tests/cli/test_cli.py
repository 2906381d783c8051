"""``sb3-ampo train`` and ``evaluate``."""

import re

import pytest

from sb3_ampo import AMPO
from sb3_ampo.cli.main import main
from sb3_ampo.experiments.options import parse_options
from tests.support.envs import Cue

CUE = "tests.support.envs:Cue-v0"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed_return(capsys):
    return float(re.search(r"return over \d+ episodes: (\S+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize("algo", ["ampo", "MDPO", "npg"])
def test_train_then_evaluate(algo, tmp_path, capsys):
    assert (
        main(["train", "n_steps=64", "--env", CUE, "--algo", algo, "--timesteps", "5e2", "--seed", "0", "normalize=true"]) == 0
    )
    (folder,) = (tmp_path / "runs").iterdir()
    output = capsys.readouterr().out
    assert f"runs/{folder.name}/model.zip" in output and "episodes: 1.00" in output
    assert list(folder.glob("tensorboard/*/events.*"))
    assert main(["evaluate", str(folder)]) == 0
    assert printed_return(capsys) == 1


def test_masks_are_used_in_training_and_evaluation(capsys):
    assert (
        main(["train", "--env", "tests.support.envs:MaskedBandit-v0", "--timesteps", "64", "--out", "run", "n_steps=64"]) == 0
    )
    capsys.readouterr()
    assert main(["evaluate", "run/model.zip", "--sampled", "--episodes", "30"]) == 0  # the env raises on an illegal action
    assert 0 < printed_return(capsys) < 3


def test_ctrl_c_keeps_what_was_learned(monkeypatch):
    step, budget = Cue.step, iter(range(700))

    def step_until_interrupted(self, action):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        return step(self, action)

    monkeypatch.setattr(Cue, "step", step_until_interrupted)
    assert main(["train", "--env", CUE, "--seed", "0", "--out", "run", "n_steps=64"]) == 130
    model = AMPO.load("run/model.zip")
    assert model.num_timesteps == 700
    assert model.predict(Cue().cues[1], deterministic=True)[0] == 2


def test_an_earlier_model_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "model.zip").write_text("earlier")
    assert main(["train", "--out", "."]) == 2
    assert "already holds a model" in capsys.readouterr().err
    assert (tmp_path / "model.zip").read_text() == "earlier"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --env Nowhere-v0", "Nowhere"),
        ("train --algo dqn", "ampo, mdpo, npg"),
        ("train mirror_map=softmax", "tsallis:q"),
        ("train mirror_mop=l2", "Did you mean 'mirror_map'"),
        ("train l2", "name=value"),
        ("train --timesteps -5", "--timesteps"),
        ("train seed=1", "set by the command"),
        ("evaluate absent", "absent"),
    ],
)
def test_bad_input_is_named_and_leaves_no_files(command, message, tmp_path, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_options_as_people_type_them():
    words = [
        "learning_rate = 3e-4",
        "mirror_map=tsallis:",
        "1.5",
        "policy_kwargs=dict(net_arch=[8, 8],",
        "activation_fn=nn.Tanh)",
    ]
    assert parse_options([*words, "baseline=False"]) == {
        "learning_rate": 3e-4,
        "mirror_map": "tsallis: 1.5",
        "policy_kwargs": {"net_arch": [8, 8], "activation_fn": "nn.Tanh"},
        "baseline": False,
    }
    with pytest.raises(ValueError, match="Cannot read"):
        parse_options(["policy_kwargs=dict(net_arch=print(1))"])
