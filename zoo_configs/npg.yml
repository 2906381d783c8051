default:
  policy: LinearPolicy
  n_timesteps: !!float 1e5
