"""``sb3-ampo zoo``: the RL Zoo's own scripts, with our agents registered."""

import sys
from argparse import ArgumentParser, Namespace

from sb3_ampo.experiments.agents import OUR_ALGORITHMS
from sb3_ampo.experiments.envs import canonical_id
from sb3_ampo.extras import require
from sb3_ampo.zoo import config_path, register_algorithms


def run(arguments: Namespace) -> int:
    register_algorithms()
    script, flags = arguments.script, arguments.flags
    if script in ("train", "enjoy"):
        flags = _complete(script, flags)
    entry = getattr(require(f"rl_zoo3.{script}" if script in ("train", "enjoy") else f"rl_zoo3.plots.{script}", "zoo"), script)
    own_argv, sys.argv = sys.argv, [f"sb3-ampo zoo {script}", *flags]  # the Zoo's scripts read nothing else
    try:
        entry()
    finally:
        sys.argv = own_argv
    return 0


def _complete(script: str, flags: list[str]) -> list[str]:
    """Add our defaults before the user's flags, where a later flag overrides them."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--algo", default="ampo", type=lambda name: name.strip().lower())
    parser.add_argument("--env", default="CartPole-v1", type=canonical_id)
    known, rest = parser.parse_known_args(flags)
    completed = ["--algo", known.algo, "--env", known.env]
    if script == "train":
        return completed + (["--conf-file", str(config_path(known.algo))] if known.algo in OUR_ALGORITHMS else []) + rest
    if known.algo in OUR_ALGORITHMS:
        # In its own default folder, the Zoo would look for a missing model on the Hugging Face Hub.
        completed += ["--folder", "logs"]
    return completed + rest
