"""Recurrent policies, against a plain loop over ``predict``."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ampo import AMPO
from sb3_ampo.ampo import MlpLstmPolicy
from sb3_ampo.learning.memory import OBSERVATION, STATE
from sb3_ampo.learning.transitions import Transitions
from tests.support.callbacks import KeepBuffer
from tests.support.envs import Cue, Scripted, build, build_incurious
from tests.support.runs import weights

SMALL = {"lstm_hidden_size": 6, "n_lstm_layers": 2}


MAKERS = [lambda: Scripted([1, 2, 3], terminates=True), lambda: Scripted([1] * 7)]


def untrained(env, **policy_kwargs):
    """Its outputs depend on the state, and no update moves them."""
    options = {"n_steps": 5, "gamma": 0.5, "gae_lambda": 0, "step_size": 0, "learning_rate": 0, "replay_size": 1000}
    model = build(AMPO, env, policy="MlpLstmPolicy", policy_kwargs=SMALL | policy_kwargs, **options)
    for network in (model.policy.score_net, model.policy.critic):
        network.head.weight.data.normal_()
    model.policy.value_moments.fill_(1)
    return model


@th.no_grad()
def along_an_episode(model):
    """V and π at each step of any ``Scripted`` episode, one step at a time."""
    values, probabilities, state = [], [], None
    for step in range(8):
        observation = np.float32([[step]])
        values.append(model.policy.predict_values(model.policy.remember(th.as_tensor(observation), state)).item())
        probabilities.append(model.action_probabilities(observation, state=state)[0])
        state = model.predict(observation, state)[1]
    return np.array(values), np.array(probabilities)


@pytest.mark.parametrize("activation", [th.nn.ReLU, th.nn.GELU], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    "vectorise", [DummyVecEnv, lambda makers: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv(makers))], ids=["sb3", "late"]
)
def test_the_state_resets_carries_over_and_bootstraps(activation, vectorise):
    model, callback = untrained(vectorise(MAKERS), activation_fn=activation), KeepBuffer()
    values, probabilities = along_an_episode(model)
    assert abs(values[6] - model.policy.predict_values(th.tensor([[6.0]])).item()) > 0.01  # so the state matters
    for _ in range(3):  # later rollouts begin in the middle of episodes
        buffer = model.learn(1, callback, reset_num_timesteps=False).rollout_buffer
        steps = buffer.observations[..., 0].astype(int)
        np.testing.assert_allclose(buffer.values, values[steps], atol=1e-4)
        np.testing.assert_allclose(np.exp(buffer.log_probs), probabilities[steps, buffer.actions[..., 0]], atol=1e-4)
        following = np.where(buffer.rewards == 3, 0, values[steps + 1])  # 7 is the observation at the time limit
        np.testing.assert_allclose(callback.returns, buffer.rewards + 0.5 * following, atol=1e-4)


@pytest.mark.parametrize("source", ["its own", "another run's"])
def test_replayed_stretches_are_whole_and_start_from_their_stored_states(source):
    model = untrained(DummyVecEnv(MAKERS)).learn(40)
    if source == "another run's":
        untrained(DummyVecEnv(MAKERS[::-1] + MAKERS)).learn(60).save_replay_buffer(file := io.BytesIO())
        file.seek(0)
        model.load_replay_buffer(file)
        model.learn(20, reset_num_timesteps=False)
    values, _ = along_an_episode(model)
    drawn = Transitions.join([model.replay.sample(6, model.rng) for _ in range(20)] + [model.replay.everything()])
    steps, follows = drawn.observations[OBSERVATION][:, 0].long(), drawn.continues.roll(1)
    assert th.equal(steps[follows], steps.roll(1)[follows] + 1) and steps[~follows].any()
    drawn.observations[STATE][follows] = 9.0  # only a run's first state may be read
    np.testing.assert_allclose(model._estimate(drawn).values, values[steps], atol=1e-4)


@pytest.mark.parametrize("capacity", [1000, 30], ids=["with room", "wrapped"])
def test_replayed_states_become_those_of_the_present_lstm(capacity):
    model = untrained(DummyVecEnv(MAKERS))
    model.replay_size = capacity
    model.learn(100)
    for weight in model.policy.lstm.parameters():
        weight.data.neg_()

    def error():
        """Between each stored state and the one that the step before it leads to."""
        steps = model.replay.everything()
        after = model.policy.advance(steps.observations[OBSERVATION], steps.observations[STATE])[1]
        stored = th.cat([steps.observations[STATE].roll(-1, 0)[steps.continues], steps.final_observations[STATE]])
        assert not steps.observations[STATE][steps.episode_steps == 0].any()
        return (stored - th.cat([after[steps.continues], after[steps.cut_short]])).abs().max()

    assert error() > 0.1
    model.replay_ratio = 100
    model.learn(30, reset_num_timesteps=False)  # each update cuts its stretches elsewhere
    assert error() < 1e-5


@pytest.mark.parametrize(("step_size", "kept"), [(1, np.exp(-5 * 0.01 * 4)), (0, 1)])
def test_the_lstm_decays_as_under_adamw_unless_the_policy_is_held(step_size, kept, monkeypatch):
    options = {"learning_rate": 0.01, "batch_size": 32, "replay_ratio": 2, "settings": {"memory_decay": 5}}
    model = build_incurious(AMPO, "CartPole-v1", policy="MlpLstmPolicy", step_size=step_size, **options)
    monkeypatch.setattr("sb3_ampo.ampo.ampo.fit_critic", lambda *_: 0.0)
    lstm = model.policy.lstm
    lstm.bias_ih_l0.requires_grad_(False)
    expected = {name: weight * (kept if weight.requires_grad else 1) for name, weight in lstm.named_parameters()}
    model.learn(64)
    th.testing.assert_close(dict(lstm.named_parameters()), expected)


@pytest.mark.parametrize(("n_cells", "hidden", "n_read"), [(3, 64, 8), (20, 64, 20), (3, 256, 32), (3, 4, 4)])
def test_few_outputs_are_read_unless_the_observation_or_the_lstm_is_large(n_cells, hidden, n_read):
    model = build(AMPO, Cue(spaces.MultiBinary(n_cells)), policy="MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": hidden})
    assert model.policy.critic_features(th.ones(1, n_cells)).shape == (1, n_cells + n_read)


def test_memory_decay_without_memory_is_refused():
    with pytest.raises(ValueError, match="needs a policy with memory"):
        build(AMPO, "CartPole-v1", settings={"memory_decay": 1}).learn(64)


def test_predict_takes_and_gives_recurrent_ppos_states():
    model = untrained(DummyVecEnv(MAKERS))
    _, state = model.predict(np.ones((3, 1)))
    assert [part.shape for part in state] == [(2, 3, 6)] * 2
    _, (hidden, _) = model.predict(np.ones((3, 1)), state, np.array([True, False, True]))
    assert [np.allclose(hidden[:, env], state[0][:, env]) for env in range(3)] == [True, False, True]
    with pytest.raises(ValueError, match=r"expected \(2, 2, 1, 6\)"):
        model.predict(np.ones(1), state)


@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space"),
    [
        ("CnnLstmPolicy", spaces.Box(0, 1, (4, 4, 2), bool), None),
        ("MultiInputLstmPolicy", spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, (2,))), spaces.Box(-1, 1, (2,))),
    ],
)
def test_other_spaces(policy, observation_space, action_space, tmp_path):
    env = make_vec_env(lambda: Cue(observation_space, action_space), 2)
    model = build_incurious(AMPO, env, policy=policy, policy_kwargs=SMALL).learn(768)
    model.policy.save(tmp_path / "policy.pth")
    loaded = type(model.policy).load(tmp_path / "policy.pth", "cpu")
    for cue, answer in zip(env.envs[0].unwrapped.cues, env.envs[0].unwrapped.answers, strict=True):
        np.testing.assert_allclose(loaded.predict(cue, deterministic=True)[0], answer, atol=0.6)


def test_a_resumed_run_goes_on_with_its_state(tmp_path):
    model = build(AMPO, "CartPole-v1", policy="MlpLstmPolicy", policy_kwargs=SMALL).learn(128)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = AMPO.load(tmp_path / "model", seed=None)
    loaded.set_env(copy.deepcopy(model.env), force_reset=False)
    loaded.load_replay_buffer(tmp_path / "replay")
    assert th.equal(*(weights(run.learn(128, reset_num_timesteps=False)) for run in (model, loaded)))


def test_a_subclass_that_acting_cannot_honour_is_refused():
    class Forward(MlpLstmPolicy):
        def forward(self, *arguments):
            return super().forward(*arguments)

    with pytest.raises(TypeError, match="override those instead"):
        build(AMPO, Cue(), policy=Forward)
