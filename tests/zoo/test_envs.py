import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ampo import AMPO
from sb3_ampo.zoo import envs
from tests.support.envs import Scripted, build


def test_an_evaluation_that_does_not_end_is_cut_and_says_so(monkeypatch):
    monkeypatch.setattr(envs, "STEP_LIMIT", 8)
    monkeypatch.setattr(envs, "STEP_LIMIT_AFTER_A_CUT", 3)
    monitor = Monitor(Scripted([1.0] * 100))
    env = DummyVecEnv([lambda: envs.EvaluationLimit(monitor, monitor)])
    with pytest.warns(UserWarning, match="only its return up to the cut"):
        assert evaluate_policy(build(AMPO, env), env, 2, return_episode_rewards=True) == ([8, 3], [8, 3])
