"""Routes, which are planned from the road geometry alone and validated on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from sf3d_jax.core.arrays import Number
from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.lane_table import LaneTable
from sf3d_jax.sim.road.path import (
    PATH_SAMPLE_SPACING,
    PathTable,
    compute_arc_lengths,
    sample_path_tables,
)
from sf3d_jax.sim.road.raster import TOP_LEVEL
from sf3d_jax.sim.road.road_points import RoadPointIndex
from sf3d_jax.sim.road.roadway import Roadway

MAX_PLAN_POINT_SPACING = 1.0  # m between the points of a plan
NO_MERGE = -1


class Routes(struct.PyTreeNode):
    """The routes of a scene, which all worlds share."""

    paths: PathTable
    merge_group: Array  # [route] int, equal for routes that merge, otherwise NO_MERGE
    merge_start: Array  # [route] m, arc length from which merging vehicles can collide
    merge_end: Array  # [route] m, arc length from which the routes coincide
    roadway: Roadway | None = None  # [route, sample]; None where the road has no known edges
    target_speed: Array | None = None  # [route, sample] m/s, given speed limits and curves ahead
    level: Array | None = None  # [route, sample] m, of the reference road; see `Condition`
    point_indexes: tuple[RoadPointIndex, ...] = ()  # one per requested `Sight`
    lane_table: LaneTable | None = None  # present if a script references lanes

    def sample_level(self, route: Array, progress: Array) -> Number:
        """Return the road level in m at arc length `progress` on `route`. See `Condition`."""
        return (
            TOP_LEVEL if self.level is None else sample_path_tables(self.level, route, progress)[0]
        )

    @staticmethod
    def from_polylines(polylines: Sequence[FloatArray]) -> Routes:
        """Create non-merging routes along smooth `polylines`, each `[point, 2]` in m."""
        zero = jnp.asarray(np.zeros(len(polylines)))
        paths = PathTable.from_polylines(polylines)
        return Routes(paths, jnp.asarray([NO_MERGE] * len(polylines)), zero, zero)

    @staticmethod
    def from_plans(
        plans: Sequence[RoutePlan], merges: Sequence[RouteMerge], width: float
    ) -> Routes:
        """Create routes along `plans`. The vehicle `width` (m) sizes the zones of `merges`."""
        groups = np.full(len(plans), NO_MERGE)
        merge_starts, merge_ends = np.zeros((2, len(plans)))
        for group, merge in enumerate(merges):
            first_plan, second_plan = (plans[route] for route in merge.route_indices)
            separation = np.abs(first_plan.lateral_offset - second_plan.lateral_offset)
            conflict_station = first_plan.station[np.argmax(separation < width + 0.5)]
            for route in merge.route_indices:
                groups[route] = group
                merge_starts[route], merge_ends[route] = map(
                    plans[route].station_to_arc_length, (conflict_station, merge.end_station)
                )
        paths = PathTable.from_polylines([plan.points for plan in plans])
        roadway = None
        if plans[0].roadway is not None:
            arc_lengths = np.arange(paths.samples.curvature.shape[1]) * PATH_SAMPLE_SPACING
            roadways = [plan.sample_roadway(arc_lengths) for plan in plans]
            roadway = jax.tree.map(lambda *rows: jnp.asarray(np.stack(rows)), *roadways)
        return Routes(
            paths, jnp.asarray(groups), jnp.asarray(merge_starts), jnp.asarray(merge_ends), roadway
        )


@dataclass(frozen=True)
class RouteMerge:
    route_indices: tuple[int, int]  # planned on the same stations of one reference line
    end_station: float  # m, station from which the routes coincide


@dataclass(frozen=True)
class RoutePlan:
    """A host-side route, defined by a lateral offset from a reference line."""

    name: str
    station: FloatArray  # [point] m along the reference line
    lateral_offset: FloatArray  # [point] m to its left
    points: FloatArray  # [point, 2] m, world frame
    roadway: Roadway | None = None  # scalars or [point], m to the left of the reference line

    def sample_roadway(self, arc_lengths: FloatArray) -> Roadway:
        vertex_lengths = compute_arc_lengths(self.points)
        return jax.tree.map(
            lambda line_offset: np.interp(
                arc_lengths, vertex_lengths, line_offset - self.lateral_offset
            ),
            self.roadway,
        )

    def station_to_arc_length(self, station: float) -> float:
        """Convert a `station` on the reference line to the route's arc length."""
        return float(np.interp(station, self.station, compute_arc_lengths(self.points)))

    def check_geometry(self, half_width: float, max_curvature: float) -> None:
        """Raise `InputError` if the route has a gap or exceeds `half_width` or `max_curvature`."""
        segments = np.diff(self.points, axis=0)
        length = np.hypot(*segments.T)
        self.require_condition(
            (length > 0) & (length <= MAX_PLAN_POINT_SPACING),
            f"is not continuous: its point spacing must be in (0, {MAX_PLAN_POINT_SPACING:g}] m, "
            f"got {length.min():.3g} to {length.max():.3g} m",
        )
        self.require_condition(
            np.abs(self.lateral_offset) <= half_width,
            f"places the vehicle off the pavement: its lateral offset must be at most "
            f"{half_width:.3g} m, got {np.abs(self.lateral_offset).max():.3g} m",
        )
        curvature = (
            np.abs(np.diff(np.unwrap(np.arctan2(segments[:, 1], segments[:, 0])))) / length[1:]
        )
        self.require_condition(
            curvature < max_curvature,
            f"has a curvature of up to {curvature.max():.4f} /m, "
            f"over the limit of {max_curvature} /m (lengthen the merge or widen the curve)",
        )

    def require_condition(self, condition: NDArray[np.bool_], message: str) -> None:
        if not condition.all():
            station = self.station[np.argmin(condition)]
            raise InputError(f"road: at {station:.0f} m the {self.name} lane's route {message}")


def compute_lane_change_blend(
    station: FloatArray, start_station: float, end_station: float
) -> FloatArray:
    """Return a C2-continuous quintic blend from 0 at `start_station` to 1 at `end_station`."""
    t = np.clip((station - start_station) / (end_station - start_station), 0.0, 1.0)
    return t**3 * (10 - 15 * t + 6 * t**2)
