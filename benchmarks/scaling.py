"""Time and memory at ten times the envs, actions, rollout length and run length."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.measuring import in_own_process, peak_megabytes, publish, seconds_per_step
from sb3_ampo.experiments.agents import OUR_ALGORITHMS, make_agent
from sb3_ampo.experiments.report import markdown_table

BASE = {"n_envs": 4, "n_actions": 50, "n_steps": 256}
USUAL_RUN = 50_000


class Noise(gym.Env):
    """Random observations, and a reward for low actions. It costs the same at any size."""

    observation_space = spaces.Box(0, 1, (4,), np.float64)

    def __init__(self, n_actions: int) -> None:
        self.action_space = spaces.Discrete(n_actions)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.np_random.random(4), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation = self.np_random.random(4)
        return observation, -float(action), observation[0] < 0.02, False, {}


def build(algorithm: str, n_envs: int, n_actions: int, n_steps: int) -> BaseAlgorithm:
    env = make_vec_env(Noise, n_envs, seed=0, env_kwargs={"n_actions": n_actions})
    # The replay has a fixed size in steps, so it would make small rollouts look dearer than large ones.
    options = {"n_steps": n_steps} | ({} if algorithm == "npg" else {"replay_size": 0})
    return make_agent(algorithm, env, options, seed=0, device="cpu")


def memory_of_an_update(algorithm: str, sizes: dict[str, int]) -> float:
    build(algorithm, 1, 2, 16).learn(32)  # loads the libraries' code
    before = peak_megabytes()
    build(algorithm, **sizes).learn(1)
    return peak_megabytes() - before


def times_of_an_update(algorithm: str, cases: list[dict[str, int]]) -> np.ndarray:
    models = [build(algorithm, **sizes) for sizes in cases]
    return np.median([[seconds_per_step(model, 1) * model.n_steps * model.n_envs for model in models] for _ in range(3)], 0)


def memory_over_a_run(algorithm: str) -> list[float]:
    model = make_agent(algorithm, make_vec_env(Noise, 16, seed=0, env_kwargs={"n_actions": 2}), {}, seed=0, device="cpu")
    model.learn(USUAL_RUN)
    usual = peak_megabytes()
    model.learn(9 * USUAL_RUN, reset_num_timesteps=False)
    return [usual, peak_megabytes()]


def main() -> None:
    cases = {"base": BASE} | {f"10 × {name}": BASE | {name: 10 * size} for name, size in BASE.items()}
    growth, runs = [], []
    for algorithm in OUR_ALGORITHMS:
        seconds = in_own_process(times_of_an_update, algorithm, list(cases.values()))
        for (name, sizes), ratio in zip(cases.items(), seconds / seconds[0], strict=True):
            growth.append([algorithm, name, f"{ratio:.1f}", f"{in_own_process(memory_of_an_update, algorithm, sizes):.0f}"])
        runs.append([algorithm, *(f"{peak:.0f}" for peak in in_own_process(memory_over_a_run, algorithm))])
    sections = {
        f"One rollout and update, from {BASE}": markdown_table(["Agent", "Size", "Time, times base", "Added MB"], growth),
        "Peak MB over a run": markdown_table(["Agent", f"{USUAL_RUN:,} steps", f"{10 * USUAL_RUN:,} steps"], runs),
    }
    publish("scaling", sections)


if __name__ == "__main__":
    main()
