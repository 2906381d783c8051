"""Checks of AMPO's and MDPO's own options, and what those that are left at None mean."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import flatdim

from sb3_ampo.common.buffers import MIN_STEPS_PER_ENV, bytes_per_step, check_memory
from sb3_ampo.learning.heads.table import DEFAULT_ACTION_WEIGHTING, uniform_share
from sb3_ampo.learning.replay import STRETCH
from sb3_ampo.learning.settings import ARGUMENTS, FOR_STATE_TABLES, Settings, calming, for_spare_compute, tuned_values
from sb3_ampo.mirror_maps import MirrorMap, make_mirror_map
from sb3_ampo.mirror_maps.base import BuiltinMirrorMap
from sb3_ampo.parsing import number
from sb3_ampo.spaces import components
from sb3_ampo.spaces.encoders import total_variance
from sb3_ampo.spaces.observations import keyed_spaces

MAX_REPLAY_RATIO = 65_536
_SMALL_BATCH = 64
_USUAL_GRADIENT_STEPS = 8
_TABLE_RATE = 4  # a table can meet all of its targets at once, so its fit has no noise to average out
_WIDE_HEAD = 128
_WITH_MEMORY = 1.5
_LEAST_RATIO = 2.0  # so that some replay is always drawn
_FEW_INPUTS, _LARGE_OBSERVATION = 8, 512
_BYTES = 256 * 2**20  # that the default replay, and the rows of one update, may each take


def is_continuous(model: Any) -> bool:
    return components.is_continuous(model.action_space)


def usual(name: str) -> Callable[[Any], Any]:
    return lambda model: ARGUMENTS[name][is_continuous(model)]


def _length(model: Any) -> float:
    """The rollout's length, as a multiple of the usual one."""
    return model.n_steps * model.n_envs / usual("rollout")(model)


def _size_share(model: Any) -> float:
    """1 for most observations, and less for those as large as an image, whose networks are wide and slow."""
    return min(
        math.sqrt(_LARGE_OBSERVATION / sum(math.prod(leaf.shape) for leaf in keyed_spaces(model.observation_space).values())),
        1.0,
    )


def _usual_ratio(model: Any) -> float:
    """A dueling critic of very few inputs has less to learn, unless its fit alone must also teach an LSTM."""
    if is_continuous(model):
        share = 1.0
    elif model.policy_class.recurrent:
        share = _WITH_MEMORY
    else:
        share = min(max(flatdim(model.observation_space) / _FEW_INPUTS, 0.5), 1.0)
    return max(share * _size_share(model) * usual("replay_ratio")(model), _LEAST_RATIO)


def default_learning_rate(model: Any) -> float:
    """Every input that varies carries the optimizer's noise into the hidden units, so the rate falls as they add up."""
    variance, calm = 0.0, 1.0
    if hasattr(model, "policy"):
        variance, calm = total_variance(model.policy.encoder), calming(model.settings_in_force, model.steps.n_learned)
    rate, slowest = usual("learning_rate")(model), min(ARGUMENTS["learning_rate"])
    return min(rate * _size_share(model), max(rate / max(variance / _FEW_INPUTS, 1.0), slowest)) / calm


def _effort(model: Any) -> float:
    """The factor by which a high ``replay_ratio`` raises each of: the updates, their gradient steps, and the steps' rows."""
    return max((type(model).replay_ratio.given(model) or 0) / _usual_ratio(model), 1.0) ** (1 / 3)


def default_n_steps(model: Any) -> int:
    """With memory, a gradient can reach back only as far as a rollout goes."""
    least = STRETCH if model.policy_class.recurrent else MIN_STEPS_PER_ENV
    return max(round(usual("rollout")(model) / _effort(model)) // model.n_envs, least)


def default_replay_ratio(model: Any) -> float:
    """A long rollout has more variety of its own."""
    return max(_usual_ratio(model) / math.sqrt(max(_length(model), 1.0)), _LEAST_RATIO)


def default_n_epochs(model: Any) -> int:
    """The scores fit half of the rows that a high ``replay_ratio`` adds, for a Box's longer steps or to follow an LSTM."""
    n_epochs, effort = usual("n_epochs")(model), _effort(model)
    if is_continuous(model) or model.policy_class.recurrent:
        n_epochs += _usual_ratio(model) * (effort**3 - 1) / 2
    else:
        n_epochs *= effort**2
    return math.ceil(n_epochs / math.sqrt(max(_length(model), 1.0)) - 1e-9)


def default_batch_size(model: Any) -> int:
    """A short rollout leaves few rows to fit, so its minibatches are much smaller."""
    length = _length(model) * _effort(model)
    batch_size = usual("batch_size")(model) * _effort(model) * min(length**2, math.sqrt(length))
    return max(round(batch_size), min(_SMALL_BATCH, model.n_steps * model.n_envs))


def default_gae_lambda(model: Any) -> float:
    """A trace that the importance ratio does not cut amplifies the critic's errors, and closer fits let those diverge."""
    return usual("gae_lambda")(model) ** (_effort(model) ** 1.5 if is_continuous(model) else 1)


def default_curiosity(model: Any) -> float:
    """Hindsight makes the rewards dense already, and the goals that it pastes in would all look new."""
    return 0.0 if model.n_sampled_goal else usual("curiosity")(model)


def default_replay_size(model: Any) -> int:
    return min(usual("replay_size")(model), _BYTES // _stored_bytes(model))


def settings_in_force(model: Any) -> dict[str, float]:
    given = for_spare_compute(_effort(model), is_continuous(model), model.policy_class.recurrent)
    given |= FOR_STATE_TABLES if model.policy.is_table else {}
    return tuned_values(is_continuous(model), given | (model.settings or {}), model.steps.n_learned)


def score_learning_rate(s: Settings, n_latest: int, policy: Any) -> float:
    """A fit with fewer gradient steps than the defaults give it takes longer ones, or it would stop short of its target."""
    n_gradient_steps = math.ceil(s.n_epochs * n_latest / s.batch_size)
    haste = max(min(_USUAL_GRADIENT_STEPS / n_gradient_steps, s.haste), 1)
    # SOAP's first moves are not rotated yet, so they add up over the last layer's inputs.
    crowding = max(policy.score_net.head.in_features / _WIDE_HEAD, 1) if policy.score_net.is_blank else 1
    return haste * (_TABLE_RATE if policy.is_table else 1 / crowding) * s.score_rate * s.learning_rate


def rows_to_replay(model: Any, n_latest: int) -> int:
    """As many as the critic or the scores will fit beyond the rollout, as far as they fit into memory."""
    most = _BYTES // bytes_per_step(model.observation_space, model.policy.layout)
    return min(round(max(model.replay_ratio, model.n_epochs) * n_latest), most) - n_latest


def _stored_bytes(model: Any) -> int:
    return bytes_per_step(model.observation_space, model.policy.layout, stored=True) + 4 * math.prod(model.policy.state_shape)


def _asks_for(model: Any, setting: str) -> bool:
    """Whether the user gave it a value above 0, at either end of its course."""
    return bool(np.ravel((model.settings or {}).get(setting, 0))[:2].any())


def check_together(model: Any) -> None:
    share = uniform_share(model.action_weighting)
    if share is None and model.doubly_robust:
        raise ValueError("doubly_robust=True needs a regression at every action, so action_weighting cannot be 'taken'")
    if _asks_for(model, "sampling") and (share is None or model.doubly_robust is not None):
        raise ValueError("settings['sampling'] needs doubly_robust=None, and an action_weighting other than 'taken'")
    if model.policy.layout.continuous and share not in (0, uniform_share(DEFAULT_ACTION_WEIGHTING)):
        raise ValueError(
            f"action_weighting={model.action_weighting!r} needs bins, and this model has a Gaussian head: give n_bins"
        )
    if model.settings_in_force["memory_decay"] and not model.policy.recurrent:
        raise ValueError("settings['memory_decay'] needs a policy with memory, such as MlpLstmPolicy")
    if model.policy.layout.continuous and _asks_for(model, "impatience"):
        raise ValueError(
            "settings['impatience'] needs actions that can repeat, and this model has a Gaussian head: give n_bins"
        )
    check_memory(f"replay_size={model.replay_size:,}", model.replay_size * _stored_bytes(model))


def check_weighting(name: str, weighting: str) -> str:
    uniform_share(weighting)
    return weighting


def check_map(name: str, spec: str | MirrorMap) -> str | MirrorMap:
    """A built-in map is kept as its string, which outlives any change to our classes."""
    make_mirror_map(spec)
    return spec.spec if isinstance(spec, BuiltinMirrorMap) and type(spec).__module__.startswith("sb3_ampo.") else spec


def check_gradient_norm(name: str, limit: Any) -> float:
    return limit if limit == math.inf else number(name, limit, above=True)
