"""Position queries in road coordinates, and lane routing, on an OpenDRIVE road network."""

import cmath
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from sf3d_jax.core.routing import RoutingGraph
from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.opendrive.links import LaneEndpoint, find_endpoint_pairs
from sf3d_jax.formats.opendrive.reader import read_roads
from sf3d_jax.formats.opendrive.sections import (
    USE_BY_LANE_TYPE,
    OpenDriveLane,
    OpenDriveLaneSection,
)
from sf3d_jax.formats.xml import Element

QUERY_CACHE_SIZE = 2**14  # results per query method; scenario variants repeat the same queries
REFERENCE_LINE_SPACING = 2.0  # m between the reference line samples that initialize a projection
ROAD_SEARCH_RADIUS = 60.0  # m, maximum distance from a query point to a candidate reference line
ROADSIDE_MARGIN = 10.0  # m outside a road's lanes within which a point is assigned to that road
UPSTREAM_LENGTH = 200.0  # m of predecessor lanes that `find_upstream_lanes` collects
# Limits on the extension of a lane sequence beyond its last goal.
MAX_EXTENSION_LENGTH = 10_000.0  # m
MAX_EXTENSION_LANES = 2000

LaneSequence = tuple[LaneEndpoint, ...]  # entry endpoints of consecutive lanes


class RoadPosition(NamedTuple):
    road_id: str
    s: float  # m along the reference line
    t: float  # m to the left of the reference line


class RoadNetwork:
    """Roads of an OpenDRIVE file. Lanes can be traversed with or against their traffic."""

    def __init__(self, root: Element) -> None:
        self.roads = read_roads(root)
        self._neighbors = defaultdict[LaneEndpoint, list[LaneEndpoint]](list)
        for first_endpoint, second_endpoint in find_endpoint_pairs(root, self.roads, Counter()):
            self._neighbors[first_endpoint].append(second_endpoint)
            self._neighbors[second_endpoint].append(first_endpoint)
        self.compute_pose = lru_cache(QUERY_CACHE_SIZE)(self._compute_pose)
        self.compute_lane_spans = lru_cache(QUERY_CACHE_SIZE)(self._compute_lane_spans)
        self.locate_point = lru_cache(QUERY_CACHE_SIZE)(self._locate_point)
        self.find_lane_sequence = lru_cache(QUERY_CACHE_SIZE)(self._find_lane_sequence)
        self._find_cached_path = lru_cache(QUERY_CACHE_SIZE)(self._find_shortest_path)

    def get_section(self, endpoint: LaneEndpoint) -> OpenDriveLaneSection:
        return self.roads[endpoint.road_id].sections[endpoint.section_index]

    def get_lane(self, endpoint: LaneEndpoint) -> OpenDriveLane:
        return self.get_section(endpoint).lanes[endpoint.lane_id]

    def get_lane_length(self, endpoint: LaneEndpoint) -> float:
        return self.get_section(endpoint).end - self.get_section(endpoint).start

    def compute_distance_in_lane(self, entry: LaneEndpoint, s: float) -> float:
        """Return the distance (m of s) from `entry` to station `s` in its lane."""
        section = self.get_section(entry)
        return section.end - s if entry.is_high_s else s - section.start

    def find_lane_id(self, position: RoadPosition) -> int:
        """Return the id of the lane that contains or is nearest to `position`; 0 without lanes."""
        lane_spans = self.compute_lane_spans(position.road_id, position.s)
        return min(
            lane_spans,
            key=lambda lane_id: _compute_span_distance(lane_spans[lane_id], position.t),
            default=0,
        )

    def get_entry_endpoint(self, position: RoadPosition, is_forward: bool) -> LaneEndpoint:
        """Return the entry of the lane at `position`, traveling in +s if `is_forward`, else -s."""
        index = self._find_section_index(position.road_id, position.s)
        return LaneEndpoint(position.road_id, index, self.find_lane_id(position), not is_forward)

    def is_in_junction(self, position: RoadPosition) -> bool:
        return self.roads[position.road_id].element.get("junction", "-1").strip() != "-1"

    def is_forward_lane(self, position: RoadPosition) -> bool:
        """Return whether traffic in the lane at `position` travels toward increasing s."""
        entry = self.get_entry_endpoint(position, True)
        return entry.lane_id == 0 or self.get_lane(entry).directions[0]

    def find_position_ahead(
        self, sequence: LaneSequence, s: float, distance: float
    ) -> tuple[LaneEndpoint, float] | None:
        """Return the lane entry and station `distance` (m) ahead of `s` in `sequence[0]`.

        Return None if that position is past the end of `sequence`.
        """
        remaining_distance = self.compute_distance_in_lane(sequence[0], s) + distance
        for entry in sequence:
            if remaining_distance <= self.get_lane_length(entry):
                section = self.get_section(entry)
                s = (
                    section.end - remaining_distance
                    if entry.is_high_s
                    else section.start + remaining_distance
                )
                return entry, s
            remaining_distance -= self.get_lane_length(entry)
        return None

    def compute_arc_length(self, sequence: LaneSequence, position: RoadPosition) -> float | None:
        """Return the distance (m of s) at which `sequence` first passes `position`, or None."""
        section_index = self._find_section_index(position.road_id, position.s)
        arc_length = 0.0
        for entry in sequence:
            if entry[:2] == (position.road_id, section_index):
                return arc_length + self.compute_distance_in_lane(entry, position.s)
            arc_length += self.get_lane_length(entry)
        return None

    def find_upstream_lanes(self, entry: LaneEndpoint) -> LaneSequence:
        """Return the lanes that precede `entry`, so that positions behind it have an arc length."""
        entries = []
        length = 0.0
        for endpoint in (self.find_lane_sequence(entry.opposite) or ())[1:]:
            if length < UPSTREAM_LENGTH:
                entries.append(endpoint.opposite)
                length += self.get_lane_length(endpoint)
        return tuple(entries[::-1])

    def _find_section_index(self, road_id: str, s: float) -> int:
        sections = self.roads[road_id].sections
        return max(bisect_right(sections, s, key=lambda section: section.start) - 1, 0)

    def _compute_lane_spans(self, road_id: str, s: float) -> dict[int, tuple[float, float]]:
        """Return the minimum and maximum t (m) of each lane at `s`, keyed by lane id."""
        section = self.roads[road_id].sections[self._find_section_index(road_id, s)]
        lane_spans = np.sort(section.compute_lane_spans(np.array([s]))[..., 0]).tolist()
        return {
            lane_id: (min_t, max_t)
            for lane_id, (min_t, max_t) in zip(section.lanes, lane_spans, strict=True)
        }

    def _compute_pose(self, position: RoadPosition) -> tuple[complex, float, float]:
        """Return the point (m, x + iy), height (m) and heading of +s (rad) at `position`."""
        road = self.roads[position.road_id]
        point, heading = road.compute_pose(np.array([position.s]), np.array([position.t]))
        return complex(*point[0, :2]), float(point[0, 2]), float(heading[0])

    @cached_property
    def _reference_line_index(self) -> tuple[KDTree, list[str], FloatArray]:
        """K-d tree of the reference line samples, with the road id and station of each sample."""
        roads = self.roads.values()
        stations = [
            np.linspace(0, road.length, int(road.length / REFERENCE_LINE_SPACING) + 2)
            for road in roads
        ]
        points = np.concatenate(
            [road.plan_view(s)[0] for road, s in zip(roads, stations, strict=True)]
        )
        road_ids = [road_id for road_id, s in zip(self.roads, stations, strict=True) for _ in s]
        return KDTree(np.c_[points.real, points.imag]), road_ids, np.concatenate(stations)

    def _locate_point(self, point: complex, z: float | None, heading: float) -> RoadPosition | None:
        """Return the position of `point` on the road that best matches `z` and `heading`."""
        return min(self._iter_candidate_positions(point, z, heading), default=(0, None))[1]

    def _iter_candidate_positions(
        self, point: complex, z: float | None, heading: float
    ) -> Iterator[tuple[float, RoadPosition]]:
        """Yield (cost, projection of `point`) for each road within `ROADSIDE_MARGIN`."""
        tree, road_ids, stations = self._reference_line_index
        indices = np.array(tree.query_ball_point([point.real, point.imag], ROAD_SEARCH_RADIUS), int)
        # Sorted by decreasing distance, so the dict retains the nearest sample of each road.
        indices = indices[np.argsort(-np.hypot(*(tree.data[indices] - [point.real, point.imag]).T))]
        for road_id, s in {road_ids[index]: stations[index] for index in indices}.items():
            position, overshoot = self._project_point(point, RoadPosition(road_id, float(s), 0.0))
            if lane_id := self.find_lane_id(position):
                lane_span = self.compute_lane_spans(road_id, position.s)[lane_id]
                distance = max(_compute_span_distance(lane_span, position.t), 0) + overshoot
                _, road_height, road_heading = self.compute_pose(position)
                lane = self.get_lane(self.get_entry_endpoint(position, True))
                alignment = math.cos(heading - road_heading) * (1 if lane.directions[0] else -1)
                is_non_driving = USE_BY_LANE_TYPE.get(lane.lane_type) != "driving"
                lane_cost = (1 - alignment) / 2 + is_non_driving / 2
                height_cost = 0 if z is None else abs(z - road_height) / 2
                if distance < ROADSIDE_MARGIN:
                    yield 4 * distance + lane_cost + height_cost, position

    def _project_point(
        self, point: complex, initial_position: RoadPosition
    ) -> tuple[RoadPosition, float]:
        """Project `point` onto the road of `initial_position`, iterating from `initial_position.s`.

        Return the projection and the distance (m) by which `point` overshoots the road's ends.
        """
        road = self.roads[initial_position.road_id]
        s = initial_position.s
        for _ in range(12):
            reference_points, headings = road.plan_view(np.array([s]))
            local_offset = (point - reference_points[0]) * cmath.exp(-1j * headings[0])
            previous_s, s = s, min(max(s + float(local_offset.real), 0.0), road.length)
            if abs(s - previous_s) < 1e-4:
                break
        t = local_offset.imag / max(math.cos(road.superelevation(np.array([s]))[0]), 0.1)
        return RoadPosition(initial_position.road_id, s, float(t)), abs(float(local_offset.real))

    def _find_lane_sequence(
        self, entry: LaneEndpoint, s: float = 0.0, goals: Sequence[RoadPosition] = ()
    ) -> LaneSequence | None:
        """Return the shortest lane sequence from `s` in the lane of `entry` through `goals`.

        After the last goal, extend it by the successors with the smallest heading change. Return
        None if a goal cannot be reached without a lane change.
        """
        sequence = [entry]
        for goal in goals:
            section_index = self._find_section_index(goal.road_id, goal.s)
            is_ahead_in_section = (
                sequence[-1][:2] == (goal.road_id, section_index)
                and self.compute_distance_in_lane(sequence[-1], goal.s)
                > self.compute_distance_in_lane(sequence[-1], s) - ROADSIDE_MARGIN
            )
            if not is_ahead_in_section:
                path = self._find_cached_path(sequence[-1], goal.road_id, section_index)
                if path is None:
                    return None
                sequence += path
            s = goal.s
        extension_length = 0.0
        max_lane_count = len(sequence) + MAX_EXTENSION_LANES
        while (
            extension_length < MAX_EXTENSION_LENGTH
            and len(sequence) < max_lane_count
            and (successors := self._get_successors(sequence[-1]))
        ):
            sequence.append(min(successors, key=self._compute_heading_change))
            extension_length += self.get_lane_length(sequence[-1])
        return tuple(sequence)

    def _get_successors(self, entry: LaneEndpoint) -> list[LaneEndpoint]:
        """Return the next lane entries whose direction relative to traffic equals that of `entry`.

        The filter prevents a sequence from reversing into the other branch of a merge.
        """
        return [
            neighbor
            for neighbor in self._neighbors[entry.opposite]
            if self._follows_traffic(neighbor) == self._follows_traffic(entry)
        ]

    def _follows_traffic(self, entry: LaneEndpoint) -> bool:
        return (not entry.is_high_s) in self.get_lane(entry).directions

    def _compute_heading_change(self, entry: LaneEndpoint) -> float:
        section = self.get_section(entry)
        _, headings = self.roads[entry.road_id].plan_view(np.array([section.start, section.end]))
        return abs(math.remainder(headings[1] - headings[0], math.tau))

    @cached_property
    def _routing_graph(self) -> RoutingGraph[LaneEndpoint]:
        successors = {entry: self._get_successors(entry) for entry in list(self._neighbors)}
        return RoutingGraph(successors, self.get_lane_length)

    def _find_shortest_path(
        self, entry: LaneEndpoint, road_id: str, section_index: int
    ) -> LaneSequence | None:
        paths = self._routing_graph.find_shortest_paths(self._get_successors(entry))
        candidates = (
            path for endpoint, path in paths.items() if endpoint[:2] == (road_id, section_index)
        )
        return min(candidates, default=(0.0, None))[1]


def to_lane_ordinal(lane_id: int) -> int:
    """Map `lane_id` to consecutive integers, omitting the center lane (id 0)."""
    return lane_id - (lane_id > 0)


def shift_lane_id(lane_id: int, lane_offset: int) -> int:
    """Return the id that is `lane_offset` lanes from `lane_id` toward increasing t."""
    ordinal = to_lane_ordinal(lane_id) + lane_offset
    return ordinal + (ordinal >= 0)


def _compute_span_distance(lane_span: tuple[float, float], t: float) -> float:
    """Return the signed distance from `t` to `lane_span`, negative inside it."""
    return max(lane_span[0] - t, t - lane_span[1])
