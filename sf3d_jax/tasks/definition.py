"""`TaskDefinition`: the scenes, conditions and success rules that an evaluation runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax import Array

from sf3d_jax.errors import InputError
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.host_loop import StopPredicate, WorldBatch
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.physics.validation import check_vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.task import Task
from sf3d_jax.tasks.columns import FinalState, IndexArray
from sf3d_jax.tasks.conditions import ConditionTable, build_plane_condition, find_ignored_keys
from sf3d_jax.tasks.config.condition import ConditionConfig
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.tasks.description import MapGeometry, TaskDescription, build_route_lanes

WorldBuilder = Callable[[IndexArray, IndexArray], WorldBatch]  # takes condition indices and seeds


class TaskDefinition(ABC):
    """A task for `evaluate`. A subclass needs only `task` and `build_scene`.

    A run calls `prepare_run` on a shallow copy of the definition, and on further copies to verify
    that its settings have an effect. Methods that take `seeds` run on the host with one tile of
    worlds, and put the worlds on the last axis of each array.

    Attributes:
        task: The success and failure rules.
        duration: The default episode length in seconds, or None for the config's default.
        is_benchmark: Whether `--task all` includes this task, if it is registered.
        config: The run's settings, with the task's defaults resolved.
        vehicle: The vehicle that `config` selects.
        notes: Warnings about input that was ignored.
        input_digest: A digest of the input files.
        terrain_digests: A digest of each condition.
    """

    task: Task
    duration: float | None = None
    is_benchmark = False
    notes: Iterable[str] = ()
    input_digest = ""

    def prepare_run(self, config: EvaluationConfig, sights: Iterable[Sight] = ()) -> None:
        """Resolve the task's defaults in `config` and build the data that all worlds share.

        Args:
            config: The settings of the run.
            sights: The road-point sensors that the controllers require.

        Raises:
            InputError: If `build_scene` returns an invalid scene, `traffic.vehicles` differs
                from its vehicle count, or the vehicle or conditions are invalid for this task.
        """
        self.config = config
        self.vehicle = config.vehicle.build_vehicle()
        scene = self.build_scene(np.array([config.seed]))
        if not isinstance(scene, Scene):
            raise InputError(f"build_scene must return a Scene, got {type(scene).__name__}")
        if np.shape(scene.actors.speed)[1:] != (1,):
            raise InputError(
                "build_scene must return a Scene whose actors are [vehicle, world], "
                f"got actors.speed of shape {np.shape(scene.actors.speed)} for one seed"
            )
        vehicle_count = len(scene.actors.speed)
        if "vehicles" in config.traffic.model_fields_set and config.vehicle_count != vehicle_count:
            raise InputError(
                f"traffic.vehicles is {config.vehicle_count}, but the scenes have {vehicle_count}"
            )
        check_vehicle(self.vehicle, vehicle_count)
        traffic = config.traffic.model_copy(update={"vehicles": vehicle_count})
        self.config = config.resolve_fields({"duration": self.duration}, traffic=traffic)
        self._prepare_conditions()
        if type(self).build_conditions is TaskDefinition.build_conditions:
            ignored_key_notes = [
                f"Condition {name}: `{key}` has no effect on this task."
                for name, condition_config in self.config.condition_configs.items()
                for key in find_ignored_keys(condition_config, self.build_condition)
            ]
            self.notes = [*self.notes, *ignored_key_notes]

    @abstractmethod
    def build_scene(self, seeds: IndexArray) -> Scene:
        """Build the scene of each seed. A world must depend only on its seed.

        Args:
            seeds: Integer seeds, `[world]`.

        Returns:
            A scene whose actor fields are `[vehicle, world]`.
        """

    def build_condition(self, condition_config: ConditionConfig) -> Condition:
        """Build one road condition for all worlds. The default is a plane that rises along x.

        Args:
            condition_config: The settings of the condition.

        Returns:
            An unbatched condition.
        """
        return build_plane_condition(condition_config)

    def build_conditions(self, indices: IndexArray, seeds: IndexArray) -> Condition:
        """Build the road condition of each world.

        Args:
            indices: Indices into `config.condition_configs`, `[world]`.
            seeds: Integer seeds, `[world]`.

        Returns:
            A condition with batch shape `[world]`.
        """
        return self._condition_table.select_worlds(indices)

    def build_columns(self, seeds: IndexArray, final_state: FinalState) -> dict[str, Any]:
        """Build the task-specific columns of the result table. The default is no columns.

        Args:
            seeds: Integer seeds, `[world]`.
            final_state: The actors, outcomes and task memory at the end of the episode.

        Returns:
            Arrays that broadcast to `[vehicle, world]`, by column name. A masked entry is null,
            and a `CategoricalColumn` is a string column.
        """
        return {}

    def build_map_geometry(self, seed: int) -> MapGeometry:
        """Build the road geometry that a replay draws.

        Args:
            seed: The seed of the world.

        Returns:
            The geometry in scene coordinates. The default is one lane along each route.
        """
        return MapGeometry(build_route_lanes(self.build_scene(np.array([seed])).routes))

    def get_arc_length(self, episode: Episode) -> Array:
        """Return each vehicle's position along the road, for a replay.

        Args:
            episode: The episode at the current tick.

        Returns:
            Arc lengths in m, `[vehicle, *batch]`.
        """
        return episode.state.cursor.progress

    @property
    def is_finished(self) -> StopPredicate | None:
        """A predicate for worlds whose results are final, or None to disable early stopping."""
        return None

    @staticmethod
    def build_description(config: EvaluationConfig) -> TaskDescription:
        """Return the task's metadata for reports, without reading any file.

        Args:
            config: The settings of the run.

        Returns:
            The title and the task-specific parts of the report.
        """
        return TaskDescription(config.display_name)

    def build_mixed_scene(self, seeds: IndexArray) -> Scene:
        """Build the scene of each seed, with the vehicles under test selected by `config.mixed`.

        Args:
            seeds: Integer seeds, `[world]`.

        Returns:
            The result of `build_scene`, with `actors.driver` assigned if `config.mixed` is set.
        """
        scene = self.build_scene(seeds)
        if self.config.mixed is None:
            return scene
        assign_controllers = CachedJit(self.config.mixed.assign_controllers)
        assigned_scene = assign_controllers(scene.replace(routes=None, log=None))
        return scene.replace(actors=assigned_scene.actors)

    def create_world_builder(self, executor: BatchExecutor) -> WorldBuilder:
        """Create the function that builds the inputs of one batch.

        Args:
            executor: The executor that splits the worlds into tiles.

        Returns:
            A function from condition indices and seeds, both `[world]`, to the tiled scenes and
            conditions of at most one batch.
        """
        return lambda indices, seeds: (
            executor.build_tiles(self.build_mixed_scene, seeds),
            executor.build_tiles(self.build_conditions, indices, seeds),
        )

    def _prepare_conditions(self) -> None:
        self._condition_table = ConditionTable(self.config.condition_configs, self.build_condition)
        self.terrain_digests = self._condition_table.digests
