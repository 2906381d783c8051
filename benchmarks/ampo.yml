# AMPO's defaults at the budgets that the other files do not cover.
first_seed: 100
seeds: 5
agents: [ampo]
envs:
  - {id: Acrobot-v1, timesteps: 50_000}
  - {id: LunarLander-v3, timesteps: 200_000}
