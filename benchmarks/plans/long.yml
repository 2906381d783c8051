# The defaults in a long run, on a game that they were not tuned on.
first_seed: 100
seeds: 1
timesteps: 2_000_000
eval_episodes: 10
agents: ["ampo n_envs=8 label=ampo"]
envs: [MinAtar/SpaceInvaders-v1]
