"""Learning from logs before any env step: clone them, fit the critic to the clone, and take mirror steps from there."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger

from sb3_ampo.ampo import options
from sb3_ampo.ampo.evaluation import Batch, acted_log_probs
from sb3_ampo.common.buffers import bytes_per_step, check_memory
from sb3_ampo.learning.goals import Hindsight
from sb3_ampo.learning.guard import rollback_on_failure
from sb3_ampo.learning.logs import Logs
from sb3_ampo.learning.replay import STRETCH, Replay
from sb3_ampo.learning.settings import Settings
from sb3_ampo.learning.stepping import Request
from sb3_ampo.learning.transitions import Transitions

if TYPE_CHECKING:
    from sb3_ampo.ampo.ampo import Anchor
    from sb3_ampo.ampo.ampo import NeuralMirrorDescent as Model

_HELD_OUT, _MAX_HELD_OUT = 0.1, 2048  # a share, and rows
_UPDATES = 1 / 40  # for each gradient step of cloning: those that evaluate the clone
_STEPS = 1 / 60  # likewise, the mirror steps. An update of the critic alone comes before each, so that it keeps up
_LOG_CREDIT = 3  # times that held-out evidence counts for steps on logs, which the clone holds back
_LEAST_TRACE = 1 / 3
_LAST_RATE = 0.3  # the critic's learning rate falls to this share, since its noise is all that limits it here


def take_logs(model: "Model", logs: Logs, replay: Replay, n_steps: int) -> None:
    """Add the logs to the model's new ``replay``, and learn from them unless ``n_steps`` is 0. A failure changes nothing."""
    (steps, following), normalization = _read(model, logs), model._normalization()
    if not n_steps:
        model.replay = _with_logs(model, replay, steps)
        return
    with normalization.fitted_to(steps), rollback_on_failure(model), _unlogged(model):
        seen = normalization.steps(steps)
        model._clone(seen.observations, seen.choices, seen.legal, n_steps)
        steps.log_probs[:] = acted_log_probs(model.policy, seen)  # the clone is the estimate of the policy that acted
        held_out = _held_out(len(steps), model.device)
        model.replay = _with_logs(model, replay, steps.select(~held_out, following))
        for rate in np.linspace(1, _LAST_RATE, math.ceil(_UPDATES * n_steps)).tolist():
            _update(model, rate)
        model.replay = _with_logs(model, replay, steps)
        if held_out.any():
            _improve(model, normalization.steps(steps.select(held_out, following)), math.ceil(_STEPS * n_steps))
        model._trained_normalized = model._normalizes_observations()


def _read(model: "Model", logs: Logs) -> tuple[Transitions, Any]:
    model._check_options()
    if model._trained_normalized and not model._normalizes_observations():
        raise ValueError("This model was trained under VecNormalize, so logs need that env: pass it to load(), or set_env()")
    steps, following = logs.transitions(model.policy)
    step_bytes = bytes_per_step(model.observation_space, model.policy.layout, stored=True)
    check_memory(f"A log of {len(steps):,} steps", len(steps) * step_bytes)
    if model.n_sampled_goal:
        if model.env is None:
            raise ValueError("n_sampled_goal needs an env, to compute the logs' rewards: pass env= to load()")
        steps = Hindsight(model.env).annotate(steps, following, (steps.episode_steps == 0).cumsum(0), [{}] * len(steps))
    return steps, following


def _with_logs(model: "Model", replay: Replay, steps: Transitions) -> Replay:
    """A copy, so that a failure leaves ``replay`` as it is."""
    replay = copy(replay)
    replay.add_logs(steps, model.policy.layout.real)
    return replay


def _held_out(n_rows: int, device: th.device) -> th.Tensor:
    """Stretches from all over the logs."""
    n_held = min(int(_HELD_OUT * n_rows), _MAX_HELD_OUT)
    n_stretches = max(math.ceil(n_held / STRETCH), 1)
    return th.arange(n_rows, device=device) % math.ceil(n_rows / n_stretches) < n_held // n_stretches


def _improve(model: "Model", held_out: Transitions, n_steps: int) -> None:
    """Take mirror steps of the size that the critic earns on rows that it has not been fitted to."""
    steps, s, clone = model.steps, _with_short_traces(model._resolve()[0]), deepcopy(model.policy)
    weigh_critic(model, model._evaluate(held_out, s), len(held_out), s.evidence)
    earned, correction = steps.confidence.item(), steps.correction.item()
    # A Gaussian keeps the clone's deviation. A narrower one would be judged by Q at one point, which may lie off the data.
    pull = held_out.rewards.new_tensor([s.clone_pull, 1.0] if clone.layout.continuous else s.clone_pull)

    def anchor(targets: th.Tensor, batch: Batch) -> th.Tensor:
        return targets.lerp(clone.over_all(clone.scores, batch.observations), pull)

    steps.confidence.fill_(min(_LOG_CREDIT * earned, 1))
    for _ in range(n_steps if earned else 0):
        _update(model, _LAST_RATE)
        _update(model, _LAST_RATE, anchor)
        steps.correction.fill_(correction)  # it would grow to make up for the pull
    steps.confidence.fill_(earned)
    steps.give_head_start(model.settings_in_force, earned)  # unlike demonstrations, logs need not show any skill


def _update(model: "Model", rate: float, anchor: "Anchor | None" = None) -> None:
    """Of the critic alone, or with an ``anchor`` of the policy too. With nothing to explore, nothing widens the policy."""
    (s, request), n_latest = model._resolve(), options.usual("rollout")(model)
    s = replace(_with_short_traces(s), curiosity=0.0, max_decay=0.0, score_decay=0.0, stray_share=0.0)
    s = replace(s, learning_rate=rate * s.learning_rate, score_rate=s.score_rate / rate)
    drawn = model._experience(s).draw_logs(n_latest + options.rows_to_replay(model, n_latest))
    model._start_critics(drawn, s)
    batch = model._evaluate(drawn, s)
    if anchor is None:
        model._improve(batch, min(n_latest, len(batch)), s, Request(0.0, False))
    else:
        model._improve(batch, min(n_latest, len(batch)), s, request, anchor)


def _with_short_traces(s: Settings) -> Settings:
    """Where the importance ratio is weakened, a long trace would give the value of the policy that was logged."""
    return replace(s, gae_lambda=s.gae_lambda * max(s.ratio_power, _LEAST_TRACE))


@th.no_grad()
def weigh_critic(model: "Model", batch: Batch, n_unseen: int, needed: float) -> None:
    """After cloning, let the critic earn trust on the first rows, which it has not been fitted to."""
    if model.steps.trust < 1:
        policy, rows = model.policy, slice(n_unseen)
        old = batch.old.rows(rows)
        q_values = policy.critic.action_values(policy.critic_inputs(batch.features[rows]), old, model.rng)[1]
        predicted = (old.contrast(batch.choices[rows]) * old.advantages(q_values)).sum((1, 2))
        model.steps.weigh(predicted, (batch.returns - batch.values)[rows], needed)


@contextmanager
def _unlogged(model: "Model") -> Iterator[None]:
    """A model has no logger before its first ``learn``, and these updates belong to no step of a run."""
    before = vars(model).pop("_logger", None)
    model._logger = Logger(None, [])
    try:
        yield
    finally:
        del model._logger
        if before is not None:
            model._logger = before
