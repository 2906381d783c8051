"""``sb3-ampo compare``: its files, its statistics, resuming, failures, and Dask."""

import csv
import inspect
import json
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from distributed import LocalCluster
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_ampo.cli.main import main
from sb3_ampo.experiments import evaluation, sweep
from sb3_ampo.experiments.agents import make_agent, zoo_options
from sb3_ampo.experiments.cluster import run_on_cluster
from sb3_ampo.experiments.envs import make_env
from sb3_ampo.experiments.plan import Agent, make_plan
from tests.support.commands import status_of

ROOT = Path(__file__).parents[2]
CUE, FRAGILE, QUICK = "tests.support.envs:Cue-v0", "tests.support.envs:Fragile-v0", "ampo n_steps=64"


def compare(out, *flags, env=CUE, agents=(QUICK,), where=("--jobs", "1")):
    listed = [word for agent in agents for word in ("--agent", agent)]
    sizes = ["--seeds", "2", "--timesteps", "128", "--eval-episodes", "2"]
    return main(["compare", "--env", env, *listed, *sizes, "--out", str(out), *where, *flags])


def rows(out):
    return list(csv.DictReader((out / "runs.csv").read_text().splitlines()))


@pytest.fixture(autouse=True)
def plots(request, monkeypatch):
    """They take most of a tiny comparison's time, so only the tests that name this fixture draw them."""
    if "plots" not in inspect.signature(request.function).parameters:
        monkeypatch.setattr("sb3_ampo.experiments.report.plot_curves", lambda *_: None)


@pytest.fixture
def executed(monkeypatch):
    runs, run_locally = [], sweep.run_locally
    monkeypatch.setattr(sweep, "run_locally", lambda *arguments: runs.extend(arguments[1]) or run_locally(*arguments))
    return runs


def test_every_agent_and_every_file(tmp_path, plots):
    agents = [QUICK, "MDPO n_steps=64", "npg n_steps=64", "ppo n_steps=64 n_epochs=1", "a2c n_steps=64", "trpo n_steps=128"]
    assert compare(tmp_path, "--threshold", "0.1", agents=agents) == 0
    assert [(row["agent"].split()[0], row["seed"]) for row in rows(tmp_path)] == [
        (agent.split()[0].lower(), seed) for agent in agents for seed in "01"
    ]
    assert (tmp_path / "summary.md").read_text().count("2/2 at 0.1") == 6
    assert len(list(tmp_path.glob("tensorboard/*/*/*/events.*"))) == 12
    for unit in ("steps", "seconds"):
        assert (tmp_path / f"curves_{unit}.png").read_bytes().startswith(b"\x89PNG")
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert settings["cells"][3]["options"]["clip_range"] == 0.2 and "torch" in settings["versions"][0]


def test_only_what_is_missing_or_changed_runs_again(tmp_path, executed):
    compare(tmp_path)
    compare(tmp_path, "--seeds", "3")
    assert [run.seed for run in executed] == [0, 1, 2]
    compare(tmp_path, "--seeds", "1", agents=[f"{QUICK} gamma=0.5"])
    compare(tmp_path, "--seeds", "1", "--timesteps", "64")
    assert len(executed) == 5


def test_a_failed_run_is_reported_and_the_rest_go_on(tmp_path, capsys):
    assert compare(tmp_path, "--seeds", "3", env=FRAGILE) == 1
    assert "seed 1: RuntimeError: the env broke" in capsys.readouterr().err
    assert [row["seed"] for row in rows(tmp_path)] == ["0", "2"]


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_worker_that_dies_takes_only_its_own_run(jobs, tmp_path, capsys):
    agents = [f"{QUICK} env_kwargs={{fatal: true}}"]
    assert compare(tmp_path, "--seeds", "3", env=FRAGILE, agents=agents, where=["--jobs", jobs]) == 1
    assert "seed 1: The worker process died (exit status 1)" in capsys.readouterr().err
    assert "seed 1: The worker process died" in (tmp_path / "summary.md").read_text()
    assert [row["seed"] for row in rows(tmp_path)] == ["0", "2"]


def test_a_dask_cluster_is_waited_for_and_gives_the_same_results(tmp_path, monkeypatch):
    compare(tmp_path / "local")
    monkeypatch.chdir(tmp_path)
    with LocalCluster(n_workers=0, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        said = []

        def start_a_worker(message, _stream):
            said.append(message)
            monkeypatch.chdir(ROOT)  # the worker keeps this folder, so it cannot write to the relative --out below
            cluster.scale(1)
            cluster.wait_for_workers(1)
            monkeypatch.chdir(tmp_path)

        monkeypatch.setattr("tqdm.tqdm.write", start_a_worker)
        assert compare("cluster", where=["--scheduler", cluster.scheduler_address]) == 0
        assert said == [f"Waiting for a Dask worker. Start one with: dask worker {cluster.scheduler_address} --nthreads 1"]
        other_code = replace(make_plan({"env": CUE, "agent": QUICK})[0].runs[0], code={"sb3_ampo": "other"})
        (outcome,) = run_on_cluster([other_code], cluster.scheduler_address)
        assert "has other sb3-ampo code" in outcome.error
    local, remote = ([row["area_under_curve"] for row in rows(tmp_path / name)] for name in ("local", "cluster"))
    assert local == remote and local[0] != local[1]
    assert len(list(tmp_path.glob("cluster/tensorboard/*/*/*/events.*"))) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--agent", "ampo mirror_map=l3"], "mirror_map must be"),
        (["--agent", "ppo clip_rage=0.1"], "Did you mean 'clip_range'"),
        (["--agent", "ddpg"], "must be one of"),
        (["--agent", "sac"], "SAC takes only Box actions, and this env's are Discrete("),
        (["--agent", "crossq config=zoo"], "CrossQ takes only Box actions"),
        (["--agent", "ppo noise_type=normal"], "PPO has no option 'noise_type'"),
        (["--agent", QUICK], "listed twice"),
        (["--agent", "maskable_ppo"], "action_masks"),
        (["--env", "Nowhere-v0"], "Nowhere"),
        (["--env", "no_such_module:Env-v0"], "no_such_module"),
        (["--seeds", "1e9"], "the limit is"),
        (["--timesteps", "50.000"], "50.000 is ambiguous; write 50000"),
        (["--agent", "ampo n_steps=1.000"], "1.000 is ambiguous"),
        (["--agent", "ampo label= gamma=0.9"], "is empty"),
        (["--stop-at-threshold"], "needs a threshold"),
    ],
)
def test_mistakes_show_before_the_first_run(flags, message, tmp_path, capsys, executed):
    assert compare(tmp_path / "out", *flags) == 2
    assert message in capsys.readouterr().err
    assert not executed and not (tmp_path / "out").exists()


def test_a_label_stays_text(tmp_path, plots):
    assert compare(tmp_path / "out", "--seeds", "1", agents=[rf"{QUICK} label==../../a|b $\bad$ <i>"]) == 0
    assert rows(tmp_path / "out")[0]["agent"].startswith("'=../")
    assert r"a\|b \$\\bad\$ \<i\>" in (tmp_path / "out" / "summary.md").read_text()
    assert len(list(tmp_path.glob("out/tensorboard/*/*/*/events.*"))) == 1


LABELS = ["1.10", "1.1", "007", "a) short", "a (short", "(big, lr=1)", "[1]", "it's", "true", "a b", "a_b", "..", "快", "慢"]


@pytest.mark.parametrize(("typed", "label"), [*zip(LABELS, LABELS, strict=True), ('"x y=z"', "x y=z")])
def test_a_label_is_text_and_swallows_no_option(typed, label):
    agent = Agent.parse(f"ampo Label={typed} gamma=0.5 policy_kwargs=dict(net_arch=[8], name='a) b=c') n_envs=2", "defaults")
    assert agent.label == label
    assert agent.options == {"gamma": 0.5, "policy_kwargs": {"net_arch": [8], "name": "a) b=c"}, "n_envs": 2}


@pytest.mark.filterwarnings("ignore:Glyph")
def test_each_label_has_a_row_and_a_folder_of_its_own(tmp_path, plots):
    labels = [*LABELS, "长" * 100, "长" * 101]
    assert compare(tmp_path, "--seeds", "1", agents=[f"npg n_steps=64 label={label}" for label in labels]) == 0
    assert [row["agent"] for row in rows(tmp_path)] == labels
    folders = {path.parent.parent.name for path in tmp_path.glob("tensorboard/*/*/*/events.*")}
    assert len(folders) == len(labels) and {"1.10", "007", "快"} <= folders


def test_the_report_has_a_success_rate_and_a_greedy_interval(tmp_path):
    """Every third episode succeeds, and every episode of every seed returns 1."""
    assert compare(tmp_path, "--env", CUE, "--eval-episodes", "6", env="tests.support.run_envs:ThirdTimeLucky-v0") == 0
    header, _, lucky, cue = (line.split(" | ") for line in (tmp_path / "summary.md").read_text().splitlines()[:4])
    assert (header[-1], lucky[-1], cue[-1]) == ("Success rate |", "33% |", "n/a |")
    assert lucky[header.index("Greedy interval")] == lucky[header.index("95% interval")] == "seeds agree"
    assert cue[header.index("Steps to threshold")] == "n/a"
    assert [row["success_rate"] for row in rows(tmp_path)] == ["0.3333333", "0.3333333", "", ""]


def test_recurrent_ppo_is_a_peer(tmp_path):
    agent = "recurrent_ppo n_steps=64 n_epochs=1 policy_kwargs={lstm_hidden_size: 4}"
    assert compare(tmp_path, "--seeds", "1", agents=[agent]) == 0
    assert rows(tmp_path)[0]["steps"] == "128"
    assert zoo_options("recurrent_ppo", "Acrobot-v1")["policy"] == "MlpLstmPolicy"


def test_peers_get_their_zoo_configs():
    ppo, trpo = make_plan({"env": "CartPole-v1", "agents": ["ppo n_envs=2", "trpo"], "config": "zoo"})
    assert (ppo.runs[0].options["n_envs"], ppo.runs[0].options["n_epochs"]) == (2, 20)
    assert trpo.runs[0].options["cg_damping"] == 0.001


def test_the_zoos_entries_for_atari_and_minigrid_are_run(tmp_path):
    """In a process of its own, since the wrappers import the Zoo, which patches Gymnasium."""
    for package in ("ale_py", "minigrid"):
        pytest.importorskip(package)
    (tmp_path / "plan.yml").write_text("envs: [breakoutnoframeskip-v4, MiniGrid-DoorKey-5x5-v0]")
    agent = "ppo config=zoo n_envs=1 n_steps=8 batch_size=8 n_epochs=1 env_kwargs={max_episode_steps: 400}"
    sizes = ["--seeds", "1", "--timesteps", "8", "--eval-episodes", "1", "--out", str(tmp_path)]
    assert status_of(["compare", str(tmp_path / "plan.yml"), "--agent", agent, *sizes]) == 0
    atari, grid = (cell["options"] for cell in json.loads((tmp_path / "settings.json").read_text())["cells"])
    assert (atari["policy"], atari["frame_stack"]) == ("CnnPolicy", 4)
    assert grid["env_wrapper"] == "minigrid.wrappers.FlatObsWrapper"


@pytest.mark.parametrize("config", ["defaults", "zoo"])
@pytest.mark.parametrize(("env", "peers"), [("Pendulum-v1", ["sac", "td3", "tqc", "crossq"]), ("CartPole-v1", ["dqn"])])
def test_off_policy_peers_run(env, peers, config, tmp_path):
    small = "buffer_size=1e2 learning_starts=16 batch_size=4 train_freq=[8, step] policy_kwargs={net_arch: [4]}"
    agents = [f"{peer} {small} gradient_steps=1 env_kwargs={{max_episode_steps: 8}}" for peer in peers]
    assert compare(tmp_path, "--seeds", "1", "--timesteps", "32", "--config", config, env=env, agents=agents) == 0
    assert [(row["agent"].split()[0], row["steps"]) for row in rows(tmp_path)] == [(peer, "32") for peer in peers]
    assert all(np.isfinite(float(row["final_return"])) for row in rows(tmp_path))


def test_the_zoos_noise_and_hindsight_replay_reach_the_peer():
    td3 = make_agent("td3", make_env("Pendulum-v1", {}, 0), Agent.parse("td3", "zoo").options_for("Pendulum-v1"))
    np.random.seed(0)
    assert np.std([td3.action_noise() for _ in range(1000)]) == pytest.approx(0.1, rel=0.1)
    bits = gym.wrappers.TimeLimit(BitFlippingEnv(2, continuous=True), 4)
    tqc = make_agent("tqc", bits, {"buffer_size": 10, "replay_buffer_class": "HerReplayBuffer"})
    assert isinstance(tqc.replay_buffer, HerReplayBuffer)
    with pytest.raises(ValueError, match="DQN takes only Discrete actions"):
        make_plan({"env": "Pendulum-v1", "agent": "dqn"})


def test_cut_episodes_and_missed_thresholds_are_marked(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "STEP_LIMIT", 50)
    agents = [f"npg n_steps=64 env_kwargs={{lengths: {lengths}}}" for lengths in ([4], [2, 999])]
    assert compare(tmp_path, "--threshold", "3", env="tests.support.run_envs:Long-v0", agents=agents) == 0
    summary = (tmp_path / "summary.md").read_text()
    header, _, *lines = (line.strip("| ").split(" | ") for line in summary.splitlines()[:4])
    whole, stuck = (dict(zip(header, line, strict=True)) for line in lines)
    titles = ("Greedy", "Sampled", "Final return", "Area under curve", "Steps to threshold")
    assert [whole[title] for title in titles] == ["4", "4", "4", "4", "80"]
    assert [stuck[title] for title in titles] == ["26 (2/4 cut)", "26 (2/4 cut)", "n/a", "n/a", "> 128"]
    assert "A cut episode" in summary and "too low" in summary
    assert [row["greedy_cut"] for row in rows(tmp_path)] == ["0", "0", "1", "1"]
