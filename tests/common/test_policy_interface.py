"""What imitation and analysis code calls on a policy, and cloning."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.envs.box2d.lunar_lander import heuristic
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_ampo import AMPO, NPGLogLinear
from sb3_ampo.common.devices import choose_device
from tests.spaces.test_hybrid import NESTED, Ends
from tests.spaces.test_spaces import ACTION_SPACES
from tests.support.envs import AGENTS, Cue, MaskedBandit, build
from tests.support.maps import Softplus
from tests.support.runs import weights

every_agent = pytest.mark.parametrize("agent", AGENTS)


@pytest.mark.parametrize("space", [*ACTION_SPACES, NESTED], ids=str)
def test_the_distribution_scores_the_actions_that_it_samples(space):
    policy, obs = build(AMPO, Ends(action_space=space)).policy, th.zeros(4000, dtype=th.long)
    policy.score_net.head.bias.data.normal_(generator=th.Generator().manual_seed(0))
    actions, _, log_probs = policy(obs)
    values, evaluated, entropy = policy.evaluate_actions(obs, actions)
    th.testing.assert_close(evaluated, log_probs)
    assert values.shape == (4000, 1)
    assert -evaluated.mean().item() == pytest.approx(entropy[0].item(), abs=0.1)
    from_predict = policy.predict(obs[:3].numpy(), deterministic=True)[0]
    distribution = policy.get_distribution(obs[:3])
    th.testing.assert_close(distribution.log_prob(from_predict), distribution.log_prob(distribution.mode()))
    assert distribution.log_prob(from_predict)[0] >= evaluated.max() - 1e-5


def test_gradients_are_those_of_a_softmax():
    policy = build(AMPO, Cue(action_space=spaces.Discrete(3, start=-1))).policy
    bias = policy.score_net.head.bias
    bias.data[:] = th.tensor([0.3, -1.0, 2.0])
    _, log_prob, entropy = policy.evaluate_actions(th.zeros(1, 2), th.tensor([0.0]))
    expected = th.distributions.Categorical(logits=bias)
    for found, reference in ((log_prob, expected.log_prob(th.tensor(1))), (entropy, expected.entropy())):
        th.testing.assert_close(*(th.autograd.grad(value.sum(), bias, retain_graph=True) for value in (found, reference)))
    th.testing.assert_close(policy.get_distribution(th.zeros(1, 2)).distribution.probs[0], expected.probs)


def test_entropy_has_a_finite_gradient_under_a_sparse_map_and_masks():
    policy = build(AMPO, Cue(), mirror_map="l2").policy
    policy.score_net.head.bias.data[:] = th.tensor([0.0, 0.3, -9.0])
    policy.evaluate_actions(th.zeros(1, 2), th.tensor([1]), [1, 1, 1])[2].sum().backward()
    assert policy.score_net.head.bias.grad.isfinite().all() and policy.score_net.head.bias.grad.any()


@pytest.mark.parametrize("shared", [True, False])
def test_extract_features(shared):
    policy = build(AMPO, Cue(spaces.Discrete(3)), policy_kwargs={"share_features_extractor": shared}).policy
    features = policy.extract_features(th.tensor([2]))
    assert [part.tolist() for part in ([features] if shared else features)] == [[[0, 0, 1]]] * (1 if shared else 2)


@pytest.mark.parametrize(
    ("agent", "options"), [(AMPO, {}), (AMPO, {"mirror_map": "l2"}), (AMPO, {"mirror_map": Softplus()}), (NPGLogLinear, {})]
)
def test_pretrain_clones_the_demonstrations_frequencies(agent, options):
    model = build(agent, Cue(action_space=spaces.Discrete(3, start=1)), **options)
    observations, actions = np.repeat(Cue().cues, 4, 0), [1, 1, 1, 2, 3, 3, 3, 3]
    assert model.pretrain(observations, actions, n_steps=200) is model
    np.testing.assert_allclose(model.action_probabilities(observations[[0, 4]]), [[0.75, 0.25, 0], [0, 0, 1]], atol=0.04)


def test_pretrain_takes_nested_values_and_masks():
    env = Ends(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]))
    model = build(AMPO, env).pretrain(env.cues, env.answers, n_steps=50)
    np.testing.assert_equal(model.predict(env.cues[1], deterministic=True)[0], env.answers[1])
    masks = np.array([[1, 1, 0, 0, 0, 0]] * 3 + [[1, 1, 1, 0, 0, 0]])
    model = build(AMPO, MaskedBandit()).pretrain(np.zeros((4, 1)), [0, 0, 0, 2], masks, n_steps=100)
    assert model.predict(np.zeros(1), deterministic=True, action_masks=masks[3])[0] == 2  # taken whenever it was legal


@pytest.mark.parametrize(
    ("actions", "masks", "message"),
    [([0], None, "one action for each"), ([0, 3], None, "outside the action space"), ([0, 1], [1, 0, 1], "illegal")],
)
def test_bad_demonstrations_change_nothing(actions, masks, message):
    model = build(AMPO, Cue())
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        model.pretrain(np.ones((2, 2)), actions, masks)
    assert th.equal(weights(model), before)


def test_a_clone_of_the_landers_heuristic_survives_an_ignorant_critic():
    env, steps = Monitor(gym.make("LunarLander-v3")), []
    for seed in range(40):
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            steps.append((observation, heuristic(env, observation)))
            observation, _, terminated, truncated, _ = env.step(steps[-1][1])
            over = terminated or truncated
    model = AMPO("MlpPolicy", "LunarLander-v3", seed=0).pretrain(*map(np.array, zip(*steps, strict=True)))
    before = weights(model)
    assert evaluate_policy(model.learn(10_000), env, 15)[0] > 170
    assert not th.equal(weights(model), before)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("agent", "action_space", "options"),
    [(AMPO, None, {}), (AMPO, spaces.Box(-1, 1, (2,)), {"mirror_map": "tsallis:1.5"}), (NPGLogLinear, None, {})],
)
def test_a_policy_can_be_traced_as_sb3s_export_guide_does_it(agent, action_space, options):
    class Greedy(th.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, observation):
            return self.policy(observation, deterministic=True)

    module, file = Greedy(build(agent, Cue(action_space=action_space), **options).learn(256).policy).eval(), io.BytesIO()
    th.jit.save(th.jit.optimize_for_inference(th.jit.freeze(th.jit.trace(module, th.randn(1, 2)))), file)
    observations = th.randn(7, 2)
    th.testing.assert_close(th.jit.load(io.BytesIO(file.getvalue()))(observations), module(observations), atol=1e-4, rtol=0)


def test_auto_keeps_small_networks_on_the_cpu_and_mps_is_refused():
    small = build(AMPO, Cue()).policy
    convolutional = build(AMPO, Cue(spaces.Box(0, 1, (4, 4, 2), bool)), policy="CnnPolicy").policy
    assert choose_device(th.device("cuda"), True, small).type == "cpu"
    assert choose_device(th.device("cuda"), False, small).type == "cuda"
    assert choose_device(th.device("cuda"), True, convolutional).type == "cuda"
    with pytest.raises(ValueError, match="float64"):
        build(AMPO, Cue(), device="mps")
