"""The AMPO agent, and all that MDPO shares with it."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_ampo.ampo import offline, options
from sb3_ampo.ampo.averaging import Averaging
from sb3_ampo.ampo.critic_fit import decay_weights, fit_critic
from sb3_ampo.ampo.curiosity import Curiosity
from sb3_ampo.ampo.deadline import allow_for_deadline
from sb3_ampo.ampo.evaluation import Batch, acted_log_probs, estimate_q, evaluate, replay_contradiction
from sb3_ampo.ampo.loops import Loops, loop_losses
from sb3_ampo.ampo.noise import allow_for_noise
from sb3_ampo.ampo.policies import AMPOPolicy, CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_ampo.ampo.ranging import Ranging
from sb3_ampo.ampo.recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from sb3_ampo.ampo.twin import Twin
from sb3_ampo.common.agent import MirrorDescentAlgorithm, forget_lr_schedule
from sb3_ampo.common.buffers import MirrorRolloutBuffer
from sb3_ampo.common.options import Option, check_schedule, share
from sb3_ampo.learning.backprop import weighted_error
from sb3_ampo.learning.experience import Experience
from sb3_ampo.learning.fitting import Fitter
from sb3_ampo.learning.goals import Hindsight, check_goals
from sb3_ampo.learning.heads import Head, QEstimate
from sb3_ampo.learning.heads.table import DEFAULT_ACTION_WEIGHTING
from sb3_ampo.learning.logs import Logs
from sb3_ampo.learning.normalization import Normalization
from sb3_ampo.learning.randomness import make_generator
from sb3_ampo.learning.recording import Recorder
from sb3_ampo.learning.replay import Replay
from sb3_ampo.learning.runaway import damping
from sb3_ampo.learning.scarcity import scarcity
from sb3_ampo.learning.settings import LITERAL_SETTINGS, USUAL_ROLLOUT, Settings, check_settings, youth
from sb3_ampo.learning.stepping import Request
from sb3_ampo.learning.transitions import Estimates, Transitions
from sb3_ampo.mirror_maps import MirrorMap
from sb3_ampo.parsing import flag, integer, number
from sb3_ampo.schedules import ScheduleLike
from sb3_ampo.spaces.components import Bins
from sb3_ampo.spaces.observations import spaced, take

Anchor = Callable[[th.Tensor, Batch], th.Tensor]  # from the targets of a mirror step to those that are fitted
_CALM = 0.5  # the damping above which a state counts in the inputs' statistics
_HELD_WITH_THE_STEP = ("curiosity", "max_decay", "score_decay", "sampled_decay", "stray_share")


def _unanchored(targets: th.Tensor, batch: Batch) -> th.Tensor:
    return targets


def _moves(request: Request, s: Settings) -> bool:
    return request.amount > 0 and s.learning_rate > 0


class NeuralMirrorDescent(MirrorDescentAlgorithm):
    """AMPO and MDPO differ only in how they fit the scores. See ``AMPO`` for the arguments."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
    }
    policy: AMPOPolicy

    LITERAL: ClassVar[dict[str, Any]] = {
        "normalize_advantage": False,
        "advantage_clip": None,
        "baseline": False,
        "score_decay": 0.0,
        "replay_size": 0,
        "curiosity": 0.0,
        "settings": dict(LITERAL_SETTINGS),
    }
    """The options under which the target is the paper's Q + ∇h(π)/η, on the latest rollout alone."""

    learning_rate: Any = Option(check_schedule, default=options.default_learning_rate, apply=forget_lr_schedule)
    gae_lambda: Any = Option(share, default=options.default_gae_lambda)
    batch_size = Option[int](integer, default=options.default_batch_size)
    n_epochs = Option[int](integer, default=options.default_n_epochs)
    replay_ratio = Option[float](
        partial(number, above=True, high=options.MAX_REPLAY_RATIO), default=options.default_replay_ratio
    )
    curiosity = Option[float](number, default=options.default_curiosity)
    replay_size = Option[int](partial(integer, low=0), default=options.default_replay_size)
    n_sampled_goal = Option[int](partial(integer, low=0, high=64))
    mirror_map = Option[str | MirrorMap](options.check_map, apply=lambda model, spec: model.policy.use_map(spec))
    score_decay = Option[float | None](share, optional=True)
    advantage_clip = Option[float | None](partial(number, above=True), optional=True)
    doubly_robust = Option[bool | None](flag, optional=True)
    action_weighting = Option[str](options.check_weighting)
    max_grad_norm: Any = Option(options.check_gradient_norm, optional=True)
    settings = Option[dict[str, Any] | None](check_settings, optional=True)

    def __init__(
        self,
        policy: str | type[AMPOPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float | None = None,
        *,
        replay_ratio: float | None = None,
        curiosity: float | None = None,
        mirror_map: str | MirrorMap = "entropy",
        step_size: ScheduleLike | None = None,
        ent_coef: float = 0.0,
        score_decay: float | None = None,
        normalize_advantage: bool = True,
        advantage_clip: float | None = 3.0,
        doubly_robust: bool | None = None,
        baseline: bool = True,
        action_weighting: str = DEFAULT_ACTION_WEIGHTING,
        state_weighting: str = "visits",
        replay_size: int | None = None,
        n_sampled_goal: int = 0,
        n_bins: Bins = None,
        settings: dict[str, Any] | None = None,
        max_grad_norm: float | None = None,
        rollout_buffer_class: type[MirrorRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        super().__init__(policy, env, locals())

    def _update(self, rollout: Transitions) -> None:
        """Estimate Q^t, then fit the scores to ∇h(π^t) + η_t Q^t. The projection happens when the policy acts."""
        policy, n_latest, (s, request) = self.policy, len(rollout), self._resolve()
        experience, moves = self._experience(s), _moves(request, s)
        rollout.log_probs[:] = acted_log_probs(policy, rollout)
        if self.ranging.claims(policy, rollout, s.zoom):
            return
        drawn = experience.draw(rollout, options.rows_to_replay(self, n_latest))
        if moves:
            calm = (damping(drawn, s.runaway)[:n_latest] > _CALM).nonzero()[:, 0]
            twins = [] if self.twin.critic.is_blank else [self.twin.critic]
            if len(calm):
                policy.update_statistics(experience.likely_observations(rollout, calm), *twins)
            s = replace(s, learning_rate=self.lr_schedule(self._current_progress_remaining))  # the default follows them
        with self.averaging.iterate(policy.score_net, s.averaging ** (n_latest / USUAL_ROLLOUT) if moves else 1):
            self._forget_stale_values(drawn, s)
            self._start_critics(drawn, s)
            batch = self._evaluate(drawn, s)  # π^t, Retrace
            contradiction = self._review(batch, rollout, s)
            allow_for_deadline(batch)
            left = allow_for_noise(policy.critic, batch, n_latest, s)
            self._improve(batch, n_latest, s, request.times(left) if self.step_size is None else request)
        for keeper in (self.replay, self.steps):
            keeper.forget(s.forgetting * contradiction**3)  # chance gives a little at every update, and that must not add up

    def _improve(self, batch: Batch, n_latest: int, s: Settings, request: Request, anchor: Anchor = _unanchored) -> None:
        """The mirror step, on a rollout with its replay or on logs alone."""
        losses = loop_losses(batch, s.gamma) if s.impatience else None
        batch = self._fit_critic(batch, n_latest, s, hold_policy=not _moves(request, s))  # the states of v_t
        q = self.drive.steer(estimate_q(self.policy, batch, s, self.rng), batch, n_latest, s, self.rng, self.logger)  # Q^t
        q = self.loops.steer(q, losses, batch, s, self.rng, self.logger)
        reach = s.reach
        if not options.is_continuous(self):  # a controller gains its precision on ever smaller advantages
            reach *= self.steps.restraint(q.unit * q.spread, youth(n_latest, s.half_life))
        step = self.steps.choose(request, batch.old, q.values, q.spread, reach)  # η_t
        old, new_scores = (
            self._step(batch, q, step.size, n_latest, s, anchor) if step.size > 0 else (batch.old, batch.old.scores)
        )
        self.steps.review(self.logger, step, old, new_scores)
        self._n_updates += s.n_epochs

    def _forget_stale_values(self, drawn: Transitions, s: Settings) -> None:
        """Start the critic and the settings anew once a huge reward has left the replay, or its echo would outlast the run."""
        # A short replay may just lack a rare reward that is real.
        if not (s.forgetting > 0 and s.learning_rate > 0 and self.replay.horizon >= s.half_life):
            return
        critic, largest = self.policy.critic, drawn.rewards.abs().max().item()
        if not critic.exceeds(largest, s.gamma) or critic.is_blank:  # the drawn rows nearly always spare the scan of all
            return
        if critic.exceeds(max(largest, self.replay.largest_reward(), self.replay.logs.largest_reward()), s.gamma):
            critic.restart(self.policy.value_moments)
            self.twin.restart()
            self.steps.forget(1)

    def _start_critics(self, drawn: Transitions, s: Settings) -> None:
        """Where episodes end, a constant in the rewards is part of the task, and the values spread as widely as it."""
        if not (self.policy.value_moments.any() or drawn.terminated.any()):
            for critic in (self.policy.critic, self.twin.critic):
                critic.start_level(drawn.rewards, s.gamma)

    def _evaluate(self, steps: Transitions, s: Settings, rng: np.random.Generator | None = None) -> Batch:
        if s.pessimism and "pessimism" not in (self.settings or {}):
            # With scarce rewards the critics differ by their noise alone. That would sink all values and hide the gains.
            s = replace(s, pessimism=s.pessimism * (1 - scarcity(steps, self.policy.layout)))
        weights = steps.state_weights(self.state_weighting, s.gamma)
        return evaluate(self.policy, steps, weights, s, rng or self.rng, self.twin.critic)

    def _review(self, batch: Batch, rollout: Transitions, s: Settings) -> float:
        """Read what the rollout says of the critic before that is fitted to it, and give how far it contradicts the replay."""
        batch.returns[: len(rollout)] = self.rollout_buffer.settle(batch.estimates(rollout))
        offline.weigh_critic(self, batch, len(rollout), s.evidence)
        contradiction = replay_contradiction(self.policy, batch, len(rollout))
        self.logger.record("train/disagreement", contradiction)
        return contradiction

    def _experience(self, s: Settings) -> Experience:
        hindsight = Hindsight(self.env) if self.env is not None and s.n_sampled_goal else None
        normalization = self._normalization() if hindsight or self.replay.logs.size() else None
        return Experience(self.replay, normalization, hindsight, self.policy.layout.real, s, self.rng)

    def _normalization(self) -> Normalization:
        return Normalization(self.get_vec_normalize_env(), self.observation_space)

    def train(self) -> None:
        if not self.steps.n_iterations and self.policy.critic.is_blank and not self.policy.score_net.is_blank:
            self.steps.note_cloning()  # a loop of the user's own has trained the policy
        super().train()

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> bool:
        self.collector.recorder = (
            Recorder(Hindsight(env), self._normalization(), self.replay, self._last_obs) if self.n_sampled_goal else None
        )
        return super().collect_rollouts(env, *args, **kwargs)

    def _remember(self, rollout: Transitions) -> None:
        if self.ranging.has_claimed:
            return
        recorder, buffer = self.collector.recorder, self.rollout_buffer
        steps, infos = (rollout, []) if recorder is None else recorder.annotate(rollout, buffer.to_rows(buffer.rewards))
        self.replay.add(steps, self.replay_size, infos)
        if isinstance(self.policy, MlpLstmPolicy):
            self.replay.renew_states(self.policy.advance, options.rows_to_replay(self, len(rollout)), self.rng)

    def _clone(self, *arguments: Any) -> None:
        super()._clone(*arguments)
        self.averaging.lead.zero_()  # the clone is the iterate too

    def _take_logs(self, logs: Logs, replay: Replay, n_steps: int) -> None:
        offline.take_logs(self, logs, replay, n_steps)

    def _resolve(self) -> tuple[Settings, Request]:
        """The numbers of the coming update, and the step that it is to take."""
        values: dict[str, Any] = self.settings_in_force
        values["learning_rate"] = self.lr_schedule(self._current_progress_remaining)
        s = Settings(
            **{
                field.name: values[field.name] if field.name in values else getattr(self, field.name)
                for field in fields(Settings)
            }
        )
        # A longer rollout has less noise, and fewer steps of it have to cover the same ground.
        divergence = s.divergence * math.sqrt(self.n_steps * self.n_envs / USUAL_ROLLOUT)
        request = self.steps.request(self._step_schedule(divergence), self._current_progress_remaining)
        s, trust = replace(s, curiosity=s.curiosity * youth(self.steps.n_learned, s.half_life)), self.steps.trust
        # All else that would move a clone waits for the critic too, and so does the noise of the scores' fit.
        held = {name: getattr(s, name) and trust * getattr(s, name) for name in _HELD_WITH_THE_STEP}
        return replace(s, score_rate=math.sqrt(trust) * s.score_rate, **held), request

    @property
    def settings_in_force(self) -> dict[str, float]:
        """Every entry of ``settings`` as it stands now, the defaults among them."""
        return options.settings_in_force(self)

    def _estimate(self, rollout: Transitions) -> Estimates:
        rollout.log_probs[:] = acted_log_probs(self.policy, rollout)
        return self._evaluate(rollout, self._resolve()[0], make_generator(0)).estimates(rollout)

    def _fitter(self, n_rows: float, rate: float, s: Settings, run_length: int = 1) -> Fitter:
        update_learning_rate(self.policy.optimizer, rate)
        return Fitter(self.policy.optimizer, math.ceil(n_rows), s.batch_size, s.max_grad_norm, self.rng, run_length)

    def _fit_critic(self, batch: Batch, n_latest: int, s: Settings, hold_policy: bool) -> Batch:
        """Fit the critic, and give as many of the rows as the fits that follow will see, with their features renewed."""
        policy = self.policy
        fitter = self._fitter(s.replay_ratio * n_latest, s.learning_rate, s, policy.run_length)
        if s.pessimism:
            self.twin.catch_up(policy)
        if isinstance(policy, MlpLstmPolicy) and not hold_policy:
            decay_weights(policy.lstm.parameters(), s.memory_decay, n_latest, s)
        self.logger.record("train/value_loss", fit_critic(policy, batch, fitter, hold_policy, s))
        self.logger.record("train/learning_rate", s.learning_rate)
        batch = batch.thinned(n_latest, math.ceil(max(s.n_epochs, Twin.n_epochs(s)) * n_latest), self.rng, policy.run_length)
        if not policy.features_are_fixed:
            batch = replace(batch, features=policy.over_all(policy.critic_features, batch.observations))
        self.twin.fit(policy, batch, fitter, n_latest, s)
        return batch

    def _step(
        self, batch: Batch, q: QEstimate, step_size: float, n_latest: int, s: Settings, anchor: Anchor
    ) -> tuple[Head, th.Tensor]:
        """Fit the score network to the mirror step's target. Give π^t and the new scores, on enough states to compare them."""
        policy, old = self.policy, batch.old
        if policy.score_net.is_blank and old.scores.any():  # tanh units would saturate in making up for a subclass's constants
            policy.use_tanh_scores(False)
        targets, decay = old.target(q, step_size, s)
        targets, weights = anchor(targets, batch), old.regression_weights(batch.choices, s) * old.state_weights[:, None, None]
        policy.score_net.rescale(old.network_scale(targets), policy.score_net.offset)
        fitter = self._fitter(s.n_epochs * n_latest, options.score_learning_rate(s, n_latest, policy), s)
        inputs, score = (
            (batch.features, policy.scores_from) if policy.scores_read_critic_features else (batch.observations, policy.scores)
        )
        with policy.in_training():
            self.logger.record("train/loss", self._fit_scores(fitter, score, inputs, batch, targets, weights))
        rows = spaced(len(batch)) if policy.scores_read_critic_features or not policy.recurrent else slice(None)
        scores = policy.over_all(score, take(inputs, rows))
        error = (weights[rows] * (scores - targets[rows]).double() ** 2).sum() / old.state_weights[rows].sum()
        self.logger.record("train/regression_error", error.item() / step_size**2)
        self.logger.record("train/score_decay", decay)
        return old.rows(rows), scores

    @abstractmethod
    def _fit_scores(
        self, fitter: Fitter, score: Any, inputs: Any, batch: Batch, targets: th.Tensor, weights: th.Tensor
    ) -> float:
        """Move ``score(inputs)`` toward the targets, and give the mean loss. ``weights`` is v_t."""

    def _make_policy(self) -> AMPOPolicy:
        return self._instantiate_policy(mirror_map=self.mirror_map, n_bins=self.n_bins)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.averaging, self.drive = Averaging(self.policy.score_net), Curiosity(self.policy)
        self.ranging, self.twin, self.loops = Ranging(), Twin(self.policy), Loops(self.policy)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return [
            "policy",
            "policy.optimizer",
            "steps",
            "averaging",
            "ranging",
            "drive",
            "drive.optimizer",
            "twin",
            "twin.optimizer",
            "loops",
            "loops.optimizer",
        ], []

    def _check_options(self) -> None:
        options.check_together(self)
        if self.n_sampled_goal:
            check_goals(self.env, self.policy.recurrent, self.replay_size)

    def _default_n_steps(self) -> int:
        return options.default_n_steps(self)

    def _replay_capacity(self) -> int:
        return self.replay_size


class AMPO(NeuralMirrorDescent):
    """Approximate Mirror Policy Optimization (Alfano, Yuan and Rebeschini, 2023).

    Arguments that are not listed mean what they do in SB3's PPO. One that is left at None has the default in
    ``learning/settings.py``, which its attribute reads as.

    :param learning_rate: the critic's; the score network's is a multiple of it
    :param n_steps: steps per env in a rollout
    :param n_epochs: rows that the score network fits for each env step
    :param gae_lambda: the λ of the critic's Retrace targets
    :param replay_ratio: rows that the critic fits for each env step. Try more where samples are dear
    :param curiosity: the first weight of the drive toward what is new, beside the advantages' 1. It fades, and 0 is off
    :param mirror_map: ``"entropy"``, ``"l2"``, ``"tsallis:q"``, ``"hyperbolic:b"``, or a ``MirrorMap``
    :param step_size: η, as a number, ``"lin_x"``, ``"geometric:start,ratio"``, ``"divergence:x"`` or an SB3 schedule.
        None is a divergence that suits the map
    :param ent_coef: regularises each step by the map's own h
    :param score_decay: the share of the old scores that each update drops. None solves for the share that holds the entropy
    :param normalize_advantage: divide Q by the advantages' spread
    :param advantage_clip: in units of the critic's own spread; None for no clipping
    :param doubly_robust: add the critic's sampled error to the target, which trades its bias for noise.
        None adds a share of it in long runs with discrete actions
    :param baseline: take per-state constants out of the target
    :param action_weighting: the regression's weights: ``"taken"``, ``"policy"``, ``"uniform"`` or ``"mixture:x"``
    :param state_weighting: ``"visits"``, or ``"discounted"`` by γ to the power of the step in the episode
    :param replay_size: steps of recent experience to keep
    :param n_sampled_goal: for each replayed step, how many are replayed with a goal that their episode reached later
    :param n_bins: puts a Box action on a grid, with this many values for every entry, or one number for each
    :param settings: any other tuned number by its name, such as ``{"averaging": 0}``. A list gives a course over the run
    """

    algorithm_name = "AMPO"

    def _fit_scores(
        self, fitter: Fitter, score: Any, inputs: Any, batch: Batch, targets: th.Tensor, weights: th.Tensor
    ) -> float:
        """Least squares under v_t, in the score network's own unit."""
        network = self.policy.score_net
        wanted = (targets.flatten(1) - network.offset) / network.scale
        weights = weights.flatten(1) * (weights.numel() / batch.old.layout.n_components)
        if self.policy.scores_are_stock:
            return fitter.regress(network, weighted_error, inputs, wanted, weights)

        def loss(inputs: Any, *columns: th.Tensor) -> th.Tensor:
            return weighted_error((score(inputs).flatten(1) - network.offset) / network.scale, *columns)[0]

        return fitter.fit(loss, inputs, wanted, weights)
