"""The ring of slots against a plain list of steps, and the measure of contradiction."""

import numpy as np
import pytest
import torch as th

from sb3_ampo import AMPO
from sb3_ampo.learning.replay import Replay, contradiction
from sb3_ampo.learning.transitions import Transitions
from tests.support.envs import Cue, Scripted, build
from tests.support.runs import weights


def make_rollout(first, length, rng, masked=False):
    """Observations count up from ``first``, and a final one lies half a step on. Episodes end at random, in both ways."""
    numbers, ending = th.arange(first, first + length), th.as_tensor(rng.choice(3, length, p=[0.6, 0.2, 0.2]))
    terminated, continues = ending == 1, ending == 0
    continues[-1] = False
    return Transitions(
        observations={"number": numbers.float()},
        choices=numbers[:, None] % 3,
        legal=(numbers[:, None, None] % th.arange(2, 5) > 0) if masked else None,
        rewards=th.as_tensor(rng.normal(size=length)).float(),
        terminated=terminated,
        continues=continues,
        episode_steps=numbers % 7,
        log_probs=-numbers.float(),
        final_observations={"number": numbers[~terminated & ~continues] + 0.5},
    )


def as_list(steps):
    """Each step with the observation that followed it, or 0 after a termination."""
    numbers = steps.observations["number"].float()
    following = steps.following(numbers, steps.final_observations["number"].float())
    columns = [numbers, following, steps.choices, steps.rewards, steps.terminated, steps.episode_steps, steps.log_probs]
    return list(zip(*(column.tolist() for column in columns + ([] if steps.legal is None else [steps.legal])), strict=True))


def filled(n_rollouts, length, capacity):
    replay, rng = Replay(), np.random.default_rng(0)
    for index in range(n_rollouts):
        replay.add(make_rollout(index * length, length, rng), capacity)
    return replay, rng


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("capacity", [1, 7, 50, 1000])
def test_the_ring_holds_and_draws_the_newest_steps_of_a_list(capacity, masked):
    replay, rng, listed = Replay(), np.random.default_rng(capacity), []
    for length in rng.integers(1, 20, 40).tolist():
        replay.add(rollout := make_rollout(len(listed), length, rng, masked), capacity)
        listed += as_list(rollout)
        kept = listed[-capacity:]
        assert as_list(replay.everything()) == kept and replay.size() == len(kept)
        assert all(step in kept for step in as_list(replay.sample(5, rng)))
    assert len(replay.columns["rewards"]) <= 3 * (capacity + 20)
    assert as_list(Replay.from_arrays(replay.to_arrays(), th.device("cpu")).everything()) == kept


def test_a_new_capacity_holds_at_once():
    replay, rng = filled(10, 10, 60)
    for first, capacity, numbers in ((100, 15, range(95, 110)), (110, 500, range(95, 120))):
        replay.add(make_rollout(first, 10, rng), capacity)
        assert replay.everything().observations["number"].tolist() == list(numbers)
    replay.add(make_rollout(0, 10, rng), 0)
    assert replay.size() == 0


def test_fractions_after_bytes_lose_nothing():
    replay, rng = Replay(), np.random.default_rng(0)
    whole = make_rollout(0, 10, rng)
    whole.observations, whole.final_observations = (
        {"number": part["number"].byte()} for part in (whole.observations, whole.final_observations)
    )
    rollouts = [whole, make_rollout(300, 10, rng), whole]
    for rollout in rollouts:
        replay.add(rollout, 100)
    assert as_list(replay.everything()) == [step for rollout in rollouts for step in as_list(rollout)]


def test_steps_without_masks_are_not_mixed_with_masked_ones():
    replay, rng = filled(3, 10, 100)
    masked = make_rollout(30, 10, rng, masked=True)
    assert replay.draw(masked, 20, rng) is masked
    replay.add(masked, 100)
    assert as_list(replay.everything()) == as_list(masked)


@pytest.mark.parametrize("recency", [0, 1, 3])
def test_ages_are_a_uniform_draw_to_the_power_of_one_plus_recency(recency):
    replay, rng = filled(20, 500, 10_000)
    drawn = Transitions.join([replay.sample(640, rng, recency) for _ in range(60)])
    ages, shares = 1 - drawn.observations["number"] / 10_000, drawn.weights / drawn.weights.sum()
    for age in (0.2, 0.5, 0.8):
        assert shares[ages < age].sum().item() == pytest.approx(age ** (1 / (1 + recency)), abs=0.04)


def test_forgotten_steps_are_not_drawn_and_new_ones_are():
    replay, rng = filled(10, 100, 2000)
    replay.forget(0.8)
    replay.add(make_rollout(1000, 100, rng), 2000)
    numbers = replay.sample(5000, rng).observations["number"]
    assert (numbers.min().item(), numbers.max().item()) == (pytest.approx(800, abs=20), 1099)


@pytest.mark.parametrize(
    ("case", "least", "most"),
    [("changed", 0.8, 1), ("noise", 0, 0.15), ("same error", 0, 0), ("new ground", 0, 0.15), ("exact", 0, 0)],
)
def test_only_opposite_errors_at_the_same_place_contradict(case, least, most):
    generator = th.Generator().manual_seed(0)
    keys, noise = th.rand(1000, 2, generator=generator), 0.1 * th.randn(1000, generator=generator)
    new, pattern = th.arange(1000) < 300, (keys[:, 0] > 0.6).float()
    errors = {
        "changed": pattern * th.where(new, 1.0, -0.4) + noise,
        "noise": 100 * noise,
        "same error": pattern + noise,
        "new ground": new + noise,
        "exact": 0 * noise,
    }[case]
    assert least <= contradiction(keys + 5 * new[:, None] * (case == "new ground"), errors, 300) <= most


def test_an_agent_keeps_as_many_steps_as_it_is_told():
    assert [build(AMPO, Cue(), replay_size=size).learn(256).replay.size() for size in (0, 200, 300)] == [0, 200, 256]


def test_replayed_actions_of_probability_zero_leave_finite_weights():
    model = build(AMPO, Scripted([1.0] * 9), mirror_map="l2", settings={"ratio_power": 0}, replay_size=1000).learn(128)
    model.policy.score_net.head.bias.data[0] = 100
    assert model.action_probabilities(np.ones(1))[1] == 0 and model.replay.everything().choices.any()
    assert weights(model.learn(64)).isfinite().all()
