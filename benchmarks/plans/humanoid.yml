# AMPO's defaults on the largest MuJoCo task.
first_seed: 200
seeds: 3
timesteps: 300_000
eval_episodes: 10
agents: [ampo]
envs: [Humanoid-v5]
