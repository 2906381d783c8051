"""One update of AMPO or MDPO, in the paper's order. The two differ only in the loss that fits the scores."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import update_learning_rate

from sb3_ampo.ampo.averaging import Iterates, Weights, average_into, read_weights, write_weights
from sb3_ampo.ampo.configuration import NeuralConfiguration, uniform_share
from sb3_ampo.ampo.evaluation import Batch, QEstimate, estimate_q, evaluate, fit_critic
from sb3_ampo.ampo.exploration import bound_gaps, decay_scores, solve_decay
from sb3_ampo.common.overrides import overrides
from sb3_ampo.descent import score_target
from sb3_ampo.learning.backprop import can_backprop, weighted_error
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.randomness import make_generator, permutation
from sb3_ampo.learning.table import PolicyTable
from sb3_ampo.learning.transitions import Estimates, Transitions

# The decay is solved on this many states.
_DECAY_ROWS = 512
_FIRST_WILD_REWARD = 3.0  # in the unit of `Defaults.max_reward`


class ScoreLoss(NamedTuple):
    function: Callable[..., th.Tensor]  # of a minibatch's scores, and its rows of the columns
    columns: list[Any]
    least_squares: bool = False  # whether the columns are targets in the network's unit, and their weights


class NeuralMirrorDescent(NeuralConfiguration):
    _n_wild_rewards = 0
    _iterates: Iterates | None = None

    @abstractmethod
    def _score_loss(self, old: PolicyTable, targets: th.Tensor, weights: th.Tensor) -> ScoreLoss:
        """What the fit of the scores minimises. ``weights`` is v_t."""

    def _update(self, rollout: Transitions) -> None:
        """Estimate Q^t, then fit the scores to ∇h(π^t) + η_t Q^t. The projection happens when the policy acts."""
        stepper, kept = self._stepper(), self._kept_in_average(len(rollout))
        average = self._return_to_iterate(rollout) if kept else None
        batch = self._draw_batch(rollout, on_policy=average is None)
        self._fit_critic(rollout, batch, hold_policy=stepper.amount == 0)
        batch = self._regression_states(batch, len(rollout))
        old = batch.table  # π^t and ∇h(π^t)
        features = self.policy.over_all(self.policy.critic_features, batch.observations)
        q = self._q_estimate(batch, features)  # Q^t
        # The sampled error is mostly noise that the fit averages out, so it has no say in the step size.
        step = stepper.choose(old, q.values, q.spread, self._reach(old))  # η_t
        new_scores = old.scores
        if step.size > 0:
            new_scores = self._fit_scores(batch, features, self._score_targets(old, q, step.size), step.size)
        self._step_correction = stepper.review(self.logger, step, old, new_scores)
        self._iterates = None if average is None else average_into(self.policy.score_net, average, kept)
        self._n_updates += self.n_epochs

    def _return_to_iterate(self, rollout: Transitions) -> Weights:
        """Put π^t in the place of the average that acted, and give that average."""
        rollout.log_probs[:] = self._estimate(rollout).log_probs
        average = read_weights(self.policy.score_net)
        if self._iterates is not None and self._iterates.belong_to(average):
            write_weights(self.policy.score_net, self._iterates.latest)
        return average

    def _estimate(self, rollout: Transitions) -> Estimates:
        return self._evaluate(rollout, len(rollout), make_generator(0)).estimates(len(rollout))

    def _evaluate(self, transitions: Transitions, n_latest: int, rng: np.random.Generator) -> Batch:
        return evaluate(self.policy, transitions, n_latest, self._state_weights(transitions), self._backup(), rng)

    def _draw_batch(self, rollout: Transitions, on_policy: bool) -> Batch:
        """The rollout and some replay, with π^t and the returns on both."""
        n_latest, capacity, defaults = len(rollout), self._replay_capacity(), self._defaults
        if self.advantage_clip is not None:
            self._clip_wild_rewards(rollout.rewards)
        drawn = self.replay.draw(rollout, min(self._critic_epochs() * n_latest, n_latest + capacity), self.rng)
        batch = self._evaluate(drawn, n_latest if on_policy else 0, self.rng)
        self.logger.record("train/disagreement", disagreement := batch.disagreement(n_latest))
        if disagreement > defaults.max_disagreement:
            self.replay.reset()
            self.policy.critic.forget_advantages()
            batch = batch.rows(slice(n_latest))
        estimates = batch.estimates(n_latest)
        batch.returns[:n_latest] = self.rollout_buffer.settle(estimates)
        self.replay.add(replace(rollout, log_probs=estimates.log_probs), capacity, defaults.stretch_length)
        return batch

    def _clip_wild_rewards(self, rewards: th.Tensor) -> None:
        """A run's first may be a glitch, which would mislead from replay for long. So it is cut further than later ones."""
        size = math.sqrt(max(self.policy.value_moments[1].item(), 0))
        if size > 0 and (wild := rewards.abs() > self._defaults.max_reward * size).any():
            self._n_wild_rewards += int(wild.sum())
            multiple = self._defaults.max_reward if self._n_wild_rewards > 1 else _FIRST_WILD_REWARD
            rewards[wild] = rewards[wild].sign() * multiple * size

    def _regression_states(self, batch: Batch, n_latest: int) -> Batch:
        """The latest rollout, and as many replayed rows as the fit of the scores will see."""
        n_replayed = (self.n_epochs - 1) * n_latest
        if len(batch) <= n_latest + n_replayed:
            return batch
        replayed = n_latest + permutation(len(batch) - n_latest, self.rng, self.device, self.policy.run_length)[:n_replayed]
        return batch.rows(th.cat([th.arange(n_latest, device=self.device), replayed]))

    def _fitter(self, n_epochs: int, learning_rate: float, run_length: int = 1) -> Fitter:
        optimizer, n_latest = self.policy.optimizer, self.rollout_buffer.buffer_size * self.n_envs
        update_learning_rate(optimizer, learning_rate)
        return Fitter(optimizer, n_epochs * n_latest, min(self.batch_size, n_latest), self.max_grad_norm, self.rng, run_length)

    def _fit_critic(self, rollout: Transitions, batch: Batch, hold_policy: bool) -> None:
        """:param hold_policy: at a zero step, nothing that the scores depend on may move"""
        policy, learning_rate = self.policy, self.lr_schedule(self._current_progress_remaining)
        still = hold_policy or learning_rate == 0
        if not still:
            policy.update_statistics(rollout.observations)
        fitter = self._fitter(self._critic_epochs(), learning_rate, policy.run_length)
        loss = fit_critic(policy, batch, fitter, freeze_features=still and policy.scores_follow_critic)
        self.logger.record("train/learning_rate", learning_rate)
        self.logger.record("train/value_loss", loss)

    @th.no_grad()
    def _q_estimate(self, batch: Batch, features: th.Tensor) -> QEstimate:
        return estimate_q(
            batch,
            *self.policy.critic.action_values(features, batch.table.probabilities, self.rng),
            clip=self.advantage_clip,
            baseline=self.baseline,
            normalize=self.normalize_advantage,
            robustness=self._robustness(),
        )

    def _reach(self, old: PolicyTable) -> float:
        """States with one legal action shrink the advantages' spread, which would loosen the cap at all the others."""
        return self._defaults.reach * (math.sqrt(old.share_with_a_choice()) if self._defaults_format >= 2 else 1.0)

    def _score_targets(self, old: PolicyTable, q: QEstimate, step_size: float) -> th.Tensor:
        """(∇h(π^t) + ηQ^t) / (1 + ητ), with ∇h(π^t) decayed by a fixed share, or by one that holds the entropy."""
        dual = old.dual
        if self.baseline:
            # Less the projection's shift, ∇h(π) is the old scores on the support: the network has nothing to relearn.
            dual = old.layout.each(_level_with_scores, dual, old.scores, old.probabilities)

        def target(decay: float, rows: slice = slice(None), error: th.Tensor | float = 0.0) -> th.Tensor:
            decayed = decay_scores(old.rows(rows), dual[rows], self._trust * decay)
            return score_target(decayed, q.values[rows] + error, step_size, self.ent_coef)

        if self.score_decay is not None:
            return old.only_legal(target(self.score_decay, error=q.sampled_error))
        defaults, rows = self._defaults, slice(_DECAY_ROWS)
        limits = defaults.entropy_floor(self._steps_learned), defaults.entropy_ceiling(self._steps_learned), defaults.max_decay
        decay = solve_decay(self.policy.mirror_map, old.rows(rows), lambda decay: target(decay, rows), *limits)
        self.logger.record("train/score_decay", decay)
        # The noise goes in after the bound, which would otherwise cut off one side of it.
        noise = score_target(th.zeros(()), th.as_tensor(q.sampled_error), step_size, self.ent_coef)
        widest_gap = self.policy.score_unit * math.log(max(old.layout.width - 1, 1) / defaults.stray_share)
        return bound_gaps(old, target(decay), widest_gap) + noise

    def _fit_scores(self, batch: Batch, features: th.Tensor, targets: th.Tensor, step_size: float) -> th.Tensor:
        """Fit the score network to its targets, and return its new scores."""
        policy, old = self.policy, batch.table
        weights = self._action_weights(old, batch.choices) * old.state_weights[:, None, None]
        magnitude = math.sqrt((weights * targets.double() ** 2).sum().item() / policy.layout.n_components)
        policy.score_net.rescale(max(policy.score_unit, magnitude / 8), policy.score_net.offset)

        rate = self._defaults.score_learning_rate(self.lr_schedule(self._current_progress_remaining))
        shared, network = policy.scores_read_critic_features, policy.score_net
        inputs, score = (features, policy.scores_from) if shared else (batch.observations, policy.scores)
        loss, fitter = self._score_loss(old, targets, weights), self._fitter(self.n_epochs, rate)
        policy.set_training_mode(True)
        if loss.least_squares and shared and can_backprop(network) and not overrides(policy, "scores_from"):
            wanted, importance = (column.flatten(1) for column in loss.columns)
            mean_loss = fitter.regress(network, weighted_error, features, wanted - network.offset / network.scale, importance)
        else:
            mean_loss = fitter.fit(lambda rows, *columns: loss.function(score(rows), *columns), inputs, *loss.columns)
        policy.set_training_mode(False)
        scores = policy.over_all(score, inputs)
        self.logger.record("train/loss", mean_loss)
        self.logger.record("train/regression_error", (weights * (scores - targets).double() ** 2).sum().item() / step_size**2)
        return scores

    def _action_weights(self, old: PolicyTable, choices: th.Tensor) -> th.Tensor:
        """v_t(a | s)."""
        share = uniform_share(self.action_weighting)
        return old.taken(choices) if share is None else old.probabilities.lerp(old.uniform(), share)


def _level_with_scores(dual: th.Tensor, scores: th.Tensor, probabilities: th.Tensor) -> th.Tensor:
    return dual - (dual - scores).gather(-1, probabilities.argmax(-1, keepdim=True))
