"""Videos of evaluation episodes."""

import itertools
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym

MAX_VIDEO_BYTES = 2**31  # Gymnasium holds an episode's frames in memory


def recording(env_id: str, kwargs: dict[str, Any], *, folder: Path, n_episodes: int) -> gym.Env:
    """The env, writing ``evaluation-1-episode-0.mp4`` and so on. The first number keeps earlier videos safe."""
    problem = f"{env_id} cannot be recorded, since it does not render with render_mode='rgb_array'"
    kwargs = {**kwargs, "render_mode": "rgb_array"}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            env = gym.make(env_id, **kwargs)
    except TypeError as error:
        if "unexpected keyword argument 'render_mode'" in str(error):
            raise ValueError(problem) from error
        raise
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
        env.close()
        raise ValueError(problem)
    prefix = next(name for number in itertools.count(1) if not any(folder.glob(f"{(name := f'evaluation-{number}')}-*")))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overwriting existing videos")
        return _Camera(env, str(folder), lambda episode: episode < n_episodes, name_prefix=prefix)


class _Camera(gym.wrappers.RecordVideo):
    def step(self, action: Any) -> Any:
        outcome, frames = super().step(action), self.recorded_frames
        if self.recording and len(frames) * frames[0].nbytes > MAX_VIDEO_BYTES:  # type: ignore[union-attr]
            warnings.warn(f"A video holds only its episode's first {len(frames):,} frames, to bound memory", stacklevel=1)
            self.stop_recording()
        return outcome
