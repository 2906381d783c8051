"""``sb3-ampo export``: an ONNX file for the env's own observations, which is kept only if it acts as the agent does."""

import logging
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_ampo.cli.saved import SavedAgent
from sb3_ampo.experiments.files import check_writable, writing
from sb3_ampo.experiments.options import count
from sb3_ampo.export import MASKS_INPUT, export_onnx, input_name, part_name
from sb3_ampo.extras import require
from sb3_ampo.spaces.masks import MASK_KEY
from sb3_ampo.spaces.preprocessing import wrappers_of
from sb3_ampo.spaces.structure import by_path, named_leaves

TOLERANCE = 1e-3  # of a probability, and of a Box action relative to its size
_STEPS_PER_EPISODE = 250  # so that the check sees several starts
_ONNX_TYPES = {"float": "float32", "double": "float64"}


def run(arguments: Namespace) -> int:
    runtime, output = require("onnxruntime", "export"), arguments.output
    n_steps = count("--steps", arguments.steps)
    seed = count("--seed", arguments.seed, 0, 2**31)
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise ValueError(f"The output must be a file whose name ends in .onnx; got {output}")
    saved = SavedAgent.find(arguments)
    if (outside := _wrappers_outside_the_graph(saved.options)) and not arguments.keep_wrappers:
        raise ValueError(
            f"The env_wrapper {outside[0]} cannot be built into the graph. "
            "Pass --keep-wrappers for a graph that acts on the wrapped env, and keep the wrapper where you deploy it"
        )
    with closing(saved.make_env(seed)) as env:
        model = saved.load(env, seed)
        check_writable(output.parent)
        with writing(output) as draft, _quiet_exporter():
            export_onnx(model, draft, raw_observations=True)
            session = runtime.InferenceSession(draft)
            n_episodes = _check(model, session, n_steps)
    source = f"{saved.env_id}, wrapped in {', '.join(outside)}" if outside else saved.env_id
    print(f"Wrote {output}. It acted as the agent does on {n_steps:,} steps of {n_episodes:,} episodes of {source}.")
    _describe(session)
    return 0


def _wrappers_outside_the_graph(options: dict[str, Any]) -> list[str]:
    given = options.get("env_wrapper") or []
    entries = [next(iter(e)) if isinstance(e, dict) else e for e in (given if isinstance(given, list) else [given])]
    return [str(entry) for entry in entries if not _is_transparent(resolve_name(entry) if isinstance(entry, str) else entry)]


def _is_transparent(wrapper: Any) -> bool:
    """Whether it leaves observations and actions as they are."""
    rewards_only = isinstance(wrapper, type) and issubclass(wrapper, gym.RewardWrapper)
    return rewards_only or wrapper in (
        gym.wrappers.TimeLimit,
        gym.wrappers.NormalizeReward,
        gym.wrappers.RecordEpisodeStatistics,
        Monitor,
    )


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """torch's exporter warns of its own internals, which says nothing of the graph. The check does."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


class _Tap(VecEnvWrapper):
    """Keeps the latest observations of the env that it wraps."""

    def reset(self) -> Any:
        self.observations = self.venv.reset()
        return self.observations

    def step_wait(self) -> Any:
        self.observations, *rest = self.venv.step_wait()
        return self.observations, *rest


def _check(model: Any, session: Any, n_steps: int) -> int:
    """Play the agent behind its wrappers and the graph without them, side by side. Gives the number of episodes."""
    env = _Tap(model.get_env())
    innermost = wrappers_of(env)[0]
    innermost.venv = tap = _Tap(innermost.venv)
    graph, n_episodes, remaining = _Deployed(session, named_leaves(tap.observation_space)), 0, 0
    for step in range(n_steps):
        if remaining == 0:
            observation, starts = env.reset(), True
        if starts:
            graph.reset()
            state, info, n_episodes, remaining = None, env.unwrapped.reset_infos[0], n_episodes + 1, _STEPS_PER_EPISODE
        masks = _masks(env, info) if MASKS_INPUT in graph.types else None
        memory = {"state": state} if model.policy.recurrent else {}
        probabilities = model.action_probabilities(observation, masks, **memory)
        action, following = model.predict(observation, state, deterministic=True, action_masks=masks)
        if difference := _difference(model.policy.layout, graph.act(tap.observations, masks), action, probabilities):
            raise ValueError(f"The graph does not act as the agent does, so no file was written. At step {step}, {difference}")
        if n_episodes % 2 == 0:  # sampled episodes reach states that greedy ones miss
            action = model.predict(observation, state, action_masks=masks)[0]
        observation, _, (starts,), (info,) = env.step(action)
        state, remaining = following, _STEPS_PER_EPISODE if starts else remaining - 1
    return n_episodes


def _masks(env: VecEnv, info: dict[str, Any]) -> np.ndarray:
    if env.has_attr("action_masks"):
        return np.stack(env.env_method("action_masks"))
    if MASK_KEY not in info:
        raise ValueError(
            f"The model was trained with action masks, but the env has no action_masks() and no info[{MASK_KEY!r}]"
        )
    return np.stack([info[MASK_KEY]])


class _Deployed:
    """The graph as a user runs it, with each ``next_x`` fed back as ``x``."""

    def __init__(self, session: Any, paths: dict[str, Any]) -> None:
        self.session, self.paths = session, paths
        self.types = {tensor.name: _dtype(tensor) for tensor in session.get_inputs()}
        self.outputs = [tensor.name for tensor in session.get_outputs()]

    def reset(self) -> None:
        self.carried = {
            tensor.name: np.zeros([size if isinstance(size, int) else 1 for size in tensor.shape])
            for tensor in self.session.get_inputs()
            if f"next_{tensor.name}" in self.outputs
        }

    def act(self, observation: Any, masks: np.ndarray | None) -> dict[str, np.ndarray]:
        inputs = {input_name(path): value for path, value in by_path(observation, self.paths).items()} | self.carried
        if masks is not None:
            inputs[MASKS_INPUT] = masks
        typed = {name: np.asarray(inputs[name], dtype) for name, dtype in self.types.items()}
        outputs = dict(zip(self.outputs, self.session.run(None, typed), strict=True))
        self.carried = {name: outputs[f"next_{name}"] for name in self.carried}
        return outputs


def _difference(layout: Any, outputs: dict[str, np.ndarray], action: Any, probabilities: np.ndarray) -> str | None:
    """How the graph's outputs differ from the agent's, if they do by more than rounding."""
    if not np.allclose(outputs["probabilities"], probabilities, rtol=0, atol=TOLERANCE):
        return f"its probabilities are off by {np.abs(outputs['probabilities'] - probabilities).max():.2g}"
    parts = [np.ravel(part) for part in by_path(action[0], layout.leaves).values()]
    ours = np.concatenate(parts)
    theirs = np.concatenate([outputs[part_name("action", path)].ravel() for path in layout.leaves])
    rounding = np.concatenate([TOLERANCE * (part.dtype.kind == "f") * (1 + np.abs(part)) for part in parts])
    # Between two choices that are all but equally likely, rounding may decide.
    ranked = [np.sort(np.append(part, 0.0)) for part in np.split(probabilities[0], np.cumsum(layout.sizes)[:-1])]
    error = 2 * np.abs(outputs["probabilities"] - probabilities).max()
    tied = np.array([part[-1] - part[-2] < error for part in ranked])
    return (
        None
        if (tied | (np.abs(theirs - ours.astype(float)) <= rounding)).all()
        else f"its action is {theirs}, and the agent's is {ours}"
    )


def _dtype(tensor: Any) -> str:
    name = tensor.type.removeprefix("tensor(").removesuffix(")")
    return _ONNX_TYPES.get(name, name)


def _describe(session: Any) -> None:
    for side, tensors in (("Input", session.get_inputs()), ("Output", session.get_outputs())):
        for tensor in tensors:
            shape = ", ".join(str(size) if isinstance(size, int) else "batch" for size in tensor.shape)
            print(f"{side} {tensor.name}: {_dtype(tensor)} ({shape})")
    outputs = [tensor.name for tensor in session.get_outputs()]
    for name in (tensor.name for tensor in session.get_inputs() if f"next_{tensor.name}" in outputs):
        print(f"Pass zeros as {name} where an episode starts, and after that the last next_{name}.")
