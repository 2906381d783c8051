# Box actions through bins, with AMPO's Zoo configs.
first_seed: 100
seeds: 5
eval_episodes: 30
config: zoo
agents: [ampo]
envs:
  - {id: Pendulum-v1, timesteps: 100_000}
  - {id: LunarLanderContinuous-v3, timesteps: 500_000}
