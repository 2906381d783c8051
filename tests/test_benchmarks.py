"""The scoreboard, on budgets too small to learn anything."""

import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.envs.variants import Rewired
from benchmarks.scoring import runs
from benchmarks.scoring.report import Board, baselines, score
from benchmarks.scoring.runs import Result, read_results
from benchmarks.scoring.tasks import HELD_OUT, TASKS, TUNING, find_task
from benchmarks.scripts import ablation, niches, replay_ratio, scoreboard, tune
from benchmarks.scripts.baselines import measure
from sb3_ampo.experiments.agents import make_agent
from sb3_ampo.experiments.envs import make_env
from sb3_ampo.experiments.plan import Agent

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
QUICK_PPO = "ppo n_steps=64 batch_size=64 n_epochs=1 label=ppo"


def run_board(folder, *arguments):
    return scoreboard.main(["--out", str(folder), "--jobs", "1", *arguments])


def test_the_sets_share_no_task_and_each_reference_beats_its_baseline():
    assert len(TASKS) == len(TUNING) + len(HELD_OUT)
    assert all(task.reference > baselines()[name] for name, task in TASKS.items())


@pytest.mark.parametrize("name", ["Joints", "Inventory", "Knapsack", "BlindCartPole"])
def test_the_stored_baselines_are_those_that_are_measured(name):
    assert max(measure(TASKS[name])[1:3]) == pytest.approx(baselines()[name])


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the dev extra leaves dm_control out")
def test_a_blind_task_lacks_the_velocities_alone():
    names = ("cartpole-swingup", "blind-cartpole-swingup")
    full, blind = (gym.make(TASKS[name].env, **TASKS[name].env_kwargs).reset(seed=0)[0] for name in names)
    assert (len(full), list(blind)) == (5, list(full[:3]))


def test_a_return_below_doing_nothing_scores_below_zero():
    task = TASKS["Portfolio"]
    found = [score(task, value) for value in (task.reference, 0, -task.reference / 2, -1e6, np.nan)]
    assert found == pytest.approx([1, 0, -0.5, -1, -1])


def test_agents_are_compared_on_the_tasks_that_all_have():
    tasks = [TASKS[name] for name in ("cartpole-swingup_sparse", "pendulum-swingup", "ball_in_cup-catch")]
    returns = {"a": [100, 500, 1000], "b": [200, 600]}
    results = [
        Result(agent, task.name, 0, task.steps, value, 0, 30, "")
        for agent in returns
        for task, value in zip(tasks, returns[agent], strict=False)
    ]
    board = Board(results, tasks)
    assert board.scores.mean().to_dict() == pytest.approx({"a": 0.3, "b": 0.4})
    assert board.cpu_minutes("a") == 1
    assert "+0.100 [+0.10, +0.10]" in board.table()


@pytest.mark.parametrize(
    ("algorithm", "name", "expected"),
    [
        ("ppo", "MaskedTaxi", "maskable_ppo"),
        ("ppo", "BlindPendulum", "recurrent_ppo"),
        ("sac", "Joints", "sac"),
        ("sac", "CartPole", None),
        ("sac", "BlindPendulum", None),
    ],
)
def test_a_peer_takes_its_sibling_or_skips_the_task(algorithm, name, expected):
    assert runs._algorithm_for(algorithm, TASKS[name], make_env(TASKS[name].env, {}, 0)) == expected


def test_runs_are_kept_and_not_repeated(tmp_path, capsys):
    run_board(tmp_path, "--agent", QUICK_PPO, "--tasks", "joints:100")
    assert run_board(tmp_path, "--agent", QUICK_PPO, "--agent", "ampo n_steps=64", "--tasks", "Joints:100", "DeepSea:100") == 0
    assert len((tmp_path / "runs.csv").read_text().splitlines()) == 1 + 4
    assert np.isfinite([result[4:7] for result in read_results(tmp_path / "runs.csv")]).all()
    assert "Score on 2 tasks" in capsys.readouterr().out
    assert (tmp_path / "chosen.png").exists()


def test_a_failed_run_is_shown_and_tried_again(tmp_path, capsys):
    assert run_board(tmp_path, "--agent", "ppo no_such_option=1 label=ppo", "--tasks", "DeepSea:100") == 1
    assert "1 of 1 failed (-1.00)" in capsys.readouterr().out
    assert run_board(tmp_path, "--agent", QUICK_PPO, "--tasks", "DeepSea:100") == 0


@pytest.mark.parametrize("text", ["Nowhere", "Hopper:0", "Hopper:soon"])
def test_a_bad_task_is_refused(text):
    with pytest.raises(ValueError, match="Hopper"):
        find_task(text)


def test_a_searched_entry_joins_the_fixed_ones():
    agent = tune.with_values(Agent.parse("ampo settings={a: 1}", "defaults"), {"settings.b": 2, "gamma": 0.9})
    assert agent.options == {"settings": {"a": 1, "b": 2}, "gamma": 0.9}


def test_a_search_goes_on_and_keeps_off_the_held_out_tasks(tmp_path):
    arguments = ["--out", str(tmp_path), "--jobs", "1", "--trials", "1", "--agent", "ampo n_steps=64", "--tasks"]
    tune.main([*arguments, "DeepSea:64"])
    study = tune.main([*arguments, "DeepSea:64"])
    scores = [score(TASKS["DeepSea"], result.greedy_return) for result in read_results(tmp_path / "runs.csv")]
    assert [trial.value for trial in study.trials] == scores
    assert scores[1] > -1
    with pytest.raises(SystemExit):
        tune.main([*arguments, "Acrobot"])


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("plans/*.yml")), ids=lambda path: path.stem)
def test_a_plan_is_in_the_index(path):
    assert f"`make benchmark-{path.stem}`" in (BENCHMARKS / "README.md").read_text(encoding="utf-8")


def test_every_link_of_the_index_leads_to_a_file():
    targets = re.findall(r"\]\(([^)#]+)", (BENCHMARKS / "README.md").read_text(encoding="utf-8"))
    assert targets and [target for target in targets if not (BENCHMARKS / target).exists()] == []


@pytest.mark.parametrize(("continuous", "name"), [(False, "CartPole"), (True, "Joints")])
def test_every_switch_of_the_ablation_is_taken_by_the_agent(continuous, name):
    task = TASKS[name]
    for agent in ablation.switches(continuous):
        make_agent("ampo", make_env(task.env, {}, 0), agent.options_for(task.env))
    assert ("caution" in [agent.label for agent in ablation.switches(continuous)]) == continuous


def test_a_niche_gives_each_switch_the_same_seeds():
    def trial(seed, settings=None, score_decay=1):
        return {"greedy": seed * score_decay * (settings or {"zoom": 10})["zoom"]}

    table = niches.table(niches.Niche("", ["zoom", "score_decay=0"], {"Task": trial}), [1, 3])
    assert "| Task: greedy | 20 (10, 30) | 2 (1, 3) | 0 (0, 0) |" in table


@pytest.mark.parametrize(("env_id", "action", "mirrored"), [("CartPole-v1", 0, 1), ("Pendulum-v1", [1.5], [-1.5])])
def test_a_rewired_env_mirrors_its_actions_after_so_many_steps(env_id, action, mirrored):
    rewired, plain = Rewired(env_id, 2), gym.make(env_id)
    for env in (rewired, plain):
        env.reset(seed=0)
    for meant in (action, action, mirrored, mirrored):
        np.testing.assert_allclose(rewired.step(np.array(action))[0], plain.step(np.array(meant))[0])


def test_a_price_is_the_change_from_the_defaults_on_the_same_seed(tmp_path):
    task = TASKS["ball_in_cup-catch"]
    rows = [("defaults", 5, 600), ("defaults", 6, 700), ("zoom", 5, 200)]
    lines = [",".join(Result._fields), *(f"{a},{task.name},{seed},{task.steps},{value},0,1,x" for a, seed, value in rows)]
    (tmp_path / "runs.csv").write_text("\n".join(lines))
    table = ablation.table(tmp_path / "runs.csv", [task], 5)
    assert "| zoom | -0.400" in table and "| Nothing but the seed | +0.100" in table


@pytest.mark.parametrize(("name", "ratios"), [("Joints", [8, 256]), ("CartPole", [1.5, 48]), ("BlindCartPole", [4.5, 144])])
def test_replay_ratios_are_multiples_of_the_tasks_own_default(name, ratios):
    assert [agent.options["replay_ratio"] for agent in replay_ratio.scaled_agents(TASKS[name])] == ratios


def test_replay_ratios_are_compared_with_the_scoreboards_own_run(tmp_path):
    run_board(tmp_path / "scoreboard", "--first-seed", "100", "--tasks", "CartPole:64")
    replay_ratio.main(["--out", str(tmp_path), "--jobs", "1", "--tasks", "CartPole:64"])
    assert len((tmp_path / "scoreboard" / "runs.csv").read_text().splitlines()) == 1 + 1
    header = (tmp_path / "replay_ratio" / "chosen.md").read_text().splitlines()[0]
    assert header.replace("|", " ").split()[-3:] == ["ampo", "quarter", "eightfold"]
