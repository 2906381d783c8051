"""Folders that ``train`` and ``compare`` of release 0.1.0 wrote."""

import csv
import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from stable_baselines3.common.save_util import load_from_pkl

from sb3_ampo import AMPO
from sb3_ampo.cli.main import main
from tests.support.commands import contents

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
PEERS = ["ppo n_steps=128 n_epochs=1", "trpo n_steps=128"]


def copy_of(name, tmp_path):
    return Path(shutil.copytree(FIXTURES / name, tmp_path / name))


def compare_again(folder, agents):
    sizes = ["--seeds", "2", "--timesteps", "256", "--eval-episodes", "2", "--jobs", "1"]
    return main(["compare", "--env", "CartPole-v1", *(f"--agent={agent}" for agent in agents), *sizes, "--out", str(folder)])


@pytest.fixture
def compared(tmp_path, monkeypatch):
    """A peer's runs count only under the library version that made them."""
    folder = copy_of("compare", tmp_path)
    for versions in json.loads((folder / "settings.json").read_text())["versions"]:
        for package in {"stable_baselines3", "sb3_contrib"} & set(versions):
            monkeypatch.setattr(import_module(package), "__version__", versions[package])
    return folder


def test_a_trained_model_scores_what_it_did(tmp_path, capsys):
    assert main(["evaluate", str(copy_of("train", tmp_path)), "--seed", "5", "--episodes", "5"]) == 0
    assert "Greedy return over 5 episodes: 32.60 +/- 2.87" in capsys.readouterr().out


def test_the_runs_of_peers_are_still_finished(compared):
    stored = contents(compared / "runs")
    before = [row for row in csv.DictReader((compared / "runs.csv").read_text().splitlines()) if row["agent"] in PEERS]
    assert compare_again(compared, PEERS) == 0
    assert contents(compared / "runs") == stored
    after = list(csv.DictReader((compared / "runs.csv").read_text().splitlines()))
    assert len(before) == 4 and [{name: row[name] for name in before[0]} for row in after] == before


def test_the_runs_of_our_agents_are_kept_and_reported_apart(compared):
    stored = contents(compared / "runs")
    assert compare_again(compared, ["npg n_steps=128", *PEERS]) == 0
    now = contents(compared / "runs")
    assert stored.items() <= now.items() and len(now) == len(stored) + 2
    row = r"| CartPole-v1 | npg_n_steps=128 (256 steps; release 0.1.0) | 2/2 | 18 | [13, 23] | 25.3 | 335 |"
    assert row in (compared / "earlier.md").read_text()
    assert "release" not in (compared / "summary.md").read_text()


def test_a_finished_run_is_left_alone(tmp_path, capsys):
    folder = copy_of("train", tmp_path)
    assert main(["train", "--resume", str(folder)]) == 0
    assert "already finished its 1,024 steps" in capsys.readouterr().out
    assert contents(folder) == contents(FIXTURES / "train")


def test_an_interrupted_run_goes_on_to_its_budget(tmp_path):
    """It was stopped at step 300 of 640, and its rollouts have 128 steps."""
    folder = copy_of("train-interrupted", tmp_path)
    assert main(["train", "--resume", str(folder)]) == 0
    assert AMPO.load(folder / "model.zip").num_timesteps == 300 + 3 * 128
    assert load_from_pkl(folder / "vecnormalize.pkl").obs_rms.count > 300 + 3 * 128
    assert [path.name for path in (folder / "tensorboard").iterdir()] == ["AMPO_1"]
