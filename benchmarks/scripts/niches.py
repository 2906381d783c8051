"""What the mechanisms buy that serve one kind of task, which the ablation's short runs do not meet."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import TaxiEnv
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import IdentityEnv, IdentityEnvBox
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from benchmarks.envs.pixels import BesideAScreen
from benchmarks.envs.variants import (
    Cluttered,
    Gappy,
    JudgedAtTheEnd,
    Rewired,
    Terminating,
    rescaled,
    shown_as,
    with_placeholders,
)
from benchmarks.extractors import PlainExtractor
from benchmarks.measuring import publish, use_one_thread
from benchmarks.scoring.runs import EVALUATION_SEED, run
from benchmarks.scoring.tasks import find_task
from benchmarks.scripts import data
from benchmarks.scripts.ablation import switched_off
from sb3_ampo import AMPO
from sb3_ampo.experiments.plan import Agent
from sb3_ampo.experiments.report import markdown_table

Trial = Callable[..., data.Row]  # from a seed and the agent's options


class Niche(NamedTuple):
    title: str
    switches: list[str]
    trials: dict[str, Trial]


def on_env(
    make_env: Callable[[], gym.Env], budget: int, seed: int, agent: Any = AMPO, n_episodes: int = 10, **options: Any
) -> data.Row:
    """It is evaluated on the env that it trained on, as that stands at the end."""
    model = agent(**{"policy": "MlpPolicy"} | options, env=(env := make_env()), seed=seed).learn(budget)
    return {"greedy": data.mean_return(env, data.greedy(model), n_episodes)}


def on_id(env_id: str, budget: int, **arguments: Any) -> Trial:
    return partial(on_env, partial(gym.make, env_id, **arguments), budget)


def against_its_rule(env_id: str, budget: int, arguments: dict[str, Any], seed: int, **options: Any) -> data.Row:
    env: Any = gym.make(env_id, **arguments)
    cost = on_env(lambda: env, budget, seed, **options)["greedy"]
    return {"times its rule's cost": cost / data.mean_return(env, env.unwrapped.rule)}


def taxi() -> gym.Env:
    """It cannot take the array that ``predict`` gives."""
    return gym.wrappers.TimeLimit(gym.wrappers.TransformAction(TaxiEnv(), int, None), 200)


def regulated(env_id: str, budget: int, **arguments: Any) -> Trial:
    return partial(against_its_rule, env_id, budget, arguments)


def seeing(make_env: Callable[[], gym.Env], budget: int, n_episodes: int = 100) -> Trial:
    return partial(on_env, make_env, budget, policy="CnnPolicy", n_episodes=n_episodes)


def in_minigrid(name: str, budget: int) -> Trial:
    return seeing(lambda: ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0")), budget, 30)


def with_plain_extractor(trial: Trial, kind: str, seed: int, policy_kwargs: Any = ()) -> data.Row:
    """AMPO, and PPO with the same extractor."""
    given = dict(policy_kwargs, features_extractor_class=PlainExtractor, features_extractor_kwargs={"kind": kind})
    return {agent.__name__: trial(seed, agent=agent, policy_kwargs=dict(given))["greedy"] for agent in (AMPO, PPO)}


def in_a_block(env_id: str, budget: int) -> Trial:
    """With three axes, and each entry in a unit of its own."""

    def convert(observation: np.ndarray) -> np.ndarray:
        return ((observation + 5) * np.resize([100, 1, 0.01], len(observation))).reshape(1, 1, -1)

    return partial(on_env, partial(shown_as, env_id, convert), budget)


def catch_as(convert: Callable[[np.ndarray], np.ndarray]) -> Trial:
    return seeing(partial(shown_as, "BusyCatch-v0", convert), 10_000)


def normalized(env_id: str, budget: int, seed: int, **options: Any) -> data.Row:
    env = VecNormalize(make_vec_env(partial(gym.make, env_id), seed=seed))
    act = data.greedy(AMPO("MlpPolicy", env, seed=seed, **options).learn(budget))
    return {"greedy": data.mean_return(gym.make(env_id), lambda observation: act(env.normalize_obs(observation)))}


def normalized_inside(env_id: str, budget: int, n_envs: int, seed: int, **options: Any) -> data.Row:
    """By Gymnasium's wrappers, each with the clip that usually follows it. It is evaluated under the first env's."""

    def wrap(env: gym.Env) -> gym.Env:
        env = gym.wrappers.TransformObservation(gym.wrappers.NormalizeObservation(env), lambda x: x.clip(-10, 10), None)
        return gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(env), -10, 10)

    env: Any = make_vec_env(partial(gym.make, env_id), n_envs, seed, wrapper_class=wrap)
    model, paying_as_it_is = AMPO("MlpPolicy", env, seed=seed, **options).learn(budget), env.envs[0].env.env
    paying_as_it_is.set_wrapper_attr("update_running_mean", False)
    return {"greedy": data.mean_return(paying_as_it_is, data.greedy(model))}


def in_each_form(name: str, env_id: str, budget: int) -> dict[str, Trial]:
    return {
        f"{name}, {budget:,} steps": on_id(env_id, budget),
        f"{name}, with a time limit that terminates": partial(on_env, partial(Terminating, env_id), budget),
        f"{name}, under VecNormalize": partial(normalized, env_id, budget),
        f"{name}, under Gymnasium's Normalize wrappers": partial(normalized_inside, env_id, budget, 1),
        f"{name}, with those in each of 8 envs": partial(normalized_inside, env_id, budget, 8),
    }


def remembering(env_id: str, budget: int, stacked: bool, seed: int, **options: Any) -> data.Row:
    """With an LSTM, or with the last three observations in its place."""
    env, other = (make_vec_env(partial(gym.make, env_id), seed=first) for first in (seed, EVALUATION_SEED))
    if stacked:
        env, other = VecFrameStack(env, 3), VecFrameStack(other, 3)
    model = AMPO("MlpPolicy" if stacked else "MlpLstmPolicy", env, seed=seed, **options).learn(budget)
    return {"greedy": cast(float, evaluate_policy(model, other, 20)[0])}


def on_task(name: str, seed: int, **options: Any) -> data.Row:
    result: Any = run(Agent("ampo", "ampo", "defaults", options), find_task(name), seed, commit="")
    return {"greedy": result.greedy_return, "training": result.training_return}


def on_tasks(names: str, **options: Any) -> dict[str, Trial]:
    return {name: partial(on_task, name, **options) for name in names.split()}


def widened(env_id: str, low: float, high: float, budget: int) -> Trial:
    return partial(on_env, partial(rescaled, env_id, low, high), budget)


def claiming(env_id: str, bound: float, budget: int, clips: bool = False) -> Trial:
    return partial(on_env, partial(with_placeholders, env_id, bound, clips), budget)


def rewired(env_id: str, before: int, after: int) -> Trial:
    return partial(on_env, partial(Rewired, env_id, before), before + after)


SHORT_FITS = {"gamma": 0.4, "n_steps": 256, "n_epochs": 4}
BUSY_CATCH = seeing(partial(gym.make, "BusyCatch-v0"), 10_000)
PIXEL_PENDULUM = seeing(partial(gym.make, "PixelPendulum-v0"), 12_000, 10)
NICHES = {
    "bounds": Niche(
        "Wide bounds",
        ["zoom"],
        {
            "Pendulum, rescaled to ±100, 10,000 steps": widened("Pendulum-v1", -100, 100, 10_000),
            "Pendulum, rescaled to 0 to 1,000": widened("Pendulum-v1", 0, 1000, 10_000),
            "MountainCarContinuous, rescaled to ±100, 20,000 steps": widened("MountainCarContinuous-v0", -100, 100, 20_000),
            "MountainCarContinuous, rescaled to 0 to 1,000": widened("MountainCarContinuous-v0", 0, 1000, 20_000),
            "HalfCheetah, in its own units, 25,000 steps": widened("HalfCheetah-v5", -1, 1, 25_000),
            "HalfCheetah, rescaled to ±100": widened("HalfCheetah-v5", -100, 100, 25_000),
            "HalfCheetah, rescaled to 0 to 100,000": widened("HalfCheetah-v5", 0, 1e5, 25_000),
            "HalfCheetah, under placeholders of ±100": claiming("HalfCheetah-v5", 100, 25_000),
            "HalfCheetah, clipped inside placeholders of ±100": claiming("HalfCheetah-v5", 100, 25_000, clips=True),
            "Thermal, under placeholders of ±100, 25,000 steps": claiming("Thermal-v0", 100, 25_000),
            "Reacher, clipped inside placeholders of ±100, 15,000 steps": claiming("Reacher-v5", 100, 15_000, clips=True),
            "Pendulum, without bounds, 10,000 steps": claiming("Pendulum-v1", np.inf, 10_000),
            "InvertedDoublePendulum, under placeholders of ±1,000, 20,000 steps": claiming(
                "InvertedDoublePendulum-v5", 1000, 20_000
            ),
        },
    ),
    "change": Niche(
        "Actions that are mirrored in the middle of the run",
        ["forgetting", "stray_share", "score_decay=0"],
        {
            "CartPole, 30,000 + 20,000 steps": rewired("CartPole-v1", 30_000, 20_000),
            "LunarLander, 40,000 + 40,000 steps": rewired("LunarLander-v3", 40_000, 40_000),
            "Pendulum, 10,000 + 8,000 steps": rewired("Pendulum-v1", 10_000, 8000),
        },
    ),
    "short_fits": Niche(
        "Few gradient steps: SB3's identity envs as its tests run PPO, and other tasks at n_epochs=1",
        ["haste"],
        {
            "IdentityEnv": partial(on_env, partial(IdentityEnv, 4), 1200, **SHORT_FITS),
            "IdentityEnvBox": partial(on_env, partial(IdentityEnvBox, eps=0.5), 1000, **SHORT_FITS),
            **on_tasks("CartPole:10000 Pendulum:8000 Thermal:15000", n_epochs=1),
        },
    ),
    "solved": Niche(
        "Discrete actions, long after the task is solved",
        ["reach", "stray_share", "score_decay=0", "normalize_advantage=False"],
        on_tasks("CartPole:100000 LunarLander:100000"),
    ),
    "scarce": Niche(
        "Scarce rewards, once they are found",
        ["guidance"],
        on_tasks("MountainCarContinuous FrozenLake DeepSea cartpole-swingup_sparse"),
    ),
    "runaway": Niche(
        "Costs that run away",
        ["runaway"],
        {
            "A mass in the plane, 30,000 steps": regulated("Linear-v0", 30_000, system="mass"),
            "Three integrators, 30,000 steps": regulated("Linear-v0", 30_000, system="chain"),
            "A saddle for 40 steps, 30,000 steps": regulated("Linear-v0", 30_000, system="saddle", max_episode_steps=40),
            "A saddle for 100 steps, 30,000 steps": regulated("Linear-v0", 30_000, system="saddle", max_episode_steps=100),
            "A quadrotor, 40,000 steps": regulated("Quadrotor-v0", 40_000),
            "A ball on a beam, 30,000 steps": regulated("Linear-v0", 30_000, system="beam"),
            "A rendezvous in orbit, 30,000 steps": regulated("Linear-v0", 30_000, system="orbit"),
            "A mass with discrete forces, 30,000 steps": regulated("Linear-v0", 30_000, system="mass", discrete=True),
        },
    ),
    "costs": Niche(
        "Costs that take few values",
        ["guidance", "curiosity=0"],
        {
            "Queues, 20,000 steps": on_id("Queues-v0", 20_000),
            "Stock, 20,000 steps": on_id("Stock-v0", 20_000),
            "Repair, 20,000 steps": on_id("Repair-v0", 20_000),
            "Misses, 20,000 steps": on_id("Misses-v0", 20_000),
            "Reacher by its final distance, 30,000 steps": partial(
                on_env, partial(JudgedAtTheEnd, "Reacher-v5", "reward_dist"), 30_000
            ),
            "Pits, 40,000 steps": on_id("Pits-v0", 40_000),
            "Pits, blurred": on_id("Pits-v0", 40_000, blur=0.05),
        },
    ),
    "loops": Niche(
        "Illegal moves that change nothing, after 30,000 steps",
        ["impatience", "tanh"],
        {
            name: partial(on_id(f"{name}-v0", 30_000), n_episodes=100)
            for name in ("Mines", "Tiles", "Rooms", "Colouring", "Connect")
        }
        | {"Taxi, without its mask": partial(on_env, taxi, 40_000, n_episodes=100)},
    ),
    "forms": Niche(
        "The same task in the forms that users give it",
        [],
        in_each_form("Pendulum", "Pendulum-v1", 10_000)
        | in_each_form("Thermal", "Thermal-v0", 25_000)
        | in_each_form("HalfCheetah", "HalfCheetah-v5", 25_000),
    ),
    "clutter": Niche(
        "Inputs that have no bearing on the task",
        [],
        {
            f"{env_id}, {budget:,} steps, {name}": partial(on_env, partial(Cluttered, env_id, *clutter), budget)
            for env_id, budget in (("Pendulum-v1", 10_000), ("Thermal-v0", 15_000), ("LunarLander-v3", 40_000))
            for name, clutter in {
                "20 of noise": (20, 0),
                "10 that drift": (10, 0.95),
                "10 fixed in each episode": (10, 1),
            }.items()
        },
    ),
    "gaps": Niche(
        "One observation in 50 reads −9999",
        [],
        {
            f"{env_id}, {budget:,} steps": partial(on_env, partial(Gappy, env_id), budget)
            for env_id, budget in (("CartPole-v1", 15_000), ("Pendulum-v1", 10_000), ("Thermal-v0", 15_000))
        },
    ),
    "blind": Niche(
        "Control without velocities",
        [],
        {
            f"{name}, {budget:,} steps, {means}": partial(remembering, f"{name}-v0", budget, means != "LSTM")
            for name, budget in (("BlindCartPole", 15_000), ("BlindAcrobot", 40_000), ("BlindLander", 50_000))
            for means in ("LSTM", "three frames")
        },
    ),
    "pixels": Niche(
        "The stock CNN",
        ["layer_norm=False", "normalize_observations=False", "Both"],
        {
            "Catch on black, 2,500 steps": seeing(partial(gym.make, "PixelCatch-v0"), 2_500),
            "Catch before a pattern, 10,000 steps": BUSY_CATCH,
            "Pendulum before a pattern, 12,000 steps": PIXEL_PENDULUM,
            "Pendulum's state beside a screen, 10,000 steps": partial(
                on_env, partial(BesideAScreen, "Pendulum-v1"), 10_000, policy="MultiInputPolicy"
            ),
        },
    ),
    "arrays": Niche(
        "Boards, and observations of three axes in any unit",
        ["normalize_observations=False"],
        {
            "CartPole in a block, 10,000 steps": in_a_block("CartPole-v1", 10_000),
            "Pendulum in a block, 10,000 steps": in_a_block("Pendulum-v1", 10_000),
            "Acrobot in a block, 20,000 steps": in_a_block("Acrobot-v1", 20_000),
            "Thermal in a block, 25,000 steps": in_a_block("Thermal-v0", 25_000),
            "Catch before a pattern, as 12×12 floats": catch_as(lambda image: image[::3, ::3] / 255),
            "Catch before a pattern, at 1/16 of the contrast": catch_as(lambda image: image // 16 + 100),
            "Catch on a MultiDiscrete board": partial(on_id("BoardCatch-v0", 10_000), n_episodes=100),
        },
    ),
    "extractors": Niche(
        "Greedy returns with an extractor of the user's own",
        ["ortho_init=False"],
        {
            name: partial(with_plain_extractor, trial, kind)
            for name, trial, kind in (
                ("Catch before a pattern, 10,000 steps", BUSY_CATCH, "image"),
                ("Pendulum before a pattern, 12,000 steps", PIXEL_PENDULUM, "image"),
                ("MiniGrid's Empty-Random-6x6, 6,000 steps", in_minigrid("Empty-Random-6x6", 6000), "grid"),
                ("MiniGrid's LavaGapS5, 12,000 steps", in_minigrid("LavaGapS5", 12_000), "grid"),
                ("MountainCar, 30,000 steps", on_id("MountainCar-v0", 30_000), "vector"),
            )
        },
    ),
    "memory": Niche(
        "Memory, at replay_ratio=144",
        ["memory_decay"],
        on_tasks("BlindCartPole BlindPendulum:15000 RepeatPrevious", replay_ratio=144),
    ),
    "goals": Niche("Hindsight goals", ["goal_run"], {"Reach": data.reach, "PointMaze": data.maze}),
    "logs": Niche(
        "Logs and clones",
        ["evidence", "clone_pull", "head_start"],
        {"Thermal's logs": data.logs, "Thermal's actions": data.actions, "LunarLander": data.lander},
    ),
}


def table(niche: Niche, seeds: list[int]) -> str:
    """A row for each figure, and a column for the defaults and for each switch."""
    agents, rows = {"The defaults": {}} | {name: switched_off(name).options for name in niche.switches}, []
    for name, trial in niche.trials.items():
        columns = [[trial(seed, **options) for seed in seeds] for options in agents.values()]
        for figure in columns[0][0]:
            rows.append([f"{name}: {figure}", *(_summary([row[figure] for row in column]) for column in columns)])
    return markdown_table(["Mean (lowest, highest seed)", *agents], rows)


def _summary(values: list[float]) -> str:
    return f"{np.mean(values):.4g} ({min(values):.4g}, {max(values):.4g})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--niches", nargs="+", choices=NICHES, default=list(NICHES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    arguments = parser.parse_args()
    use_one_thread()
    for key in arguments.niches:
        title = f"{NICHES[key].title}. Each further column switches one mechanism off. The seeds are {arguments.seeds}"
        publish(f"niches/{key}", {title: table(NICHES[key], arguments.seeds)})
