# The paper's update, AMPO.LITERAL, with a step and a fit that were chosen on CartPole. Pass it as --conf-file.
# The step applies to Q in the reward's own unit, so divide it by the size of your task's rewards.
default:  # the observation space chooses the policy
  n_timesteps: !!float 5e4
  normalize_advantage: false
  advantage_clip: null
  baseline: false
  score_decay: 0.0
  replay_size: 0
  curiosity: 0
  replay_ratio: 10
  settings: {stray_share: 0, caution: 0, wariness: 0, ratio_power: 1, averaging: 0, haste: 1, zoom: 1, pessimism: 0, sampling: 0, runaway: 1e18, impatience: 0}
  step_size: 0.3
  learning_rate: 0.01
  n_epochs: 10
