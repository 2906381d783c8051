"""A finite MDP, and its exact values and visitation distributions."""

import math
from functools import cached_property

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_ampo.exact.checks import as_array, as_distribution, check_size
from sb3_ampo.exact.envs import TabularEnv, read_toy_text
from sb3_ampo.parsing import integer, number


class TabularMDP:
    """:param transitions: P(s′ | s, a), shape (S, A, S)
    :param rewards: expected rewards, shape (S, A)
    :param gamma: the discount, below 1
    :param start: μ, shape (S,)
    """

    def __init__(self, transitions: ArrayLike, rewards: ArrayLike, gamma: float, start: ArrayLike) -> None:
        shape = np.shape(transitions)
        if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
            raise ValueError(f"transitions must have shape (S, A, S); got {shape}")
        check_size("transitions", shape)
        self.n_states, self.n_actions = shape[:2]
        self.transitions = as_distribution("transitions", transitions, shape)
        self.rewards = as_array("rewards", rewards, shape[:2])
        self.start = as_distribution("start", start, shape[:1])
        self.gamma = number("gamma", gamma, high=1)
        if self.gamma == 1:
            raise ValueError("gamma must be below 1")

    @classmethod
    def from_env(cls, env: gym.Env, gamma: float, start: ArrayLike | None = None) -> "TabularMDP":
        """The model of a toy-text env, without its time limit. Terminal states absorb, with no reward."""
        transitions, rewards, own_start = read_toy_text(env)
        return cls(transitions, rewards, gamma, own_start if start is None else start)

    def to_env(self, max_episode_steps: int | None = None) -> gym.Env:
        """A Gymnasium env that samples this MDP. By default it truncates episodes after 5 / (1 − γ) steps."""
        limit = (
            math.ceil(5 / (1 - self.gamma)) if max_episode_steps is None else integer("max_episode_steps", max_episode_steps)
        )
        return gym.wrappers.TimeLimit(TabularEnv(self.transitions, self.rewards, self.start), limit)

    def with_start(self, start: ArrayLike) -> "TabularMDP":
        return TabularMDP(self.transitions, self.rewards, self.gamma, start)

    def values(self, policy: ArrayLike) -> np.ndarray:
        """V^π, shape (S,), for a policy of shape (S, A)."""
        policy = as_distribution("policy", policy, self.rewards.shape)
        return np.linalg.solve(self._bellman_matrix(policy), (policy * self.rewards).sum(1))

    def q_values(self, policy: ArrayLike) -> np.ndarray:
        return self.rewards + self.gamma * self.transitions @ self.values(policy)

    def gap(self, policy: ArrayLike) -> float:
        """V*(μ) − V^π(μ)."""
        return self.optimal_value - float(self.start @ self.values(policy))

    def visitation(self, policy: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
        """d^π, the discounted state distribution from ``start`` (μ by default)."""
        visits = np.linalg.solve(self._bellman_matrix(policy).T, self.start if start is None else start)
        return (1 - self.gamma) * visits.clip(min=0)

    def state_action_visitation(self, policy: np.ndarray, rho: np.ndarray) -> np.ndarray:
        """d_ρ^π, shape (S, A): the first state and action come from ρ, and the rest from the policy."""
        second_states = np.einsum("sa,sat->t", rho, self.transitions)
        return (1 - self.gamma) * rho + self.gamma * self.visitation(policy, second_states)[:, None] * policy

    @cached_property
    def optimal_policy(self) -> np.ndarray:
        """A deterministic optimal policy, by policy iteration."""
        actions, one_hot = self.rewards.argmax(1), np.eye(self.n_actions)
        while True:
            q_values = self.q_values(one_hot[actions])
            # Ties that differ by rounding must not make the iteration cycle.
            improves = q_values.max(1) - q_values[np.arange(self.n_states), actions] > 1e-13 * np.abs(q_values).max()
            if not improves.any():
                return one_hot[actions]
            actions = np.where(improves, q_values.argmax(1), actions)

    @cached_property
    def optimal_value(self) -> float:
        """V*(μ)."""
        return float(self.start @ self.values(self.optimal_policy))

    def _bellman_matrix(self, policy: np.ndarray) -> np.ndarray:
        return np.eye(self.n_states) - self.gamma * np.einsum("sa,sat->st", policy, self.transitions)
