# AMPO's defaults, with one part at a time taken out.
first_seed: 100
seeds: 5
eval_episodes: 1
agents:
  - ampo label=defaults
  - "ampo policy_kwargs={optimizer_class: th.optim.Adam} label=Adam"
  - ampo replay_size=0 label=no replay
  - ampo score_decay=0 label=no decay
  - ampo advantage_clip=none label=no clipping
  - ampo step_size=0.3 label=constant step
  - ampo action_weighting=taken label=taken actions
  - "ampo policy_kwargs={layer_norm: false} label=no LayerNorm"
  - "ampo policy_kwargs={normalize_observations: false} label=raw observations"
envs:
  - {id: CartPole-v1, timesteps: 20_000}
  - {id: Pendulum-v1, timesteps: 25_000}
  - {id: MountainCar-v0, timesteps: 20_000}
  - {id: LunarLander-v3, timesteps: 50_000}
  - {id: FrozenLake-v1, timesteps: 40_000}
  - {id: MinAtar/Breakout-v1, timesteps: 40_000}
