# Each entry lists only what differs from AMPO's defaults.
default:  # the observation space chooses the policy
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

CliffWalking-v1:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  env_kwargs:
    max_episode_steps: 1000  # the env has no limit of its own, and a greedy policy can loop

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

MinAtar/Breakout-v1: &minatar
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  # Long rollouts and sampled returns, since the critic's errors would steer the policy in so long a run.
  n_envs: 16
  n_steps: 128
  batch_size: 512
  n_epochs: 4
  replay_ratio: 4
  replay_size: 16384
  learning_rate: lin_3e-3
  gae_lambda: 0.75
  doubly_robust: true
  curiosity: 0
  settings: &minatar_settings
    half_life: 280000
    divergence: [0.007, 0.003]
    reach: 1.5
    score_rate: 0.2
    entropy_floor: [0.8, 0.03]
    max_decay: 0.1
    stray_share: !!float 1e-5

MinAtar/SpaceInvaders-v1:
  <<: *minatar
  settings:
    <<: *minatar_settings
    # The old scores decay slowly, and to the end of the run.
    entropy_floor: [0.8, 0.5]
    max_decay: 0.05

HalfCheetah-v5: &locomotion
  policy: MlpPolicy
  n_timesteps: !!float 3e5

Hopper-v5: *locomotion
Walker2d-v5: *locomotion
BipedalWalker-v3: *locomotion

Ant-v5:
  <<: *locomotion
  # A shorter horizon, and a second critic from the first step, keep the critic's errors from piling up.
  gamma: 0.985
  settings:
    pessimism: 0.2
    recency: 1.5
    entropy_floor: [0.45, 0.18]

CartPoleNoVel-v1: &no_velocities
  policy: MlpLstmPolicy
  n_timesteps: !!float 1e5
  n_envs: 8

PendulumNoVel-v1: *no_velocities

MiniGrid-DoorKey-5x5-v0: &minigrid
  policy: CnnPolicy
  n_timesteps: !!float 1e5
  n_envs: 8
  env_wrapper: minigrid.wrappers.ImgObsWrapper
  gamma: 0.95
  n_steps: 64

MiniGrid-Unlock-v0: *minigrid

atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  n_envs: 8
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
