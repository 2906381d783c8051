# Two ReLU layers of 64 on the flattened grid. Each agent's settings were chosen among seven, on seed 0 at up to 300,000 steps.
first_seed: 100
seeds: 3
timesteps: 1_000_000
agents:
  - ampo config=zoo label=ampo
  - >-
    ppo label=ppo n_envs=16 n_steps=512 batch_size=1024 n_epochs=4 learning_rate=5e-3 ent_coef=0.01
    policy_kwargs={activation_fn: nn.ReLU}
envs: [MinAtar/Breakout-v1, MinAtar/SpaceInvaders-v1]
