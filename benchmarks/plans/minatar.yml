# AMPO's defaults on the two games that breakout_ppo.yml and invaders_ppo.yml have a tuned PPO for.
first_seed: 100
seeds: 3
timesteps: 1_000_000
eval_episodes: 5
agents: ["ampo n_envs=8 label=ampo"]
envs: [MinAtar/Breakout-v1, MinAtar/SpaceInvaders-v1]
