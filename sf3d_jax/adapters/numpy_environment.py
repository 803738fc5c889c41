"""A stateful NumPy wrapper of `Environment`, shared by the Gymnasium and PettingZoo adapters."""

import math
from typing import Any

import jax
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.spaces import Box

from sf3d_jax.control.features import ACTION_NAMES, MAX_FEATURE_MAGNITUDE
from sf3d_jax.core.arrays import materialize_arrays
from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.errors import InputError
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.packing import PackedTree, pack_tree
from sf3d_jax.learn.environment import Environment, EnvState, TimeStep
from sf3d_jax.learn.recipe import load_recipe


def resolve_environment(
    source: ConfigInput | Environment, settings: dict[str, Any], is_single_agent: bool
) -> Environment:
    """Return `source` if it is an `Environment`, else build one from the recipe and `settings`.

    `scenes.agents` defaults to 1 if `is_single_agent`, else to `max(scenes.vehicles - 1, 1)`.
    """
    if isinstance(source, Environment):
        if settings:
            raise InputError(f"{', '.join(settings)}: settings cannot override an Environment")
        return source
    recipe = load_recipe(source, **settings)
    default_count = 1 if is_single_agent else max(recipe.scenes.vehicles - 1, 1)
    scenes = recipe.scenes.model_copy(update={"agents": recipe.scenes.agents or default_count})
    return recipe.model_copy(update={"scenes": scenes}).environment()


class NumpyEnvironment:
    """Stores the state of a batch of worlds between calls, as tiles distributed over devices."""

    def __init__(self, env: Environment, batch_shape: tuple[int, ...] = ()) -> None:
        self.batch_shape = batch_shape
        self.world_count = math.prod(batch_shape)
        self.vehicle_count = jax.eval_shape(env.reset, jax.random.key(0))[1].active.shape[0]
        backend = Backend.detect().scale_tile(self.vehicle_count).limit_devices(self.world_count)
        executor = BatchExecutor(backend)
        # Each device loops over its tiles within one call. Tiles shrink to minimize padding.
        tile_counts = executor.device_count, math.ceil(self.world_count / executor.batch_size)
        self._tiled_shape = *tile_counts, math.ceil(self.world_count / math.prod(tile_counts))
        self._reset = executor.compile_function(_reset_tiles)
        self._step = executor.compile_function(_step_tiles, donate_argnums=(1,))
        self._jitted_step: Any = None
        self.env = env
        self._tiled_env = executor.replicate_inputs(env)
        self.state: PackedTree | None = None

    def build_observation_space(self) -> Box:
        return Box(
            -MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE, (len(self.env.inputs.names),), np.float32
        )

    def build_action_space(self) -> Box:
        return Box(-1.0, 1.0, (len(ACTION_NAMES),), np.float32)

    def reset(self, rng: np.random.Generator) -> TimeStep:
        key_data: Any = rng.integers(2**32, size=(*self.batch_shape, 2), dtype=np.uint32)
        tiled_keys = self._split_into_tiles(key_data[None])[:, :, 0]
        self.state, time_step = self._reset(self._tiled_env, tiled_keys)
        return self._gather_to_host(time_step)

    def step(self, actions: dict[int, Any]) -> TimeStep:
        """Advance one step. `actions` maps vehicle indices to `[*batch, 2]` arrays."""
        if self.state is None:
            raise ResetNeeded("call reset before step")
        action_batch = np.zeros(
            (self.vehicle_count, *self.batch_shape, len(ACTION_NAMES)), np.float32
        )
        for vehicle_index, action in actions.items():
            if np.shape(action) != action_batch.shape[1:]:
                raise InputError(
                    f"action: expected shape {action_batch.shape[1:]}, got {np.shape(action)}"
                )
            action_batch[vehicle_index] = action
        arguments = self._tiled_env, self.state, self._split_into_tiles(action_batch)
        # The cache lookup would otherwise cost a large fraction of a small step.
        self._jitted_step = self._jitted_step or self._step.get_jit(*arguments)
        self.state, time_step = self._jitted_step(*arguments)
        return self._gather_to_host(time_step)

    def _split_into_tiles(self, pairs: np.ndarray) -> np.ndarray:
        """Reshape `[vehicle, *batch, 2]` to `[device, tile, vehicle, world, 2]`, with padding."""
        indices = np.arange(math.prod(self._tiled_shape)).reshape(self._tiled_shape)
        return np.moveaxis(pairs.reshape(len(pairs), -1, 2).take(indices, 1, mode="clip"), 0, 2)

    def _gather_to_host(self, packed_time_step: PackedTree) -> TimeStep:
        def join_tiles(field: np.ndarray) -> np.ndarray:
            world_values = field.swapaxes(0, 1).reshape(self.vehicle_count, -1, *field.shape[3:])
            return world_values[:, : self.world_count] if self.batch_shape else world_values[:, 0]

        tiles = jax.tree.map(
            lambda buffer: np.asarray(buffer).reshape(-1, buffer.shape[-1]), packed_time_step
        )
        return jax.tree.map(join_tiles, tiles.unpack())


def get_observation(time_step: TimeStep, vehicle_index: int) -> np.ndarray:
    return np.array(time_step.observation[vehicle_index], np.float32)


def build_info(time_step: TimeStep, vehicle_index: int) -> dict[str, Any]:
    """Return the `Failure` code (0 if none) and the weighted reward terms of `vehicle_index`."""
    terms = {f"reward_{name}": term[vehicle_index].copy() for name, term in time_step.terms.items()}
    return {"failure": time_step.failure[vehicle_index].copy(), **terms}


def _reset_tiles(env: Environment, key_data: Any) -> tuple[PackedTree, PackedTree]:
    def reset_tile(key_data: Any) -> tuple[PackedTree, PackedTree]:
        return _pack_step(*env.reset(jax.random.wrap_key_data(key_data, impl="threefry2x32")))

    return jax.lax.map(reset_tile, key_data)


def _step_tiles(
    env: Environment, states: PackedTree, actions: Any
) -> tuple[PackedTree, PackedTree]:
    def step_tile(tile: tuple[PackedTree, Any]) -> tuple[PackedTree, PackedTree]:
        return _pack_step(*env.step(materialize_arrays(tile[0].unpack()), tile[1]))

    return jax.lax.map(step_tile, (states, actions))


def _pack_step(state: EnvState, time_step: TimeStep) -> tuple[PackedTree, PackedTree]:
    return pack_tree(materialize_arrays(state)), pack_tree(materialize_arrays(time_step))
