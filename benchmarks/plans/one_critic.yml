# The price of the second critic, on the seeds and budget of mujoco.yml. It joins too late for the ablation's short runs.
first_seed: 200
seeds: 3
timesteps: 300_000
eval_episodes: 10
agents:
  - "ampo settings={pessimism: 0} label=one-critic"
envs: [Hopper-v5, Walker2d-v5, Ant-v5]
