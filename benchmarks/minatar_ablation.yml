# AMPO's Zoo configs with centred grids and doubly robust targets, and then without each.
first_seed: 100
seeds: 5
timesteps: 1_000_000
agents:
  - "ampo config=zoo policy_kwargs={normalize_observations: true} label=both"
  - "ampo config=zoo policy_kwargs={normalize_observations: true} doubly_robust=false label=not doubly robust"
  - "ampo config=zoo policy_kwargs={normalize_observations: false} label=raw observations"
envs: [MinAtar/Breakout-v1, MinAtar/SpaceInvaders-v1]
