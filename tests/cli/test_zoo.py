"""The real RL Zoo, driven through a wheel that was built from a git URL and installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.experiments.plan import make_plan
from sb3_ampo.zoo import config_path

ROOT = Path(__file__).parents[2]
AGENTS = {"ampo": AMPO, "mdpo": MDPO, "npg": NPGLogLinear}
SHORT = "--env CartPole-v1 -n 256 --eval-episodes 2 --seed 0"
SEARCH = "-n 64 -optimize --n-evaluations 1 --eval-episodes 1 --no-optim-plots --storage study.log -f search"
WORKSHOP = "--env tests.support.deployed_envs:Workshop-v0 -f work"  # it raises on an illegal action, or without its wage
COMMANDS = {
    "own train": "train --timesteps 64 --eval-episodes 1 --out own n_steps=64",
    **{f"train {algo}": f"zoo train --algo {algo} {SHORT} --eval-freq 128 -params n_steps:64 n_envs:1" for algo in AGENTS},
    **{f"enjoy {algo}": f"zoo enjoy --algo {algo} --env CartPole-v1 --no-render -n 520" for algo in AGENTS},
    "resume": f"zoo train {SHORT} -i logs/ampo/CartPole-v1_1/CartPole-v1.zip -f resumed -params n_steps:64 n_envs:1",
    "default entry": "zoo train --env MountainCarContinuous-v0 -n 64 --eval-freq -1 -f other -params n_steps:64",
    "literal": f"zoo train {SHORT} --eval-freq -1 -f literal --conf-file site/sb3_ampo/zoo_configs/ampo_literal.yml",
    "bare number": f"zoo train {SHORT} --eval-freq -1 -f bare --conf-file bare.yml",
    "missing model": "zoo enjoy --algo ampo --env Acrobot-v1 --no-render",
    **{f"search {algo}": f"zoo train --algo {algo} {SEARCH} --study-name {algo} --n-trials 1 --seed 1" for algo in AGENTS},
    "second worker": f"zoo train --algo npg {SEARCH} --study-name npg --n-trials 1 --seed 2",
    "best trial": f"zoo train --algo npg {SHORT} --storage study.log --study-name npg --trial-id 1 -f tuned",
    "first trial": f"zoo train --algo npg {SHORT} --storage study.log --study-name npg --trial-id 0 -f first",
    "workshop": f"zoo train {WORKSHOP} -conf work.yml --eval-freq 32 --eval-episodes 2",
    "workshop video": f"zoo record_video {WORKSHOP} -n 10 -o videos",
    "workshop search": f"zoo train {SEARCH} {WORKSHOP} -conf work.yml --study-name work --n-trials 1 -params n_steps:32",
    "workshop enjoy": f"zoo enjoy {WORKSHOP} --no-render -n 10",
    "keyed": "zoo train --algo mdpo --env tests.support.deployed_envs:Keyed-v0 -n 64 -f keyed -params normalize:True",
    "keyed evaluate": "evaluate keyed/mdpo/Keyed-v0_1 --episodes 1",
    "plot_train": "zoo plot_train -a ampo -e CartPole -f logs -w 2",
    "all_plots": "zoo all_plots -a ampo npg -e CartPole -f logs --no-display -median -o table",
}
WORKSHOP_CONFIG = """
default:
  policy: MlpLstmPolicy
  n_timesteps: 64
  n_steps: 64
  normalize: {norm_obs_keys: ["0"]}
  env_kwargs: {wage: 2e0, nested: true}
"""
# One interpreter for all commands, since starting one takes longer than any of them. Importing the Zoo patches Gymnasium.
DRIVER = """
import contextlib, io, json, sys
from sb3_ampo.cli.main import main
from sb3_ampo.zoo import config_path
results = {"config": str(config_path("ampo"))}
for name, command in json.loads(sys.argv[1]).items():
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        results[name] = main(command.split()), output.getvalue()
json.dump(results, open("results.json", "w"))
"""


def run(*command, **options):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("user")
    for name in ("sb3_ampo", "zoo_configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
        run("git", *step.split(), cwd=source)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    run(*pip, "wheel", *offline, f"git+{source.as_uri()}", cwd=folder)
    run(*pip, "install", *offline, "--no-compile", "--target", folder / "site", *folder.glob("*.whl"))
    (folder / "bare.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 1e3, n_steps: 64, learning_rate: 3e-4}")
    (folder / "work.yml").write_text(WORKSHOP_CONFIG)
    (folder / "tests").symlink_to(ROOT / "tests")
    environment = os.environ | {"PYTHONPATH": str(folder / "site"), "MPLBACKEND": "Agg"}
    run(sys.executable, "-c", DRIVER, json.dumps(COMMANDS), cwd=folder, env=environment)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_bare_exponent_in_a_config_is_a_number(folder):
    assert AMPO.load(folder / "bare" / "ampo" / "CartPole-v1_1" / "CartPole-v1.zip").lr_schedule(0.5) == 3e-4


def test_the_literal_config_is_the_papers_update_and_the_one_that_was_measured(folder):
    model = AMPO.load(folder / "literal" / "ampo" / "CartPole-v1_1" / "CartPole-v1.zip")
    fitted = make_plan(yaml.safe_load((ROOT / "benchmarks/plans/literal.yml").read_bytes()))[1].runs[0].options
    assert model.lr_schedule(1) == fitted["learning_rate"]
    for name in (*AMPO.LITERAL, "step_size", "n_epochs"):
        assert getattr(model, name) == fitted[name] == AMPO.LITERAL.get(name, fitted[name])


def test_the_wheel_trains_and_holds_the_configs(folder, results):
    assert Path(results["config"]).is_relative_to(folder / "site") and Path(results["config"]).exists()
    assert (folder / "site" / "bin" / "sb3-ampo").exists()
    assert AMPO.load(folder / "own" / "model.zip").num_timesteps == 64


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "missing model"])
def test_commands_succeed(name, results):
    assert results[name][0] == 0, results[name][1]


@pytest.mark.parametrize("algo", AGENTS)
def test_train_and_enjoy(algo, folder, results):
    model = AGENTS[algo].load(folder / "logs" / algo / "CartPole-v1_1" / "CartPole-v1.zip")
    assert (model.num_timesteps, model.n_steps) == (256, 64)
    assert "Mean reward" in results[f"enjoy {algo}"][1]


def test_a_missing_model_is_an_error_and_no_download(results):
    code, output = results["missing model"]
    assert code == 2 and "No model found" in output and "download" not in output.lower()


def test_workers_share_a_study_whose_trials_can_be_trained(folder):
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(folder / "study.log")))
    trials = {algo: optuna.load_study(study_name=algo, storage=storage).trials for algo in AGENTS}
    assert [len(trials[algo]) for algo in AGENTS] == [1, 1, 2]
    assert all(trial.value > 0 for study in trials.values() for trial in study)
    model = NPGLogLinear.load(folder / "tuned" / "npg" / "CartPole-v1_1" / "CartPole-v1.zip")
    assert model.gamma == pytest.approx(1 - trials["npg"][1].params["one_minus_gamma"])
    assert trials["ampo"][0].params["keep_step_size"] and trials["ampo"][0].params["keep_score_decay"]
    first, usual = (
        NPGLogLinear.load(folder / "first/npg/CartPole-v1_1/CartPole-v1.zip"),
        NPGLogLinear("LinearPolicy", "CartPole-v1"),
    )
    assert (first.gamma, first.n_steps, first.gae_lambda) == (usual.gamma, usual.n_steps, usual.gae_lambda)
    assert "gamma" in (folder / "first/npg/CartPole-v1_1/CartPole-v1/config.yml").read_text()


def test_masks_memory_nesting_and_env_kwargs_reach_every_script(folder, results):
    assert np.load(folder / "work/ampo/Workshop-v0_1/evaluations.npz")["results"].tolist() == [[10, 10], [10, 10]]
    assert "Mean reward: 10.00" in results["workshop enjoy"][1]
    assert "Value:  10.0" in results["workshop search"][1] and "log2_n_steps" not in results["workshop search"][1]
    assert [video.stat().st_size > 0 for video in (folder / "videos").glob("*.mp4")] == [True]


def test_the_zoos_plots_read_our_logs(folder, results):
    assert "AMPO" in results["all_plots"][1] and "NPG" in results["all_plots"][1]
    assert (folder / "table.pkl").exists()


@pytest.mark.parametrize("algo", AGENTS)
def test_every_config_builds(algo):
    entries = yaml.safe_load(config_path(algo).read_bytes())
    assert all("n_timesteps" in entry for entry in entries.values())
    envs = [env.replace("atari", "PongNoFrameskip-v4") for env in entries if env != "default"]
    envs = [env if "Taxi-v4" in gym.registry else env.replace("Taxi-v4", "Taxi-v3") for env in envs]
    assert len(make_plan({"envs": envs, "agents": algo, "config": "zoo"})) == len(entries) - 1
