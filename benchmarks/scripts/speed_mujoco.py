"""What a step of MuJoCo or DeepMind Control costs AMPO's defaults, PPO's under VecNormalize, and SAC's."""

import numpy as np

from benchmarks.measuring import build_agent, publish, quartiles, seconds_per_step, use_one_thread
from benchmarks.scoring.tasks import TUNING
from sb3_ampo.experiments.report import markdown_table

ENVS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5")
CONTROL = [task for task in TUNING if "Dmc" in task.env]
N_ROUNDS, ROUND_STEPS, SAC_STEPS = 3, 2048, 100
SECOND_CRITIC = "settings={pessimism: 0.4}"  # which the defaults add after 50,000 steps


def row(name: str, env: str, options: str = "") -> list[str]:
    # AMPO's update has its full size once there are 32 rollouts to replay.
    turns = [
        (build_agent(env, f"ampo {options}").learn(8192), ROUND_STEPS),
        (build_agent(env, f"ampo {SECOND_CRITIC} {options}").learn(8192), ROUND_STEPS),
        (build_agent(env, f"ppo normalize=true {options}").learn(1), ROUND_STEPS),
        (build_agent(env, f"sac {options}").learn(110), SAC_STEPS),
    ]
    young, grown, usual, sac = np.array([[seconds_per_step(*turn) for turn in turns] for _ in range(N_ROUNDS)]).T
    return [name, f"{1 / np.median(usual):,.0f}", *(quartiles(seconds / usual) for seconds in (young, grown, sac))]


if __name__ == "__main__":
    use_one_thread()
    rows = [row(env, env) for env in ENVS] + [row(task.name, task.env, f"env_kwargs={task.env_kwargs}") for task in CONTROL]
    table = markdown_table(["Env", "PPO's steps/s", "AMPO", "With its second critic", "SAC"], rows)
    publish("speed_mujoco", {f"CPU time for a step, in times PPO's: median of {N_ROUNDS} rounds (quartiles)": table})
