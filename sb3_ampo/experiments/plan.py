"""A comparison's settings, from a YAML file or the command line, checked and expanded into runs."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from threadpoolctl import threadpool_limits

from sb3_ampo.experiments.agents import ALGORITHMS, default_options, make_agent, zoo_options
from sb3_ampo.experiments.envs import canonical_id, has_time_limit, make_env
from sb3_ampo.experiments.options import clean_keys, count, parse_options, plain
from sb3_ampo.experiments.provenance import code_of
from sb3_ampo.experiments.runs import Run
from sb3_ampo.parsing import choice, flag, number, refuse_unknown

MAX_RUNS = 100_000
DEFAULTS: dict[str, Any] = {
    "envs": None,
    "agents": None,
    "seeds": 5,
    "first_seed": 0,
    "timesteps": 100_000,
    "config": "defaults",
    "eval_episodes": 10,
    "threshold": None,
    "stop_at_threshold": False,
}
_ALIASES = {"env": "envs", "agent": "agents"}


@dataclass(frozen=True)
class Cell:
    """One agent on one env, over all seeds."""

    env: str
    agent: str
    threshold: float | None
    runs: list[Run]
    has_time_limit: bool


@dataclass(frozen=True)
class Agent:
    label: str
    algorithm: str
    config: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, text: Any, config: str) -> "Agent":
        """``"ampo mirror_map=l2"``. The options ``label`` and ``config`` are the comparison's own."""
        if isinstance(text, dict) and len(text) == 1 and "{" in str(start := next(iter(text))):
            text = f"{start}: {text[start]}"  # YAML splits `ampo settings={averaging: 0}` at its colon
        if not isinstance(text, str) or not text.strip():
            hint = ". In YAML, put an agent that holds ': ' in quotes" if isinstance(text, dict) else ""
            raise ValueError(f"An agent is written like 'ampo mirror_map=l2'; got {text!r}{hint}")
        name, *words = text.split()
        algorithm, options = choice("The agent", name, ALGORITHMS), clean_keys(parse_options(words))
        label = options.pop("label", " ".join([algorithm, *words]))
        if not label.strip():
            raise ValueError(f"The label in {text!r} is empty")
        return cls(label, algorithm, choice("config", options.pop("config", config), ("defaults", "zoo")), options)

    def options_for(self, env_id: str) -> dict[str, Any]:
        if "n_timesteps" in self.options:
            raise ValueError("n_timesteps is not an agent option: set timesteps")
        options = zoo_options(self.algorithm, env_id) if self.config == "zoo" else {}
        options.pop("n_timesteps", None)  # every agent gets the same budget, whatever its config would ask for
        if all(isinstance(source.get("settings"), dict) for source in (options, self.options)):
            return options | self.options | {"settings": options["settings"] | self.options["settings"]}
        return options | self.options


def _clean_settings(settings: dict[Any, Any]) -> dict[str, Any]:
    cleaned = clean_keys({_ALIASES.get(name, name): value for name, value in clean_keys(settings).items()})
    if len(cleaned) < len(settings):
        raise ValueError("Give one of env and envs, and one of agent and agents")
    refuse_unknown("compare", cleaned, DEFAULTS)
    return cleaned


def make_plan(settings: dict[str, Any], overrides: dict[str, Any] | None = None) -> list[Cell]:
    """Every agent is built on every env once, so that a mistake shows before the first run starts.

    :param overrides: settings that win over ``settings``, also over an env's own
    """
    overrides = overrides or {}
    settings = DEFAULTS | _clean_settings(settings) | overrides
    agents = [Agent.parse(text, settings["config"]) for text in _as_list(settings, "agents")]
    envs = [_read_env(entry, settings) | overrides for entry in _as_list(settings, "envs")]
    for kind, names in (("agent", [agent.label for agent in agents]), ("env", [env["id"] for env in envs])):
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"The {kind} {repeated[0]!r} is listed twice")
    first, n_seeds = count("first_seed", settings["first_seed"], 0, 2**31), count("seeds", settings["seeds"])
    if (n_runs := n_seeds * len(agents) * len(envs)) > MAX_RUNS:
        raise ValueError(f"This comparison has {n_runs:,} runs; the limit is {MAX_RUNS:,}")
    return [_make_cell(env, agent, range(first, first + n_seeds), settings) for env in envs for agent in agents]


def _as_list(settings: dict[str, Any], name: str) -> list[Any]:
    if not settings[name]:
        raise ValueError(f"compare needs {name}: pass --{name[:-1]}, or list them under `{name}:` in the YAML file")
    return settings[name] if isinstance(settings[name], list) else [settings[name]]


def _read_env(entry: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """An id, or a mapping with an ``id`` and the env's own ``timesteps``, ``threshold`` or ``env_kwargs``."""
    own = clean_keys(entry) if isinstance(entry, dict) else {"id": entry}
    refuse_unknown("An entry of envs", own, ("id", "timesteps", "threshold", "env_kwargs"))
    if not isinstance(own.get("id"), str):
        raise ValueError(f"Each entry of envs needs an id; got {entry!r}")
    return {name: settings[name] for name in ("timesteps", "threshold")} | own | {"id": canonical_id(own["id"])}


def _make_cell(env: dict[str, Any], agent: Agent, seeds: range, settings: dict[str, Any]) -> Cell:
    try:
        options = agent.options_for(env["id"])
        if env.get("env_kwargs"):
            own = env["env_kwargs"]
            options["env_kwargs"] = options.get("env_kwargs", {}) | (plain(own) if isinstance(own, str) else own)
        with threadpool_limits(1):  # a pool of threads started here would be broken in the forked workers
            spec, limited = _try_out(env["id"], agent.algorithm, options)
    except (ValueError, TypeError, AssertionError, NotImplementedError, ImportError, MemoryError, gym.error.Error) as error:
        raise ValueError(f"{agent.label!r} on {env['id']}: {error}") from error
    threshold = getattr(spec, "reward_threshold", None) if env["threshold"] is None else env["threshold"]
    threshold = None if threshold is None else number("threshold", threshold, -float("inf"))
    stops = flag("stop_at_threshold", settings["stop_at_threshold"])
    if stops and threshold is None:
        raise ValueError(f"stop_at_threshold needs a threshold for {env['id']}")
    timesteps, episodes = count("timesteps", env["timesteps"]), count("eval_episodes", settings["eval_episodes"])
    code, options = code_of(agent.algorithm, env["id"], options), default_options(agent.algorithm) | options
    stop_at = threshold if stops else None
    runs = [Run(env["id"], agent.algorithm, options, timesteps, seed, episodes, stop_at, code) for seed in seeds]
    return Cell(env["id"], agent.label, threshold, runs, limited)


def _try_out(env_id: str, algorithm: str, options: dict[str, Any]) -> tuple[Any, bool]:
    """Build the env and the agent, and return the env's spec and whether it has a time limit."""
    env = make_env(env_id, options, seed=0)
    try:
        make_agent(algorithm, env, {"device": "cpu"} | options)
        if algorithm == "maskable_ppo" and not env.has_attr("action_masks"):
            raise ValueError("MaskablePPO needs an env with an action_masks() method")
        return env.get_attr("spec")[0], has_time_limit(env)
    finally:
        env.close()
