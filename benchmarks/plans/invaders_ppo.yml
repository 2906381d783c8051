# PPO with two ReLU layers of 64, at the best of 15 settings for this game on seed 0. minatar.yml has AMPO.
first_seed: 100
seeds: 5
timesteps: 1_000_000
agents:
  - >-
    ppo label=ppo n_envs=16 n_steps=256 batch_size=512 learning_rate=lin_5e-3 n_epochs=4 gae_lambda=0.6 ent_coef=0.01
    normalize={norm_obs: false} policy_kwargs={activation_fn: nn.ReLU}
envs: [MinAtar/SpaceInvaders-v1]
