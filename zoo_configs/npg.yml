# Each entry lists only what differs from NPGLogLinear's defaults.
default:
  policy: LinearPolicy
  n_timesteps: !!float 2e5

CartPole-v1:
  policy: LinearPolicy
  n_timesteps: !!float 5e4

Acrobot-v1:
  policy: LinearPolicy
  n_timesteps: !!float 1e5

FrozenLake-v1: &lake
  policy: LinearPolicy
  n_timesteps: !!float 3e5

FrozenLake8x8-v1: *lake

CliffWalking-v1:
  policy: LinearPolicy
  n_timesteps: !!float 2e5

Taxi-v4:
  policy: LinearPolicy
  n_timesteps: !!float 4e5
