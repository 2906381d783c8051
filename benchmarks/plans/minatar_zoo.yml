# The games, seeds and budget of minatar.yml, under their entries in zoo_configs/ampo.yml.
first_seed: 200
seeds: 3
timesteps: 1_000_000
eval_episodes: 30
config: zoo
agents: [ampo]
envs: [MinAtar/SpaceInvaders-v1, MinAtar/Breakout-v1]
