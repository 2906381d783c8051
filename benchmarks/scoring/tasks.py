"""The scoreboard's two sets of tasks."""

from dataclasses import dataclass, field, replace
from typing import Any

from sb3_ampo.experiments.options import count
from sb3_ampo.parsing import choice


@dataclass(frozen=True)
class Task:
    """:param reference: the return that scores 1
    :param episodes: how many episodes the greedy return is a mean of
    :param memory: whether the task is partly observed, so that agents get an LSTM
    """

    name: str
    env: str
    steps: int
    reference: float
    episodes: int = 10
    memory: bool = False
    env_kwargs: dict[str, Any] = field(default_factory=dict)


def _own(name: str, steps: int, reference: float, **details: Any) -> Task:
    return Task(name, f"benchmarks.envs:{name}-v0", steps, reference, **details)


def _dmc(name: str, steps: int = 50_000) -> Task:
    return Task(name, "benchmarks.envs:Dmc-v0", steps, 1000, env_kwargs={"name": name})


# A reference is the most that a task can pay, its hand rule's return, or a round figure for a well-trained agent.
TUNING = [
    _dmc("cartpole-swingup"),
    _dmc("cartpole-swingup_sparse"),
    _dmc("pendulum-swingup"),
    _dmc("cheetah-run"),
    _dmc("walker-run"),
    _dmc("finger-spin"),
    _dmc("reacher-hard"),
    _dmc("hopper-stand"),
    Task("Hopper", "Hopper-v5", 50_000, 3500, episodes=5),
    Task("HalfCheetah", "HalfCheetah-v5", 50_000, 8000, episodes=3),
    Task("LunarLander", "LunarLander-v3", 40_000, 280),
    Task("CartPole", "CartPole-v1", 20_000, 500),
    Task("Pendulum", "Pendulum-v1", 15_000, -140, episodes=20),
    Task("MountainCarContinuous", "MountainCarContinuous-v0", 30_000, 95, episodes=5),
    Task("FrozenLake", "FrozenLake-v1", 20_000, 0.74, episodes=100),
    Task("Breakout", "MinAtar/Breakout-v1", 30_000, 15, episodes=30),
    _own("MaskedTaxi", 30_000, 7.9, episodes=30),
    _own("DeepSea", 60_000, 0.99, episodes=1),
    _own("Thermal", 25_000, -0.61, episodes=20),
    _own("Portfolio", 50_000, 23.6, episodes=40),
    _own("Joints", 25_000, 0, episodes=30),
    _own("BlindCartPole", 25_000, 500, memory=True),
    _own("BlindPendulum", 25_000, -140, episodes=20, memory=True),
    Task("RepeatPrevious", "popgym-RepeatPreviousEasy-v0", 25_000, 1, episodes=20, memory=True),
]
# Run these only to report. A setting that is chosen by its score here makes them tuning tasks.
HELD_OUT = [
    _dmc("walker-walk", 40_000),
    _dmc("ball_in_cup-catch", 30_000),
    _dmc("fish-upright", 30_000),
    Task("Walker2d", "Walker2d-v5", 40_000, 4000, episodes=5),
    Task("InvertedDoublePendulum", "InvertedDoublePendulum-v5", 20_000, 9360, episodes=5),
    Task("LunarLanderContinuous", "LunarLanderContinuous-v3", 30_000, 280),
    Task("BipedalWalker", "BipedalWalker-v3", 40_000, 300, episodes=5),
    Task("Acrobot", "Acrobot-v1", 20_000, -75),
    Task("CliffWalking", "CliffWalking-v1", 20_000, -13, episodes=1, env_kwargs={"max_episode_steps": 200}),
    Task("Asterix", "MinAtar/Asterix-v1", 30_000, 10, episodes=30),
    _own("Knapsack", 20_000, 3.1, episodes=300),
    _own("Inventory", 20_000, 3170, episodes=20),
    Task("RepeatFirst", "popgym-RepeatFirstEasy-v0", 20_000, 1, episodes=40, memory=True),
    replace(
        _dmc("blind-cartpole-swingup", 30_000), memory=True, env_kwargs={"name": "cartpole-swingup", "hidden": ("velocity",)}
    ),
]
SETS = {"tuning": TUNING, "held-out": HELD_OUT}
TASKS = {task.name: task for task in TUNING + HELD_OUT}


def find_task(text: str) -> Task:
    """``Hopper``, or ``Hopper:100000`` for another number of steps."""
    name, colon, steps = text.partition(":")
    task = TASKS[choice("The task", name, TASKS)]
    return replace(task, steps=count(f"The steps of {task.name}", steps)) if colon else task
