"""The benchmarks' own tasks, under ids such as ``benchmarks.envs:MaskedTaxi-v0``."""

import gymnasium as gym

from benchmarks.envs.control import Dmc, partly_observed
from benchmarks.envs.costs import Misses, Pits, Queues, Repair, Stock
from benchmarks.envs.drifting import Linear, Quadrotor
from benchmarks.envs.pixels import BoardCatch, BusyCatch, PixelCatch
from benchmarks.envs.puzzles import DeepSea, Knapsack, MaskedTaxi, RecallCue
from benchmarks.envs.unmasked import Colouring, Connect, Mines, Rooms, Tiles
from benchmarks.envs.work import Inventory, Joints, Portfolio, Reach, Thermal

gym.register("MaskedTaxi-v0", MaskedTaxi, max_episode_steps=200, reward_threshold=0)
gym.register("PixelCatch-v0", PixelCatch, reward_threshold=0.9)
gym.register("RecallCue-v0", RecallCue, reward_threshold=0.95)
for _env in (BoardCatch, BusyCatch, DeepSea, Dmc, Inventory, Joints, Knapsack, Portfolio, Reach, Thermal):
    gym.register(f"{_env.__name__}-v0", _env)
for _game, _limit in ((Colouring, 40), (Connect, 40), (Mines, 40), (Rooms, 60), (Tiles, 200)):
    gym.register(f"{_game.__name__}-v0", _game, max_episode_steps=_limit)
gym.register("PixelPendulum-v0", "benchmarks.envs.pixels:PixelPendulum")
gym.register("Linear-v0", Linear, max_episode_steps=200)
gym.register("Quadrotor-v0", Quadrotor, max_episode_steps=200)
gym.register("Misses-v0", Misses, max_episode_steps=140)
gym.register("Pits-v0", Pits, max_episode_steps=80)
gym.register("Queues-v0", Queues, max_episode_steps=200)
gym.register("Repair-v0", Repair, max_episode_steps=200)
gym.register("Stock-v0", Stock, max_episode_steps=100)
gym.register("BlindCartPole-v0", partly_observed, max_episode_steps=500, kwargs={"env_id": "CartPole-v1", "shown": [0, 2]})
gym.register("BlindAcrobot-v0", partly_observed, max_episode_steps=500, kwargs={"env_id": "Acrobot-v1", "shown": [0, 1, 2, 3]})
gym.register(
    "BlindLander-v0",
    partly_observed,
    max_episode_steps=1000,
    kwargs={"env_id": "LunarLanderContinuous-v3", "shown": [0, 1, 4, 6, 7]},
)
gym.register("BlindPendulum-v0", partly_observed, max_episode_steps=200, kwargs={"env_id": "Pendulum-v1", "shown": [0, 1]})
