"""Digests that identify a run's inputs and verify that paired worlds match."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from sf3d_jax.control.idm import IDM
from sf3d_jax.core.hashing import compute_text_digest, compute_tree_digest, compute_world_digests
from sf3d_jax.execution.validation import digest_program
from sf3d_jax.sim.episode import advance_episode, initialize_episode
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.task import Task
from sf3d_jax.tasks.columns import IndexArray
from sf3d_jax.tasks.definition import TaskDefinition
from sf3d_jax.workflows.results.metrics import CellRows

PER_WORLD_DIGESTS: tuple[str, ...] = ("scene", "routes", "initial_state")
DIGEST_BATCH_SIZE = 64  # fixed, so that a task's digest does not depend on the device


class WorldDigests:
    """Computes per-world digests for `definition`. `scene` supplies the shared tables."""

    def __init__(self, definition: TaskDefinition, scene: Scene) -> None:
        self._config = config = definition.config
        # Recorded actor dimensions differ between worlds, and `input_digest` covers them.
        vehicle_digest = compute_tree_digest(config.vehicle.build_vehicle())
        self._scene_prefix = vehicle_digest + definition.input_digest
        self._task_digest = compute_tree_digest(definition.task, config.duration)
        self._routes_digest = compute_tree_digest(scene.routes.replace(point_indexes=()), scene.log)

    def compute_columns(self, scene: Any, initial_state: Any, seeds: IndexArray) -> list[pa.Array]:
        """Return the columns `PER_WORLD_DIGESTS`, with one entry for each world."""
        return [
            compute_world_digests(scene, seeds, self._scene_prefix),
            pa.repeat(self._routes_digest, len(seeds)),
            compute_world_digests(initial_state, seeds),
        ]

    def digest_cell(self, cell_rows: CellRows) -> dict[str, str]:
        """Combine the per-world digests in `cell_rows`."""
        worlds = cell_rows.rows.select(["scene_seed", *PER_WORLD_DIGESTS])
        worlds = worlds.take(np.arange(0, len(worlds), self._config.vehicle_count))
        return {
            "seeds": compute_tree_digest(worlds["scene_seed"].to_numpy()),
            **{name: compute_text_digest(worlds[name].to_pylist()) for name in PER_WORLD_DIGESTS},
            "task": self._task_digest,
        }


def digest_definition(definition: TaskDefinition) -> str:
    """Digest the run's scenes and conditions, its program and the source of `build_columns`."""
    config = definition.config
    digests = []
    for seed_offset in range(0, config.worlds, DIGEST_BATCH_SIZE):
        seeds = config.seed + np.minimum(
            seed_offset + np.arange(DIGEST_BATCH_SIZE), config.worlds - 1
        )
        scene = definition.build_scene(seeds)
        digests.append(compute_tree_digest(scene))
        for index in range(len(config.condition_configs)):
            condition = definition.build_conditions(np.full_like(seeds, index), seeds)
            digests.append(compute_tree_digest(condition))
    with suppress(OSError, TypeError):  # no source is available, as for code from `exec`
        digests.append(inspect.getsource(definition.build_columns))
    return compute_text_digest([*digests, digest_simulation(definition)])


def digest_simulation(definition: TaskDefinition) -> str:
    """Digest the traced program of the first world, which includes its `Task` and tire model."""
    seeds = np.full(DIGEST_BATCH_SIZE, definition.config.seed)
    condition = definition.build_conditions(np.zeros_like(seeds), seeds)
    scene = definition.build_scene(seeds)
    return digest_program(_run_first_chunk, scene, condition, definition.task)


def _run_first_chunk(scene: Scene, condition: Condition, task: Task) -> Any:
    episode = initialize_episode(scene, condition, IDM(), task)
    return advance_episode(scene, condition, IDM(), task, episode)
