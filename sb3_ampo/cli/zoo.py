"""``sb3-ampo zoo``: the RL Zoo's own scripts, with our agents registered."""

import io
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym

from sb3_ampo.cli.signals import Stop
from sb3_ampo.experiments.agents import OUR_ALGORITHMS
from sb3_ampo.experiments.envs import canonical_id
from sb3_ampo.experiments.files import blame
from sb3_ampo.extras import locate
from sb3_ampo.zoo import register_algorithms

_MODULES = {"train": "rl_zoo3.train", "enjoy": "rl_zoo3.enjoy", "record_video": "sb3_ampo.zoo.playback"}


def run(arguments: Namespace) -> int:
    register_algorithms()
    script = arguments.script
    flags = _complete(script, arguments.flags) if script in _MODULES else arguments.flags
    module = import_module(_MODULES.get(script, f"rl_zoo3.plots.{script}"))
    if script == "record_video":
        locate("moviepy", "zoo")
    with ExitStack() as patches:
        patches.enter_context(patch.object(sys, "argv", [f"sb3-ampo zoo {script}", *flags]))  # the scripts read nothing else
        if script == "train":
            patches.enter_context(patch.object(module, "ExperimentManager", _saving(module.ExperimentManager, arguments.stop)))
        getattr(module, script)()
    return 0


def _saving(manager: Any, stop: Stop) -> type:
    """The Zoo saves after an interruption only if its envs close, its terminal is still there and no signal follows."""

    class SavingManager(manager):
        def learn(self, model: Any) -> None:
            try:
                super().learn(model)
                stop.held = True
            except BaseException:
                stop.held = True
                if stop.received is None:
                    raise

        def save_trained_model(self, model: Any) -> None:
            with redirect_stdout(io.StringIO()) as output, blame(Path(self.save_path)):
                super().save_trained_model(model)
            print(output.getvalue(), end="")

    return SavingManager


def _complete(script: str, flags: list[str]) -> list[str]:
    """Add our defaults before the user's flags, where a later flag overrides them."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--algo", default="ampo", type=lambda name: name.strip().lower())
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--gym-packages", nargs="+", default=[])
    known, rest = parser.parse_known_args(flags)
    module, _, name = canonical_id(known.env).rpartition(":")
    packages = [*known.gym_packages, *filter(None, [module])]
    if packages and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # a console script, unlike `python`, does not look here
    for package in packages:
        import_module(package)
    env_id = gym.spec(canonical_id(name)).id
    completed = ["--algo", known.algo, "--env", env_id]
    if script != "train" and known.algo in OUR_ALGORITHMS:
        # In its own default folder, the Zoo would look for a missing model on the Hugging Face Hub.
        completed += ["--folder", "logs"]
    return completed + rest + (["--gym-packages", *packages] if packages and script != "record_video" else [])
