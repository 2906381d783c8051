# Each entry lists only what differs from AMPO's defaults.
default:
  policy: MlpPolicy
  n_timesteps: !!float 2e5

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e4

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e4

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: !!float 1.5e+5
  n_envs: 16

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 2e5

LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: !!float 5e5
  n_envs: 8
  n_steps: 128

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  n_envs: 4
  gamma: 0.95

MinAtar/SpaceInvaders-v1: &minatar
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 16
  n_steps: 256
  batch_size: 512
  learning_rate: lin_1e-2
  doubly_robust: true
  score_decay: 0.003
  step_size: divergence:0.01
  gae_lambda: 0.8

MinAtar/Breakout-v1:
  <<: *minatar
  step_size: divergence:0.005
  gae_lambda: 0.85
  policy_kwargs: "dict(normalize_observations=False)"
