"""Folders that ``train`` and ``compare`` wrote in each earlier format."""

import csv
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.save_util import load_from_pkl

from sb3_ampo import AMPO
from sb3_ampo.cli.main import main
from tests.support.commands import contents

FIXTURES = Path(__file__).parent / "fixtures"
PEERS = ["ppo n_steps=128 n_epochs=1", "trpo n_steps=128"]
both_formats = pytest.mark.parametrize("version", [1, 2])


def copy_of(version, name, tmp_path):
    return Path(shutil.copytree(FIXTURES / f"format-{version}" / name, tmp_path / name))


def compare_again(folder, agents):
    sizes = ["--seeds", "2", "--timesteps", "256", "--eval-episodes", "2", "--jobs", "1"]
    return main(["compare", "--env", "CartPole-v1", *(f"--agent={agent}" for agent in agents), *sizes, "--out", str(folder)])


@pytest.fixture
def compared(version, tmp_path, monkeypatch):
    """A peer's runs count only under the library version that made them."""
    folder = copy_of(version, "compare", tmp_path)
    monkeypatch.setattr("sb3_ampo.experiments.report.plot_curves", lambda *_: None)
    for versions in json.loads((folder / "settings.json").read_text())["versions"]:
        for package in {"stable_baselines3", "sb3_contrib"} & set(versions):
            monkeypatch.setattr(import_module(package), "__version__", versions[package])
    return folder


def test_a_trained_model_scores_what_it_did(tmp_path, capsys):
    assert main(["evaluate", str(copy_of(1, "train", tmp_path)), "--seed", "5", "--episodes", "5"]) == 0
    assert "Greedy return over 5 episodes: 32.60 +/- 2.87" in capsys.readouterr().out


@both_formats
def test_the_runs_of_peers_are_still_finished(compared):
    stored = contents(compared / "runs")
    before = [row for row in csv.DictReader((compared / "runs.csv").read_text().splitlines()) if row["agent"] in PEERS]
    assert compare_again(compared, PEERS) == 0
    assert contents(compared / "runs") == stored
    after = list(csv.DictReader((compared / "runs.csv").read_text().splitlines()))
    assert len(before) == 4 and [{name: row[name] for name in before[0]} for row in after] == before


@pytest.mark.parametrize(
    ("version", "row"),
    [
        (1, r"npg_n_steps=128 \(256 steps; sb3_ampo 0.1.0\) \| 2/2 \| 18 \| \S+ \S+ \| 25.3 \| 335 \|"),
        (2, r"npg n_steps=128 \(256 steps; sb3_ampo \w{12}\) \| 2/2 \| 45 \| \S+ \S+ \| 24.6 \| 97.2 \|"),
    ],
)
def test_the_runs_of_our_agents_are_kept_and_reported_apart(compared, row):
    stored = contents(compared / "runs")
    assert compare_again(compared, ["npg n_steps=128", *PEERS]) == 0
    now = contents(compared / "runs")
    assert stored.items() <= now.items() and len(now) == len(stored) + 2
    assert re.search(row, (compared / "earlier.md").read_text())
    assert "steps; " not in (compared / "summary.md").read_text()


@both_formats
def test_evaluations_that_may_have_been_cut_are_marked(compared, monkeypatch):
    assert compare_again(compared, PEERS) == 0
    assert "cut" not in (compared / "summary.md").read_text()
    monkeypatch.setattr(gym.spec("CartPole-v1"), "max_episode_steps", None)
    assert compare_again(compared, PEERS) == 0
    assert "| 64.2 (may be cut) |" in (compared / "summary.md").read_text()


def test_a_finished_run_is_left_alone(tmp_path, capsys):
    folder = copy_of(1, "train", tmp_path)
    assert main(["train", "--resume", str(folder)]) == 0
    assert "already finished its 1,024 steps" in capsys.readouterr().out
    assert contents(folder) == contents(FIXTURES / "format-1" / "train")


@pytest.mark.parametrize(("version", "stopped_at", "ends_at"), [(1, 300, 300 + 3 * 128), (2, 389, 389 + 2 * 128)])
def test_an_interrupted_run_goes_on_to_its_budget(version, stopped_at, ends_at, tmp_path, capsys):
    """Its budget is 640, and its rollouts have 128 steps."""
    folder = copy_of(version, "train-interrupted", tmp_path)
    assert main(["train", "--resume", str(folder)]) == 0
    assert f"Resuming at step {stopped_at} of 640" in capsys.readouterr().out
    assert AMPO.load(folder / "model.zip").num_timesteps == ends_at
    assert load_from_pkl(folder / "vecnormalize.pkl").obs_rms.count > ends_at
    assert [path.name for path in (folder / "tensorboard").iterdir()] == ["AMPO_1"]


def test_a_checkpoint_resumes_with_its_policy_statistics_replay_and_best_return(tmp_path, monkeypatch):
    folder, resumed = copy_of(2, "train-interrupted", tmp_path), []
    monkeypatch.setattr("sb3_ampo.cli.train._train", lambda training, *_: resumed.append(training))
    assert main(["train", "--resume", str(folder)]) == 0
    (training,) = resumed
    observations = np.array([[0.1, -0.5, 1, 0.3], [-1, 1, -1, 0]], np.float32)
    assert training.model.action_probabilities(observations)[:, 0] == pytest.approx([0.46549872, 0.48519734], abs=1e-5)
    best = AMPO.load(folder / "best_model.zip")
    assert best.action_probabilities(observations)[:, 0] == pytest.approx([0.47535065, 0.4820023], abs=1e-5)
    assert training.model.get_vec_normalize_env().obs_rms.count == pytest.approx(390, abs=0.01)
    assert training.best["return"] == 9
    training.model.save_replay_buffer(tmp_path / "resumed.pkl")
    AMPO.load(folder / "model.zip").save_replay_buffer(tmp_path / "none.pkl")
    # Three rollouts of four float32 inputs each.
    assert (tmp_path / "resumed.pkl").stat().st_size > (tmp_path / "none.pkl").stat().st_size + 3 * 128 * 16
