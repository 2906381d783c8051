# MDPO's defaults, with a budget for each task.
default:
  policy: MlpPolicy
  n_timesteps: !!float 2e5

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e4

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
