"""What people rely on in any SB3 model: assigning options, copying, editing rollouts, and subclassing policies."""

import copy
import io
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

from sb3_ampo import AMPO, MDPO, NPGLogLinear
from sb3_ampo.learning import stepping
from tests.support.envs import AGENTS, Cue, MaskedBandit, Scripted, build
from tests.support.runs import logged, weights

every_agent = pytest.mark.parametrize("agent", AGENTS)


class At(BaseCallback):
    """Calls a function of the model at each rollout's end, or at each step."""

    def __init__(self, rollout_end=None, step=None):
        super().__init__()
        self.rollout_end, self.step = rollout_end, step

    def _on_step(self):
        if self.step:
            self.step(self.model)
        return True

    def _on_rollout_end(self):
        if self.rollout_end:
            self.rollout_end(self.model)


SHARED_CHANGES = {"step_size": 0.5, "n_steps": 32, "gamma": 0.5, "gae_lambda": 0.3, "ent_coef": 0.5, "baseline": False}
NEURAL_CHANGES = {"learning_rate": 1e-5, "n_epochs": 2, "batch_size": 16, "mirror_map": "l2", "score_decay": 0.5}
NEURAL_CHANGES |= {"replay_size": 0, "doubly_robust": True, "max_grad_norm": 1e-9, "advantage_clip": 0.1}
CHANGES = [(agent, *change) for agent in (AMPO, NPGLogLinear) for change in SHARED_CHANGES.items()]
CHANGES += [(AMPO, *change) for change in NEURAL_CHANGES.items()]
CHANGES += [(MDPO, "step_size", 0.5), (NPGLogLinear, "oracle", "lstd"), (NPGLogLinear, "ridge", 1.0)]


@pytest.mark.parametrize(("agent", "name", "value"), CHANGES)
def test_an_assigned_option_does_what_the_argument_does(agent, name, value):
    def run(assign, **options):
        model = build(agent, "CartPole-v1", **options)
        if assign:
            setattr(model, name, value)
        return th.cat([weight.ravel() for weight in model.learn(128).policy.parameters()])

    assert th.equal(run(True), run(False, **{name: value}))
    assert not th.equal(run(True), run(False))


@every_agent
def test_a_callback_may_assign_options(agent, tmp_path):
    def change(model):
        model.step_size, model.n_steps = model.step_size / 2, model.n_steps // 2

    model = build(agent, "CartPole-v1", step_size=0.4)
    model.set_logger(configure(str(tmp_path), []))
    model.learn(64 + 32 + 16, At(change))
    assert (model.num_timesteps, model.rollout_buffer.buffer_size) == (112, 16)
    assert model.logger.name_to_value["train/step_size"] == 0.05


def test_the_later_of_lr_schedule_and_learning_rate_wins(tmp_path):
    model = build(AMPO, Cue())
    model.lr_schedule = lambda _: 0.25e-3
    assert logged(model, tmp_path, 64)["train/learning_rate"] == [0.25e-3]
    model.learning_rate = "5e-4"
    assert logged(model, tmp_path, 64)["train/learning_rate"] == [5e-4]


@every_agent
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("gamma", 2, ValueError),
        ("n_bins", 3, ValueError),
        ("clip_range", 0.1, AttributeError),
        ("policy_kwargs", {1: 2}, ValueError),
    ],
)
def test_an_assignment_that_cannot_take_effect_is_refused(agent, name, value, error):
    model = build(agent, Cue(action_space=spaces.Box(-1, 1, (1,))))
    with pytest.raises(error, match=name):
        setattr(model, name, value)
    assert getattr(model, name, None) != value


def test_assigned_options_that_clash_are_refused_before_any_step():
    model = build(AMPO, Cue(), doubly_robust=True)
    model.action_weighting = "taken"
    with pytest.raises(ValueError, match="doubly_robust"):
        model.learn(64)
    assert model.num_timesteps == 0


@every_agent
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_whole_and_shares_nothing(agent, clone, tmp_path):
    options = {"oracle": "td"} if agent is NPGLogLinear else {}
    model = build(agent, "CartPole-v1", learning_rate="geometric:1e-3,1.5", tensorboard_log=str(tmp_path), **options)
    twin, before = clone(model.learn(128)), weights(model)
    twin.learn(128, reset_num_timesteps=False)
    assert th.equal(weights(model), before)
    assert th.equal(weights(model.learn(128, reset_num_timesteps=False)), weights(twin))


class Unrestorable:
    def __call__(self, progress):
        return 1e-3

    def __reduce__(self):
        return int, ("1", 2, 3)


@every_agent
def test_a_keyword_replaces_a_schedule_that_cannot_be_restored(agent):
    build(agent, Cue(), step_size=Unrestorable()).save(file := io.BytesIO())
    with pytest.raises(ValueError, match="cannot be restored"):
        agent.load(file)
    assert agent.load(file, step_size=0.25).step_size == 0.25


def forbidding_policies(base):
    """Each way of keeping a policy from action 2."""
    penalty = th.tensor([0.0, 0.0, -50.0])

    class Forward(base):
        def forward(self, obs, deterministic=False):
            actions, values, log_probs = super().forward(obs, deterministic)
            return actions.clamp(max=1), values, log_probs

    class Probabilities(base):
        def probabilities(self, obs, legal=None):
            return super().probabilities(obs, penalty == 0)

    class Scores(base):
        def scores(self, obs):
            return super().scores(obs) + penalty

    class ScoresFrom(base):
        def scores_from(self, *arguments):
            return super().scores_from(*arguments) + penalty

    return [Forward, Probabilities, Scores, ScoresFrom]


@every_agent
@pytest.mark.parametrize("way", range(4))
def test_acting_honours_a_subclass(agent, way):
    base = agent.policy_aliases["LinearPolicy" if agent is NPGLogLinear else "MlpPolicy"]
    env, taken = Cue(), []
    model = build(agent, env, policy=forbidding_policies(base)[way])
    model.learn(640, lambda variables, _: taken.extend(variables["actions"]) or True)
    assert set(taken) == {0, 1}
    assert model.rollout_buffer.actions.ravel().tolist() == taken[-64:]
    assert model.predict(env.cues[0], deterministic=True)[0] == 0


def test_acting_honours_hooks_and_predict_honours_its_override():
    model = build(AMPO, Cue())
    model.policy.score_net.head.register_forward_hook(lambda _, __, output: output + th.tensor([0.0, 50.0, 0.0]))
    model.policy._predict = lambda obs, deterministic: th.tensor([2])
    assert (model.learn(64).rollout_buffer.actions == 1).all()
    assert model.predict(np.zeros(2))[0] == 2


@every_agent
def test_weights_set_during_a_rollout_act_at_once(agent):
    def prefer_action_1(model):
        policy = model.policy
        (policy.theta[0] if agent is NPGLogLinear else policy.score_net.head.bias.data)[1] = 1000

    assert (build(agent, Cue()).learn(64, At(step=prefer_action_1)).rollout_buffer.actions[1:] == 1).all()


@pytest.mark.parametrize(("agent", "options"), [(AMPO, {}), (MDPO, {"mirror_map": "l2"}), (NPGLogLinear, {"oracle": "td"})])
def test_seeding_the_global_generators_changes_nothing(agent, options):
    def disturb(model):
        np.random.seed(42)
        th.manual_seed(42)
        model.predict(np.zeros(2))

    calm, disturbed = (build(agent, Cue(), **options).learn(192, callback) for callback in (None, At(step=disturb)))
    assert th.equal(weights(calm), weights(disturbed))
    samples = [(disturb(calm), calm.predict(np.zeros((40, 2)))[0].tolist())[1] for _ in range(2)]
    assert samples[0] != samples[1]


@every_agent
@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("recompute", [True, False])
def test_rewards_edited_at_a_rollouts_end_count_like_the_envs_own(agent, n_envs, recompute):
    def negate(model):
        buffer, before = model.rollout_buffer, model.rollout_buffer.returns.copy()
        buffer.rewards *= -1
        if recompute:
            buffer.compute_returns_and_advantage(th.zeros(n_envs), model._last_episode_starts)
            np.testing.assert_allclose(buffer.returns, -before, atol=1e-5)

    edited = build(agent, make_vec_env(Cue, n_envs)).learn(192 * n_envs, At(negate))
    negative = build(agent, make_vec_env(lambda: Cue(reward_scale=-1), n_envs)).learn(192 * n_envs)
    assert th.equal(weights(edited), weights(negative))  # later updates replay the earlier rollouts


@pytest.mark.parametrize(
    ("agent", "options"), [(AMPO, {"replay_size": 0}), (NPGLogLinear, {}), (NPGLogLinear, {"oracle": "lstd"})]
)
@pytest.mark.parametrize("column", ["returns", "advantages"])
def test_edited_returns_or_advantages_count(agent, options, column):
    def favour_action_1(model):
        getattr(model.rollout_buffer, column)[:] += 3 * (model.rollout_buffer.actions[..., 0] == 1)

    model = build(agent, Cue(), **options).learn(640, At(favour_action_1))
    assert model.predict(np.array(Cue().cues), deterministic=True)[0].tolist() == [1, 1]


@every_agent
def test_the_buffer_holds_what_the_agent_acted_on(agent):
    env, seen = VecNormalize(make_vec_env(lambda: Cue(spaces.Box(4, 7, (2,), np.uint8)))), []
    model = build(agent, env).learn(960, lambda variables, _: seen.append(variables["obs"].copy()) or True)
    np.testing.assert_array_equal(model.rollout_buffer.observations, seen[-64:])
    assert model.predict(env.normalize_obs(np.array([[4, 4], [7, 7]])), deterministic=True)[0].tolist() == [0, 2]


def test_one_hot_features_refuse_observations_that_a_wrapper_has_changed():
    env = gym.wrappers.TransformObservation(Cue(spaces.Box(0, 3, (1,), int)), lambda obs: obs, None)
    model = build(NPGLogLinear, VecNormalize(DummyVecEnv([lambda: env])), features="one_hot")
    with pytest.raises(ValueError, match="whole observations"):
        model.learn(64)


class BareAdapter(VecEnvWrapper):
    """Like other libraries' adapters, it has no working ``has_attr``, and it writes each observation into one array."""

    def __init__(self):
        self.venv, self.num_envs, self.render_mode = object(), 2, None
        self.observation_space, self.action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)
        self.observations = np.zeros((2, 1), np.float32)

    def reset(self):
        return self.observations

    def step_async(self, actions):
        self.observations += 1

    def step_wait(self):
        return self.observations, np.ones(2), np.zeros(2, np.uint8), [{}, {}]


@every_agent
def test_an_adapter_that_reuses_its_arrays_and_lacks_has_attr(agent):
    model = build(agent, BareAdapter(), n_steps=4, seed=None).learn(8)
    assert model.rollout_buffer.observations[:, 0, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "space",
    [spaces.Box(0, 9, (2,), np.int64), spaces.Box(-50, 90, (2,)), spaces.Box(0, 1, (2, 2, 2), bool), spaces.Discrete(3)],
)
def test_a_users_extractor_gets_the_inputs_that_ppo_gives_it(space):
    class Spy(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 1)

        def forward(self, observations):
            self.seen = observations
            return observations.flatten(1)[:, :1]

    env, options = Cue(space), {"policy_kwargs": {"features_extractor_class": Spy}}
    ours, ppo = build(AMPO, env, **options).learn(128), PPO("MlpPolicy", env, **options)
    for model in (ours, ppo):
        model.predict(np.array(env.cues))
    assert th.equal(ours.policy.features_extractor.seen, ppo.policy.features_extractor.seen)


@every_agent
def test_budgets_and_arguments_that_ppo_takes(agent):
    model = build(agent, Cue(), use_sde=False, sde_sample_freq=-1, target_kl=None, step_size="lin_0.1")
    assert model.learn(200 / 3).num_timesteps == 128
    assert model.learn(float("inf"), StopTrainingOnMaxEpisodes(70)).num_timesteps == 70
    assert model.logger.name_to_value["train/step_size"] == 0.1


@every_agent
def test_set_env_warns_once_if_it_drops_vec_normalize(agent):
    model = build(agent, VecNormalize(make_vec_env(Cue))).learn(64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.set_env(VecNormalize(make_vec_env(Cue)))
        model.set_env(Cue())
        model.learn(64)
    assert sum("VecNormalize" in str(warning.message) for warning in caught) == 1


@every_agent
def test_every_entry_of_the_state_dict_can_be_averaged_and_perturbed(agent):
    model, other = build(agent, MaskedBandit()).learn(128), build(agent, MaskedBandit())
    other.set_parameters(model.get_parameters())
    assert other.policy.trained_with_masks
    state = model.policy.state_dict()
    mean = {key: th.stack([value, value]).mean(0) + 1e-3 * th.randn_like(value) for key, value in state.items()}
    model.policy.load_state_dict(mean)
    assert model.policy.trained_with_masks
    assert weights(model.learn(64)).isfinite().all()


@every_agent
def test_the_last_updates_metrics_stay_readable_and_are_written_once(agent, tmp_path):
    model = build(agent, Cue(), step_size="geometric:1,2")
    assert logged(model, tmp_path, 128)["train/step_size"] == [1, 2]
    assert model.logger.name_to_value["train/step_size"] == 2
    model.learn(64)
    assert (tmp_path / "progress.csv").read_text().count("\n") == 1 + 3 + 2
    assert sum("2.0" in line.split(",") for line in (tmp_path / "progress.csv").read_text().splitlines()) == 1


@every_agent
@pytest.mark.parametrize("n_before", [0, 128])
def test_an_interrupted_update_leaves_no_trace(agent, n_before, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = build(agent, "CartPole-v1").learn(n_before)
    twins = []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stepping, "log_movement", interrupt)  # the last thing that an update does
        model.learn(64, At(lambda model: twins.append(copy.deepcopy(model))), reset_num_timesteps=False)
    assert model._n_updates == twins[0]._n_updates
    assert th.equal(*(weights(run.learn(192, reset_num_timesteps=False)) for run in (model, twins[0])))


def test_the_buffers_inherited_methods_work():
    buffer = build(AMPO, Cue(action_space=spaces.Discrete(3, start=-1)), n_steps=2).rollout_buffer
    step = (np.float32([[1, 2]]), np.array([1]), np.ones(1), np.ones(1), th.ones(1, 1), th.zeros(1))
    buffer.extend(*([column] * 2 for column in step))
    samples = buffer.sample(5)
    assert buffer.size() == 2
    assert (samples.observations.tolist(), samples.actions.tolist()) == ([[1, 2]] * 5, [[2]] * 5)


@every_agent
def test_checkpoint_callback_saves_the_replay(agent, tmp_path):
    model = build(agent, Scripted([1.0] * 5)).learn(192, CheckpointCallback(150, str(tmp_path), save_replay_buffer=True))
    model.load_replay_buffer(path := tmp_path / "rl_model_replay_buffer_150_steps.pkl")
    assert model.replay_buffer.size() == (0 if agent is NPGLogLinear else 128)
    with pytest.raises(ValueError, match="other spaces"):
        build(agent, Cue()).load_replay_buffer(path)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_subclass_may_set_the_default_rollout_and_step(agent):
    class Mine(agent):
        default_rollout_size, default_divergence = 48, 0.005

    model = Mine(next(iter(agent.policy_aliases)), Cue()).learn(1)
    assert (model.num_timesteps, model._stepper().amount) == (48, pytest.approx(0.005))
