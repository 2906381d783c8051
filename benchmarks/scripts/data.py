"""Hindsight goals, and learning from logs."""

import argparse
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic

from benchmarks.envs import Reach, Thermal
from benchmarks.measuring import publish, use_one_thread
from sb3_ampo import AMPO
from sb3_ampo.experiments.report import markdown_table

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
NOISE = 0.2  # the deviation that is added to the logged controller's actions
Row = dict[str, float]


def play(env: gym.Env, act: Callable[[Any], Any], seed: int) -> list[tuple[Any, ...]]:
    """One episode's steps, as ``COLUMNS`` and the info."""
    steps, observation, over = [], env.reset(seed=seed)[0], False
    while not over:
        action = act(observation)
        following, reward, terminated, truncated, info = env.step(action)
        steps.append((observation, action, reward, following, terminated, truncated, info))
        observation, over = following, terminated or truncated
    return steps


def log(env: gym.Env, act: Callable[[Any], Any], n_episodes: int, seed: int) -> dict[str, np.ndarray]:
    steps = [step for episode in range(n_episodes) for step in play(env, act, 1000 * seed + episode)]
    return dict(zip(COLUMNS, map(np.array, zip(*steps, strict=True)), strict=False))


def mean_return(env: gym.Env, act: Callable[[Any], Any], n_episodes: int = 10) -> float:
    return float(np.mean([sum(step[2] for step in play(env, act, 10**6 + seed)) for seed in range(n_episodes)]))


def success(env: gym.Env, model: AMPO, key: str, n_episodes: int) -> float:
    """The share of greedy episodes that end in success."""
    return float(np.mean([play(env, greedy(model), 10**6 + seed)[-1][-1][key] for seed in range(n_episodes)]))


def greedy(model: AMPO) -> Callable[[Any], Any]:
    return lambda observation: model.predict(observation, deterministic=True)[0]


def learn_until(model: AMPO, n_steps: int) -> AMPO:
    return model.learn(n_steps - model.num_timesteps, reset_num_timesteps=False)


def old_controller(observation: np.ndarray) -> np.ndarray:
    return Thermal.controller(observation, 1.5, 0)


def thermal_logs(seed: int, noise: float = NOISE) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return log(Thermal(), lambda obs: np.clip(old_controller(obs) + rng.normal(0, noise, 3), -1, 1), 100, seed)


def reach(seed: int, **options: Any) -> Row:
    model = AMPO("MultiInputPolicy", Reach(), n_sampled_goal=4, seed=seed, **options)
    return {f"{n:,} steps": success(Reach(), learn_until(model, n), "is_success", 50) for n in (2500, 5000, 9984)}


def maze(seed: int, **options: Any) -> Row:
    env, test_env = (gym.make("gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False) for _ in range(2))
    model = AMPO("MultiInputPolicy", env, n_sampled_goal=4, seed=seed, **options)
    return {f"{n:,} steps": success(test_env, learn_until(model, n), "success", 20) for n in (10_000, 20_000)}


def logs(seed: int, **options: Any) -> Row:
    model = AMPO("MlpPolicy", Thermal(), seed=seed, **options).pretrain(**thermal_logs(seed))
    row = {"The controller": mean_return(Thermal(), old_controller), "No env step": mean_return(Thermal(), greedy(model))}
    return row | {"2,048 steps": mean_return(Thermal(), greedy(model.learn(2000)))}


def actions(seed: int, **options: Any) -> Row:
    logged, cloned, fresh = thermal_logs(seed), *(AMPO("MlpPolicy", Thermal(), seed=seed, **options) for _ in range(2))
    models = {"From the clone": cloned.pretrain(logged["observations"], logged["actions"]), "From scratch": fresh}
    return {name: mean_return(Thermal(), greedy(model.learn(10_000))) for name, model in models.items()}


def lander(seed: int, **options: Any) -> Row:
    env = gym.make("LunarLander-v3")
    logged = log(env, lambda observation: heuristic(env, observation), 40, seed)
    model = AMPO("MlpPolicy", "LunarLander-v3", seed=seed, **options).pretrain(logged["observations"], logged["actions"])
    row = {"The clone": mean_return(env, greedy(model), 15)}
    return row | {f"{n:,} steps": mean_return(env, greedy(learn_until(model, n)), 15) for n in (5000, 10_000)}


PARTS = {
    reach: "Reach with n_sampled_goal=4: the share of 50 greedy episodes that end at the goal",
    maze: "PointMaze_UMaze-v3, ending at the goal, with n_sampled_goal=4: the share of 20 greedy episodes that get there",
    logs: f"Thermal with 10,000 logged transitions, under noise of {NOISE}: the return of 10 greedy episodes",
    actions: "Thermal with those logs' actions alone: the return of 10 greedy episodes after 10,000 steps",
    lander: "LunarLander, cloned from 40 episodes of its heuristic: the return of 15 greedy episodes",
}

if __name__ == "__main__":
    parts, parser = {part.__name__: part for part in PARTS}, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    arguments = parser.parse_args()
    use_one_thread()
    for name in arguments.parts:
        rows = {seed: parts[name](seed) for seed in arguments.seeds}
        cells = [[str(seed), *(f"{value:.2f}" for value in row.values())] for seed, row in rows.items()]
        publish(f"data/{name}", {PARTS[parts[name]]: markdown_table(["Seed", *rows[arguments.seeds[0]]], cells)})
