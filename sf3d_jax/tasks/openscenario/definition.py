"""The `TaskDefinition` that evaluates an OpenSCENARIO file, with one world per variant."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sf3d_jax.core.config.base import MAX_DURATION, expand_path
from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.errors import InputError
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.physics.validation import check_vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.scripting.actions import Place
from sf3d_jax.sim.scripting.distances import Teleport
from sf3d_jax.sim.task import Verdict
from sf3d_jax.tasks.columns import CategoricalColumn, FinalState, IndexArray
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.tasks.config.mixed_traffic import BACKGROUND_DRIVER, TESTED_DRIVER
from sf3d_jax.tasks.definition import TaskDefinition
from sf3d_jax.tasks.description import MapGeometry
from sf3d_jax.tasks.maps.conditions import MapConditionBuilder
from sf3d_jax.tasks.maps.definition import compute_terrain_digests
from sf3d_jax.tasks.maps.notes import iter_ignored_notes
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap
from sf3d_jax.tasks.maps.spawning import ActorSpec
from sf3d_jax.tasks.openscenario.compiler import (
    DEFAULT_HEADWAY,
    CompiledVariant,
    VariantCompiler,
    compute_run_duration,
)
from sf3d_jax.tasks.openscenario.variants import VariantSpace
from sf3d_jax.tasks.scenarios.task import EGO_INDEX, ScenarioTask, ScenarioTaskState

MAX_VARIANT_COUNT = 100_000  # per run, because each variant is parsed on the host


class StopTriggerTask(struct.PyTreeNode):
    """A `ScenarioTask` that ends at the stop trigger, when all vehicles are removed.

    Every vehicle that has not failed by that time passes.
    """

    last_tick: Array | int  # the stop time if the script has no stop trigger

    def init(self, scene: Scene, state: State) -> ScenarioTaskState:
        return ScenarioTask().init(scene, state)

    def judge(
        self, scene: Scene, state: State, events: TickEvents, memory: ScenarioTaskState
    ) -> tuple[Verdict, ScenarioTaskState]:
        assert scene.script is not None and state.script_state is not None
        scene_without_goals = scene.replace(actors=scene.actors.replace(goal=None))
        verdict, memory = ScenarioTask().judge(scene_without_goals, state, events, memory)
        is_stopped = (
            state.tick >= self.last_tick
            if scene.script.stop_trigger is None
            else state.script_state.is_stopped
        )
        all_false = jnp.zeros_like(events.present)
        verdict = verdict.replace(
            arrived=all_false | is_stopped, ends_world=all_false, is_removed=all_false | is_stopped
        )
        return verdict, memory


class VariantTable:
    """Maps seeds to compiled variants, with the interface of `MapConditionBuilder` and replays."""

    def __init__(self, compiler: VariantCompiler, variant_count: int, seeds: Iterable[int]) -> None:
        self._compiler = compiler
        self.variant_count = variant_count
        self.slot_count = len(compiler.actor_names)
        indices = sorted({seed % variant_count for seed in seeds})
        variants = map(compiler.compile_variant, compiler.variants.get_assignments(indices))
        self._variants = dict(zip(indices, variants, strict=True))
        self.maps = compiler.maps

    def get_variants(self, seeds: Any) -> list[CompiledVariant]:
        """Return the variant of each of `seeds`.

        A seed outside the run, which only the batch independence check uses, gets a fallback.
        """
        fallback = next(iter(self._variants.values()))
        indices = (seed % self.variant_count for seed in np.ravel(seeds).tolist())
        return [self._variants.get(index, fallback) for index in indices]

    def get_map_indices(self, seeds: Any) -> Any:
        return np.array([variant.map_index for variant in self.get_variants(seeds)])

    def get_map(self, seed: int) -> PreprocessedMap:
        return self.maps[self.get_map_indices(seed)[0]]

    def get_initial_headings(self, seeds: Any) -> Any:
        return np.array([variant.ego_heading for variant in self.get_variants(seeds)])

    def get_actor_specs(self, seed: int) -> list[ActorSpec]:
        [variant] = self.get_variants(seed)
        batched_parts = self._compiler.unpack_variants([variant])[:2]
        actors, sizes = jax.tree.map(lambda field: field[..., 0], batched_parts)
        position = actors.position
        return [
            ActorSpec(
                name=name,
                kind=variant.actor_kinds[index],
                centerline=self._compiler.centerlines[actors.route[index]],
                pose=np.array([position.x[index], position.y[index], 0.0, actors.heading[index]]),
                arc_length=actors.progress[index],
                goal_arc_length=self._compiler.centerlines[actors.route[index]].length,
                speed=actors.speed[index],
                size=(sizes[0][index], sizes[1][index]),
            )
            for index, name in enumerate(self._compiler.actor_names)
        ]


class OpenScenarioDefinition(TaskDefinition):
    """Evaluates the ego. Each seed simulates the variant `seed % variant_count`."""

    def prepare_run(self, config: EvaluationConfig, sights: Iterable[Sight] = ()) -> None:
        assert config.scene is not None
        scene = config.scene
        path = expand_path(scene.file).resolve()
        _reject_map_settings(config)
        variants = VariantSpace(path, scene.ego)
        variant_count = variants.valid_count
        world_count = config.worlds if "worlds" in config.model_fields_set else variant_count
        if min(world_count, variant_count) > MAX_VARIANT_COUNT:
            raise InputError(
                f"{path}: has {variant_count:,} variants, and the limit per run is "
                f"{MAX_VARIANT_COUNT:,}; select a subset with --worlds and --seed, or sample them "
                "with sf3d generate"
            )
        self._compiler = compiler = VariantCompiler(variants, sights)
        seeds = range(config.seed, config.seed + min(world_count, variant_count))
        self.maps = variant_table = VariantTable(compiler, variant_count, seeds)
        compiled_variants = variant_table.get_variants(seeds)
        duration = compute_run_duration(compiled_variants)
        self.config = config = _resolve_config(config, compiler, str(path), world_count, duration)
        self.vehicle = config.vehicle.build_vehicle()
        check_vehicle(self.vehicle, variant_table.slot_count)
        self.task = StopTriggerTask(round(config.duration * TICK_RATE))
        self.input_digest = compute_text_digest([compiler.digest, str(scene.ego), scene.others])
        condition_configs = list(config.condition_configs.values())
        self._conditions = MapConditionBuilder(variant_table, condition_configs)
        self.terrain_digests = compute_terrain_digests(self.input_digest, condition_configs)
        self._file_parameters = variants.to_file_parameters(variants.enumerated_values)
        self.notes = [
            *iter_ignored_notes(compiler.ignored_features),
            *compiler.notes,
            *self._iter_run_notes(compiled_variants),
        ]

    def build_scene(self, seeds: IndexArray) -> Scene:
        assert self.config.scene is not None
        headways = self.config.traffic.headways
        headway = np.take(headways, seeds // self.maps.variant_count % len(headways))
        on_tires = self.config.scene.others == "on_tires"
        variants = self.maps.get_variants(seeds)
        scene = self._compiler.build_scene(variants, seeds, self.vehicle, headway, on_tires)
        driver = np.full(scene.actors.route.shape, BACKGROUND_DRIVER)
        driver[EGO_INDEX] = TESTED_DRIVER
        # The goal is only a controller input; `StopTriggerTask` ignores it.
        route_lengths = [centerline.length for centerline in self._compiler.centerlines]
        goal = np.take(route_lengths, scene.actors.route)
        return scene.replace(actors=scene.actors.replace(driver=driver, goal=goal))

    def build_conditions(self, indices: IndexArray, seeds: IndexArray) -> Condition:
        conditions = self._conditions.build_conditions(indices, seeds)
        return self._compiler.apply_file_surface(conditions, self.maps.get_variants(seeds))

    @staticmethod
    def is_finished(scene: Scene, episode: Episode) -> Array:
        """Return whether the script has stopped, with no vehicle present and no teleport pending.

        Events still run after the stop, and a teleport changes an absent vehicle's final position.
        """
        script_state = episode.state.script_state
        assert scene.script is not None and script_state is not None
        is_finished = script_state.is_stopped & ~episode.state.present.any(axis=0)
        can_start: list[Array] = []
        for event, event_state in zip(scene.script.events, script_state.event_states, strict=True):
            can_restart = event.parent_index is not None and can_start[event.parent_index]
            can_start.append(~event_state.is_complete | can_restart)
            if any(isinstance(action, Place | Teleport) for action in event.actions):
                is_finished &= ~can_start[-1]
        return is_finished

    def build_map_geometry(self, seed: int) -> MapGeometry:
        road_map = self.maps.get_map(seed)
        return MapGeometry(road_map.source.lanes, road_map.source.name, road_map.origin)

    def build_columns(self, seeds: IndexArray, final_state: FinalState) -> dict[str, Any]:
        maps = self.maps.maps
        map_indices = self.maps.get_map_indices(seeds)
        origin = np.array([road_map.origin for road_map in maps])[map_indices].T
        slot_indices = np.arange(self.maps.slot_count)[:, None]
        variant_indices = seeds % self.maps.variant_count
        varied_names = self._compiler.variants.varied_names
        return {
            "map": CategoricalColumn([road_map.source.name for road_map in maps], map_indices),
            "actor": CategoricalColumn(self._compiler.actor_names, slot_indices),
            "kind": np.array([variant.actor_kinds for variant in self.maps.get_variants(seeds)]).T,
            "replayed": ~np.asarray(final_state.actors.dynamic),
            "final_x": final_state.position.x + origin[0],
            "final_y": final_state.position.y + origin[1],
            "variant": variant_indices,
            **{
                f"parameter_{name}": self._file_parameters[name][variant_indices]
                for name in varied_names
            },
        }

    def _iter_run_notes(self, variants: list[CompiledVariant]) -> Iterable[str]:
        config = self.config
        variant_count = self.maps.variant_count
        yield from (f"Excluded: {note}." for note in self._compiler.variants.exclusion_notes)
        if config.worlds < variant_count:
            yield (
                f"Only {config.worlds:,} of the {variant_count:,} variants ran, in the file's "
                "order; use sf3d generate for a uniform sample."
            )
        if config.worlds > variant_count * len(config.traffic.headways):
            yield "Some worlds repeat a variant, so confidence intervals are too narrow."
        stop_times = [variant.duration for variant in variants if variant.has_fixed_stop_time]
        if timeout_count := sum(stop_time >= config.duration for stop_time in stop_times):
            suffix = f"; {MAX_DURATION:,} s is the limit" if config.duration == MAX_DURATION else ""
            yield f"{timeout_count:,} world(s) time out before the stop trigger{suffix}."


def _reject_map_settings(config: EvaluationConfig) -> None:
    scene, mixed = config.scene, config.mixed
    assert scene is not None
    if scene.recorded == "drive":
        raise InputError(
            "recorded: a scenario has no recordings; use `others: on_tires` for vehicle dynamics"
        )
    if scene.first or scene.count:
        raise InputError(
            "scene: select a scenario's variants with worlds and seed, not first or count; "
            f"got first={scene.first}, count={scene.count}"
        )
    if mixed and (mixed.share is not None or mixed.vehicles):
        raise InputError("mixed: a scenario evaluates only its ego; select the ego with scene.ego")


def _resolve_config(
    config: EvaluationConfig,
    compiler: VariantCompiler,
    file_path: str,
    world_count: int,
    duration: float,
) -> EvaluationConfig:
    """Return `config` with the absolute path `file_path`, and the file's settings as defaults."""
    assert config.scene is not None
    headway_settings = {"headways": [compiler.ego_properties.headway or DEFAULT_HEADWAY]}
    vehicle_settings = config.vehicle.model_dump(exclude_unset=True)
    return config.resolve_fields(
        {"worlds": world_count, "duration": duration},
        scene=config.scene.model_copy(
            update={"file": file_path, "slots": len(compiler.actor_names)}
        ),
        traffic=config.traffic
        if "headways" in config.traffic.model_fields_set
        else headway_settings | {"vehicles": config.traffic.vehicles},
        vehicle=config.vehicle
        if "preset" in vehicle_settings
        else (compiler.ego_properties.vehicle or {}) | vehicle_settings,
    )
