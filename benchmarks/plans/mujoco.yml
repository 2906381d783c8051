# AMPO's defaults on MuJoCo.
first_seed: 200
seeds: 3
timesteps: 300_000
eval_episodes: 10
agents: [ampo]
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5]
