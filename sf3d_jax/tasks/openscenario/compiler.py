"""Compilation of OpenSCENARIO variants into scenes that share one pytree structure."""

import cmath
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from sf3d_jax.core.arrays import seeds_to_keys
from sf3d_jax.core.config.base import MAX_DURATION
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import merge_count_notes
from sf3d_jax.formats.openscenario.conditions import get_guaranteed_trigger_time
from sf3d_jax.formats.openscenario.initial_state import EGO_INDEX, InitialState
from sf3d_jax.formats.openscenario.reader import ParsedRoad, ParsedVariant, read_actor_properties
from sf3d_jax.formats.source import Source, Track
from sf3d_jax.formats.validation import MAX_EXTENT, MAX_SPEED
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.road.routes import Routes
from sf3d_jax.sim.road.weather import Water
from sf3d_jax.sim.scene.actor_kinds import ACTOR_KINDS
from sf3d_jax.sim.scene.perception import Perception
from sf3d_jax.sim.scene.scene import Actors, Scene
from sf3d_jax.sim.scene.signals import Signal
from sf3d_jax.sim.scripting.events import Script
from sf3d_jax.tasks.maps.builder import check_route_table_size, resize_vehicle
from sf3d_jax.tasks.maps.centerline import STATION_COLUMN, Centerline, build_routes
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap
from sf3d_jax.tasks.maps.road_points import build_road_points
from sf3d_jax.tasks.openscenario.road import ScenarioRoad
from sf3d_jax.tasks.openscenario.variants import VariantSpace

DEFAULT_HEADWAY = 1.5  # s, if neither the file nor the user specifies a headway
LANE_TABLE_SIZE_FACTOR = 4  # the factor by which lane tables increase a route's memory use
KIND_BY_VEHICLE_CATEGORY = {
    "van": "van",
    "motorbike": "motorcycle",
    "bicycle": "cyclist",
    "car": "car",
}

SceneParts = tuple[Actors, Any, Script, tuple[Signal, ...]]  # actors, actor sizes, script, signals


@dataclass(frozen=True, slots=True)
class CompiledVariant:
    """A compact representation of one variant, so that many can be cached."""

    flat_leaves: np.ndarray  # the concatenated pytree leaves of its `SceneParts`
    map_index: int
    friction: float  # multiplies the road's friction
    ego_heading: float  # rad, initial, in the world frame
    duration: float  # s
    has_fixed_stop_time: bool  # the stop trigger fires by `duration`, regardless of the actors
    actor_kinds: tuple[str, ...]


class VariantCompiler:
    """Compiles variants. Its map and route tables are append-only, so results remain valid."""

    def __init__(self, variants: VariantSpace, sights: Iterable[Sight] = ()) -> None:
        self.file = variants.file
        self.variants = variants
        self.centerlines: list[Centerline] = []
        self.notes: dict[str, None] = {}  # an ordered set
        self._sights = dict.fromkeys(sights)
        self._roads: dict[ParsedRoad, ScenarioRoad] = {}
        self._route_map_indices: list[int] = []
        self._route_indices: dict[Any, int] = {}
        self._routes_cache: dict[int, Routes] = {}
        self._tree_layout: Any = None
        self._project_cached = lru_cache(2**14)(self._project_onto_route)
        assignments = variants.sample_assignments()
        self.first_variant = self._parse_variant(assignments[0])
        states = self.first_variant.initial_states
        self.actor_names = [state.entity.name for state in states]
        self.ego_properties = read_actor_properties(states[EGO_INDEX].entity.node.element)
        self.sampled_variants = list(map(self.compile_variant, assignments))
        self.digest = self.file.digest

    @property
    def maps(self) -> list[PreprocessedMap]:
        return [road.map for road in self._roads.values()]

    @property
    def ignored_features(self) -> list[str]:
        road_features = (road.source.ignored for road in self._roads)
        return merge_count_notes([self.file.ignored, *road_features])

    @property
    def routes(self) -> Routes:
        if (route_count := len(self.centerlines)) not in self._routes_cache:
            point_indexes = tuple(
                build_road_points(self.maps, self._route_map_indices, sight)
                for sight in self._sights
            )
            routes = build_routes(self.centerlines).replace(point_indexes=point_indexes)
            self._routes_cache = {route_count: routes}
        return self._routes_cache[route_count]

    def compile_variant(self, assignment: Mapping[str, Any]) -> CompiledVariant:
        """Compile the variant whose OpenSCENARIO parameters have the values in `assignment`."""
        variant = self._parse_variant(assignment)
        if variant.road not in self._roads:
            self._roads[variant.road] = ScenarioRoad(variant.road, self.file.properties.grade)
        leaves, structure = jax.tree.flatten(self._build_scene_parts(variant))
        leaves = [np.asarray(leaf) for leaf in leaves]
        layout = structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
        self._tree_layout = self._tree_layout or layout
        if layout != self._tree_layout:
            raise InputError(
                f"{self.file.path}: variants differ in structure, such as a rule, a shape or a "
                f"vertex count{self._format_assignment_suffix(assignment)}; "
                "only numeric values, models and roads may vary, so "
                "use a separate variation file for each structure"
            )
        self.notes |= dict.fromkeys(variant.notes)
        stop_trigger = variant.stop_trigger
        return CompiledVariant(
            np.concatenate([leaf.ravel() for leaf in leaves], dtype=float),
            list(self._roads).index(variant.road),
            variant.friction_scale,
            variant.initial_states[EGO_INDEX].pose.heading,
            variant.duration,
            stop_trigger is not None and get_guaranteed_trigger_time(stop_trigger) is not None,
            tuple(state.entity.kind for state in variant.initial_states),
        )

    def unpack_variants(self, variants: Sequence[CompiledVariant]) -> SceneParts:
        """Return the scene parts of `variants` as host arrays, with a trailing variant axis."""
        structure, leaf_specs = self._tree_layout
        end_offsets = np.cumsum([np.prod(shape, dtype=int) for shape, _ in leaf_specs])
        stacked_leaves = np.stack([variant.flat_leaves for variant in variants], axis=-1)
        leaves_and_specs = zip(np.split(stacked_leaves, end_offsets[:-1]), leaf_specs, strict=True)
        return structure.unflatten(
            leaf.reshape(*shape, -1).astype(dtype) for leaf, (shape, dtype) in leaves_and_specs
        )

    def build_scene(
        self,
        variants: Sequence[CompiledVariant],
        seeds: Any,
        vehicle: Vehicle,
        headway: Any,
        on_tires: Any,
    ) -> Scene:
        """Build a scene with one world for each of `variants`.

        `headway` (s) and `on_tires`, which enables full dynamics for the non-ego vehicles, are
        scalars or `[world]` arrays.
        """
        actors, sizes, script, signals = self.unpack_variants(variants)
        is_ego = np.arange(len(self.actor_names))[:, None] == EGO_INDEX
        is_vehicle = np.array([variant.actor_kinds for variant in variants]).T == "vehicle"
        is_dynamic = is_ego | (is_vehicle & on_tires)
        actors = actors.replace(headway=actors.headway + headway, dynamic=is_dynamic)
        properties = self.file.properties
        if properties.seed is not None:
            seeds = np.full(len(variants), properties.seed)
        seeds = np.asarray(seeds)
        perception = properties.perception and Perception(**dict(properties.perception))
        vehicle = resize_vehicle(vehicle.broadcast_to_batch(seeds), *sizes)
        host_parts = actors, vehicle, script, signals, perception
        actors, vehicle, script, signals, perception = jax.device_put(host_parts)
        keys = jax.jit(seeds_to_keys)(seeds)
        return Scene(self.routes, actors, vehicle, keys, None, script, signals, perception)

    def apply_file_surface(
        self, condition: Condition, variants: Sequence[CompiledVariant]
    ) -> Condition:
        """Return `condition` combined with the friction, grade and water that the file defines."""
        properties = self.file.properties
        friction = np.array([variant.friction for variant in variants])
        water = condition.water
        if properties.water:
            variant_count = len(variants)
            water = water or jax.tree.map(
                lambda leaf: np.stack([leaf] * variant_count, -1), Water.on()
            )
            water = water.replace(film=water.film + properties.water / 1000)
        slope = condition.slope + Vec2(*properties.grade)  # type: ignore[arg-type]
        return condition.replace(mu=condition.mu * friction, slope=slope, water=water)

    def build_source(self, variant_index: int) -> Source:
        """Return the road of an enumerated variant, with a track at each entity's initial pose."""
        variant = self._parse_variant(self.variants.get_assignments([variant_index])[0])

        def build_track(state: InitialState) -> Track:
            entity, pose = state.entity, state.pose
            center = pose.point + entity.center_offset * cmath.exp(1j * pose.heading)
            initial_values = (
                0.0,
                (center.real, center.imag, pose.z or 0.0),
                pose.heading,
                state.speed,
            )
            times, position, heading, speed = (np.array([value]) for value in initial_values)
            entity_fields = entity.name, entity.kind, *entity.size
            is_ego = state is variant.initial_states[EGO_INDEX]
            return Track(*entity_fields, times, position, heading, speed, "planned", ego=is_ego)

        ignored_features = (*self.ignored_features, *self.variants.exclusion_notes)
        tracks = tuple(map(build_track, variant.initial_states))
        lanes = variant.road.source.lanes
        return Source(self.file.path.stem, self.file.format, lanes, tracks, (), ignored_features)

    def _parse_variant(self, assignment: Mapping[str, Any]) -> ParsedVariant:
        try:
            return self.file.parse_variant(assignment)
        except InputError as error:
            raise InputError(f"{error}{self._format_assignment_suffix(assignment)}") from None

    def _format_assignment_suffix(self, assignment: Mapping[str, Any]) -> str:
        """Return an error message suffix that lists the varied parameters of `assignment`."""
        assignment_text = ", ".join(
            f"{name} = {assignment[name]}" for name in self.variants.varied_names
        )
        return f" (with {assignment_text[:500]})" if assignment_text else ""

    def _build_scene_parts(self, variant: ParsedVariant) -> SceneParts:
        states = variant.initial_states
        center_offsets = np.array([state.entity.center_offset for state in states])
        heading, speed = np.array([(state.pose.heading, state.speed) for state in states]).T
        reference_points = np.array([state.pose.point for state in states])
        centers = reference_points + center_offsets * np.exp(1j * heading) - variant.road.origin
        for state, center in zip(states, centers, strict=True):
            if abs(center) > 2 * MAX_EXTENT or abs(state.speed) > MAX_SPEED:
                raise state.entity.node.build_error(
                    f"{state.entity.name!r} must start within {2 * MAX_EXTENT / 1e3:g} km of the "
                    f"road's origin and at no more than {MAX_SPEED:g} m/s, "
                    f"got {abs(center) / 1e3:g} km and {abs(state.speed):g} m/s"
                )
        route_indices = [
            self._register_route(variant, state, state is states[EGO_INDEX]) for state in states
        ]
        stations = [state.arc_length if state.lane_sequence else None for state in states]
        if self.ego_properties.route:
            stations[EGO_INDEX] = None
        progress = list(
            map(self._project_cached, route_indices, centers.tolist(), stations, strict=True)
        )
        desired_speed = np.maximum(np.r_[variant.cruise_speed, speed[1:]], 0.1)
        actors = Actors(
            route=_to_host_array(route_indices),
            progress=_to_host_array(progress),
            position=Vec2(_to_host_array(centers.real), _to_host_array(centers.imag)),
            heading=heading,
            speed=speed,
            headway=0 * speed,
            desired_speed=_to_host_array(desired_speed),
            kind=_to_host_array(map(_get_kind_index, states)),
        )
        script = Script(
            is_scripted=_to_host_array(True for _ in states),
            events=variant.events,
            stop_trigger=variant.stop_trigger,
            is_initially_hidden=_to_host_array(state.is_hidden for state in states),
            center_offsets=Vec2(
                _to_host_array(center_offsets.real), _to_host_array(center_offsets.imag)
            ),
            keeps_lane=_to_host_array(
                bool(state.lane_sequence) and state.entity.node.tag == "Vehicle" for state in states
            ),
        )
        signals = tuple(
            Signal(
                progress[EGO_INDEX] + signal.ahead,
                route=route_indices[EGO_INDEX],
                **signal.model_dump(exclude={"ahead"}),
            )
            for signal in self.file.properties.signals
        )
        sizes = tuple(np.array([state.entity.size for state in states]).T)
        return actors, sizes, script, signals

    def _register_route(self, variant: ParsedVariant, state: InitialState, is_ego: bool) -> int:
        """Return the index of the route for `state`, adding its centerline if it is new.

        Entities with neither a lane sequence nor a path share one straight route along x, and
        keep a constant heading relative to it.
        """
        road = self._roads[variant.road]
        explicit_route = is_ego and self.ego_properties.route
        points = state.path_points
        path_key = None if points is None else (points.tobytes(), state.pose.heading)
        key = variant.road, explicit_route or state.lane_sequence or path_key
        if key not in self._route_indices:
            if explicit_route:
                centerline = road.build_exact_centerline(self.ego_properties.interpolate_route())
            elif state.lane_sequence:
                centerline = road.build_lane_centerline(state.lane_sequence)
            elif points is not None:
                centerline = road.build_polyline_centerline(points, state.pose.heading)
            else:
                origin = np.array([variant.road.origin])
                centerline = road.build_polyline_centerline(origin, 0.0, is_bounded=False)
            max_point_count = max(
                len(route.arc_lengths) for route in (centerline, *self.centerlines)
            )
            check_route_table_size(
                len(self.centerlines) + 1,
                LANE_TABLE_SIZE_FACTOR * max_point_count,
                "run fewer variants at once",
            )
            self._route_indices[key] = len(self.centerlines)
            self.centerlines.append(centerline)
            self._route_map_indices.append(list(self._roads).index(variant.road))
        return self._route_indices[key]

    def _project_onto_route(self, route_index: int, point: complex, station: float | None) -> float:
        """Return the arc length (m) of `point` on a route. `station` gives the initial guess."""
        centerline = self.centerlines[route_index]
        if station is None:
            progress = centerline.project_point(np.array([point.real, point.imag]))[0]
        else:
            stations = centerline.table[:, STATION_COLUMN]
            progress = float(np.interp(station, stations, centerline.arc_lengths))
        for _ in range(2):
            clamped_progress = min(max(progress, 0.0), centerline.length)
            x, y, _, heading = centerline.interpolate_pose(clamped_progress)
            progress = clamped_progress + ((point - complex(x, y)) * cmath.exp(-1j * heading)).real
        return progress


def compute_run_duration(variants: Iterable[CompiledVariant]) -> float:
    """Return an integer duration (s) that lets all `variants` stop, capped at `MAX_DURATION`."""
    return float(min(math.floor(max(variant.duration for variant in variants) + 1.1), MAX_DURATION))


def _to_host_array(values: Iterable[Any]) -> Any:
    """Return `values` as a NumPy array, typed `Any` for fields that are declared as JAX arrays."""
    return np.array(list(values))


def _get_kind_index(state: InitialState) -> int:
    node = state.entity.node
    default_kind = {"Pedestrian": "pedestrian", "MiscObject": "cargo"}.get(node.tag)
    if default_kind is None:
        category = node.get_string("vehicleCategory", "car")
        default_kind = KIND_BY_VEHICLE_CATEGORY.get(category, "truck")
    return ACTOR_KINDS.index(read_actor_properties(node.element).kind or default_kind)
