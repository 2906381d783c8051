# MDPO's defaults, with a budget for each task.
default:  # the observation space chooses the policy
  n_timesteps: !!float 2e5

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e4

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5

CliffWalking-v1:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  env_kwargs:
    max_episode_steps: 1000  # the env has no limit of its own, and a greedy policy can loop

atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  n_envs: 8
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
