"""The lane closure as a `TaskDefinition`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array

from sf3d_jax.execution.backend import compiler_options
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.validation import check_no_overlaps
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.tasks.columns import CategoricalColumn, FinalState, IndexArray
from sf3d_jax.tasks.config.condition import ConditionConfig
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.tasks.config.mixed_traffic import MixedTrafficConfig
from sf3d_jax.tasks.definition import TaskDefinition, WorldBuilder
from sf3d_jax.tasks.description import MapGeometry, TaskDescription
from sf3d_jax.tasks.lane_closure.builder import LaneClosure
from sf3d_jax.tasks.lane_closure.conditions import build_closure_condition
from sf3d_jax.tasks.lane_closure.road import LANE_NAMES, Road
from sf3d_jax.tasks.lane_closure.traffic import Traffic

MAX_CACHED_BATCH_COUNT = 32  # scene batches recur for each condition and controller


@dataclass(frozen=True)
class LaneClosureSceneBuilder:
    """A traceable function of seeds. Its fields identify its program in the jit cache."""

    road: Road
    traffic: Traffic
    vehicle: Vehicle
    mixed: MixedTrafficConfig | None

    @staticmethod
    def from_config(config: EvaluationConfig, closure: LaneClosure) -> LaneClosureSceneBuilder:
        return LaneClosureSceneBuilder(config.road, config.traffic, closure.vehicle, config.mixed)

    @cached_property
    def lane_closure(self) -> LaneClosure:
        with jax.ensure_compile_time_eval():
            return LaneClosure(self.road, self.traffic, self.vehicle)

    def build_scene(self, seeds: Array) -> Scene:
        scene = self.lane_closure.scene(seeds)
        return self.mixed.assign_controllers(scene) if self.mixed else scene


class LaneClosureDefinition(TaskDefinition):
    """Two queues merge before a closed lane. Scenes and conditions are built on the device."""

    is_benchmark = True

    def prepare_run(self, config: EvaluationConfig, sights: Iterable[Sight] = ()) -> None:
        self.config, self.closure = config, config.build_lane_closure()
        self.task = self.closure.task(config.protocol)
        self._prepare_conditions()
        builder = LaneClosureSceneBuilder.from_config(config, self.closure)
        self._build_scene = CachedJit(builder.build_scene, compiler_options=compiler_options())

    def build_scene(self, seeds: IndexArray) -> Scene:
        # The same table objects in every scene are transferred to the devices only once.
        return self._build_scene(seeds).replace(routes=self.closure.routes)

    def build_mixed_scene(self, seeds: IndexArray) -> Scene:
        return self.build_scene(seeds)  # its compiled program already applies `config.mixed`

    def build_condition(self, condition_config: ConditionConfig) -> Condition:
        return build_closure_condition(condition_config, self.closure)

    def build_columns(self, seeds: IndexArray, final_state: FinalState) -> dict[str, Any]:
        return {"start_lane": CategoricalColumn(LANE_NAMES, final_state.actors.route)}

    def build_map_geometry(self, seed: int) -> MapGeometry:
        return MapGeometry(closure_road=self.config.road)

    def get_arc_length(self, episode: Episode) -> Array:
        return episode.task_memory + self.config.road.station_range[0]

    @staticmethod
    def build_description(config: EvaluationConfig) -> TaskDescription:
        return TaskDescription(
            config.display_name,
            start_lanes=[LANE_NAMES[lane] for lane in sorted(set(config.traffic.lane_indices))],
            measure_names=("passage_open", "passage_closing"),
            gates=config.road.gate_stations,
            treatment_range=(config.road.treatment_start, config.road.treatment_end),
        )

    def create_world_builder(self, executor: BatchExecutor) -> WorldBuilder:
        """Cache batches: a scene depends only on its seed, and a condition only on its index."""
        config, cache_batches = self.config, lru_cache(MAX_CACHED_BATCH_COUNT)
        check_no_overlaps(executor, self.build_scene, config.seed + np.arange(config.worlds))
        get_scenes = cache_batches(
            lambda seeds: executor.build_tiles(self.build_scene, np.array(seeds))
        )
        get_conditions = cache_batches(
            lambda indices: executor.build_tiles(
                self._condition_table.select_worlds, np.array(indices)
            )
        )
        return lambda indices, seeds: (
            get_scenes(tuple(seeds.tolist())),
            get_conditions(tuple(indices.tolist())),
        )
