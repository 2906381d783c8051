# Whether defaults that were tuned on short runs let a long one go on improving.
first_seed: 200
seeds: 1
timesteps: 2_000_000
eval_episodes: 10
agents: [ampo]
envs: [HalfCheetah-v5, Ant-v5]
