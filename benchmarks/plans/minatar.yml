# AMPO's defaults on two MinAtar games.
first_seed: 200
seeds: 3
timesteps: 1_000_000
eval_episodes: 30
agents: [ampo]
envs: [MinAtar/SpaceInvaders-v1, MinAtar/Breakout-v1]
