"""Argument parsing. Each command's module is imported only when it runs, so that help is instant."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from sb3_ampo import __version__
from sb3_ampo.cli.signals import last_words, stop_on_signals

INTERRUPTED = 130
# Not argparse's defaults, since --resume must know which flags were given.
TRAIN_DEFAULTS: dict[str, Any] = {
    "env": "CartPole-v1",
    "algo": "ampo",
    "timesteps": 50_000,
    "seed": None,
    "config": "defaults",
    "out": None,
    "eval_episodes": 10,
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _make_parser()
    arguments, rest = parser.parse_known_args(argv[:2] if argv[:1] == ["zoo"] else argv)
    if arguments.command == "zoo":
        arguments.flags = argv[2:]
    elif arguments.command in ("train", "evaluate", "export") and not any(word.startswith("--") for word in rest):
        arguments.options += rest  # argparse takes only one unbroken run of positionals
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    with stop_on_signals() as stop:
        arguments.stop = stop
        try:
            status = _run(arguments)
        except KeyboardInterrupt:
            status = INTERRUPTED
        stop.held = True
        if stop.received is None and status != INTERRUPTED:
            return status
        last_words("Interrupted." if stop.received in (None, signal.SIGINT) else f"Stopped by {stop.received.name}.")
        return 128 + (stop.received or signal.SIGINT)


def _run(arguments: argparse.Namespace) -> int:
    from gymnasium.error import Error as GymnasiumError

    try:
        return import_module(f"sb3_ampo.cli.{arguments.command}").run(arguments)
    except (ValueError, TypeError, OSError, ImportError, GymnasiumError) as error:
        if arguments.traceback:
            raise
        last_words(f"sb3-ampo {arguments.command}: error: {error}")
        return 2


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sb3-ampo", description="Policy mirror descent for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--traceback", action="store_true", help="on an error, show where it was raised")

    _add_train_flags(commands.add_parser("train", parents=[common], help="train one agent, save it and evaluate it"))

    _add_evaluate_flags(commands.add_parser("evaluate", parents=[common], help="run a saved agent and print its returns"))
    _add_export_flags(commands.add_parser("export", parents=[common], help="write a saved agent as ONNX, and check it"))

    compare = commands.add_parser("compare", parents=[common], help="compare agents over envs and seeds")
    compare.add_argument("file", nargs="?", type=Path, help="a YAML file of these settings; flags replace its values")
    compare.add_argument("--env", dest="envs", action="append", help="an env id, or module:Env-v0; repeat for more")
    compare.add_argument(
        "--agent", dest="agents", action="append", help='such as ppo or "ampo mirror_map=l2"; repeat for more'
    )
    compare.add_argument("--seeds", help="how many (default: 5)")
    compare.add_argument("--first-seed", help="default: 0")
    compare.add_argument("--timesteps", help="the budget of each run (default: 100000)")
    compare.add_argument("--config", help="each agent's `defaults`, or its `zoo` config")
    compare.add_argument("--eval-episodes", help="after each run, greedy and again sampled (default: 10)")
    compare.add_argument("--threshold", help="the return to time (default: the env's reward_threshold)")
    compare.add_argument("--stop-at-threshold", action="store_true", default=None, help="end each run when it gets there")
    compare.add_argument("--out", type=Path, default=Path("results"), help="default: %(default)s")
    _add_worker_flags(compare)

    _add_search_flags(commands.add_parser("search", parents=[common], help="search for the mirror map that suits a task"))

    zoo = commands.add_parser("zoo", help="run an RL Zoo script, with its own flags and our agents")
    zoo.add_argument("script", choices=("train", "enjoy", "record_video", "plot_train", "all_plots", "plot_from_file"))
    zoo.set_defaults(traceback=False)
    return parser


def _add_train_flags(train: argparse.ArgumentParser) -> None:
    default = {name: f"(default: {value})" for name, value in TRAIN_DEFAULTS.items()}
    train.add_argument("--env", help=f"an env id, or module:Env-v0 {default['env']}")
    train.add_argument("--algo", help=f"ampo, mdpo or npg {default['algo']}")
    train.add_argument("--timesteps", help=f"env steps to train for {default['timesteps']}")
    train.add_argument("--seed", help="default: a random one")
    train.add_argument("--config", help="start from the `defaults`, or from the env's `zoo` config")
    train.add_argument("--out", type=Path, help="a new folder for the model and its log (default: one under runs/)")
    train.add_argument("--eval-episodes", help=f"greedy episodes for each checkpoint; 0 for none {default['eval_episodes']}")
    train.add_argument("--save-freq", help="env steps between checkpoints; 0 for none (default: 50000, or 5 minutes)")
    train.add_argument("--resume", type=Path, metavar="FOLDER", help="go on with this run, to the budget that it was given")
    train.add_argument("options", nargs="*", metavar="name=value", help="agent options, such as mirror_map=l2 or n_envs=8")


def _add_saved_agent_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", type=Path, help="a folder that `train` or the Zoo wrote, or a saved model")
    command.add_argument("--env", help="default: the env that it was trained on")
    command.add_argument("--statistics", type=Path, metavar="FILE", help="what VecNormalize.save wrote (default: the run's)")


def _add_evaluate_flags(evaluate: argparse.ArgumentParser) -> None:
    _add_saved_agent_flags(evaluate)
    evaluate.add_argument("--episodes", default=10, help="default: %(default)s")
    evaluate.add_argument("--seed", help="default: a random one")
    evaluate.add_argument("--sampled", action="store_true", help="sample actions, instead of taking the likeliest")
    evaluate.add_argument("--video", type=Path, metavar="FOLDER", help="record each episode into this folder")
    evaluate.add_argument("options", nargs="*", metavar="name=value", help="options to change, such as device=cuda")


def _add_export_flags(export: argparse.ArgumentParser) -> None:
    _add_saved_agent_flags(export)
    export.add_argument("output", type=Path, help="the file to write, such as policy.onnx")
    export.add_argument("--steps", default=1000, help="env steps on which to check it (default: %(default)s)")
    export.add_argument("--seed", default=0, help="of those steps (default: %(default)s)")
    export.add_argument("--keep-wrappers", action="store_true", help="act on the wrapped env, if it has an env_wrapper")
    export.add_argument("options", nargs="*", metavar="name=value", help="the env's options, such as frame_stack=4")


def _add_worker_flags(command: argparse.ArgumentParser) -> None:
    where = command.add_mutually_exclusive_group()
    where.add_argument("--jobs", help="runs at a time (default: one for each core)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _add_search_flags(search: argparse.ArgumentParser) -> None:
    search.add_argument("--env", required=True, help="an env id, or module:Env-v0")
    for flag, default, meaning in [
        ("--agent", "ampo", 'ampo or mdpo, with any options, such as "ampo n_envs=4"'),
        ("--config", "defaults", "start from the `defaults`, or from the env's `zoo` config"),
        ("--timesteps", 20_000, "the budget of each run"),
        ("--pieces", 6, "of the piecewise linear potential"),
        ("--population", 10, "maps in a generation"),
        ("--generations", 5, "how many"),
        ("--seeds", 2, "runs of each map"),
        ("--first-seed", 0, "the test's seeds follow the search's"),
        ("--test-seeds", 10, "fresh seeds on which the found map meets entropy"),
        ("--eval-episodes", 10, "after each run of that test, greedy and again sampled"),
    ]:
        search.add_argument(flag, default=default, help=f"{meaning} (default: %(default)s)")
    search.add_argument("--out", type=Path, default=Path("results/search"), help="default: %(default)s")
    _add_worker_flags(search)
