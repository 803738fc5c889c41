"""Host-side route centerlines with roadway bounds and speed profiles, and their device tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy.ndimage import maximum_filter1d

from sf3d_jax.core.arrays import round_up_to_power_of_two
from sf3d_jax.core.types import FloatArray
from sf3d_jax.sim.road.lane_table import LaneTable
from sf3d_jax.sim.road.path import PATH_SAMPLE_SPACING, PathTable, compute_arc_lengths
from sf3d_jax.sim.road.roadway import Roadway
from sf3d_jax.sim.road.routes import NO_MERGE, Routes
from sf3d_jax.tasks.maps.surface_samples import resample_polyline, smooth_rows

SMOOTHING_LENGTH = 1.5  # m of arc length over which corners are smoothed
MAX_LATERAL_ACCELERATION = 2.0  # m/s², at the speed of the speed profile
APPROACH_DECELERATION = 0.8  # m/s², before a curve or a lower speed limit
MAX_CREST_ACCELERATION = 3.0  # m/s², downward over a crest
MIN_ROUTE_SPEED = 2.5  # m/s
# The columns of `Centerline.table`, after x and y.
Z_COLUMN = 2
SPEED_LIMIT_COLUMN = 3
ROADWAY_COLUMNS = slice(4, 9)  # the fields of `Roadway`
STATION_COLUMN = 9  # optional; followed by the lane index, direction sign and lane boundaries


@dataclass(frozen=True, eq=False)
class Centerline:
    """A smooth route polyline with its speed limit and roadway bounds."""

    table: FloatArray  # [point, column], uniformly spaced in arc length

    @staticmethod
    def from_rows(rows: FloatArray) -> Centerline:
        """Resample and smooth `rows` of position, speed limit and roadway bounds at any spacing."""
        table = resample_polyline(rows, PATH_SAMPLE_SPACING)
        table[:, :3] = smooth_rows(table[:, :3], SMOOTHING_LENGTH / PATH_SAMPLE_SPACING)
        return Centerline(resample_polyline(table, PATH_SAMPLE_SPACING))

    @cached_property
    def arc_lengths(self) -> FloatArray:
        return compute_arc_lengths(self.table[:, :2])

    @property
    def length(self) -> float:
        return float(self.arc_lengths[-1])

    @cached_property
    def headings(self) -> FloatArray:
        x, y = np.gradient(self.table[:, :2], axis=0).T
        return np.unwrap(np.arctan2(y, x))

    @cached_property
    def speed_profile(self) -> FloatArray:
        """The target speed at each point in m/s, limited by curves, crests and speed limits."""
        step = self.arc_lengths[1]
        curvature = abs(np.gradient(smooth_rows(self.headings, 2 / PATH_SAMPLE_SPACING), step))
        heights = smooth_rows(self.table[:, Z_COLUMN], 2 / PATH_SAMPLE_SPACING)
        crest_curvature = -np.gradient(np.gradient(heights, step), step)
        inverse_speed_squared = np.maximum(
            curvature / MAX_LATERAL_ACCELERATION, crest_curvature / MAX_CREST_ACCELERATION
        )
        speed_squared = 1 / maximum_filter1d(np.maximum(inverse_speed_squared, 1e-9), 9)
        speed_squared = np.minimum(speed_squared, self.table[:, SPEED_LIMIT_COLUMN] ** 2)
        # Backward pass: v²(s) is the minimum over all s' >= s of v²(s') + 2a(s' - s).
        braking_term = 2 * APPROACH_DECELERATION * self.arc_lengths
        suffix_minimum = np.minimum.accumulate((speed_squared + braking_term)[::-1])[::-1]
        return np.maximum(np.sqrt(np.maximum(suffix_minimum - braking_term, 0)), MIN_ROUTE_SPEED)

    def interpolate_pose(self, progress: float | FloatArray) -> FloatArray:
        """Return x, y, z (m) and heading (rad) at the arc lengths `progress`, as `[..., 4]`."""
        columns = (*self.table[:, :3].T, self.headings)
        return np.stack(
            [np.interp(progress, self.arc_lengths, column) for column in columns], axis=-1
        )

    def project_point(self, point: FloatArray) -> tuple[float, float]:
        """Return the arc length of the sample nearest to the 2-D `point`, and its distance (m)."""
        distance = np.linalg.norm(self.table[:, :2] - point, axis=1)
        return float(self.arc_lengths[distance.argmin()]), float(distance.min())


def build_routes(centerlines: Sequence[Centerline]) -> Routes:
    """Return the device tables of `centerlines`, with both axes padded to a power of two."""
    route_count = len(centerlines)
    max_length = max(centerline.length for centerline in centerlines)
    sample_count = round_up_to_power_of_two(int(max_length / PATH_SAMPLE_SPACING) + 3)
    arc_lengths = np.arange(sample_count) * PATH_SAMPLE_SPACING
    padding_count = round_up_to_power_of_two(route_count) - route_count
    dtype = jax.dtypes.canonicalize_dtype(float)

    def resample_columns(columns: list[FloatArray]) -> Any:
        pairs = zip(centerlines, columns, strict=True)
        rows = [
            np.interp(arc_lengths, centerline.arc_lengths, column) for centerline, column in pairs
        ]
        return np.array(rows, dtype)

    def pad_routes(leaf: FloatArray) -> FloatArray:
        return np.concatenate([leaf, np.repeat(leaf[-1:], padding_count, axis=0)])

    roadway_fields = [
        resample_columns(
            [centerline.table[:, ROADWAY_COLUMNS][:, index] for centerline in centerlines]
        )
        for index in range(5)
    ]
    zeros = np.zeros(route_count)
    routes = Routes(
        PathTable.from_polylines(
            [centerline.table[:, :2] for centerline in centerlines], sample_count
        ),
        *(np.full(route_count, NO_MERGE), zeros, zeros, Roadway(*roadway_fields)),  # type: ignore[arg-type]
        target_speed=resample_columns([centerline.speed_profile for centerline in centerlines]),
        level=resample_columns([centerline.table[:, Z_COLUMN] for centerline in centerlines]),
    )
    if (column_count := centerlines[0].table.shape[1]) > STATION_COLUMN:
        lane_index, sign, *boundaries = (
            resample_columns([centerline.table[:, column] for centerline in centerlines])
            for column in range(STATION_COLUMN + 1, column_count)
        )
        station_offset = resample_columns(
            [
                centerline.table[:, STATION_COLUMN] - centerline.arc_lengths
                for centerline in centerlines
            ]
        )
        end_progress = resample_columns(
            [0 * centerline.arc_lengths + centerline.length for centerline in centerlines]
        )
        sign = np.copysign(np.ones_like(sign), sign)
        lane_table = LaneTable(
            station_offset, lane_index.round(), sign, end_progress, tuple(boundaries)
        )
        routes = routes.replace(lane_table=lane_table)
    return jax.device_put(jax.tree.map(pad_routes, routes))
