# The AMPO paper's experiment: mirror maps beside MDPO, all with their defaults.
first_seed: 100
seeds: 3
timesteps: 40_960
eval_episodes: 3
agents:
  - ampo label=entropy
  - ampo mirror_map=l2 label=l2
  - ampo mirror_map=tsallis:0.5 label=tsallis:0.5
  - ampo mirror_map=tsallis:1.5 label=tsallis:1.5
  - ampo mirror_map=hyperbolic:1 label=hyperbolic:1
  - mdpo
envs: [CartPole-v1, Acrobot-v1]
