"""``sb3-ampo compare``: its files, its statistics, resuming, failures, and Dask."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from distributed import LocalCluster

from sb3_ampo.cli.main import main
from sb3_ampo.experiments import sweep
from sb3_ampo.experiments.agents import zoo_options
from sb3_ampo.experiments.cluster import run_on_cluster
from sb3_ampo.experiments.options import read_yaml
from sb3_ampo.experiments.plan import Agent, make_plan
from sb3_ampo.experiments.statistics import interquartile_mean, interval, measure
from tests.support.commands import status_of

ROOT = Path(__file__).parents[2]
CUE, FRAGILE, QUICK = "tests.support.envs:Cue-v0", "tests.support.envs:Fragile-v0", "ampo n_steps=64"


def compare(out, *flags, env=CUE, agents=(QUICK,), where=("--jobs", "1")):
    listed = [word for agent in agents for word in ("--agent", agent)]
    sizes = ["--seeds", "2", "--timesteps", "128", "--eval-episodes", "2"]
    return main(["compare", "--env", env, *listed, *sizes, "--out", str(out), *where, *flags])


def rows(out):
    return list(csv.DictReader((out / "runs.csv").read_text().splitlines()))


@pytest.fixture
def executed(monkeypatch):
    runs, run_locally = [], sweep.run_locally
    monkeypatch.setattr(sweep, "run_locally", lambda *arguments: runs.extend(arguments[1]) or run_locally(*arguments))
    return runs


def test_every_agent_and_every_file(tmp_path):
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
        (["--agent", "sac"], "must be one of"),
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


def test_a_label_stays_text(tmp_path):
    assert compare(tmp_path / "out", "--seeds", "1", agents=[rf"{QUICK} label==../../a|b $\bad$ <i>"]) == 0
    assert rows(tmp_path / "out")[0]["agent"].startswith("'=../")
    assert r"a\|b \$\\bad\$ \<i\>" in (tmp_path / "out" / "summary.md").read_text()
    assert len(list(tmp_path.glob("out/tensorboard/*/*/*/events.*"))) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it_equals_the_flags(encoding, tmp_path):
    text = "Env: cartpole-V1\r\nagents:\r\n  - AMPO learning_rate=3e-4 label=a\r\nTimesteps: 1e3\r\nfirst-seed: '7'\r\n"
    (tmp_path / "plan.yml").write_bytes(text.encode(encoding))
    flags = {"envs": ["CartPole-v1"], "agents": ["ampo learning_rate=0.0003 label=a"], "timesteps": 1000, "first_seed": 7}
    assert make_plan(read_yaml(tmp_path / "plan.yml")) == make_plan({}, flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: 1\nseeds: 2", "twice"),
        ("- ampo", "mapping"),
        ("seed: 1", "Did you mean 'seeds'"),
        ("envs: [a", "not valid YAML"),
        ("{env: CartPole-v1, agent: npg, timesteps: 50.000}", "50.000 is ambiguous"),
        ("env: CartPole-v1\nagent: npg\ntimesteps: 50,000", "50,000 is ambiguous"),
        ("env: CartPole-v1\nagent: npg\nseeds: 1:30", "got '1:30'"),
        ("env: CartPole-v1\nagents:\n- npg label=a: b", "in quotes"),
    ],
)
def test_bad_yaml(text, message, tmp_path):
    (tmp_path / "plan.yml").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_plan(read_yaml(tmp_path / "plan.yml"))


@pytest.mark.parametrize("timesteps", ["01000000", "1.000.000", "1,000,000", "1 000 000", "1_000_000", "1e6"])
def test_numbers_are_read_as_people_mean_them(timesteps, tmp_path):
    text = f"env: CartPole-v1\nagent: npg gamma=1.000\nseeds: 010\nthreshold: 2.500\ntimesteps: {timesteps}"
    (tmp_path / "plan.yml").write_text(text)
    (cell,) = make_plan(read_yaml(tmp_path / "plan.yml"))
    assert (len(cell.runs), cell.runs[0].timesteps, cell.runs[0].options["gamma"], cell.threshold) == (10, 10**6, 1, 2.5)


LABELS = ["1.10", "1.1", "007", "a) short", "a (short", "(big, lr=1)", "[1]", "it's", "true", "a b", "a_b", "..", "快", "慢"]


@pytest.mark.parametrize(("typed", "label"), [*zip(LABELS, LABELS, strict=True), ('"x y=z"', "x y=z")])
def test_a_label_is_text_and_swallows_no_option(typed, label):
    agent = Agent.parse(f"ampo Label={typed} gamma=0.5 policy_kwargs=dict(net_arch=[8], name='a) b=c') n_envs=2", "defaults")
    assert agent.label == label
    assert agent.options == {"gamma": 0.5, "policy_kwargs": {"net_arch": [8], "name": "a) b=c"}, "n_envs": 2}


@pytest.mark.filterwarnings("ignore:No installed font", "error:Glyph")
def test_each_label_has_a_row_and_a_folder_of_its_own(tmp_path):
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
    assert lucky[header.index("Greedy interval")] == lucky[header.index("95% interval")] == "[1, 1]"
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


def test_the_figures_of_a_run_worked_out_on_paper():
    """Episode n ends at step 10n and second n with return n. Those after the budget of 1,000 steps do not count."""
    n = np.arange(1, 111)
    episodes = {"steps": 10 * n, "seconds": n, "returns": n}
    result = {
        "episodes": episodes,
        "settings": {"timesteps": 1000},
        "steps": 1100,
        "seconds": 110,
        "greedy": [1],
        "sampled": [2],
    }
    figures = measure(result, threshold=30)
    assert (figures["final_return"], figures["area_under_curve"]) == (90.5, 50.5)
    assert (figures["steps_to_threshold"], figures["seconds_to_threshold"]) == (400, 40)  # episodes 21 to 40 average 30.5
    never = measure(result, threshold=95)
    assert (never["reached_threshold"], never["steps_to_threshold"], never["seconds_to_threshold"]) == (False, 1000, 100)


def test_the_interquartile_mean_and_its_interval():
    assert interquartile_mean([-1000, 1, 2, 3, 4, 0, 5, 1000]) == 2.5
    low, high = interval(np.random.default_rng(0).normal(size=400))
    assert high - low == pytest.approx(2 * 1.96 * 1.093 / 20, rel=0.2)  # a normal sample's IQM has this standard error


@pytest.mark.filterwarnings("error")
def test_seeds_that_agree_have_an_interval_of_no_width():
    assert interval(np.full(5, 0.1)) == (0.1, 0.1)
    low, high = interval(np.array([[500, 1, np.nan], [500, 2, 3], [500, 3, 3]]))
    np.testing.assert_equal([low, high], [[500, 1, np.nan], [500, 3, np.nan]])
