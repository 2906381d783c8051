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

MountainCar-v0:
  policy: LinearPolicy
  n_timesteps: !!float 1.5e+5
  n_envs: 16
  n_steps: 64
  features: tiles

Pendulum-v1:
  policy: LinearPolicy
  n_timesteps: !!float 1.5e+5
  n_envs: 8
  n_steps: 128
  gamma: 0.95

FrozenLake-v1:
  policy: LinearPolicy
  n_timesteps: !!float 1e5

FrozenLake8x8-v1:
  policy: LinearPolicy
  n_timesteps: !!float 3e5

CliffWalking-v1:
  policy: LinearPolicy
  n_timesteps: !!float 2e5
  env_kwargs:
    max_episode_steps: 1000  # the env has no limit of its own, and a greedy policy can loop

Taxi-v4:
  policy: LinearPolicy
  n_timesteps: !!float 1e5
