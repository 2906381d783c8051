# AMPO's defaults on the largest MuJoCo task, with a third of mujoco.yml's budget.
first_seed: 200
seeds: 3
timesteps: 100_000
eval_episodes: 10
agents: [ampo]
envs: [Humanoid-v5]
