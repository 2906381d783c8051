"""Keeping the idle steps of a batch that resets late out of a rollout's rows, and the counts of SB3's wrappers."""

import inspect
import traceback
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize


def real_steps(idle: np.ndarray, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The env and the step that each row of a rollout came from. :param idle: (envs, steps)"""
    steps = idle.argsort(1, kind="stable")[:, : n_rows // len(idle)]
    return np.arange(len(idle)).repeat(steps.shape[1]), steps.ravel()


class IdleStepEraser:
    """Corrects the ``VecMonitor`` and ``VecNormalize`` around ``env``, which count every step of every member.

    Make it during ``env.reset``. A VecEnv holds no reference to its wrappers, and an evaluation env never passes through
    an agent's hands, so they are found among the callers.
    """

    def __init__(self, env: VecEnv) -> None:
        stack = traceback.walk_stack(inspect.currentframe())  # from None it skips more frames in some versions of Python
        callers = [frame.f_locals.get("self") for frame, _ in stack]
        around = {caller for caller in callers if isinstance(caller, VecMonitor | VecNormalize) and caller.unwrapped is env}
        self.monitors = [wrapper for wrapper in around if isinstance(wrapper, VecMonitor)]
        self.normalizers = [wrapper for wrapper in around if isinstance(wrapper, VecNormalize)]
        self._before_ending: list[tuple[Any, str | None, RunningMeanStd, RunningMeanStd]] = []

    def erase(self, idle: np.ndarray, ending: np.ndarray) -> None:
        """Call it at each step, before the wrappers see that step. :param ending: the members that are idle at the next"""
        for monitor in self.monitors:
            monitor.episode_lengths -= idle
        # The last step showed the idle members' final observations, which a VecEnv's statistics leave out.
        for normalizer, key, moments, before in self._before_ending:
            vars(moments).update(vars(before))
            moments.update((normalizer.old_obs if key is None else normalizer.old_obs[key])[~idle])
        self._before_ending = []
        for normalizer in (normalizer for normalizer in self.normalizers if normalizer.training):
            if idle.any():  # a negative count takes out in advance what this step will add
                returns = normalizer.returns[idle] * normalizer.gamma
                normalizer.ret_rms.update_from_moments(returns.mean(), returns.var(), -len(returns))
            if ending.any() and normalizer.norm_obs:
                by_key: Any = normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {None: normalizer.obs_rms}
                self._before_ending += [(normalizer, key, moments, moments.copy()) for key, moments in by_key.items()]
