"""Every kind of batched env gives an agent what ``DummyVecEnv`` gives it from the same seeded envs."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import supersuit
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector
from pettingzoo import ParallelEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_ampo import AMPO, BatchedEnv
from sb3_ampo.spaces.adaptation import adapt_env
from tests.support.envs import AGENTS, build

pytestmark = pytest.mark.filterwarnings("ignore:The environment is already wrapped", "ignore:The `render_mode` attribute")
N_ENVS, N_STEPS = 3, 24


class Drift(gym.Env):
    """Random episodes of 1 to 5 steps that end either way. Actions change nothing, so two runs can be compared."""

    observation_space, action_space = spaces.Box(1, 2, (2,)), spaces.Discrete(2)

    def observe(self):
        return self.np_random.uniform(1, 2, 2).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.terminates = self.np_random.integers(1, 6), bool(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        assert self.left > 0
        self.left -= 1
        over = not self.left
        return self.observe(), float(self.np_random.integers(2, 9)), over and self.terminates, over and not self.terminates, {}


class Keyed(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Drift())
        self.observation_space = spaces.Dict(x=Drift.observation_space)

    def observation(self, observation):
        return {"x": observation}


class Lives(gym.Wrapper):
    """As ``EpisodicLifeEnv``: every step ends an episode, but the env inside is reset only when it ends."""

    over = True

    def reset(self, **kwargs):
        if self.over or kwargs.get("seed") is not None:
            self.last = self.env.reset(**kwargs)[0]
        return self.last, {}

    def step(self, action):
        self.last, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return self.last, reward, True, False, info


def in_tensors(env):
    pytest.importorskip("numpy", minversion="2.1")  # Gymnasium's wrapper needs it
    return vector.NumpyToTorch(env)


def kind(base, wrapper=None, **options):
    return lambda make: (wrapper or (lambda env: env))(base([make] * N_ENVS, **options))


KINDS = {
    f"{base.__name__}-{mode.value}": kind(base, autoreset_mode=mode)
    for base in (SyncVectorEnv, AsyncVectorEnv)
    for mode in AutoresetMode
}
KINDS |= {f"wrapped-{mode.value}": kind(SyncVectorEnv, VectorWrapper, autoreset_mode=mode) for mode in AutoresetMode}
KINDS |= {f"listed-{mode.value}": kind(SyncVectorEnv, vector.DictInfoToList, autoreset_mode=mode) for mode in AutoresetMode}
KINDS |= {
    "unshared": kind(AsyncVectorEnv, shared_memory=False),
    "unshared-wrapped": kind(AsyncVectorEnv, VectorWrapper, shared_memory=False),
    "torch": kind(SyncVectorEnv, in_tensors),
    "torch-Disabled": kind(SyncVectorEnv, in_tensors, autoreset_mode="Disabled"),
}
every_kind = pytest.mark.parametrize("name", KINDS)
late = KINDS["wrapped-NextStep"]


def dummy(make=Drift):
    return DummyVecEnv([lambda: Monitor(make())] * N_ENVS)


def collect(env, n_steps=N_STEPS, agent=AMPO, **options):
    """A model with one rollout in its buffer, and no update."""
    model = build(agent, env, n_steps=n_steps, **options)
    model.train = lambda: None
    return model.learn(1)


def experience(model):
    buffer = model.rollout_buffer
    rollout = buffer.rollout()
    finals = rollout.final_observations
    finals = {key: leaf.numpy() for key, leaf in finals.items()} if isinstance(finals, dict) else finals.numpy()
    return buffer.observations, buffer.rewards, buffer.episode_starts, sorted(buffer._cut_off), finals


def episodes(model):
    return [(episode["r"], episode["l"]) for episode in model.ep_info_buffer]


def assert_logged_as(model, reference):
    """A batch that resets late runs a little further, so it may log more episodes, but only real ones."""
    logged, short, long = episodes(model), episodes(collect(reference())), episodes(collect(reference(), 2 * N_STEPS))
    assert short
    assert all(short.count(episode) <= logged.count(episode) <= long.count(episode) for episode in short + logged)


def evaluation(model, env):
    env.seed(5)
    return sorted(zip(*evaluate_policy(model, env, 12, return_episode_rewards=True), strict=True))


@every_kind
def test_transitions_stacks_bootstraps_and_statistics_are_those_of_dummy_vec_env(name):
    def stacked(env):
        return VecMonitor(VecFrameStack(env, 3))

    env = stacked(BatchedEnv(KINDS[name](Drift)))
    model, reference = collect(env), collect(stacked(dummy()))
    assert reference.rollout_buffer._cut_off
    np.testing.assert_equal(experience(model), experience(reference))
    assert_logged_as(model, lambda: stacked(dummy()))
    assert evaluation(model, env) == evaluation(model, stacked(dummy()))
    env.close()


@pytest.mark.parametrize("name", ["SyncVectorEnv-NextStep", "SyncVectorEnv-SameStep", "wrapped-NextStep", "torch", "unshared"])
@pytest.mark.parametrize("order", ["first", "last"])
def test_so_are_stacks_of_dicts(name, order):
    env = VecFrameStack(BatchedEnv(KINDS[name](Keyed)), 2, order)
    np.testing.assert_equal(experience(collect(env)), experience(collect(VecFrameStack(dummy(Keyed), 2, order))))
    env.close()


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_takes_a_batch_that_resets_late_as_it_is(agent):
    model = collect(late(Drift), agent=agent)
    np.testing.assert_equal(experience(model), experience(collect(dummy(), agent=agent)))
    assert_logged_as(model, dummy)


def test_an_evaluation_env_that_no_agent_has_seen_counts_real_steps():
    model = build(AMPO, dummy())
    assert evaluation(model, VecMonitor(BatchedEnv(late(Drift)))) == evaluation(model, dummy())


def test_later_rollouts_hold_real_transitions_and_know_how_far_each_episode_is():
    class Counting(Drift):
        def observe(self):
            self.steps += 1
            return np.float32([self.steps, self.left])

        def reset(self, **kwargs):
            self.steps = -1
            return super().reset(**kwargs)

    model = collect(late(Counting), 6)
    for _ in range(20):
        rollout = model.learn(1, reset_num_timesteps=False).rollout_buffer.rollout()
        assert rollout.episode_steps.tolist() == rollout.observations[:, 0].tolist()
        assert (rollout.observations[:, 1] > 0).all()
        assert all(final[1] == 0 for final in model.rollout_buffer._cut_off.values())


@pytest.mark.parametrize("make", [Drift, Keyed])
def test_vec_normalize_measures_only_what_it_would_under_dummy_vec_env(make):
    inner = BatchedEnv(late(make))
    env, actions = VecNormalize(inner, gamma=0.5), np.zeros(N_ENVS, int)
    env.seed(0)
    env.reset()
    seen, returns, running = list(env.old_obs["x"] if make is Keyed else env.old_obs), [], np.zeros(N_ENVS)
    while len(returns) < 100 or inner.idle.any():
        real = ~inner.idle
        dones = env.step(actions)[2]
        seen.extend((env.old_obs["x"] if make is Keyed else env.old_obs)[~inner.idle])
        running = running / 2 + env.old_reward
        returns.extend(running[real])
        running[dones] = 0
    moments = env.obs_rms["x"] if make is Keyed else env.obs_rms
    np.testing.assert_allclose([moments.mean, moments.var], [np.mean(seen, 0), np.var(seen, 0)], rtol=1e-4)
    np.testing.assert_allclose([env.ret_rms.mean, env.ret_rms.var], [np.mean(returns), np.var(returns)], rtol=1e-4)


def test_members_that_end_together_spend_no_step_on_it():
    ours, theirs = BatchedEnv(VectorWrapper(SyncVectorEnv([Drift]))), DummyVecEnv([Drift])
    np.testing.assert_equal(*(experience(collect(VecFrameStack(VecNormalize(env), 2))) for env in (ours, theirs)))


def test_a_reset_just_after_an_end_is_a_real_one_without_shared_memory():
    env = BatchedEnv(KINDS["unshared-wrapped"](Drift))
    env.seed(0)
    env.reset()
    while not env.idle.any():
        env.step(np.zeros(N_ENVS, int))
    np.testing.assert_equal(experience(collect(env)), experience(collect(dummy())))
    env.close()


def test_the_envs_own_autoreset_mode_counts_over_shared_metadata():
    env = KINDS["SyncVectorEnv-SameStep"](Drift)
    env.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP  # what building a second env does under Gymnasium 1.2.0
    np.testing.assert_equal(experience(collect(env)), experience(collect(dummy())))


@pytest.mark.parametrize("name", [name for name in KINDS if not name.startswith(("Async", "unshared-"))])
@pytest.mark.parametrize("monitor", [Monitor, gym.wrappers.RecordEpisodeStatistics])
def test_a_members_monitor_decides_what_is_logged(name, monitor):
    model = collect(KINDS[name](lambda: gym.wrappers.ClipReward(monitor(Drift()), -1, 1)))
    assert (model.rollout_buffer.rewards == 1).all()
    assert_logged_as(model, dummy)
    assert evaluation(model, model.env) == evaluation(model, dummy())
    model.env.close()


@pytest.mark.parametrize("monitor", [Monitor, gym.wrappers.RecordEpisodeStatistics])
def test_a_lost_life_is_not_logged_as_an_episode(monitor):
    assert_logged_as(collect(KINDS["SyncVectorEnv-NextStep"](lambda: Lives(monitor(Drift())))), dummy)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_wrappers_statistics_decide_what_is_logged(mode):
    env = vector.ClipReward(vector.RecordEpisodeStatistics(SyncVectorEnv([Drift] * N_ENVS, autoreset_mode=mode)), -1, 1)
    assert_logged_as(collect(env), dummy)


def test_an_env_that_speaks_in_tensors_gets_tensors():
    class Strict(VectorWrapper):
        def step(self, actions):
            assert isinstance(actions, th.Tensor)
            return self.env.step(actions)

    assert (collect(Strict(in_tensors(gym.make_vec("CartPole-v1", 2)))).rollout_buffer.rewards == 1).all()


class Game(ParallelEnv):
    """One player of ``Drift``, who may take only action ``left % 2``."""

    metadata, render_mode, possible_agents = {"name": "game"}, None, ["player"]

    def __init__(self, masked=False):
        self.inner, self.masked = Drift(), masked

    def observation_space(self, agent):
        return Drift.observation_space

    def action_space(self, agent):
        return Drift.action_space

    def infos(self):
        return {"player": {"action_mask": np.eye(2)[self.inner.left % 2]} if self.masked else {}}

    def reset(self, seed=None, options=None):
        self.agents = ["player"]
        return {"player": self.inner.reset(seed=seed)[0]}, self.infos()

    def step(self, actions):
        assert not self.masked or actions["player"] == self.inner.left % 2, "illegal action"
        return *({"player": value} for value in self.inner.step(0)[:4]), self.infos()


def suit(base_class, masked=False, num_cpus=0):
    return supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(Game(masked)), N_ENVS, num_cpus, base_class)


@pytest.mark.parametrize("base_class", ["gymnasium", "stable_baselines3"])
def test_supersuits_envs_give_what_dummy_vec_env_does(base_class):
    model, reference = collect(adapt_env(suit(base_class))), collect(dummy())
    np.testing.assert_equal(experience(model), experience(reference))
    assert episodes(model) == episodes(reference)


def test_so_they_do_under_sb3s_wrappers():
    model, reference = (collect(VecMonitor(VecFrameStack(env, 2))) for env in (suit("stable_baselines3"), dummy()))
    np.testing.assert_equal(experience(model), experience(reference))
    assert episodes(model) == episodes(reference)


@pytest.mark.parametrize("make", [partial(suit, "gymnasium"), partial(suit, "stable_baselines3", num_cpus=2)])
def test_supersuits_info_masks_are_obeyed(make):
    model = build(AMPO, adapt_env(make(masked=True)), n_steps=16).learn(48, use_masking=True)
    assert model.rollout_buffer.legal.mean() == 0.5
    model.env.close()
