# Ant with the seeds and budget of mujoco.yml, under its entry in zoo_configs/ampo.yml.
first_seed: 200
seeds: 3
timesteps: 300_000
eval_episodes: 10
config: zoo
agents: [ampo]
envs: [Ant-v5]
