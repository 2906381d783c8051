# NPGLogLinear's defaults on classic control and toy text.
first_seed: 100
seeds: 3
eval_episodes: 50
agents: [npg]
envs:
  - {id: CartPole-v1, timesteps: 50_000}
  - {id: Acrobot-v1, timesteps: 100_000}
  - {id: FrozenLake-v1, timesteps: 100_000}
  - {id: FrozenLake8x8-v1, timesteps: 300_000}
  - {id: CliffWalking-v1, timesteps: 200_000, env_kwargs: {max_episode_steps: 1000}}
  - {id: Taxi-v4, timesteps: 100_000}
