"""The preprocessed map of an OpenSCENARIO road, and centerlines along its lanes or polylines."""

from dataclasses import replace

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.opendrive.links import LaneEndpoint
from sf3d_jax.formats.opendrive.network import LaneSequence, shift_lane_id, to_lane_ordinal
from sf3d_jax.formats.openscenario.reader import ParsedRoad
from sf3d_jax.formats.source import Source, Track
from sf3d_jax.sim.road.lane_table import SIDE_LANE_COUNT
from sf3d_jax.sim.road.path import PATH_SAMPLE_SPACING, compute_arc_lengths
from sf3d_jax.tasks.maps.centerline import Centerline
from sf3d_jax.tasks.maps.lane_graph import DEFAULT_SPEED_LIMIT, ROADWAY_SAMPLE_SPACING
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap
from sf3d_jax.tasks.maps.recordings import (
    DEFAULT_LANE_HALF_WIDTH,
    ROUTE_EXTENSION_LENGTH,
    build_centerline,
)

UNBOUNDED_HALF_WIDTH = 1e4  # m to each side, for routes without road edges
FLATNESS_TOLERANCE = 0.005  # m of residual height range, below which a road is treated as planar
DEFAULT_LANE_BORDERS = (
    2 * np.arange(-SIDE_LANE_COUNT, SIDE_LANE_COUNT + 2) - 1
) * DEFAULT_LANE_HALF_WIDTH


class ScenarioRoad:
    """A scenario's road as a `PreprocessedMap`.

    The plane with slope `grade` (dz/dx, dz/dy) is subtracted from the road's heights, because the
    road condition adds it again.
    """

    def __init__(self, road: ParsedRoad, grade: tuple[float, float] = (0.0, 0.0)) -> None:
        self._network = road.network
        self._grade = np.array(grade)
        self._constant_height: float | None = None
        source = road.source
        origin = np.array([road.origin.real, road.origin.imag, 0.0])
        if not source.lanes:  # a map requires at least one point
            zero = np.zeros(1)
            placeholder = Track(
                "", "other", 1.0, 1.0, 1.0, zero, origin[None].copy(), zero, zero, "standing"
            )
            source = replace(source, tracks=(placeholder,))
        elif any(grade):
            heights = self._subtract_grade(source.points)[:, 2]
            if np.ptp(heights) < FLATNESS_TOLERANCE:
                self._constant_height = float(heights.mean())
            source = self._subtract_grade_from_lanes(source)
        origin[2] = np.round(source.points[:, 2].mean())
        self.map = PreprocessedMap(source, origin=origin)

    def build_lane_centerline(self, lane_sequence: LaneSequence) -> Centerline:
        """Return the centerline of `lane_sequence`, with station and `LaneTable` columns."""
        assert self._network is not None
        start_stations = np.cumsum([0.0, *map(self._network.get_lane_length, lane_sequence)])
        lane_rows = map(self._sample_lane, lane_sequence, start_stations[:-1], strict=True)
        rows = np.concatenate(list(lane_rows))
        rows = rows[np.r_[True, np.hypot(*np.diff(rows[:, :2], axis=0).T) > 1e-3]]
        if len(rows) < 2:
            point = complex(*rows[0, :2] + self.map.origin[:2])
            return self.build_polyline_centerline(np.array([point]), 0.0)
        centers, left_vectors, lane_columns = rows[:, :3], rows[:, 3:6], rows[:, 6:]
        arc_lengths = compute_arc_lengths(centers[:, :2])
        sample_indices = np.r_[
            : len(rows) - 1 : int(ROADWAY_SAMPLE_SPACING / PATH_SAMPLE_SPACING), -1
        ]
        half_width = lane_columns[sample_indices, 3 + SIDE_LANE_COUNT + 1]
        roadway_bounds = self.map.drivable_area.compute_roadway_bounds(
            centers[sample_indices], left_vectors[sample_indices], half_width
        )
        roadway_columns = [
            np.interp(arc_lengths, arc_lengths[sample_indices], column)
            for column in roadway_bounds.T
        ]
        speed_limit = 0 * arc_lengths + DEFAULT_SPEED_LIMIT
        return Centerline.from_rows(
            np.column_stack([centers, speed_limit, *roadway_columns, lane_columns])
        )

    def build_polyline_centerline(
        self, polyline: np.ndarray, heading: float, is_bounded: bool = True
    ) -> Centerline:
        """Return the centerline along `polyline`, whose points are `x + iy` in file coordinates.

        `heading` (rad) is used only if `polyline` is a single point. The route has no road edges
        unless `is_bounded` is true and the scenario has a road network.
        """
        polyline = polyline[np.r_[True, np.abs(np.diff(polyline)) > 0.01]] - complex(
            *self.map.origin[:2]
        )
        end_headings = (
            np.angle(np.diff(polyline)[[0, -1]]) if len(polyline) > 1 else np.full(2, heading)
        )
        points = np.column_stack([polyline.real, polyline.imag, np.full(len(polyline), np.nan)])
        centerline = build_centerline(
            points, end_headings, DEFAULT_SPEED_LIMIT, self.map.samples, self.map.drivable_area
        )
        table = centerline.table.copy()
        if not (is_bounded and self._network):
            table[:, 4:] = UNBOUNDED_HALF_WIDTH * np.array([-1, 1, -1, 1, 1])  # `Roadway` fields
        lane_columns = np.tile([-1.0, 1.0, *DEFAULT_LANE_BORDERS], (len(table), 1))
        return Centerline(np.column_stack([table, centerline.arc_lengths, lane_columns]))

    def build_exact_centerline(self, polyline: FloatArray) -> Centerline:
        """Return the unsmoothed centerline along the evenly spaced `[point, 2]` `polyline`."""
        smoothed_centerline = self.build_polyline_centerline(polyline @ [1, 1j], 0.0)
        arc_lengths = compute_arc_lengths(polyline) + ROUTE_EXTENSION_LENGTH
        table = np.column_stack(
            [
                np.interp(arc_lengths, smoothed_centerline.arc_lengths, column)
                for column in smoothed_centerline.table.T
            ]
        )
        table[:, :2] = polyline - self.map.origin[:2]
        return Centerline(table)

    def _sample_lane(self, entry: LaneEndpoint, start_station: float) -> FloatArray:
        """Sample the lane that starts at `entry`.

        The columns are the center (3), the left vector (3), the station, the lane ordinal, the
        direction sign and the lane border offsets from right to left.
        """
        assert self._network is not None
        road = self._network.roads[entry.road_id]
        section = self._network.get_section(entry)
        direction_sign = -1 if entry.is_high_s else 1
        length = self._network.get_lane_length(entry)
        margin = min(length / 4, 0.01)  # avoids evaluating the adjacent section's geometry
        distances = np.linspace(margin, length - margin, int(length / PATH_SAMPLE_SPACING) + 2)
        s = section.end - distances if entry.is_high_s else section.start + distances
        sorted_spans = np.sort(section.compute_lane_spans(s), axis=1)
        spans_by_lane = dict(zip(section.lanes, sorted_spans, strict=True))
        t = spans_by_lane[entry.lane_id].mean(axis=0)
        world_points, _ = road.compute_pose(s, np.stack([t, t + direction_sign]))

        def compute_borders(side: int) -> list[FloatArray]:
            """Return the distances to successive lane borders along `side * t`."""
            lane_ids = (shift_lane_id(entry.lane_id, side * i) for i in range(SIDE_LANE_COUNT + 1))
            widths = [
                np.ptp(spans_by_lane[lane_id], axis=0)
                if lane_id in spans_by_lane
                else 2 * DEFAULT_LANE_HALF_WIDTH
                for lane_id in lane_ids
            ]
            return list(np.cumsum(np.broadcast_arrays(*widths), axis=0) - widths[0] / 2)

        borders = [
            *(-border for border in compute_borders(-direction_sign)[::-1]),
            *compute_borders(direction_sign),
        ]
        center_points, left_points = (
            self._subtract_grade(points) - self.map.origin for points in world_points
        )
        columns = (
            start_station + distances,
            0 * s + to_lane_ordinal(entry.lane_id),
            0 * s + direction_sign,
        )
        return np.column_stack([center_points, left_points - center_points, *columns, *borders])

    def _subtract_grade(self, points: FloatArray) -> FloatArray:
        height = self._constant_height
        z = points[:, 2] - points[:, :2] @ self._grade if height is None else height
        return np.column_stack(np.broadcast_arrays(points[:, 0], points[:, 1], z))

    def _subtract_grade_from_lanes(self, source: Source) -> Source:
        lanes = (
            replace(
                lane, left=self._subtract_grade(lane.left), right=self._subtract_grade(lane.right)
            )
            for lane in source.lanes
        )
        return replace(source, lanes=tuple(lanes))
