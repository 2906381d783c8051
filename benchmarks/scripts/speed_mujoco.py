"""What a step of MuJoCo costs AMPO's defaults, PPO's under VecNormalize, and SAC's."""

import numpy as np
from stable_baselines3 import SAC

from benchmarks.measuring import build_agent, publish, quartiles, seconds_per_step, use_one_thread
from sb3_ampo.experiments.report import markdown_table

ENVS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5")
N_ROUNDS, ROUND_STEPS, SAC_STEPS = 3, 2048, 100


def row(env: str) -> list[str]:
    # AMPO's update has its full size once there are 32 rollouts to replay.
    ampo, ppo = build_agent(env, "ampo").learn(8192), build_agent(env, "ppo normalize=true").learn(1)
    turns = [(ampo, ROUND_STEPS), (ppo, ROUND_STEPS), (SAC("MlpPolicy", env, device="cpu").learn(110), SAC_STEPS)]
    ours, usual, sac = np.array([[seconds_per_step(*turn) for turn in turns] for _ in range(N_ROUNDS)]).T
    return [env, f"{1 / np.median(usual):,.0f}", quartiles(ours / usual), quartiles(sac / usual)]


if __name__ == "__main__":
    use_one_thread()
    table = markdown_table(["Env", "PPO's steps/s", "AMPO", "SAC"], [row(env) for env in ENVS])
    publish("speed_mujoco", {f"CPU time for a step, in times PPO's: median of {N_ROUNDS} rounds (quartiles)": table})
