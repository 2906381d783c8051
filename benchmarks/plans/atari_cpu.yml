# AMPO's runs from atari.yml, which a CPU can do in about twelve minutes each.
first_seed: 200
seeds: 3
timesteps: 200_000
eval_episodes: 1
config: zoo
agents: [ampo device=auto label=ampo]
envs: [PongNoFrameskip-v4, BreakoutNoFrameskip-v4]
