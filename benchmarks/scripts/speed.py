"""Steps per second and peak memory against PPO on CartPole, at their defaults and at equal settings."""

import argparse

from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.measuring import build_agent, in_own_process, peak_megabytes, publish, race, use_one_thread
from sb3_ampo.experiments.report import markdown_table

ENV = "CartPole-v1"
MAPS = ("l2", "tsallis:0.5", "tsallis:1.5", "tsallis:3", "hyperbolic:1")
EQUAL = "n_envs=8 n_steps=128 batch_size=256 n_epochs=4"  # both default to two layers of 64
ROUND_STEPS, MEMORY_STEPS = 2048, 20_480


def build(text: str) -> BaseAlgorithm:
    return build_agent(ENV, text)


def peak_memory(text: str) -> float:
    build(text).learn(MEMORY_STEPS)
    return peak_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    use_one_thread()
    peaks = {text: in_own_process(peak_memory, text) for text in ("ppo", "ampo")}
    peers = {"ppo": build("ppo")}
    ours = {text: build(text) for text in ("ampo", "npg", "mdpo", *(f"ampo mirror_map={spec}" for spec in MAPS))}
    equal = {name: build(f"{name} {EQUAL}") for name in ("ppo", "ampo")}
    memory = [[text, f"{peak:.0f}", f"{peak / peaks['ppo']:.3f}"] for text, peak in peaks.items()]
    sections = {
        "Defaults, one env": race(peers | ours, list(peers), arguments.rounds, ROUND_STEPS),
        f"Equal settings: {EQUAL}": race(equal, ["ppo"], arguments.rounds, ROUND_STEPS),
        f"Peak memory over {MEMORY_STEPS:,} steps": markdown_table(["Agent", "MB", "Times ppo"], memory),
    }
    publish("speed", sections)


if __name__ == "__main__":
    main()
