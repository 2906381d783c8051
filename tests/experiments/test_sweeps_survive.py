"""``sb3-ampo compare`` under signals, rivals, damaged files, full disks and changed code."""

import importlib
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from joblib.externals.loky.backend import get_context

from sb3_ampo.cli.main import main
from sb3_ampo.experiments import processes, provenance
from sb3_ampo.experiments.plan import make_plan
from sb3_ampo.experiments.store import RunStore
from sb3_ampo.experiments.sweep import sweep
from tests.support.commands import contents, has_ended, started, status_of, wait_until
from tests.support.envs import Cue

SIZES = "--seeds 2 --timesteps 64 --eval-episodes 1 --jobs 1 --out out"
COMPARE = ["compare", "--env", "tests.support.run_envs:Stuck-v0", "--agent", "npg n_steps=64", *SIZES.split()]
PLAN = {"env": "tests.support.envs:Cue-v0", "agent": "npg n_steps=64", "seeds": 1, "timesteps": 64, "eval_episodes": 1}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sb3_ampo.experiments.report.plot_curves", lambda *_: None)  # most of a tiny sweep's time


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGKILL"])
def test_a_signal_keeps_the_finished_runs_and_leaves_no_process(name, capsys):
    Path("hold").touch()
    number = getattr(signal, name)
    with started(COMPARE) as command:
        wait_until(Path("waiting").exists)
        assert main(COMPARE) == main(["train", "--out", "out"]) == 2
        assert capsys.readouterr().err.count("out is in use by another command") == 2
        os.kill(command.pid, number)
        command.join()
    wait_until(lambda: has_ended(int(Path("waiting").read_text())))
    assert Path("closed").exists()
    assert command.exitcode == (-number if name == "SIGKILL" else 128 + number)
    assert name == "SIGKILL" or "| 1/2 |" in Path("out/summary.md").read_text()
    finished = contents(Path("out/runs"))
    Path("hold").unlink()
    assert main(COMPARE) == 0
    assert len(finished) == 1 and finished.items() < contents(Path("out/runs")).items()


@pytest.mark.parametrize("method", ["fork", "loky"])
def test_no_worker_outlives_a_killed_command_though_its_parents_id_stays_as_on_windows(method):
    def prepare():
        parent = os.getpid()
        os.getppid = lambda: parent
        processes._context = lambda: get_context(method)

    Path("hold").touch()
    with started([*COMPARE, "--first-seed", "1", "--seeds", "1"], prepare):
        wait_until(Path("waiting").exists)
    wait_until(lambda: has_ended(int(Path("waiting").read_text())))
    assert Path("closed").exists()


def test_workers_that_are_not_forks_know_the_callers_envs(monkeypatch):
    monkeypatch.setattr(processes, "_context", lambda: get_context("loky"))
    monkeypatch.setitem(gym.registry, "Local-v0", gym.envs.registration.EnvSpec("Local-v0", lambda: Cue(reward_scale=0)))
    plan, store = make_plan(PLAN | {"env": "Local-v0"}), RunStore(Path("out"))
    assert sweep(plan, store, 1) == []
    assert store.read(plan[0].runs[0])["greedy"] == [0]


def test_a_sweep_runs_where_no_process_may_be_started(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    plan, store = make_plan(PLAN), RunStore(Path("out"))
    assert sweep(plan, store, 1) == []
    assert store.read(plan[0].runs[0])["steps"] == 64


DAMAGE = {
    "empty": lambda text: "",
    "cut short": lambda text: text[:100],
    "a list": lambda text: "[]",
    "no version": lambda text: json.dumps(json.loads(text) | {"format_version": None}),
    "no settings": lambda text: text.replace('"settings"', '"sittings"'),
    "uneven episodes": lambda text: text.replace('"returns": [', '"returns": [1, '),
    "text for a number": lambda text: json.dumps(json.loads(text) | {"greedy": ["x"]}),
    "no seconds": lambda text: json.dumps(json.loads(text) | {"seconds": 0}),
}


def test_a_damaged_run_is_named_before_any_training(capsys):
    assert main([*COMPARE, "--seeds", "1"]) == 0
    (path,) = Path("out/runs").iterdir()
    whole = path.read_text()
    for kind, damage in DAMAGE.items():
        path.write_text(damage(whole))
        capsys.readouterr()
        assert main(COMPARE) == 2, kind
        assert capsys.readouterr().err == f"sb3-ampo compare: error: {path} is damaged; delete it to repeat that run\n"
        assert list(Path("out/runs").iterdir()) == [path]


@pytest.mark.parametrize("blocked", ["out", "out/runs", "out/tensorboard"])
def test_a_folder_that_cannot_be_written_is_named_before_any_training(blocked, capsys):
    Path(blocked).parent.mkdir(exist_ok=True)
    Path(blocked).touch()
    assert main(COMPARE) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"'{blocked}'" in line


def test_a_disk_that_fills_is_one_line_that_names_the_file(capfd):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    words = [*COMPARE[:3], "--agent", "npg n_steps=256", *SIZES.split(), "--timesteps", "256"]
    assert status_of(words, limit_files) == 2
    error = capfd.readouterr().err
    assert "File too large: 'out/runs/" in error.splitlines()[-1] and "Traceback" not in error
    assert not list(Path("out/runs").iterdir())


def test_our_runs_follow_our_code_and_a_peers_do_not(tmp_path, monkeypatch, request):
    def keys():
        provenance.agent_digest.cache_clear()
        provenance._digest.cache_clear()
        return [cell.runs[0].key for cell in make_plan(PLAN | {"agent": ["npg", "ppo"]})]

    request.addfinalizer(provenance.agent_digest.cache_clear)
    npg, ppo = keys()
    package = shutil.copytree(provenance._PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(provenance, "_PACKAGE", package)
    (package / "cli" / "main.py").write_text("")
    assert keys() == [npg, ppo]
    for name in ("mirror_maps/base.py", "spaces/actions.py", "learning/replay.py", "returns.py"):
        (package / name).write_text("")
        before, (npg, same) = npg, keys()
        assert npg != before and same == ppo, name


@pytest.mark.parametrize("edited", ["the module", "an import"])
def test_runs_on_an_env_whose_code_changed_run_again_and_are_kept(edited, monkeypatch, request):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    request.addfinalizer(lambda: gym.registry.pop("Edited-v0"))
    for reward in (7, 8):
        Path("prices.py").write_text(f"REWARD = {reward if edited == 'an import' else 0}")
        Path("edited.py").write_text(
            "import gymnasium as gym\nfrom prices import REWARD\nfrom tests.support.envs import Scripted\n"
            f"gym.registry.pop('Edited-v0', None)\nREWARD += {reward if edited == 'the module' else 0}\n"
            "gym.register('Edited-v0', lambda: Scripted([REWARD]))"
        )
        importlib.invalidate_caches()
        provenance._digest.cache_clear()
        assert main(["compare", "--env", "edited:Edited-v0", "--agent", "a2c n_steps=64", *SIZES.split()]) == 0
        del sys.modules["edited"], sys.modules["prices"]
    assert "| 2/2 | 8 |" in Path("out/summary.md").read_text()
    assert "| 2/2 | 7 |" in Path("out/earlier.md").read_text()
