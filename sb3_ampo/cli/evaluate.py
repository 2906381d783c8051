"""``sb3-ampo evaluate``."""

from argparse import Namespace
from contextlib import closing
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ampo.cli.saved import SavedAgent
from sb3_ampo.experiments.evaluation import Episodes, play
from sb3_ampo.experiments.files import check_writable
from sb3_ampo.experiments.options import count
from sb3_ampo.extras import locate


def run(arguments: Namespace) -> int:
    n_episodes, greedy, videos = count("--episodes", arguments.episodes), not arguments.sampled, arguments.video
    seed = None if arguments.seed is None else count("--seed", arguments.seed, 0, 2**31)
    saved = SavedAgent.find(arguments)
    with closing(saved.make_env(seed)) as env:  # to check its spaces
        model, options = saved.load(env, seed), saved.options
    if isinstance(env, VecNormalize) and options.get("frame_stack"):  # `play` would normalise before it stacks
        model, options = _Normalizing(model, env), options | {"normalize": False}
    if videos is not None:
        locate("moviepy", "video")
        check_writable(videos)
    episodes = play(
        model, saved.env_id, options, saved.statistics, n_episodes=n_episodes, seed=seed, greedy=greedy, video_folder=videos
    )
    print_episodes(episodes, greedy)
    if videos is not None:
        print(f"The videos are in {videos}")
    return 0


class _Normalizing:
    """An agent that normalises its own observations."""

    def __init__(self, model: Any, normalizer: VecNormalize) -> None:
        self.model, self.policy, self.normalizer = model, model.policy, normalizer

    def predict(self, observation: Any, *, action_masks: Any = None, **options: Any) -> Any:
        return self.model.predict(self.normalizer.normalize_obs(observation), action_masks=action_masks, **options)


def print_episodes(episodes: Episodes, greedy: bool) -> None:
    print_returns(episodes.returns, greedy)
    if any(episodes.cut):
        print(f"{sum(episodes.cut)} of them did not end and were cut, so this is only the return up to the cut.")
    if episodes.reports_success:
        print(f"Success rate: {np.mean(episodes.successes):.0%}")


def print_returns(returns: list[float], greedy: bool) -> None:
    mode = "Greedy" if greedy else "Sampled"
    print(f"{mode} return over {len(returns)} episodes: {np.mean(returns):.2f} +/- {np.std(returns):.2f}")
