"""A PettingZoo parallel environment. `pettingzoo.utils.parallel_to_aec` converts it to AEC."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from sf3d_jax.adapters.numpy_environment import (
    NumpyEnvironment,
    build_info,
    get_observation,
    resolve_environment,
)
from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.errors import InputError, require_extra
from sf3d_jax.learn.environment import Environment, TimeStep
from sf3d_jax.learn.procedural_worlds import ProceduralWorlds

with require_extra("adapters", __name__):
    from pettingzoo import ParallelEnv


class DriveParallelEnv(ParallelEnv):
    """A multi-agent PettingZoo environment with the agents `vehicle_0`, `vehicle_1` and so on.

    If a recipe has at least two vehicles and does not set `scenes.agents`, the last vehicle is
    scripted: some scene families need it as their leader, and every episode must have the same
    agents. An `Environment` is used unchanged.

    Args:
        recipe: An `Environment`, or a preset name, YAML file or mapping.
        **settings: Overrides of recipe keys.

    Raises:
        InputError: The recipe is invalid.
    """

    metadata = {"name": "sf3d_drive_v0", "render_modes": []}  # noqa: RUF012
    render_mode = None

    def __init__(self, recipe: ConfigInput | Environment = "l0", **settings: Any) -> None:
        env = resolve_environment(recipe, settings, is_single_agent=False)
        self._numpy_env = NumpyEnvironment(env)
        self._rng = np.random.default_rng()
        max_agents = env.worlds.scenes.agents if isinstance(env.worlds, ProceduralWorlds) else None
        agent_count = max_agents or self._numpy_env.vehicle_count
        self._indices = {f"vehicle_{index}": index for index in range(agent_count)}
        self.possible_agents = list(self._indices)
        self.agents: list[str] = []
        self.observation_spaces = {
            name: self._numpy_env.build_observation_space() for name in self._indices
        }
        self.action_spaces = {name: self._numpy_env.build_action_space() for name in self._indices}

    def observation_space(self, agent: str) -> Box:
        """Return the observation space of `agent`."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Box:
        """Return the action space of `agent`: pedal and steering in [-1, 1]."""
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, dict[str, Any]]]:
        """Start an episode, reseeding with `seed` if set. Return the observations and infos."""
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        time_step = self._numpy_env.reset(self._rng)
        self.agents = self._list_active_agents(time_step)
        observations = {
            name: get_observation(time_step, self._indices[name]) for name in self.agents
        }
        return observations, {name: {} for name in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        """Apply `actions`, a `[2]` array per active agent. Return the PettingZoo step tuple."""
        if not self.agents:
            return {}, {}, {}, {}, {}
        if missing_agents := [name for name in self.agents if name not in actions]:
            raise InputError(f"actions: missing for {', '.join(missing_agents)}")
        time_step = self._numpy_env.step(
            {self._indices[name]: actions[name] for name in self.agents}
        )
        previous_agents = self.agents
        self.agents = self._list_active_agents(time_step)
        indices = {
            name: self._indices[name] for name in dict.fromkeys(previous_agents + self.agents)
        }
        return (
            {name: get_observation(time_step, index) for name, index in indices.items()},
            {name: float(time_step.reward[index]) for name, index in indices.items()},
            {name: bool(time_step.terminated[index]) for name, index in indices.items()},
            {name: bool(time_step.truncated[index]) for name, index in indices.items()},
            {name: build_info(time_step, index) for name, index in indices.items()},
        )

    def _list_active_agents(self, time_step: TimeStep) -> list[str]:
        return [name for name, index in self._indices.items() if time_step.active[index]]
