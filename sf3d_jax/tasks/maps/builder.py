"""Construction of the scenes, conditions and task of one or more maps."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sf3d_jax.core.arrays import Number, round_up_to_power_of_two, seeds_to_keys
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.errors import InputError
from sf3d_jax.formats.loader import read_sources
from sf3d_jax.formats.source import Source
from sf3d_jax.metrics.task import is_world_terminating
from sf3d_jax.sim.physics.validation import check_vehicle
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.raster import pack_rasters
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.scene.scene import Actors, Scene
from sf3d_jax.sim.scene.trajectory_log import NO_TRACK
from sf3d_jax.tasks.maps.centerline import build_routes
from sf3d_jax.tasks.maps.preprocessing import DEFAULT_TRIP_LENGTH, PreprocessedMap
from sf3d_jax.tasks.maps.recordings import build_log
from sf3d_jax.tasks.maps.road_points import build_road_points
from sf3d_jax.tasks.maps.spawning import ActorSpec, build_recorded_actors, spawn_random_actors
from sf3d_jax.tasks.maps.task import TripTask
from sf3d_jax.tasks.maps.terrain import HEIGHT_NODES_PER_CELL, VALUE_NODES_PER_CELL

MAX_MAP_COUNT, MAX_ACTOR_COUNT = 512, 1024
MAX_ROUTE_POINTS = 2**25  # 1.6 GB
SPLIT_RUN_HINT = "select a subset with scene: {file: ..., first: 0, count: 100}"
DEFAULT_ACTOR_HEIGHT = 1.6  # m
CHASSIS_SCALE_RANGE = (0.7, 3.0)  # limits of the scale factor to a recorded vehicle's length


class Maps:
    """Builder of the scenes, conditions and task of one or more maps or logs.

    The world of a seed is on map `seed % len(maps)`, and all maps share one compiled program.
    Scenes are built on the host, so call `scene` outside `jit`.

    Args:
        sources: A map or log file, a directory of them, or `Source` objects.
        vehicles: Maximum number of vehicles to spawn on a map without recorded traffic.
        vehicle: The vehicle parameters. Each field is a scalar or `[vehicle]`.
        control_recorded_vehicles: Whether the controller drives all moving recorded vehicles
            instead of only the ego.
        trip: Maximum route length of a spawned vehicle, in m.
        headways: Desired time headways in s, of which each world samples one.
        sights: The road-point sensors for which scenes include an index.

    Raises:
        InputError: If a source is unreadable or has no drivable lane or vehicle, `vehicle` is
            invalid, or the number of maps, actors or route points exceeds its limit.
    """

    def __init__(
        self,
        sources: str | Path | Iterable[Source],
        vehicles: int = 12,
        vehicle: Vehicle = Vehicle(),
        control_recorded_vehicles: bool = False,
        trip: float = DEFAULT_TRIP_LENGTH,
        headways: Sequence[float] = (1.0, 1.5, 2.0),
        sights: Iterable[Sight] = (),
    ) -> None:
        if isinstance(sources, str | Path):
            sources = read_sources(sources)
        self._headways = headways
        self._spawn_count = vehicles
        self.maps: list[PreprocessedMap] = []
        self._recorded_specs: list[list[ActorSpec]] = []
        for source in sources:
            if len(self.maps) == MAX_MAP_COUNT:
                raise InputError(
                    f"scene: one run supports at most {MAX_MAP_COUNT} scenes; {SPLIT_RUN_HINT}"
                )
            if self.maps:
                self.maps[-1].release_intermediates()
            road_map = PreprocessedMap(source, trip)
            self.maps.append(road_map)
            self._recorded_specs.append(_build_recorded_specs(road_map, control_recorded_vehicles))
            route_count = sum(map(len, self._recorded_specs))
            check_route_table_size(route_count, _get_max_point_count(self._recorded_specs))
        if not self.maps:
            raise InputError("scene: the input contains no scenes")
        self.is_seeded = [
            not any(spec.is_dynamic for spec in specs) for specs in self._recorded_specs
        ]
        for road_map, is_seeded in zip(self.maps, self.is_seeded, strict=True):
            if is_seeded and not road_map.spawn_routes:
                raise InputError(
                    f"{road_map.source.name}: has no moving recorded vehicle, and no driving lane "
                    "that is long, wide and level enough to spawn one"
                )
        self.slot_count = max(
            len(specs) + (vehicles if is_seeded else 0)
            for specs, is_seeded in zip(self._recorded_specs, self.is_seeded, strict=True)
        )
        check_vehicle(vehicle, self.slot_count)
        self.vehicle = vehicle

        recordings, route_map_indices = [], []
        for map_index, specs in enumerate(self._recorded_specs):
            map_recordings = [spec.recording for spec in specs if spec.recording]
            recordings += map_recordings
            route_map_indices += [map_index] * len(map_recordings)
        centerlines = [recording.centerline for recording in recordings]
        for map_index, road_map in enumerate(self.maps):
            if self.is_seeded[map_index]:
                centerlines += [route.centerline for route in road_map.spawn_routes]
                route_map_indices += [map_index] * len(road_map.spawn_routes)
        check_route_table_size(
            len(centerlines), max(len(route.arc_lengths) for route in centerlines)
        )
        self._route_indices = {centerline: index for index, centerline in enumerate(centerlines)}
        routes = build_routes(centerlines)
        self.log = build_log(recordings) if recordings else None
        sights = dict.fromkeys(sights)
        point_indexes = (build_road_points(self.maps, route_map_indices, sight) for sight in sights)
        self.routes = routes.replace(point_indexes=tuple(point_indexes))
        self.get_actor_specs: Callable[[int], list[ActorSpec]] = lru_cache(2**14)(self._build_specs)

    def __len__(self) -> int:
        return len(self.maps)

    def get_map_indices(self, seeds: ArrayLike) -> Any:
        """Return the index of each seed's map.

        Args:
            seeds: Integer seeds, `[*batch]`.

        Returns:
            Indices into `maps`, `[*batch]`.
        """
        return np.asarray(seeds) % len(self.maps)

    def get_map(self, seed: int) -> PreprocessedMap:
        """Return the map of one world.

        Args:
            seed: The seed of the world.

        Returns:
            The preprocessed map, whose `origin` converts scene coordinates to file coordinates.
        """
        return self.maps[seed % len(self.maps)]

    def scene(self, seeds: ArrayLike) -> Scene:
        """Build the scene of each seed on the host.

        Args:
            seeds: Integer seeds, `[*batch]`. They must not be traced.

        Returns:
            A scene whose actor fields are `[slot_count, *batch]`. An empty slot has `leaves` 0.

        Raises:
            InputError: If no vehicle can be spawned on a map without recorded traffic.
        """
        seeds = np.asarray(seeds)
        # A seed occurs once for each condition, so deduplicate the seeds.
        distinct_seeds, seed_indices = np.unique(seeds, return_inverse=True)
        specs_by_seed = [self.get_actor_specs(seed) for seed in distinct_seeds.tolist()]

        def stack_field(get_value: Callable[[ActorSpec], Any], padding: Any = None) -> Any:
            """Return `[slot, *batch]` values. Empty slots get `padding`, or else slot 0's value."""
            rows = [[get_value(spec) for spec in specs] for specs in specs_by_seed]
            rows = [
                row + [row[0] if padding is None else padding] * (self.slot_count - len(row))
                for row in rows
            ]
            return np.array(rows).T.take(seed_indices, axis=1)

        uniform_samples = [
            np.random.default_rng([seed, 1]).random() for seed in distinct_seeds.tolist()
        ]
        headway = np.take(
            self._headways, np.multiply(uniform_samples, len(self._headways)).astype(int)
        )
        route = stack_field(lambda spec: self._route_indices[spec.centerline])
        actors = Actors(
            route=route,
            progress=stack_field(lambda spec: float(spec.arc_length)),
            position=Vec2(
                stack_field(lambda spec: spec.pose[0]), stack_field(lambda spec: spec.pose[1])
            ),
            heading=stack_field(lambda spec: spec.pose[3]),
            speed=stack_field(lambda spec: float(spec.speed)),
            headway=np.broadcast_to(headway[seed_indices], route.shape),  # type: ignore[arg-type]
            leaves=stack_field(lambda spec: spec.exit_tick, 0),
            goal=stack_field(lambda spec: float(spec.goal_arc_length)),
        )
        vehicle = jax.tree.map(
            lambda leaf: np.reshape(leaf, (-1, *[1] * seeds.ndim)) if np.ndim(leaf) else leaf,
            self.vehicle,
        )
        if self.log is not None:
            is_recorded = stack_field(lambda spec: spec.recording is not None, False)
            actors = actors.replace(
                dynamic=stack_field(lambda spec: spec.is_dynamic, False),
                enters=stack_field(lambda spec: spec.entry_tick),
                # Recordings come first among the routes, so a route index is also a track index.
                track_index=np.where(is_recorded, route, NO_TRACK),
            )
            dimensions = ("length", "width", "height")
            sizes = (stack_field(partial(_get_recorded_size, name)) for name in dimensions)
            vehicle = resize_vehicle(vehicle, *sizes)
        return Scene(
            self.routes, jax.device_put(actors), vehicle, jax.jit(seeds_to_keys)(seeds), self.log
        )

    def condition(self, seeds: ArrayLike, mu: Number = 1.0, grade: Number = 0.0) -> Condition:
        """Build the road condition of each seed. The defaults give the unmodified maps.

        Args:
            seeds: Integer seeds, `[*batch]`. They must not be traced.
            mu: Multiplier of the maps' friction, scalar or `[*batch]`. It may be traced.
            grade: Rise per meter along the first actor's initial heading, scalar or `[*batch]`.
                It may be traced.

        Returns:
            The road condition.
        """
        seeds = np.asarray(seeds)
        slope = Vec2.from_angle(self.get_initial_headings(seeds)) * grade
        return self._reference_condition.replace(
            mu=mu, slope=slope, raster_index=jnp.asarray(self.get_map_indices(seeds))
        )

    def get_initial_headings(self, seeds: ArrayLike) -> Any:
        """Return the initial heading of each world's first actor.

        Args:
            seeds: Integer seeds, `[*batch]`.

        Returns:
            World headings in rad, `[*batch]`.
        """
        distinct_seeds, seed_indices = np.unique(seeds, return_inverse=True)
        headings = [self.get_actor_specs(seed)[0].pose[3] for seed in distinct_seeds.tolist()]
        return np.array(headings)[seed_indices]

    def task(self, protocol: str = "independent") -> TripTask:
        """Build the route-following task.

        Args:
            protocol: With `independent`, a failure ends only that vehicle's scoring. With `paper`,
                a rollover or leaving the terrain ends the scoring of the entire world.

        Returns:
            The task to pass to a rollout.
        """
        return TripTask(ends_whole_world=is_world_terminating(protocol))

    @cached_property
    def _reference_condition(self) -> Condition:
        return build_reference_condition(self.maps)

    def _build_specs(self, seed: int) -> list[ActorSpec]:
        index = seed % len(self.maps)
        road_map = self.maps[index]
        recorded_specs = self._recorded_specs[index]
        if not self.is_seeded[index]:
            return recorded_specs
        size = float(np.max(self.vehicle.length)), float(np.max(self.vehicle.width))
        rng = np.random.default_rng(seed)
        spawned_specs = spawn_random_actors(
            road_map.spawn_routes,
            road_map.trip_length,
            self._spawn_count,
            size,
            rng,
            recorded_specs,
        )
        if not spawned_specs:
            raise InputError(f"{road_map.source.name}: no lane has a free spawn position")
        return spawned_specs + recorded_specs


def _build_recorded_specs(road_map: PreprocessedMap, control_all: bool) -> list[ActorSpec]:
    if (track_count := len(road_map.source.tracks)) > MAX_ACTOR_COUNT:
        raise InputError(
            f"{road_map.source.name}: has {track_count} road users; the limit is {MAX_ACTOR_COUNT}"
        )
    return build_recorded_actors(road_map.recordings, control_all)


def build_reference_condition(maps: Sequence[PreprocessedMap]) -> Condition:
    """Return the condition of the unmodified `maps`, with one raster per map."""
    return Condition.plane().replace(
        heights=pack_rasters([road_map.heights for road_map in maps], HEIGHT_NODES_PER_CELL),
        friction=pack_rasters([road_map.friction for road_map in maps], VALUE_NODES_PER_CELL),
    )


def _get_max_point_count(specs_by_map: Sequence[Sequence[ActorSpec]]) -> int:
    point_counts = (len(spec.centerline.arc_lengths) for specs in specs_by_map for spec in specs)
    return max(point_counts, default=0)


def check_route_table_size(route_count: int, point_count: int, hint: str = SPLIT_RUN_HINT) -> None:
    """Raise `InputError` if the padded route table would exceed `MAX_ROUTE_POINTS`."""
    size = round_up_to_power_of_two(route_count) * round_up_to_power_of_two(point_count + 3)
    if size > MAX_ROUTE_POINTS:
        raise InputError(f"scene: the route table would exceed 1.6 GB; {hint}")


def _get_recorded_size(name: str, spec: ActorSpec) -> float:
    if spec.recording is None:
        return np.nan
    return float(np.nan_to_num(getattr(spec.recording.track, name), nan=DEFAULT_ACTOR_HEIGHT))


def resize_vehicle(
    vehicle: Vehicle, length: np.ndarray, width: np.ndarray, height: np.ndarray
) -> Vehicle:
    """Return `vehicle` with these dimensions (m) and a scaled chassis. NaN keeps a dimension."""
    length = np.where(np.isnan(length), vehicle.length, length)
    width = np.where(np.isnan(width), vehicle.width, width)
    height = np.where(np.isnan(height), vehicle.height, height)
    scale = np.clip(length / vehicle.length, *CHASSIS_SCALE_RANGE)
    return vehicle.replace(
        length=length,
        width=width,
        height=np.maximum(height, vehicle.centre_height),
        front_axle=vehicle.front_axle * scale,
        rear_axle=vehicle.rear_axle * scale,
        pitch_inertia=vehicle.pitch_inertia * scale**2,
        yaw_inertia=vehicle.yaw_inertia * scale**2,
    )
