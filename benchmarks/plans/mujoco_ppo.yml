# PPO's defaults under VecNormalize, as people run it, at the budget of mujoco.yml. One seed, since PPO is slow.
first_seed: 100
seeds: 1
timesteps: 300_000
agents: ["ppo normalize=true label=ppo"]
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5]
