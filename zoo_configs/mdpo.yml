default:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
