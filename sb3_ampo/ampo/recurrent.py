"""Policies with memory: an LSTM between the features extractor and both networks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_ampo.ampo.changes import Changes, measured_sizes
from sb3_ampo.ampo.policies import AMPOPolicy, CnnPolicy, MultiInputPolicy
from sb3_ampo.arrays import Array, namespace, numpy_twin
from sb3_ampo.common.overrides import is_stock, overrides
from sb3_ampo.common.policies import AnyDistribution, Observation
from sb3_ampo.learning.fitting import in_chunks
from sb3_ampo.learning.memory import POSITION, STATE, find_runs, has_memory, with_memory, without_memory
from sb3_ampo.learning.networks import ScaledMlp
from sb3_ampo.parsing import integer
from sb3_ampo.spaces.encoders import Drift
from sb3_ampo.spaces.observations import concatenate, count

_MAX_HIDDEN, _MAX_LAYERS = 4096, 16
_LEAST_RECALLED, _UNITS_FOR_EACH_RECALLED, _RECALLED_SIZE = 8, 8, 0.5
_CHANGES = ".changes"  # the key of their drift, which follows those of the observation. No key of that has a dot


class MlpLstmPolicy(AMPOPolicy):
    """The critic trains the LSTM. Both networks read its output, beside the present observation and its last change.

    States are (batch, 2, n_lstm_layers, lstm_hidden_size) inside, and RecurrentPPO's pair (h, c) in ``predict``.
    The other arguments are ``MlpPolicy``'s.
    """

    recurrent = True
    run_length = 32
    _last_predicted_state: tuple[np.ndarray, ...] | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        lstm_hidden_size: int = 64,
        n_lstm_layers: int = 1,
        **kwargs: Any,
    ) -> None:
        self.lstm_hidden_size = integer("lstm_hidden_size", lstm_hidden_size, high=_MAX_HIDDEN)
        self.n_lstm_layers = integer("n_lstm_layers", n_lstm_layers, high=_MAX_LAYERS)
        self.state_shape = (2, self.n_lstm_layers, self.lstm_hidden_size)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        if not self.share_features_extractor:
            raise ValueError("share_features_extractor=False is not available with an LSTM, which both networks read")
        if overrides(self, "forward", "probabilities", "choose", "scores", "score_features", "critic_features"):
            raise TypeError("A recurrent policy acts through `advance` and `scores_from`: override those instead")

    def _choose_layers(self, net_arch: Any) -> None:
        """Few of the LSTM's outputs are read. Many would tell episodes apart, and the critic would learn those by heart."""
        super()._choose_layers(net_arch)
        space, size = self.observation_space, self.lstm_hidden_size
        room = max(2 * self.n_lstm_layers * (size // 2) - 1, 0)  # the LSTM keeps at least half of the state
        self.architecture = replace(
            self.architecture,
            n_changes=min(sum(measured_sizes(space, self.architecture.encoders).values()), room),
            n_recalled=max(_LEAST_RECALLED, size // _UNITS_FOR_EACH_RECALLED, int(spaces.flatdim(space))),
            recalled_size=_RECALLED_SIZE,
        )

    def _build_features(self) -> int:
        n_changes, sizes = self.architecture.n_changes, measured_sizes(self.observation_space, self.architecture.encoders)
        n_features = super()._build_features() + n_changes
        self.changes = Changes(sizes, n_changes, self.n_lstm_layers) if n_changes else None
        n_units = self.lstm_hidden_size - (self.changes.note_shape[-1] if self.changes else 0)
        self.lstm = nn.LSTM(n_features, n_units, self.n_lstm_layers)
        for name, bias in self.lstm.named_parameters():
            if name.startswith("bias_ih"):
                # Forget gates that start at time scales from 2 steps to a run's length (Tallec and Ollivier, 2018).
                opening, forgetting, *_ = bias.data.chunk(4)
                opening.copy_(-forgetting.copy_(th.linspace(1, self.run_length, len(forgetting)).log()))
        return n_features + len(range(n_units)[: self.architecture.n_recalled])

    scores_follow_critic = True
    features_are_fixed = False

    def advance(self, obs: PyTorchObs, states: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """One step for each row: its features, and the next states."""
        return self._step(self._step_lstm_in_torch, self.changes, self.extract_features(obs), obs, states)

    def _step(self, lstm_step: Any, changes: Changes | None, inputs: Array, obs: Any, states: Array) -> tuple[Array, Array]:
        """``advance`` from the extractor's outputs on, in torch or in NumPy."""
        join, notes = namespace(inputs).concatenate, []
        if changes is not None:
            readings = changes.readings(obs)
            inputs, notes = join([inputs, changes.forward(changes.since(states, readings))], axis=1), [changes.note(readings)]
        following = lstm_step(inputs, states[..., : self.lstm.hidden_size])
        return self._beside(inputs, following[:, 0, -1]), join([following, *notes], axis=3)

    def _step_lstm_in_torch(self, inputs: th.Tensor, states: th.Tensor) -> th.Tensor:
        pair = self.lstm(inputs[None], _as_pair(states))[1]
        # While torch 2.8 exports an LSTM, it gives the states an extra axis.
        return th.stack(pair).reshape(2, self.n_lstm_layers, -1, self.lstm.hidden_size).permute(2, 0, 1, 3)

    def _beside(self, inputs: Array, outputs: Array) -> Array:
        """The features. The LSTM's outputs are brought to a fixed size, or the scores would be slow to use them."""
        outputs = outputs[:, : self.architecture.n_recalled]
        size = ((outputs * outputs).sum(1)[:, None] / outputs.shape[1] + 1e-5) ** 0.5
        return namespace(inputs).concatenate([inputs, self.architecture.recalled_size * outputs / size], axis=1)

    def critic_features(self, obs: Any) -> th.Tensor:
        """For rows as ``learning/memory.py`` wraps them. Bare observations count as the first of an episode."""
        if not has_memory(obs):
            return self.advance(obs, th.zeros(count(obs), *self.state_shape, device=self.device))[0]
        if POSITION not in obs:
            return self.advance(without_memory(obs), obs[STATE])[0]
        extract = super().critic_features
        inputs = extract(without_memory(obs)) if th.is_grad_enabled() else in_chunks(extract, without_memory(obs))
        steps, runs = find_runs(obs[POSITION], 2 * self.run_length + 1)
        first_states = obs[STATE][steps == 0][runs[steps == 0].argsort()]

        def in_runs(rows: th.Tensor) -> th.Tensor:
            return rows.new_zeros(int(steps.max()) + 1, len(first_states), rows.shape[1]).index_put((steps, runs), rows)

        if self.changes is not None:
            readings = in_runs(self.changes.readings(without_memory(obs)))
            moves = th.cat([self.changes.since(first_states, readings[0])[None], readings.diff(dim=0)])
            inputs = th.cat([inputs, self.changes(moves[steps, runs])], 1)
        outputs = self.lstm(in_runs(inputs), _as_pair(first_states[..., : self.lstm.hidden_size]))[0]
        return self._beside(inputs, outputs[steps, runs])

    @th.no_grad()
    def over_all(self, function: Callable[[Any], th.Tensor], *batches: Any) -> th.Tensor:
        return function(concatenate(batches))  # chunks would cut the runs

    def _adapt(self, obs: Any) -> dict[str, Drift]:
        drifts = super()._adapt(without_memory(obs))
        if self.changes is not None:
            states = (obs if has_memory(obs) else self.remember(obs))[STATE]
            drifts[_CHANGES] = self.changes.adapt(self.changes.since(states, self.changes.readings(without_memory(obs))))
        return drifts

    def _passes_inputs_on(self, obs: PyTorchObs) -> bool:
        return not overrides(self, "extract_features", "advance") and super()._passes_inputs_on(without_memory(obs))

    def _input_layers(self, *networks: ScaledMlp) -> list[tuple[th.Tensor, th.Tensor]]:
        input_weight, _, input_bias, _ = self.lstm.all_weights[0]
        return [*super()._input_layers(*networks), (input_weight, input_bias)]

    def stepper(self) -> Callable[[Any, np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """Scores and next states, from observations and states, in NumPy."""
        extract, network = self._numpy_features(), self._numpy_scores()
        if extract is None or network is None or overrides(self, "advance", "extract_features") or not is_stock(self.lstm):

            @th.no_grad()
            def step_in_torch(obs: Any, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                features, following = self.advance(obs_as_tensor(obs, self.device), th.as_tensor(states, device=self.device))
                return self.scores_from(features).cpu().numpy(), following.cpu().numpy()

            return step_in_torch
        layers = [[weight.detach().numpy() for weight in layer] for layer in self.lstm.all_weights]
        lstm_step, changes = partial(_step_lstm_in_numpy, layers), self.changes and numpy_twin(self.changes)

        def step(obs: Any, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            features, following = self._step(lstm_step, changes, extract(obs), obs, states)
            return network(features), following

        return step

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As RecurrentPPO's: pass the returned state back in, and say where an episode starts.

        With no state in the middle of an episode, the last call's is used: sb3-contrib's maskable evaluator drops it.
        """
        last = self._last_predicted_state
        if state is None and episode_start is not None and last is not None and last[0].shape[1] == np.size(episode_start):
            state = last
        distribution, following, batched = self._step_for_user(observation, state, episode_start, action_masks)
        actions = self._for_user(distribution.get_actions(deterministic), batched)
        self._last_predicted_state = tuple(part.cpu().numpy() for part in _as_pair(following))
        return actions, self._last_predicted_state

    def action_probabilities(
        self,
        observation: Observation,
        action_masks: Any = None,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
    ) -> np.ndarray:
        distribution, _, batched = self._step_for_user(observation, state, episode_start, action_masks)
        return self._flat_for_user(distribution.probabilities, batched)

    @th.no_grad()
    def _step_for_user(
        self, observation: Observation, state: Any, episode_start: Any, action_masks: Any
    ) -> tuple[AnyDistribution, th.Tensor, bool]:
        obs, batched = self._read_observation(observation, action_masks)
        features, following = self.advance(obs, self.remember(obs, state, episode_start)[STATE])
        return self.distribution_from(self.scores_from(features), self._read_masks(action_masks, obs)), following, batched

    def remember(self, obs: PyTorchObs, state: Any = None, episode_start: Any = None) -> dict[str, Any]:
        """Observations with their state, as ``forward``, ``get_distribution`` and the like take them."""
        n_rows = count(obs)
        shape = (2, self.n_lstm_layers, n_rows, self.lstm_hidden_size)
        states = th.zeros(shape) if state is None else th.stack([th.as_tensor(part).float() for part in state])
        if states.shape != shape:
            raise ValueError(f"state has shape {tuple(states.shape)}; expected {shape}, as the last predict returned it")
        starts = th.as_tensor(False if episode_start is None else episode_start).bool().reshape(-1, 1, 1, 1)
        if len(starts) not in (1, n_rows):
            raise ValueError(f"episode_start has {len(starts)} entries; expected {n_rows}, one for each observation")
        return with_memory(obs, states.to(self.device).permute(2, 0, 1, 3) * ~starts.to(self.device))

    def _read_masks(self, action_masks: Any, obs: Any) -> th.Tensor | None:
        return super()._read_masks(action_masks, without_memory(obs))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        sizes = {"lstm_hidden_size": self.lstm_hidden_size, "n_lstm_layers": self.n_lstm_layers}
        return super()._get_constructor_parameters() | sizes


class CnnLstmPolicy(MlpLstmPolicy, CnnPolicy):
    """``CnnPolicy`` with memory."""


class MultiInputLstmPolicy(MlpLstmPolicy, MultiInputPolicy):
    """``MultiInputPolicy`` with memory."""


def _as_pair(states: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    hidden, cell = states.permute(1, 2, 0, 3).contiguous()
    return hidden, cell


def _step_lstm_in_numpy(layers: list[list[np.ndarray]], inputs: np.ndarray, states: np.ndarray) -> np.ndarray:
    """One step of ``torch.nn.LSTM``, whose own call costs several times the arithmetic."""
    following, size = np.empty_like(states), states.shape[-1]
    for index, (input_weight, hidden_weight, input_bias, hidden_bias) in enumerate(layers):
        sums = inputs.dot(input_weight.T) + states[:, 0, index].dot(hidden_weight.T) + (input_bias + hidden_bias)
        gates = 0.5 * np.tanh(0.5 * sums) + 0.5  # the sigmoid, with no overflow
        cell = gates[:, size : 2 * size] * states[:, 1, index] + gates[:, :size] * np.tanh(sums[:, 2 * size : 3 * size])
        inputs = gates[:, 3 * size :] * np.tanh(cell)
        following[:, 0, index], following[:, 1, index] = inputs, cell
    return following
