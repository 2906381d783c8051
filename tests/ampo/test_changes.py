"""What a policy with memory is told of an observation's last change."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ampo import AMPO
from sb3_ampo.learning.memory import STATE, with_memory
from tests.support.envs import Cue, Scripted, build

VECTOR = spaces.Box(-np.inf, np.inf, (3,))


def policy_on(space, name="MlpLstmPolicy", **policy_kwargs):
    return build(AMPO, Cue(space), policy=name, policy_kwargs=policy_kwargs).policy


def changes_in(policy, features):
    first = policy.features_extractor.features_dim
    return features[:, first : first + policy.architecture.n_changes]


@th.no_grad()
def walk(policy, observations):
    """The changes among the features at each step of an episode, and the rows with their states."""
    states, changes, rows = th.zeros(1, *policy.state_shape), [], []
    for observation in observations:
        rows.append(with_memory(observation, states))
        features, states = policy.advance(observation, states)
        changes.append(changes_in(policy, features))
    return th.cat(changes), rows


@pytest.mark.parametrize(("size", "n_layers", "n_changes"), [(64, 1, 3), (5, 3, 3), (4, 1, 3), (2, 1, 1), (1, 1, 0)])
def test_they_are_differences_from_the_second_step_on_as_far_as_the_state_has_room(size, n_layers, n_changes):
    policy = policy_on(VECTOR, lstm_hidden_size=size, n_lstm_layers=n_layers)
    path = 100 + th.randn(5, 3, generator=th.Generator().manual_seed(0))
    changes, rows = walk(policy, path[:, None])
    th.testing.assert_close(changes, path.diff(dim=0, prepend=path[:1])[:, :n_changes])
    assert rows[-1][STATE].shape == (1, 2, n_layers, size) and policy.lstm.hidden_size >= size / 2


def test_only_measurements_have_them():
    space = spaces.Dict(a=VECTOR, flags=spaces.MultiBinary(2), room=spaces.Discrete(3), z=spaces.Box(0, 9, ()))
    steps = [
        {"a": th.tensor([[1.0, 2, 3]]) * t, "flags": th.full((1, 2), t % 2), "room": th.tensor([t]), "z": th.tensor([5.0 * t])}
        for t in (1, 2)
    ]
    assert walk(policy_on(space, "MultiInputLstmPolicy"), steps)[0].tolist() == [[0, 0, 0, 0], [1, 2, 3, 5]]


def test_a_state_from_an_lstm_without_notes_gives_none():
    policy = policy_on(VECTOR)
    features, _ = policy.advance(th.ones(4, 3), th.rand(4, *policy.state_shape) - 0.5)
    assert not changes_in(policy, features).any()


def test_slow_motion_gets_a_unit_of_its_own():
    env = Scripted([0] * 50, observe=lambda step: step / 10 + 0.001 * (step % 2))
    policy = build(AMPO, env, policy="MlpLstmPolicy", n_steps=49).learn(49).policy
    assert policy.changes.mean.item() == pytest.approx(0.1, rel=0.03)
    assert policy.changes.gain.item() > 20 * policy.encoder.gain.item()


@th.no_grad()
def test_scores_and_values_stay_as_their_statistics_move():
    policy, draws = policy_on(VECTOR), th.randn(2, 2, 64, 3, generator=th.Generator().manual_seed(0))
    first, second = (
        with_memory(now, policy.advance(before, th.zeros(64, *policy.state_shape))[1])
        for before, now in (draws[0], draws[1] * 2 + th.tensor([0.0, 3])[:, None, None])
    )
    policy.update_statistics(first)
    for network in (policy.score_net, policy.critic):
        network.head.weight.normal_(std=0.3)
    before, mean = (policy.scores(first), policy.predict_values(first)), policy.changes.mean.clone()
    policy.update_statistics(second)
    assert (policy.changes.mean - mean).min() > 1
    th.testing.assert_close((policy.scores(first), policy.predict_values(first)), before, atol=1e-4, rtol=1e-4)
