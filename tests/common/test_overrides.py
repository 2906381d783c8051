"""A policy's subclass is honoured, or else refused by name."""

import copy
import io
from itertools import product

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.ampo import AMPOPolicy, MlpLstmPolicy
from tests.support.envs import AGENTS, Cue, Ends, build, build_incurious
from tests.support.runs import STATES, prefers_the_answers, weights
from tests.support.spaces import NESTED


class Asymmetric(nn.Module):
    """The actor reads the first input. The second is for the critic alone."""

    latent_dim_pi, latent_dim_vf = 8, 6

    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(1, 8), nn.Linear(2, 6)

    def forward_actor(self, features):
        return self.actor(features[:, :1]).tanh()

    def forward_critic(self, features):
        return self.critic(features).tanh()


class OwnNetworks(AMPOPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = Asymmetric()


class Blinkered(AMPOPolicy):
    def extract_features(self, obs, *extractor):
        return super().extract_features(obs * th.tensor([1.0, 0.0]), *extractor)


def subclass(agent, name, change=lambda result: result, policy=None):
    """Of the agent's policy, with a method that passes its result through ``change``."""
    base = policy or next(iter(agent.policy_aliases.values()))
    return type("Mine", (base,), {name: lambda *arguments, **named: change(getattr(base, name)(*arguments, **named))})


@pytest.mark.parametrize("agent", [AMPO, MDPO])
@pytest.mark.parametrize("policy", [OwnNetworks, Blinkered])
@pytest.mark.parametrize("shared", [True, False])
def test_an_actor_that_is_kept_from_an_input_learns_without_it(agent, policy, shared):
    model = build_incurious(
        agent, env := Cue(), policy=policy, learning_rate=5e-3, policy_kwargs={"share_features_extractor": shared}
    )
    assert prefers_the_answers(model.learn(640), env)
    batches = th.tensor([[[1.0, 1.0]], [[1.0, -1.0]]])  # within one batch, a BLAS may round each row in its own way
    assert th.equal(*map(model.policy.scores, batches))
    assert th.equal(*map(model.policy.predict_values, batches)) == (policy is Blinkered)


def test_both_sides_of_a_users_networks_are_trained_and_saved():
    model = build(AMPO, Cue(), policy=OwnNetworks)
    before = copy.deepcopy(model.policy.mlp_extractor)
    model.learn(128).save(file := io.BytesIO())
    for first, last, loaded in zip(
        *(part.parameters() for part in (before, model.policy.mlp_extractor, AMPO.load(file).policy.mlp_extractor)),
        strict=True,
    ):
        assert not th.equal(first, last) and th.equal(last, loaded)


PASSING = [
    (AMPO, name)
    for name in (
        "extract_features",
        "critic_features",
        "score_features",
        "scores",
        "scores_from",
        "_build_mlp_extractor",
        "make_features_extractor",
    )
]
PASSING += [(MDPO, "extract_features"), (NPGLogLinear, "scores"), *product(AGENTS, ["predict_values", "evaluate_actions"])]


@pytest.mark.parametrize(("agent", "name"), PASSING)
def test_an_override_that_passes_everything_on_changes_no_result(agent, name):
    """Under plain gradient descent, which does not magnify rounding."""
    sgd = {} if agent is NPGLogLinear else {"policy_kwargs": {"optimizer_class": th.optim.SGD}, "learning_rate": 0.02}
    usual, found = (
        build_incurious(agent, "CartPole-v1", **sgd | policy).learn(192).action_probabilities(STATES)
        for policy in ({}, {"policy": subclass(agent, name)})
    )
    assert np.abs(usual - 0.5).max() > 0.003
    np.testing.assert_allclose(found, usual, atol=1e-4)


@pytest.mark.parametrize(
    ("agent", "base", "space"),
    [(AMPO, None, spaces.Box(-1, 1, (2,))), (AMPO, MlpLstmPolicy, None), (MDPO, None, NESTED), (NPGLogLinear, None, None)],
)
@pytest.mark.parametrize(
    ("name", "change"),
    [("predict_values", lambda values: 2 * values), ("evaluate_actions", lambda three: (three[0], three[1] + 1, three[2]))],
)
def test_an_override_that_an_update_would_ignore_is_refused(agent, base, space, name, change):
    env = Ends(action_space=space or spaces.Discrete(2))
    build(agent, env, policy=subclass(agent, name, policy=base)).learn(64)
    model = build(agent, env, policy=subclass(agent, name, change, base))
    before = weights(model)
    with pytest.raises(TypeError, match=f"Mine.{name} changes the results"):
        model.learn(64)
    assert th.equal(weights(model), before)


def test_a_distribution_from_a_latent_is_refused():
    with pytest.raises(TypeError, match="_get_action_dist_from_latent"):
        build(AMPO, Cue(), policy=subclass(AMPO, "_get_action_dist_from_latent"))
