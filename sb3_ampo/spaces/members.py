"""The attributes and methods of a batched env's members, reached as a VecEnv reaches them."""

from collections.abc import Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

# By the contract of goal envs these change nothing, and answer for their arguments rather than for the members.
_GOAL_METHODS = ("compute_reward", "compute_terminated", "compute_truncated")


def ask_workers(env: AsyncVectorEnv, indices: Sequence[int], command: str, data: Any) -> list[Any]:
    """Send a command to some of the workers. Gymnasium's own methods address all of them."""
    replies = {}
    for index in set(indices):
        env.parent_pipes[index].send((command, data))
    for index in set(indices):
        replies[index] = env.parent_pipes[index].recv()
    env._raise_if_errors([index not in replies or replies[index][1] for index in range(env.num_envs)])
    return [replies[index][0] for index in indices]


class Members:
    """A name belongs to the outermost vector wrapper that adds it, or else to each member's own env.

    A natively batched env has no env for each member, so there the name belongs to the batch.
    """

    def __init__(self, env: Any, count: int) -> None:
        self.count, self.wrappers = count, []
        while isinstance(env, VectorWrapper):
            self.wrappers.append(env)
            env = env.env
        self.core: Any = env
        self.separate = isinstance(env, SyncVectorEnv | AsyncVectorEnv)

    def has(self, name: str) -> bool:
        owner = self._shared_owner(name)
        return all(self.core.call("has_wrapper_attr", name)) if owner is None else hasattr(owner, name)

    def get(self, name: str, indices: Sequence[int]) -> list[Any]:
        if not self.has(name):  # the error would end a worker
            raise AttributeError(f"The batched env has no attribute {name!r}")
        owner = self._shared_owner(name)
        return self.call("get_wrapper_attr", indices, (name,), {}) if owner is None else [getattr(owner, name)] * len(indices)

    def set(self, name: str, value: Any, indices: Sequence[int]) -> None:
        if (owner := self._shared_owner(name)) is None:
            self.call("set_wrapper_attr", indices, (name, value), {})
        else:
            self._refuse_part(name, indices)
            setattr(owner, name, value)

    def call(self, name: str, indices: Sequence[int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        owner = self._shared_owner(name)
        if owner is None and isinstance(self.core, AsyncVectorEnv):
            return ask_workers(self.core, indices, "_call", (name, args, kwargs))
        if owner is None:
            return [self.core.envs[index].get_wrapper_attr(name)(*args, **kwargs) for index in indices]
        if name not in (*_GOAL_METHODS, "action_masks"):
            self._refuse_part(name, indices)
        answer = getattr(owner, name)(*args, **kwargs)
        by_member = name not in _GOAL_METHODS and has_rows(answer, self.count)
        return [answer[index] if by_member else answer for index in indices]

    def _shared_owner(self, name: str) -> Any:
        added = [wrapper for wrapper in self.wrappers if hasattr(wrapper, name) and not hasattr(VectorWrapper, name)]
        return added[0] if added else None if self.separate else self.core

    def _refuse_part(self, name: str, indices: Sequence[int]) -> None:
        if len(set(indices)) < self.count:
            raise ValueError(f"{name!r} belongs to the batched env as a whole, not to single members: leave indices out")


def has_rows(value: Any, count: int) -> bool:
    """Whether it holds one entry for each of ``count`` members."""
    return len(value) == count if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))[:1] == (count,)
