"""Road conditions on maps. A world's condition depends on its config, its map and its routes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.patches import MIN_PATCH_SLOTS, FrictionPatch
from sf3d_jax.sim.road.raster import MapRaster, pack_rasters
from sf3d_jax.sim.road.weather import PAVEMENT_TYPES, Water
from sf3d_jax.tasks.config.condition import (
    CenteredPatchConfig,
    ConditionConfig,
    DiscPatchConfig,
    LanePatchConfig,
    PatchConfig,
    RectanglePatchConfig,
    RoutePatchConfig,
)
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap
from sf3d_jax.tasks.maps.spawning import ActorSpec
from sf3d_jax.tasks.maps.terrain import HEIGHT_NODES_PER_CELL, VALUE_NODES_PER_CELL

ROUTE_PATCH_LENGTH = 5.0  # m of route that one rectangle covers
ROUTE_PATCH_OVERLAP = 0.5  # m, between consecutive rectangles
MAX_PATCH_SLOTS = 512
# A patch row is the center (2), axis (2), half size (2), a disc flag and the value.
EMPTY_PATCH_ROW = (0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0)


class MapWorldProvider(Protocol):
    """The part of the `Maps` interface that gives the map and actors of each seed."""

    @property
    def maps(self) -> Sequence[PreprocessedMap]: ...

    @property
    def slot_count(self) -> int: ...

    @property
    def get_actor_specs(self) -> Callable[[int], list[ActorSpec]]: ...

    def get_map_indices(self, seeds: Any) -> Any: ...

    def get_initial_headings(self, seeds: Any) -> Any: ...

    def get_map(self, seed: int) -> PreprocessedMap: ...


class MapConditionBuilder:
    """Builds each world's condition. Lane patches are rasterized once per config and map.

    The `quantity` of a patch is the name of the field that it sets: `mu` or `water`.
    """

    def __init__(self, maps: MapWorldProvider, configs: Sequence[ConditionConfig]) -> None:
        self.maps = maps
        self.condition_configs = configs
        lane_names = {lane.name for road_map in maps.maps for lane in road_map.source.lanes}
        for config in configs:
            self._validate_patches(config, lane_names)
        self._slot_counts = {
            quantity: max(MIN_PATCH_SLOTS, *(_count_slots(config, quantity) for config in configs))
            for quantity in ("mu", "water")
        }
        if max(self._slot_counts.values()) > MAX_PATCH_SLOTS:
            max_length = MAX_PATCH_SLOTS * ROUTE_PATCH_LENGTH
            raise InputError(f"patches: routes exceed {max_length:,.0f} m in total; use shape lane")
        pairs = [(config, road_map) for config in configs for road_map in maps.maps]
        flat_raster = MapRaster.from_constant(0.0)
        grids = {config: config.heights.raster for config in configs if config.heights}
        for grid in grids.values():
            if not any(_overlaps_map(grid, road_map) for road_map in maps.maps):
                raise InputError(
                    "heights: the grid is outside the map; check its x and y with sf3d inspect"
                )
        heights = [road_map.heights for _, road_map in pairs]
        friction = [_rasterize_friction(*pair) for pair in pairs]
        self._shared_fields: dict[str, Any] = {
            "heights": pack_rasters(heights, HEIGHT_NODES_PER_CELL),
            "friction": pack_rasters(friction, VALUE_NODES_PER_CELL),
        }
        if grids:
            self._shared_fields["height_offsets"] = pack_rasters(
                [
                    _to_map_frame(grids.get(config, flat_raster), road_map)
                    for config, road_map in pairs
                ]
            )
        if any(config.is_wet for config in configs):
            depths = [_rasterize_water(*pair) for pair in pairs]
            self._shared_fields["water_depths"] = pack_rasters(depths, VALUE_NODES_PER_CELL)

    def build_conditions(self, indices: NDArray[np.int_], seeds: NDArray[np.int_]) -> Condition:
        """Return a batch whose world `i` has `seeds[i]` and `condition_configs[indices[i]]`."""

        def gather_field(get_value: Any, dtype: type = float) -> Any:
            return np.array(list(map(get_value, self.condition_configs)), dtype)[indices]

        def build_patches(quantity: str) -> FrictionPatch:
            rows = np.tile(EMPTY_PATCH_ROW, (len(seeds), self._slot_counts[quantity], 1))
            used_slots = gather_field(lambda config: _count_slots(config, quantity), int)
            for world in np.flatnonzero(used_slots):
                config = self.condition_configs[indices[world]]
                rows[world] = self._build_patch_rows(config, int(seeds[world]), quantity)
            x, y, cos, sin, half_length, half_width, is_disc, value = rows.T
            half_size = Vec2(half_length, half_width)
            return FrictionPatch(Vec2(x, y), Vec2(cos, sin), half_size, is_disc > 0, value, 0 * x)

        heading = self.maps.get_initial_headings(seeds)
        grade = gather_field(lambda config: config.grade / 100)
        condition = Condition(
            height_scale=np.ones(len(seeds)),  # type: ignore[arg-type]
            slope=Vec2(grade * np.cos(heading), grade * np.sin(heading)),
            mu=gather_field(lambda config: config.mu),
            patches=build_patches("mu"),
            raster_index=indices * len(self.maps.maps) + self.maps.get_map_indices(seeds),
            **self._shared_fields,
        )
        if "water_depths" in self._shared_fields:
            puddles = build_patches("water")  # their `mu` field holds the depth in mm
            surface = gather_field(lambda config: PAVEMENT_TYPES.index(config.surface), int)
            fixed_speed = gather_field(lambda config: config.fixed_speed, bool)
            water = Water(surface, 0 * grade, puddles, puddles.mu / 1000, fixed_speed)
            condition = condition.replace(water=water)
        if any(config.rough for config in self.condition_configs):
            roughness = gather_field(lambda config: config.roughness or 0.0)
            condition = condition.replace(roughness=roughness)
        return condition

    def _validate_patches(self, config: ConditionConfig, lane_names: set[str]) -> None:
        for patch in config.patches:
            if isinstance(patch, LanePatchConfig):
                for pattern in patch.lanes:
                    if not any(fnmatchcase(name, pattern) for name in lane_names):
                        hint = suggest_name(pattern, lane_names, "sf3d inspect --json lists them")
                        raise InputError(f"patches: the scene has no lane {pattern!r}; {hint}")
            elif isinstance(patch, RoutePatchConfig):
                if patch.vehicle >= (slot_count := self.maps.slot_count):
                    raise InputError(
                        f"patches: vehicle must be less than {slot_count}, not {patch.vehicle}"
                    )
            elif not isinstance(patch, CenteredPatchConfig) or patch.station is not None:
                raise InputError(
                    "patches: a map has no stations; set x and y for a rectangle or disc, "
                    "or use the shapes lane and route"
                )

    def _build_patch_rows(
        self, config: ConditionConfig, seed: int, quantity: str
    ) -> list[tuple[float, ...]]:
        rows = [
            (*row, value)
            for patch in config.patches
            if (value := getattr(patch, quantity)) is not None
            for row in self._build_shapes(patch, seed)
        ]
        return rows + [EMPTY_PATCH_ROW] * (self._slot_counts[quantity] - len(rows))

    def _build_shapes(self, patch: PatchConfig, seed: int) -> list[tuple[float, ...]]:
        """Return the patch rows, without their value, that cover `patch` in the world of `seed`."""
        if isinstance(patch, DiscPatchConfig | RectanglePatchConfig):
            center = np.array([patch.x, patch.y]) - self.maps.get_map(seed).origin[:2]
            if isinstance(patch, DiscPatchConfig):
                return [(*center, 1, 0, patch.radius, patch.radius, True)]
            axis = math.cos(patch.angle), math.sin(patch.angle)
            return [(*center, *axis, patch.length / 2, patch.width / 2, False)]
        specs = self.maps.get_actor_specs(seed)
        if not isinstance(patch, RoutePatchConfig) or patch.vehicle >= len(specs):
            return []
        spec = specs[patch.vehicle]
        boundaries = spec.arc_length + np.linspace(patch.start, patch.end, _count_shapes(patch) + 1)
        start_arc_lengths = np.maximum(boundaries[:-1] - ROUTE_PATCH_OVERLAP, boundaries[0])
        start_points = spec.centerline.interpolate_pose(start_arc_lengths)[:, :2]
        end_points = spec.centerline.interpolate_pose(boundaries[1:])[:, :2]
        return [
            (
                *(start_point + end_point) / 2,
                *(end_point - start_point) / length,
                length / 2,
                patch.width / 2,
                False,
            )
            for start_point, end_point in zip(start_points, end_points, strict=True)
            if (length := math.dist(start_point, end_point)) > 0
        ]


def _count_shapes(patch: PatchConfig) -> int:
    if isinstance(patch, RoutePatchConfig):
        return math.ceil((patch.end - patch.start) / ROUTE_PATCH_LENGTH)
    return 1


def _count_slots(config: ConditionConfig, quantity: str) -> int:
    patches = (patch for patch in config.patches if not isinstance(patch, LanePatchConfig))
    return sum(_count_shapes(patch) for patch in patches if getattr(patch, quantity) is not None)


def _apply_lane_patches(
    config: ConditionConfig, road_map: PreprocessedMap, quantity: str, default: float
) -> FloatArray | None:
    """Return `quantity` at each surface sample, from the last lane patch that matches its lane.

    Unmatched samples get `default`. Return None if no lane patch of `config` sets `quantity`.
    """
    patches = [
        patch
        for patch in config.patches
        if isinstance(patch, LanePatchConfig) and getattr(patch, quantity) is not None
    ]
    if not patches:
        return None
    values = np.full(len(road_map.source.lanes) + 1, default)  # index -1 is unmapped terrain
    for patch in patches:
        for index, lane in enumerate(road_map.source.lanes):
            if any(fnmatchcase(lane.name, pattern) for pattern in patch.lanes):
                values[index] = getattr(patch, quantity)
    return values[road_map.samples.lane_index]


def _rasterize_friction(config: ConditionConfig, road_map: PreprocessedMap) -> MapRaster:
    if (factors := _apply_lane_patches(config, road_map, "mu", 1.0)) is None:
        return road_map.friction
    return road_map.terrain.rasterize_values(road_map.samples.friction * factors)


def _rasterize_water(config: ConditionConfig, road_map: PreprocessedMap) -> MapRaster:
    film_mm = config.water or config.film_depth * 1000
    if (depths_mm := _apply_lane_patches(config, road_map, "water", film_mm)) is None:
        return MapRaster.from_constant(film_mm / 1000)
    return road_map.terrain.rasterize_values(depths_mm / 1000)


def _overlaps_map(grid: MapRaster, road_map: PreprocessedMap) -> bool:
    """Return whether `grid`, in file coordinates, overlaps the bounding box of `road_map`."""
    grid = _to_map_frame(grid, road_map)
    indices = (road_map.source.points[:, :2] - grid.origin) / grid.spacing
    max_indices = np.subtract(grid.nodes.shape, 2)
    return bool(((indices.max(axis=0) > 1) & (indices.min(axis=0) < max_indices)).all())


def _to_map_frame(grid: MapRaster, road_map: PreprocessedMap) -> MapRaster:
    return replace(grid, origin=tuple(np.subtract(grid.origin, road_map.origin[:2])))
