# AMPO's Zoo config on the two games that breakout_ppo.yml and invaders_ppo.yml have a tuned PPO for.
first_seed: 100
seeds: 3
timesteps: 1_000_000
eval_episodes: 5
config: zoo
agents: [ampo]
envs: [MinAtar/Breakout-v1, MinAtar/SpaceInvaders-v1]
