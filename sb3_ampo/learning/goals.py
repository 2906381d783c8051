"""Hindsight goals: replayed steps, retold as attempts at goals that their episodes went on to reach.

A relabelled step keeps the probability with which its action was really taken, under the old goal. So Retrace's ratio is
still π/μ, and a trace is cut where the policy for the new goal would act otherwise.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.learning.replay import Ring
from sb3_ampo.learning.transitions import Transitions

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
Infos = Sequence[dict[str, Any]]


def check_goals(env: VecEnv | None, recurrent: bool, replay_size: int) -> None:
    if recurrent:
        raise ValueError("n_sampled_goal cannot serve an LSTM policy, whose stored states remember the old goal")
    if not replay_size:
        raise ValueError("n_sampled_goal relabels replayed steps, so replay_size cannot be 0")
    if env is not None:
        _check_env(env)


def _check_env(env: VecEnv) -> None:
    space: Any = env.observation_space
    entries = space.spaces if isinstance(space, spaces.Dict) else {}
    if missing := [key for key in (ACHIEVED, DESIRED) if key not in entries]:
        raise ValueError(f"n_sampled_goal needs Dict observations with an array {' and an array '.join(missing)}; got {space}")
    if space[ACHIEVED].shape != space[DESIRED].shape:
        raise ValueError(f"n_sampled_goal needs {ACHIEVED} and {DESIRED} of one shape; got {space}")
    inner: Any = env.unwrapped.observation_space
    if isinstance(inner, spaces.Dict) and DESIRED in inner.spaces and inner[DESIRED].shape != space[DESIRED].shape:
        raise ValueError(f"n_sampled_goal needs the env's own {DESIRED}, but a wrapper such as VecFrameStack reshapes it")
    if not env.has_attr("compute_reward"):
        raise ValueError(f"n_sampled_goal needs an env with a method compute_reward({ACHIEVED}, {DESIRED}, info)")


class Hindsight:
    """Works on steps as the env gave them, before any ``VecNormalize``. The first of the envs answers for all."""

    def __init__(self, env: VecEnv) -> None:
        self.env = env

    def annotate(self, steps: Transitions, following: Any, episodes: th.Tensor, infos: Infos) -> Transitions:
        """With the ``notes`` that relabelling needs, among them the parts of each outcome that the goal did not cause.

        :param following: each row's next observation, also where the episode terminated
        :param episodes: a number for each row's episode
        """
        reached, before, after = following[ACHIEVED], steps.observations[DESIRED], following[DESIRED]
        rest = steps.rewards - self._rewards(reached, before, infos)
        by_goal = self._ends(reached, before, infos, steps.terminated)
        # Where an env moves its goal, some pay the step for the old goal and some for the new.
        if (moved := (before != after).reshape(len(steps), -1).any(1)).any():
            other = steps.rewards - self._rewards(reached, after, infos)
            rest = th.where(other.abs() < rest.abs(), other, rest)
            by_goal |= self._ends(reached, after, infos, steps.terminated & moved)
        notes = {"following": following, "episode": episodes, "other_reward": rest, "other_end": steps.terminated & ~by_goal}
        return replace(steps, notes=notes)

    def relabel(self, steps: Transitions, ring: Ring, longest_run: int, rng: np.random.Generator) -> Transitions:
        """Annotated steps from ``ring``, each under a goal that it or a later step of its episode reached."""
        notes, infos = steps.notes or {}, ring.infos_of(steps)
        goals, shares_goal, is_own = _future_goals(steps, ring, longest_run, rng)
        goals, reached = goals.to(steps.observations[DESIRED].dtype), notes["following"][ACHIEVED]
        # `compute_terminated` takes one step at a time. Most envs never end at a goal, and these rows show whether one does.
        telling = is_own | (steps.terminated & ~notes["other_end"])
        ends = self._ends(reached, goals, infos, telling)
        if ends.any() or (steps.terminated & ~notes["other_end"]).any():
            ends |= self._ends(reached, goals, infos, ~telling)
        terminated = ends | notes["other_end"]
        return replace(
            steps,
            observations=steps.observations | {DESIRED: goals},
            rewards=self._rewards(reached, goals, infos) + notes["other_reward"],
            terminated=terminated,
            continues=shares_goal & ~terminated,
        ).followed_by(notes["following"] | {DESIRED: goals})

    def _rewards(self, reached: th.Tensor, goals: th.Tensor, infos: Infos) -> th.Tensor:
        """In one call, as SB3's HER asks, or else step by step, which is all that Gymnasium-Robotics promises."""
        batch = (reached.cpu().numpy().copy(), goals.cpu().numpy().copy(), np.array(infos, object))
        try:
            rewards = self._ask("compute_reward", *batch)
        except ValueError:
            rewards = np.zeros(0)
        if rewards.size != len(infos):
            rewards = self._ask_each("compute_reward", *batch)
        if not np.isfinite(rewards).all():
            raise ValueError("The env's compute_reward gave NaN or infinity")
        return th.as_tensor(rewards.ravel(), dtype=th.float32, device=goals.device)

    def _ends(self, reached: th.Tensor, goals: th.Tensor, infos: Infos, asked: th.Tensor) -> th.Tensor:
        """Which of the ``asked`` rows the env would terminate, if it can say."""
        ends = th.zeros_like(asked)
        if asked.any() and self.env.has_attr("compute_terminated"):
            columns = (reached[asked].cpu().numpy(), goals[asked].cpu().numpy(), np.array(infos, object)[asked.cpu().numpy()])
            ends[asked] = ends.new_tensor(self._ask_each("compute_terminated", *columns) != 0)
        return ends

    def _ask_each(self, method: str, *columns: np.ndarray) -> np.ndarray:
        answers = np.concatenate([self._ask(method, *row).ravel() for row in zip(*columns, strict=True)])
        if len(answers) != len(columns[0]):
            raise ValueError(f"n_sampled_goal needs one number for each step from the env's {method}")
        return answers

    def _ask(self, method: str, *arguments: Any) -> np.ndarray:
        try:
            return np.asarray(self.env.env_method(method, *arguments, indices=[0])[0], float)
        except Exception as error:
            raise ValueError(
                f"The env's {method}({ACHIEVED}, {DESIRED}, info) failed with {error!r}. Its info holds a step's numbers, "
                "text and small arrays, and is empty for logs. In a subprocess, compute_reward must take batches"
            ) from error


def _future_goals(
    steps: Transitions, ring: Ring, longest_run: int, rng: np.random.Generator
) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
    """Each row's goal, whether the next row has the same one, and whether it is what the row itself reached.

    A row keeps the goal of the row before it until that is reached, which lets a trace run on. Its goal is still uniform
    over what lies ahead of it, as under HER's "future".
    """
    kept, places, notes = ring.columns["notes"], ring.step_places(), steps.notes or {}
    keys, order = (kept["episode"][places] * ring.n_added + kept["serial"][places]).sort()  # by episode, and then in time
    episodes = notes["episode"] * ring.n_added
    own, end = th.searchsorted(keys, episodes + notes["serial"]), th.searchsorted(keys, episodes + ring.n_added)
    chosen = own + own.new_tensor(rng.integers((end - own).cpu().numpy()))
    shares_goal = th.zeros_like(steps.continues)
    for offset in range(min(longest_run, len(steps)) - 1):
        rows = th.arange(offset, len(steps) - 1, longest_run, device=own.device)
        rows = rows[steps.continues[rows] & (chosen[rows] > own[rows])]
        chosen[rows + 1], shares_goal[rows] = chosen[rows], True
    return kept["following"][ACHIEVED][places[order[chosen]]], shares_goal, chosen == own
