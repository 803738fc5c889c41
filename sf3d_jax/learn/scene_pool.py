"""The world generator of the goal task: a pool of precomputed scenes, sampled at each reset."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from pydantic import Field

from sf3d_jax.control.idm import IDM
from sf3d_jax.core.arrays import fold_in, sample_uniform
from sf3d_jax.core.config.base import PathString, Settings, expand_path
from sf3d_jax.formats.loader import read_sources
from sf3d_jax.formats.source import Source
from sf3d_jax.learn.environment import AGENT_DRIVER, TRAFFIC_DRIVER, World
from sf3d_jax.learn.procedural_worlds import TrainingSceneConfig
from sf3d_jax.learn.surfaces import Surfaces
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.tasks.goal.map_generation import PROCEDURAL_FORMAT_PREFIX, procedural_maps
from sf3d_jax.tasks.goal.task import GoalTask
from sf3d_jax.tasks.maps.builder import MAX_MAP_COUNT, Maps


class GoalMapConfig(Settings):
    """The maps and the scene pool of the goal task."""

    files: PathString | None = None
    """A scene file or directory to train on instead of procedural maps."""
    development_files: PathString | None = None
    """A scene file or directory for the final evaluation. The default is procedural maps."""
    count: int = Field(100, ge=1, le=MAX_MAP_COUNT)
    """Number of procedural maps."""
    casts: int = Field(2000, ge=1, le=100_000)
    """Number of scenes (vehicle placements) in the pool, assigned to the maps round-robin."""
    trip: float = Field(60.0, ge=15, le=1000)
    """Maximum distance (m) along the lanes from a spawned vehicle to its goal."""

    def load_sources(self, split: str) -> Iterable[Source]:
        files = {"training": self.files, "development": self.development_files}.get(split)
        if files is None:
            return procedural_maps(split, self.count)
        return read_sources(expand_path(files))


class PoolSample(struct.PyTreeNode):
    """The per-world data of a `Pool`."""

    scene_index: Array  # [*batch] int
    condition_fields: dict[str, Any]  # sampled fields of `Condition`
    key: Array


class Pool(struct.PyTreeNode):
    """A pool of goal-task scenes that serves as a world generator. Create it with `Pool.of`.

    A world's scene depends only on its key.

    Attributes:
        scene: The scenes, batched on the last axis.
        condition: The road of each scene, batched on the last axis.
        map_families: The procedural layout or file format of each map.
        surfaces: Randomization of friction, water and roughness.
        traffic: The controller of the vehicles that are not agents.
        task: The success and failure rules.
    """

    scene: Scene
    condition: Condition
    map_families: tuple[str, ...] = struct.field(pytree_node=False)
    surfaces: Surfaces = struct.field(pytree_node=False, default=Surfaces())
    traffic: IDM | None = None
    task: GoalTask = struct.field(default_factory=GoalTask)

    @staticmethod
    def of(
        sources: Iterable[Source],
        sight: Sight = Sight(),
        casts: int = 0,
        scenes: TrainingSceneConfig = TrainingSceneConfig(vehicles=16),
        vehicle: Vehicle = Vehicle(),
        trip: float = GoalMapConfig().trip,
    ) -> Pool:
        """Build a pool from maps. Every recorded vehicle that moves is simulated, not replayed.

        Args:
            sources: The maps, from `procedural_maps` or `read_sources`.
            sight: The road-point observation settings of the policy.
            casts: Number of scenes. The pool has at least one per map.
            scenes: Number of spawned vehicles, and maximum number of agents, per scene.
            vehicle: Vehicle parameters.
            trip: Maximum distance (m) along the lanes from a spawned vehicle to its goal.

        Returns:
            The pool.
        """
        maps = Maps(
            sources,
            scenes.vehicles,
            vehicle,
            control_recorded_vehicles=True,
            trip=trip,
            sights=[sight],
        )
        seeds = np.arange(max(casts, len(maps)))
        scene = maps.scene(seeds)
        actors = jax.device_get(scene.actors)
        is_agent = (actors.leaves > 0) & (True if actors.dynamic is None else actors.dynamic)
        is_agent &= is_agent.cumsum(axis=0) <= (scenes.agents or maps.slot_count)
        actors = scene.actors.replace(
            driver=jnp.asarray(np.where(is_agent, AGENT_DRIVER, TRAFFIC_DRIVER))
        )
        return Pool(
            scene.replace(actors=actors, key=None),
            maps.condition(seeds),
            tuple(
                entry.source.format.removeprefix(PROCEDURAL_FORMAT_PREFIX) for entry in maps.maps
            ),
            traffic=IDM() if scenes.agents else None,
        )

    @property
    def casts(self) -> int:
        """The number of scenes."""
        return self.scene.actors.route.shape[1]

    def draw(self, key: Array) -> PoolSample:
        """Sample a scene index and a road surface for each `key`, `[*batch]`."""
        scene_index = (sample_uniform(fold_in(key, 0), ()) * self.casts).astype(int)
        return PoolSample(
            scene_index, self.surfaces.sample_global_fields(fold_in(key, 1)), fold_in(key, 2)
        )

    def build(self, sample: PoolSample) -> World:
        """Assemble the `World` for `sample`, a result of `draw`."""

        def select_scene(field: Any) -> Any:
            if not jnp.ndim(field):
                return field
            return jnp.take(field, sample.scene_index, axis=-1, mode="clip")

        pool_condition = self.condition
        actors, vehicle, raster_index = jax.tree.map(
            select_scene, (self.scene.actors, self.scene.vehicle, pool_condition.raster_index)
        )
        condition = Condition.plane().replace(
            heights=pool_condition.heights,
            friction=pool_condition.friction,
            raster_index=raster_index,
            **sample.condition_fields,
        )
        scene = self.scene.replace(actors=actors, vehicle=vehicle, key=sample.key)
        return World(scene, condition, self.task, self.traffic)
