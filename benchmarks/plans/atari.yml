# The start of learning from pixels. AMPO's Zoo config holds only the wrappers and the number of envs, and PPO's is tuned.
first_seed: 200
seeds: 3
timesteps: 200_000
eval_episodes: 1
config: zoo
agents: [ppo device=auto label=ppo, ampo device=auto label=ampo]
envs: [PongNoFrameskip-v4, BreakoutNoFrameskip-v4]
