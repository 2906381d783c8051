"""What callbacks, wrappers and adapters meet during a rollout."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from tests.support.envs import Cue, Scripted, build, build_incurious, every_agent


@every_agent
def test_callbacks_see_sb3s_locals_and_may_edit_rewards(agent):
    class Shape(BaseCallback):
        def _on_step(self):
            self.names = set(self.locals)
            self.locals["rewards"] *= -1
            self.model.predict(self.locals["new_obs"])
            return True

        def _on_rollout_end(self):
            self.sizes = [len(batch.returns) for batch in self.locals["rollout_buffer"].get(50)]

    callback = Shape()
    model = build_incurious(agent, Cue()).learn(640, callback)
    wanted = "dones infos new_obs rewards actions clipped_actions obs_tensor rollout_buffer env self n_steps tb_log_name"
    assert callback.names >= {*wanted.split(), "total_timesteps"}
    assert callback.sizes == [50, 14]
    assert model.action_probabilities(np.ones(2))[2] < 0.25


@every_agent
def test_a_stopped_run_goes_on_from_where_the_env_is(agent):
    model = build(agent, Scripted([0.0] * 9), n_steps=4).learn(100, lambda _locals, _: _locals["n_steps"] < 1)
    assert model.learn(4, reset_num_timesteps=False).rollout_buffer.observations.ravel().tolist() == [2, 3, 4, 5]


@every_agent
def test_the_buffer_holds_what_the_agent_acted_on(agent):
    env, seen = VecNormalize(make_vec_env(lambda: Cue(spaces.Box(4, 7, (2,), np.uint8)))), []
    model = build_incurious(agent, env).learn(512, lambda variables, _: seen.append(variables["obs"].copy()) or True)
    np.testing.assert_array_equal(model.rollout_buffer.observations, seen[-64:])
    assert model.predict(env.normalize_obs(np.array([[4, 4], [7, 7]])), deterministic=True)[0].tolist() == [0, 2]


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
