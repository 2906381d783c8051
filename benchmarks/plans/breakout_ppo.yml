# PPO with two ReLU layers of 64, at the best of 15 settings for this game on seed 0. minatar.yml has AMPO.
first_seed: 200
seeds: 5
timesteps: 1_000_000
agents:
  - >-
    ppo label=ppo n_envs=16 n_steps=256 batch_size=512 learning_rate=lin_5e-3 n_epochs=8 gae_lambda=0.85 clip_range=0.1 ent_coef=0.003
    normalize={norm_obs: false} policy_kwargs={activation_fn: nn.ReLU}
envs: [MinAtar/Breakout-v1]
