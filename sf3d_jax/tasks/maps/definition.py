"""Imported maps and logs as a `TaskDefinition`."""

import math
from collections.abc import Iterable
from dataclasses import astuple
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.hashing import compute_text_digest, compute_tree_digest
from sf3d_jax.errors import InputError
from sf3d_jax.formats.loader import read_sources
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.tasks.columns import CategoricalColumn, FinalState, IndexArray
from sf3d_jax.tasks.config.condition import ConditionConfig
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.tasks.config.mixed_traffic import BACKGROUND_DRIVER, TESTED_DRIVER
from sf3d_jax.tasks.definition import TaskDefinition
from sf3d_jax.tasks.description import MapGeometry
from sf3d_jax.tasks.maps.builder import Maps
from sf3d_jax.tasks.maps.conditions import MapConditionBuilder
from sf3d_jax.tasks.maps.notes import validate_map_run
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap

DURATION_MARGIN = 5.0  # s, added to twice the longest recording's duration


class MapDefinition(TaskDefinition):
    """Evaluation on maps and logs. Replayed actors and empty slots are never under test."""

    def prepare_run(self, config: EvaluationConfig, sights: Iterable[Sight] = ()) -> None:
        assert config.scene is not None
        scene, traffic = config.scene, config.traffic
        if scene.ego or scene.others != "kinematic":
            raise InputError(
                "scene: `ego` and `others` are for OpenSCENARIO files; use `recorded` "
                f"(got ego={scene.ego!r}, others={scene.others!r})"
            )
        control_recorded_vehicles = scene.recorded == "drive" or config.mixed is not None
        end_index = scene.count and scene.first + scene.count
        self.maps = maps = Maps(
            islice(read_sources(scene.file), scene.first, end_index),
            traffic.vehicles,
            config.vehicle.build_vehicle(),
            control_recorded_vehicles,
            scene.trip,
            traffic.headways,
            sights,
        )
        self.config = config = _resolve_config(config, maps)
        self.task = maps.task(config.protocol)
        self.input_digest = compute_text_digest(map(_compute_map_digest, maps.maps))
        condition_configs = list(config.condition_configs.values())
        self._conditions = MapConditionBuilder(maps, condition_configs)
        self.terrain_digests = compute_terrain_digests(self.input_digest, condition_configs)
        self.notes = validate_map_run(config, maps)

    def build_scene(self, seeds: IndexArray) -> Scene:
        scene = self.maps.scene(seeds)
        actors = scene.actors
        is_tested = np.asarray(actors.leaves) > 0
        if actors.dynamic is not None:
            is_tested &= np.asarray(actors.dynamic)
            is_tested &= np.asarray(actors.enters) < self.config.duration * TICK_RATE
        return scene.replace(
            actors=actors.replace(driver=np.where(is_tested, TESTED_DRIVER, BACKGROUND_DRIVER))
        )

    def build_conditions(self, indices: IndexArray, seeds: IndexArray) -> Condition:
        return self._conditions.build_conditions(indices, seeds)

    @staticmethod
    def is_finished(scene: Scene, episode: Episode) -> Array:
        """Return whether every vehicle of a world has left, and none can enter or return.

        An absent vehicle does not move and is not scored, and `is_done` and `faulted` never reset.
        """
        actors, state = scene.actors, episode.state
        assert actors.leaves is not None
        next_tick = jnp.maximum(state.tick + 1, 0 if actors.enters is None else actors.enters)
        can_enter = (next_tick < actors.leaves) & ~state.faulted & ~episode.task_memory.is_done
        return ~(state.present | can_enter).any(axis=0)

    def build_map_geometry(self, seed: int) -> MapGeometry:
        road_map, actors = self.maps.get_map(seed), self.maps.get_actor_specs(seed)
        source = road_map.source
        return MapGeometry(source.lanes, source.name, road_map.origin, source.edges, actors)

    def build_columns(self, seeds: IndexArray, final_state: FinalState) -> dict[str, Any]:
        maps = self.maps
        actors = final_state.actors
        memory = final_state.task_memory
        map_indices = maps.get_map_indices(seeds)
        origin = np.array([road_map.origin for road_map in maps.maps])[map_indices].T
        is_empty = np.asarray(actors.leaves) == 0
        distinct_seeds, seed_indices = np.unique(seeds, return_inverse=True)
        specs_by_seed = [maps.get_actor_specs(seed) for seed in distinct_seeds.tolist()]
        offsets = np.cumsum([0, *map(len, specs_by_seed)])
        spec_indices = offsets[seed_indices] + np.arange(maps.slot_count)[:, None]

        def build_actor_column(field: str) -> CategoricalColumn:
            values = [getattr(spec, field) for specs in specs_by_seed for spec in specs]
            return CategoricalColumn(values, spec_indices, ~is_empty)

        return {
            "map": CategoricalColumn([road_map.source.name for road_map in maps.maps], map_indices),
            "actor": build_actor_column("name"),
            "kind": build_actor_column("kind"),
            "replayed": ~is_empty & (actors.dynamic is not None and ~actors.dynamic),
            "log_error": np.ma.array(
                memory.log_error_sum / np.maximum(memory.logged_tick_count, 1),
                mask=memory.logged_tick_count == 0,
            ),
            "final_x": np.ma.array(final_state.position.x + origin[0], mask=is_empty),
            "final_y": np.ma.array(final_state.position.y + origin[1], mask=is_empty),
        }


def compute_terrain_digests(input_digest: str, configs: Iterable[ConditionConfig]) -> list[str]:
    """Return a digest of each condition in `configs` on the maps that `input_digest` identifies."""
    digests = []
    for config in configs:
        grid_digest = compute_tree_digest(config.heights and config.heights.raster.nodes)
        digests.append(compute_text_digest([input_digest, config.model_dump_json(), grid_digest]))
    return digests


def _resolve_config(config: EvaluationConfig, maps: Maps) -> EvaluationConfig:
    """Return `config` with an absolute `scene.file`, `scene.slots` and the defaults for `maps`."""
    assert config.scene is not None
    file = str(expand_path(config.scene.file).resolve())
    end_times = [track.time[-1] for road_map in maps.maps for track in road_map.source.tracks]
    max_end_time = max(end_times, default=0.0)
    tracks = (recording.track for road_map in maps.maps for recording in road_map.recordings)
    is_open_ended = any(maps.is_seeded)
    is_open_ended |= any(track.motion == "planned" and track.goal is None for track in tracks)
    min_duration = config.duration if is_open_ended or not max_end_time else 0.0
    duration = max(min_duration, math.ceil(2 * max_end_time + DURATION_MARGIN))
    defaults = {
        "worlds": len(maps) * (math.ceil(config.worlds / len(maps)) if any(maps.is_seeded) else 1),
        "duration": min(duration, 1000),
    }
    scene = config.scene.model_copy(update={"file": file, "slots": maps.slot_count})
    return config.resolve_fields(defaults, scene=scene)


def _compute_map_digest(road_map: PreprocessedMap) -> str:
    """Return the map's name followed by a digest of its origin, lanes, tracks and edges."""
    source = road_map.source
    content = [*map(astuple, source.lanes), *map(astuple, source.tracks)], source.edges
    return f"{source.name}{compute_tree_digest(road_map.origin, content)}"
