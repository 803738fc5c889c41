"""The graph of drivable lane segments, and route planning on it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sf3d_jax.core.routing import RoutingGraph
from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.source import Lane, Track
from sf3d_jax.sim.road.path import compute_arc_lengths
from sf3d_jax.sim.road.routes import compute_lane_change_blend
from sf3d_jax.tasks.maps.centerline import SPEED_LIMIT_COLUMN, Centerline
from sf3d_jax.tasks.maps.drivable_area import DrivableArea
from sf3d_jax.tasks.maps.surface_samples import find_true_runs, resample_polyline

ROADWAY_SAMPLE_SPACING = 2.0  # m between the points at which roadway bounds are computed
SEGMENT_POINT_SPACING = 0.5  # m between the points of a lane segment
MIN_ROUTE_LANE_WIDTH = 2.2  # m, minimum width of a lane on a route
MAX_BANK_SLOPE = 0.5  # m/m, maximum cross slope of a lane on a route
DEFAULT_SPEED_LIMIT = 17.0  # m/s, where a map has no speed limit
SPAWN_WINDOW_LENGTH = 100.0  # m at the start of a route, within which vehicles spawn
ROUTE_END_MARGIN = 4.0  # m left unused at each end of a route
MIN_TRIP_LENGTH = 15.0  # m
MAX_SPAWN_ROUTES = 512  # per map
RANDOM_WALKS_PER_START = 4  # candidate routes per spawn window
MAX_LINK_GAP = 0.7  # m, a larger gap between linked lanes is bridged by interpolation
LINK_BLEND_LENGTH = 12.0  # m of each lane that this interpolation replaces
MAX_START_LANE_DISTANCE = 4.0  # m from a lane's centerline, within which a vehicle starts on it
LANE_CHANGE_LENGTH = 40.0  # m, of the lane change to a goal beside the route


@dataclass(frozen=True)
class LaneSegment:
    """A contiguous part of a driving lane that is wide and level enough for a route."""

    table: FloatArray  # [point, 7] center (m), speed limit (m/s), right-to-left border vector (m)
    arc_lengths: FloatArray  # [point] m


@dataclass(frozen=True)
class SpawnRoute:
    """A route, and the interval along it in which vehicles spawn."""

    centerline: Centerline
    min_arc_length: float  # m
    max_arc_length: float  # m


class LaneGraph:
    """A directed graph of `LaneSegment`s. A path is a tuple of indices into `segments`."""

    def __init__(self, lanes: Sequence[Lane], drivable_area: DrivableArea) -> None:
        self._drivable_area = drivable_area
        self._row_cache: dict[int, FloatArray] = {}
        self.segments: list[LaneSegment] = []
        self.steep_lane_length = 0.0  # m of driving lane that exceed MAX_BANK_SLOPE
        first_segments, next_lanes = {}, {}
        for lane_index, lane in enumerate(lanes):
            if lane.use != "driving":
                continue
            for segment, is_lane_start, is_lane_end in self._split_lane(lane):
                if is_lane_start:
                    first_segments[lane_index] = len(self.segments)
                if is_lane_end:
                    next_lanes[len(self.segments)] = lane.successors
                self.segments.append(segment)
        self._successors = {
            index: [
                first_segments[lane] for lane in next_lanes.get(index, ()) if lane in first_segments
            ]
            for index in range(len(self.segments))
        }
        self._graph = RoutingGraph(self._successors, self._get_length)

    def build_spawn_routes(self, trip_length: float) -> list[SpawnRoute]:
        """Return routes for trips of up to `trip_length` (m). They do not depend on any seed."""
        window_starts = [
            (index, start_arc_length)
            for index, segment in enumerate(self.segments)
            for start_arc_length in np.arange(0, segment.arc_lengths[-1], SPAWN_WINDOW_LENGTH)
        ]
        rng = np.random.default_rng(0)
        routes: dict[tuple, SpawnRoute] = {}
        order = np.argsort(rng.random(len(window_starts))).tolist()
        for window_index in order * RANDOM_WALKS_PER_START:
            index, start_arc_length = window_starts[window_index]
            window_length = min(SPAWN_WINDOW_LENGTH, self._get_length(index) - start_arc_length)
            path_length = start_arc_length + window_length + trip_length + 2 * ROUTE_END_MARGIN
            path = self._sample_path(index, path_length, rng)
            if (path, start_arc_length) in routes or len(routes) >= MAX_SPAWN_ROUTES:
                continue
            length = sum(map(self._get_length, path)) - start_arc_length
            window_end = min(
                ROUTE_END_MARGIN + window_length, length - ROUTE_END_MARGIN - MIN_TRIP_LENGTH
            )
            if window_end > ROUTE_END_MARGIN:
                rows = self._join_segments(
                    path, start_arc_length, window_length + trip_length + 2 * ROUTE_END_MARGIN
                )
                centerline = Centerline.from_rows(rows)
                routes[path, start_arc_length] = SpawnRoute(
                    centerline, ROUTE_END_MARGIN, window_end
                )
        return list(routes.values())

    def plan_route(self, track: Track, trip_length: float) -> Centerline | None:
        """Plan a route from the start of `track` to its goal, or for `trip_length` (m) without one.

        Speed limits are raised to the initial speed. Return None if `track` starts on no lane.
        """
        start_point = track.position[0]
        candidates = [
            self._plan_path(index, arc_length, get_waypoints(track), trip_length, distance)
            for index, arc_length, distance in self._find_start_segments(
                start_point, track.heading[0]
            )
        ]
        if not candidates:
            return None
        _, path, start_arc_length, length = min(candidates)
        route_start = max(start_arc_length - 2 * ROUTE_END_MARGIN, 0)
        rows = self._join_segments(path, route_start, length + 4 * ROUTE_END_MARGIN)
        rows[:, SPEED_LIMIT_COLUMN] = np.maximum(rows[:, SPEED_LIMIT_COLUMN], track.speed[0])
        centerline = Centerline.from_rows(rows)
        if track.goal is None:
            return centerline
        return _add_lane_change(
            centerline, centerline.project_point(start_point[:2])[0], track.goal
        )

    def _get_length(self, index: int) -> float:
        return self.segments[index].arc_lengths[-1]

    def _split_lane(self, lane: Lane) -> Iterator[tuple[LaneSegment, bool, bool]]:
        """Yield each usable segment, and whether it includes the start and the end of `lane`."""
        speed_limit = np.nan_to_num(lane.speed_limit, nan=DEFAULT_SPEED_LIMIT)
        table = np.column_stack([lane.centerline, speed_limit, lane.left - lane.right])
        table = resample_polyline(table, SEGMENT_POINT_SPACING)
        width = np.hypot(*table[:, 4:6].T)
        arc_lengths = compute_arc_lengths(table[:, :2])
        is_steep = abs(table[:, 6]) > MAX_BANK_SLOPE * width
        self.steep_lane_length += arc_lengths[-1] * is_steep.mean()
        for start_index, end_index in find_true_runs((width >= MIN_ROUTE_LANE_WIDTH) & ~is_steep):
            if arc_lengths[end_index - 1] > arc_lengths[start_index]:
                segment = LaneSegment(
                    table[start_index:end_index],
                    arc_lengths[start_index:end_index] - arc_lengths[start_index],
                )
                yield segment, start_index == 0, end_index == len(table)

    def _sample_path(self, index: int, length: float, rng: np.random.Generator) -> tuple[int, ...]:
        """Return a random walk from segment `index` that covers `length` (m) or hits a dead end."""
        path = [index]
        while (length := length - max(self._get_length(path[-1]), 0.1)) > 0:
            if not (successors := self._successors[path[-1]]):
                break
            path.append(successors[int(rng.random() * len(successors))])
        return tuple(path)

    def _join_segments(
        self, path: Sequence[int], start_arc_length: float, length: float
    ) -> FloatArray:
        """Return the `Centerline` rows of `length` m of `path`, from `start_arc_length`."""
        tables = [self._get_centerline_rows(index) for index in path]
        has_gap = [
            math.dist(table[-1, :2], next_table[0, :2]) > MAX_LINK_GAP
            for table, next_table in pairwise(tables)
        ]
        has_gap = [False, *has_gap, False]
        for index, table in enumerate(tables):
            trim_count = min(int(LINK_BLEND_LENGTH / SEGMENT_POINT_SPACING), (len(table) - 1) // 2)
            first_row = trim_count if has_gap[index] else 0
            end_row = len(table) - trim_count if has_gap[index + 1] else len(table)
            tables[index] = table[first_row:end_row]
        rows = np.concatenate(tables)
        arc_lengths = compute_arc_lengths(rows[:, :2])
        start_row, last_row = np.searchsorted(
            arc_lengths, [start_arc_length, start_arc_length + length]
        )
        return rows[min(start_row, len(rows) - 2) : last_row + 2]

    def _get_centerline_rows(self, index: int) -> FloatArray:
        if index not in self._row_cache:
            table = self.segments[index].table
            arc_lengths = self.segments[index].arc_lengths
            stride = int(ROADWAY_SAMPLE_SPACING / SEGMENT_POINT_SPACING)
            knots = np.unique(np.r_[: len(arc_lengths) : stride, len(arc_lengths) - 1])
            center, width_vector = table[knots, :3], table[knots, 4:]
            half_width = np.hypot(*width_vector[:, :2].T) / 2
            bounds = self._drivable_area.compute_roadway_bounds(center, width_vector, half_width)
            columns = (np.interp(arc_lengths, arc_lengths[knots], column) for column in bounds.T)
            self._row_cache[index] = np.column_stack([table[:, :4], *columns])
        return self._row_cache[index]

    def _find_start_segments(
        self, point: FloatArray, heading: float
    ) -> Iterator[tuple[int, float, float]]:
        """Yield the index, arc length and distance of each segment near `point` along `heading`."""
        for index, segment in enumerate(self.segments):
            distance = np.linalg.norm(np.nan_to_num(segment.table[:, :3] - point), axis=1)
            row = distance.argmin()
            left_angle = np.arctan2(segment.table[row, 5], segment.table[row, 4])
            if distance[row] < MAX_START_LANE_DISTANCE and np.sin(left_angle - heading) > 0.7:
                yield index, segment.arc_lengths[row], distance[row]

    def _plan_path(
        self,
        index: int,
        start_arc_length: float,
        waypoints: Sequence[FloatArray],
        length: float,
        cost: float,
    ) -> tuple[float, tuple[int, ...], float, float]:
        """Plan from `start_arc_length` of segment `index` past `waypoints`, or for `length`.

        Return `cost` plus the cost of all legs, the path, `start_arc_length` and the length (m).
        """
        rng = np.random.default_rng(0)
        if not waypoints:
            path = self._sample_path(index, start_arc_length + length + 2 * ROUTE_END_MARGIN, rng)
            return cost, path, start_arc_length, length
        path = (index,)
        end_arc_length = start_arc_length
        distance = 0.0
        for waypoint in waypoints:
            leg_cost, leg_path, end_arc_length, leg_length = self._plan_leg(
                path[-1], end_arc_length, waypoint
            )
            cost = cost + leg_cost
            path = path[:-1] + leg_path
            distance += leg_length
        path = path[:-1] + self._sample_path(path[-1], end_arc_length + 2 * ROUTE_END_MARGIN, rng)
        return cost, path, start_arc_length, distance

    def _plan_leg(
        self, index: int, start_arc_length: float, goal: FloatArray
    ) -> tuple[float, tuple[int, ...], float, float]:
        """Return the cost, path, arc length in the last segment, and length of a leg to `goal`."""
        remaining_length = self._get_length(index) - start_arc_length
        paths = self._graph.find_shortest_paths(self._successors[index], remaining_length)
        candidates = []
        for last_index, (entry_distance, path) in (
            paths | {index: (-start_arc_length, ())}
        ).items():
            segment = self.segments[last_index]
            goal_distance = np.linalg.norm(segment.table[:, :2] - goal, axis=1)
            is_ahead = entry_distance + segment.arc_lengths >= -SEGMENT_POINT_SPACING
            row = np.where(is_ahead, goal_distance, np.inf).argmin()
            length = max(entry_distance + segment.arc_lengths[row], 0)
            # The length penalty prefers a lane change to a long detour.
            cost = goal_distance[row] + length / 100
            candidates.append((cost, (index, *path), segment.arc_lengths[row], length))
        return min(candidates)


def get_waypoints(track: Track) -> list[FloatArray]:
    """Return the via points of a planned `track` followed by its goal, or [] without a goal."""
    return [] if track.goal is None else [*(() if track.via is None else track.via), track.goal]


def _add_lane_change(
    centerline: Centerline, start_arc_length: float, goal: FloatArray
) -> Centerline:
    """Return `centerline` with a lane change toward `goal`, limited by the roadway bounds."""
    end_arc_length = centerline.project_point(goal)[0]
    table = centerline.table.copy()
    normals = np.stack([-np.sin(centerline.headings), np.cos(centerline.headings)], axis=1)
    row = np.searchsorted(centerline.arc_lengths, end_arc_length)
    shift = np.clip((goal - table[row, :2]) @ normals[row], table[row, 4] + 1, table[row, 5] - 1)
    if abs(shift) <= abs(table[row, 8]) or end_arc_length - start_arc_length < MIN_TRIP_LENGTH:
        return centerline
    change_start = max(end_arc_length - LANE_CHANGE_LENGTH, start_arc_length)
    offsets = (
        shift
        * compute_lane_change_blend(centerline.arc_lengths, change_start, end_arc_length)[:, None]
    )
    table[:, :2] += normals * offsets
    table[:, 4:] -= offsets
    return Centerline.from_rows(table)
