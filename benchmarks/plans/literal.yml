# AMPO.LITERAL as it comes, and as zoo_configs/ampo_literal.yml fits it. The budget is that of paper.yml.
first_seed: 100
seeds: 3
timesteps: 40_960
eval_episodes: 3
agents:
  - >-
    ampo normalize_advantage=false advantage_clip=none baseline=false score_decay=0 replay_size=0 curiosity=0
    settings={stray_share: 0, caution: 0, wariness: 0, ratio_power: 1, averaging: 0, haste: 1, zoom: 1, pessimism: 0, sampling: 0, runaway: 1e18, impatience: 0} label=literal
  - >-
    ampo normalize_advantage=false advantage_clip=none baseline=false score_decay=0 replay_size=0 curiosity=0
    settings={stray_share: 0, caution: 0, wariness: 0, ratio_power: 1, averaging: 0, haste: 1, zoom: 1, pessimism: 0, sampling: 0, runaway: 1e18, impatience: 0}
    step_size=0.3 learning_rate=0.01 n_epochs=10 replay_ratio=10 label=fitted
envs: [CartPole-v1, Acrobot-v1]
