"""Gymnasium environments in which vehicle 0 is the only agent and the traffic is scripted.

Importing this module registers them as `sf3d/Drive-v0`.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector.utils import batch_space

from sf3d_jax.adapters.numpy_environment import (
    NumpyEnvironment,
    build_info,
    get_observation,
    resolve_environment,
)
from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.errors import InputError
from sf3d_jax.learn.environment import Environment, TimeStep

MAX_ENV_COUNT = 1 << 20


class DriveEnv(gymnasium.Env):
    """A single-agent Gymnasium environment.

    Args:
        recipe: An `Environment`, or a preset name, YAML file or mapping.
        render_mode: Must be `None`.
        **settings: Overrides of recipe keys.

    Raises:
        InputError: The recipe is invalid, or `render_mode` is set.
    """

    def __init__(
        self, recipe: ConfigInput | Environment = "l0", render_mode: None = None, **settings: Any
    ) -> None:
        self._numpy_env = _create_numpy_env(recipe, settings, render_mode, ())
        self._is_running = False
        self.observation_space = self._numpy_env.build_observation_space()
        self.action_space = self._numpy_env.build_action_space()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode, reseeding with `seed` if set. Return the observation and info."""
        super().reset(seed=seed)
        time_step = _check_single_agent(self._numpy_env.reset(self.np_random))
        self._is_running = True
        return get_observation(time_step, 0), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Apply `action`, `[2]`. Return the observation, reward, terminated, truncated and info."""
        if not self._is_running:
            raise ResetNeeded("no episode is running; call reset")
        time_step = self._numpy_env.step({0: action})
        self._is_running = bool(time_step.active[0])
        end_flags = bool(time_step.terminated[0]), bool(time_step.truncated[0])
        return (
            get_observation(time_step, 0),
            float(time_step.reward[0]),
            *end_flags,
            build_info(time_step, 0),
        )


class DriveVectorEnv(gymnasium.vector.VectorEnv):
    """A Gymnasium vector environment in one compiled program, with next-step auto-reset.

    Args:
        num_envs: Number of worlds.
        recipe: An `Environment`, or a preset name, YAML file or mapping.
        render_mode: Must be `None`.
        **settings: Overrides of recipe keys.

    Raises:
        InputError: `num_envs` is out of range, the recipe is invalid, or `render_mode` is set.
    """

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 64,
        recipe: ConfigInput | Environment = "l0",
        render_mode: None = None,
        **settings: Any,
    ) -> None:
        if not 1 <= num_envs <= MAX_ENV_COUNT:
            raise InputError(f"num_envs: must be from 1 to {MAX_ENV_COUNT:,}, got {num_envs}")
        self._numpy_env = _create_numpy_env(recipe, settings, render_mode, (num_envs,))
        self.num_envs = num_envs
        self.single_observation_space = self._numpy_env.build_observation_space()
        self.single_action_space = self._numpy_env.build_action_space()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset all worlds, reseeding with `seed` if set. Return the observations and info."""
        if options and "reset_mask" in options:
            raise InputError(
                "reset_mask: is not supported; worlds reset automatically or all at once"
            )
        super().reset(seed=seed)
        return get_observation(_check_single_agent(self._numpy_env.reset(self.np_random)), 0), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Apply `actions`, `[num_envs, 2]`. Return the batched Gymnasium step tuple."""
        time_step = self._numpy_env.step({0: actions})
        info = build_info(time_step, 0)
        info |= {f"_{name}": np.ones(self.num_envs, bool) for name in info}
        reward = np.array(time_step.reward[0], np.float64)
        end_flags = np.array(time_step.terminated[0]), np.array(time_step.truncated[0])
        return get_observation(time_step, 0), reward, *end_flags, info


def _create_numpy_env(
    recipe: Any, settings: dict[str, Any], render_mode: Any, batch_shape: tuple[int, ...]
) -> NumpyEnvironment:
    if render_mode is not None:
        raise InputError(
            f"render_mode: rendering is not supported; expected None, got {render_mode!r}"
        )
    return NumpyEnvironment(
        resolve_environment(recipe, settings, is_single_agent=True), batch_shape
    )


def _check_single_agent(time_step: TimeStep) -> TimeStep:
    if time_step.active[1:].any() or not time_step.active[0].all():
        agent_indices = [index for index, mask in enumerate(time_step.active) if mask.any()]
        raise InputError(
            f"vehicle 0 must be the only agent of each world in Gymnasium, got agents "
            f"{agent_indices}; use PettingZoo for multiple agents"
        )
    return time_step


gymnasium.register(
    "sf3d/Drive-v0", f"{__name__}:DriveEnv", vector_entry_point=f"{__name__}:DriveVectorEnv"
)
