"""``sb3-ampo train``: checkpoints, signals, kills and resuming."""

import itertools
import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_ampo import AMPO, NPGLogLinear
from sb3_ampo.cli.main import main
from sb3_ampo.common.saving import saved_fields
from sb3_ampo.experiments import training
from sb3_ampo.experiments.checkpoints import read_statistics
from sb3_ampo.experiments.evaluation import Episodes
from tests.support.commands import contents, status_of, wait_until
from tests.support.envs import Cue
from tests.support.run_envs import Signalling

ROOT = Path(__file__).parents[2]
SMALL = "--timesteps 256 --seed 0 --eval-episodes 1 --out run n_steps=64"
TRAIN = ["train", "--env", "tests.support.run_envs:Signalling-v0", *SMALL.split()]
RESUME = ["train", "--resume", "run"]


@pytest.fixture(autouse=True, scope="module")
def imported_before_any_fork(tmp_path_factory):
    """Or each forked command would spend seconds on what torch and TensorBoard import at their first use."""
    assert main([*TRAIN, "--timesteps", "64", "--eval-episodes", "0", "--out", str(tmp_path_factory.mktemp("run"))]) == 0


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def steps(name="model.zip"):
    return saved_fields(Path("run", name))["num_timesteps"]


def logged(tag):
    (folder,) = Path("run/tensorboard").iterdir()
    return {event.step: event.value for event in events(folder, tag)}


def events(folder, tag):
    return EventAccumulator(str(folder)).Reload().Scalars(tag)


def age_the_logs():
    """TensorBoard orders its files by the second in their names. A real restart takes longer than one."""
    for log in list(Path("run").glob("tensorboard/*/events.*")):
        log.rename(log.with_name(re.sub(r"\d+", lambda second: str(int(second[0]) - 1), log.name, count=1)))


def sending(name, at_step, **more):
    return lambda: os.environ.update(SEND_SIGNAL=name, AT_STEP=str(at_step), **more)


def fail_at(step_number, monkeypatch, error=KeyboardInterrupt):
    """Once only, so that the resumed run gets through."""
    step, counter = Signalling.step, itertools.count(1)

    def failing(self, action):
        if next(counter) == step_number:
            raise error
        return step(self, action)

    monkeypatch.setattr(Signalling, "step", failing)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_signal_saves_and_gives_its_status(name):
    assert status_of([*TRAIN, "--algo", "npg"], sending(name, 101)) == 128 + getattr(signal, name)
    assert steps() == 100


def test_a_signal_that_the_env_swallows_still_stops_the_run():
    assert status_of([*TRAIN, "--algo", "npg"], sending("SIGTERM", 101, SWALLOW="1")) == 143
    assert steps() == 101


def test_a_second_signal_does_not_break_the_save():
    def prepare():
        sending("SIGTERM", 101)()
        save = NPGLogLinear.save_replay_buffer
        NPGLogLinear.save_replay_buffer = lambda *arguments: signal.raise_signal(signal.SIGINT) or save(*arguments)

    assert status_of([*TRAIN, "--algo", "npg"], prepare) == 143
    assert steps() == 100


def hanging_up():
    sending("SIGHUP", 101)()
    terminal, ours = os.openpty()
    sys.stdout = sys.stderr = os.fdopen(ours, "w")
    raise_signal = signal.raise_signal
    signal.raise_signal = lambda number: os.close(terminal) or raise_signal(number)


def test_a_hangup_saves_though_the_terminal_has_gone():
    assert status_of([*TRAIN, "--algo", "npg"], hanging_up) == 129
    assert steps() == 100


def test_the_zoo_saves_after_a_hangup_too():
    flags = "--env Signalling-v0 -n 256 --eval-freq -1 --save-replay-buffer --verbose 0 -f zoo -params n_steps:64 n_envs:1"
    assert status_of(["zoo", "train", *flags.split()], hanging_up) == 129
    folder = Path("zoo/ampo/Signalling-v0_1")
    model = AMPO.load(folder / "Signalling-v0.zip")
    model.load_replay_buffer(folder / "replay_buffer.pkl")
    assert model.num_timesteps == 100


def test_an_ignored_signal_stays_ignored_and_handlers_are_given_back():
    def as_under_nohup():
        sending("SIGHUP", 101)()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    assert status_of([*TRAIN, "--algo", "npg"], as_under_nohup) == 0
    before = signal.getsignal(signal.SIGTERM)
    assert main(RESUME) == 0
    assert steps() == 256 and signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("replacement", range(1, 9))
def test_a_kill_before_any_file_is_in_place_loses_only_the_steps_since_a_checkpoint(replacement):
    """The eight are: run.json; statistics, model, best statistics and best model at step 128; and three more at the end."""

    def prepare():
        replace, counter = Path.replace, itertools.count(1)
        Path.replace = lambda *paths: signal.raise_signal(signal.SIGKILL) if next(counter) == replacement else replace(*paths)
        training.play = lambda *_, **__: Episodes([1.0], cut=[False])

    command = [*TRAIN, "--algo", "npg", "--save-freq", "128", "normalize=true"]
    assert status_of(command, prepare) == -signal.SIGKILL
    assert Path("run/model.zip").exists() == (replacement > 3)
    age_the_logs()
    assert main(RESUME if replacement > 1 else command) == 0
    assert steps() == 256
    restarts = 1 + (3 < replacement < 8)  # each observes one reset
    assert read_statistics(Path("run/model.zip")).obs_rms.count == pytest.approx(256 + restarts, abs=0.01)
    assert [event.step for event in events("run/tensorboard/NPGLogLinear_1", "time/fps")] == [64, 128, 192, 256]
    assert replacement == 8 or not list(Path("run").glob(".*.*"))


@pytest.mark.parametrize("algo", ["ampo", "mdpo", "npg"])
def test_a_resumed_run_has_all_that_the_unbroken_one_has(algo, monkeypatch):
    """On an env with no state of its own, a cut between rollouts changes no weight: schedules, replay and generators go on."""
    monkeypatch.setattr(Cue, "reset", lambda self, **_: setattr(self, "side", 1) or (self.cues[1], {}))
    options = ["--algo", algo, "--env", "tests.support.envs:Cue-v0", "step_size=lin_0.2", "normalize={norm_obs: false}"]
    assert main([*TRAIN, *options, "--out", "unbroken"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(training, "play", Mock(side_effect=KeyboardInterrupt))
        assert main([*TRAIN, *options, "--save-freq", "128"]) == 130
    assert steps() == 128
    assert main(RESUME) == 0
    weights = [load_from_zip_file(f"{name}/model.zip")[1]["policy"] for name in ("unbroken", "run")]
    th.testing.assert_close(*weights, rtol=0, atol=0)


def test_resuming_a_finished_run_changes_nothing(capsys):
    assert main([*TRAIN, "--algo", "npg"]) == 0
    before = contents(Path("run"))
    assert main(RESUME) == 0
    assert "already finished" in capsys.readouterr().out and contents(Path("run")) == before


def test_the_best_checkpoint_is_kept_across_a_cut(monkeypatch, capsys):
    scores = iter([1.0, 9.0, 5.0, 2.0])
    with monkeypatch.context() as patch:
        patch.setattr(training, "play", lambda *_, **__: Episodes([next(scores)], cut=[False]))
        fail_at(129, patch)
        assert main([*TRAIN, "--algo", "npg", "--save-freq", "64", "normalize=true"]) == 130
        age_the_logs()
        assert main(RESUME) == 0
    assert (steps("best_model.zip"), steps()) == (128, 256)
    assert logged("eval/mean_reward") == {64: 1, 128: 9, 192: 5}
    assert load_from_pkl("run/best_vecnormalize.pkl").obs_rms.count == pytest.approx(129, abs=0.01)
    assert main(["evaluate", "run/best_model.zip", "--episodes", "1"]) == 0


@pytest.mark.parametrize(
    ("scores", "best", "said"),
    [
        ([(0.0, True), (-5.0, False), (0.0, True), (-7.0, False)], 128, "-5.00\n"),
        ([(300.0, False), (200.0, False), (9e3, True), (400.0, False)], 192, "9000.00, which counts 1 cut episodes"),
        ([(-9.0, True), (-3.0, True), (-4.0, True), (-5.0, True)], 128, "-3.00, which counts 1 cut episodes"),
    ],
    ids=["a loop", "balancing", "only loops"],
)
def test_a_cut_episode_is_not_taken_for_a_whole_one(scores, best, said, monkeypatch, capsys):
    play = Mock(side_effect=[Episodes([earned], cut=[cut]) for earned, cut in scores])
    monkeypatch.setattr(training, "play", play)
    fail_at(129, monkeypatch)
    assert main([*TRAIN, "--algo", "npg", "--save-freq", "64"]) == 130
    assert main(RESUME) == 0
    assert steps("best_model.zip") == best and f"greedy return of {said}" in capsys.readouterr().out
    assert play.call_args.kwargs["seed"] != 0  # the seed of training


@pytest.mark.parametrize(("limit", "value", "saved_at"), [("AUTOMATIC_STEPS", 100, 128), ("AUTOMATIC_SECONDS", 0, 64)])
def test_a_long_run_gets_checkpoints_without_asking(limit, value, saved_at):
    def prepare():
        sending("SIGKILL", saved_at + 10)()
        setattr(training, limit, value)

    assert status_of([*TRAIN, "--algo", "npg"], prepare) == -signal.SIGKILL
    assert steps() == saved_at


def test_a_run_that_fails_before_its_first_update_can_be_run_again(monkeypatch):
    fail_at(10, monkeypatch, ValueError)
    assert main([*TRAIN, "--algo", "npg"]) == 2
    assert main([*TRAIN, "--algo", "npg"]) == 0


def test_a_nan_does_not_reach_the_saved_statistics(monkeypatch):
    step, counter = Signalling.step, itertools.count(1)
    monkeypatch.setattr(
        Signalling, "step", lambda *both: step(*both) if next(counter) != 100 else (np.full(4, np.nan), 1, False, False, {})
    )
    assert main([*TRAIN, "normalize=true"]) == 2
    assert main(RESUME) == 0
    assert AMPO.load("run/model.zip").num_timesteps >= 256


def test_an_evaluation_that_fails_does_not_end_the_training(monkeypatch):
    play, counter = training.play, itertools.count()
    monkeypatch.setattr(training, "play", lambda *given, **named: play(*given, **named) if next(counter) else 1 / 0)
    with pytest.warns(UserWarning, match="could not be evaluated"):
        assert main([*TRAIN, "--algo", "npg", "--save-freq", "128"]) == 0


def flip_a_byte(content):
    return content[:200] + bytes([content[200] ^ 1]) + content[201:]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.zip", lambda content: content[:-100]),
        ("model.zip", flip_a_byte),
        ("best_model.zip", lambda content: b""),
        ("run.json", lambda content: content[:20]),
        ("run.json", lambda content: b"[]"),
        ("run.json", lambda content: json.dumps(json.loads(content) | {"timesteps": None}).encode()),
    ],
)
def test_a_damaged_file_is_named(name, damage, monkeypatch, capsys):
    fail_at(120, monkeypatch)
    assert main([*TRAIN, "--algo", "npg", "--save-freq", "64"]) == 130
    path = Path("run", name)
    path.write_bytes(damage(path.read_bytes()))
    capsys.readouterr()
    assert main(RESUME) == main(["evaluate", str(path if name.endswith("zip") else path.parent)]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2 and all(f"error: {path} is damaged" in line for line in lines)


def test_a_disk_without_room_for_the_model_is_found_before_training(capfd):
    def prepare():
        sending("SIGKILL", 1)()
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    assert status_of(TRAIN, prepare) == 2
    assert capfd.readouterr().err == "sb3-ampo train: error: [Errno 27] File too large: 'run'\n"


@pytest.mark.parametrize("failing", ["model.zip", "tensorboard/NPGLogLinear_1"])
def test_a_disk_that_fills_later_is_named_and_the_checkpoint_survives(failing, capfd):
    def prepare():
        evaluate = training.Training._evaluate_on_the_way

        def then_fill(self):
            evaluate(self)
            room = Path("run", failing).stat().st_size // 2 if failing == "model.zip" else 500
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        training.Training._evaluate_on_the_way = then_fill

    assert status_of([*TRAIN, "--algo", "npg", "--save-freq", "64"], prepare) == 2
    error = capfd.readouterr().err
    assert error.endswith(f"File too large: 'run/{failing}'\n") and "Traceback" not in error
    assert steps() == 64 and main(RESUME) == 0


@pytest.mark.parametrize(
    ("extra", "message"), [("--timesteps 9", "leave out --timesteps"), ("gamma=0.5", "leave out gamma="), ("", "no run.json")]
)
def test_resume_ignores_no_option(extra, message, capsys):
    assert main([*RESUME, *extra.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_slurm_script_saves_requeues_and_finishes(tmp_path):
    (script,) = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "long-runs.md").read_text(encoding="utf-8"), re.DOTALL)
    small = "--env tests.support.run_envs:Stuck-v0 --algo npg --seed 1 --timesteps 72 n_steps=32"
    Path("job.sh").write_text(script.replace("--env Acrobot-v1 --timesteps 1e7", small))
    Path("plan.yml").write_text("{env: CartPole-v1, agent: npg n_steps=64, seeds: 1, timesteps: 64, eval_episodes: 1}")
    for name, body in {"sb3-ampo": f'exec "{sys.executable}" -m sb3_ampo "$@"', "scontrol": 'echo "$@" >> requests'}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "17", "SLURM_CPUS_PER_TASK": "1"}
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    Path("hold").touch()
    with subprocess.Popen(["bash", "job.sh"], env=environment) as job:
        wait_until(lambda: Path("waiting").exists() or job.poll() is not None)
        job.send_signal(signal.SIGUSR1)
    assert steps() == 39 and Path("requests").read_text() == "requeue 17\n"
    Path("hold").unlink()
    subprocess.run(["bash", "job.sh"], env=environment, check=True)
    assert steps() == 39 + 64 and "| 1/1 |" in Path("results/summary.md").read_text()
    assert Path("requests").read_text() == "requeue 17\n"
