"""Host-side resolution of OpenSCENARIO positions, routes and trajectories, in file coordinates."""

import cmath
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.opendrive.links import LaneEndpoint
from sf3d_jax.formats.opendrive.network import (
    LaneSequence,
    RoadNetwork,
    RoadPosition,
    shift_lane_id,
)
from sf3d_jax.formats.openscenario.curves import sample_clothoid, sample_nurbs
from sf3d_jax.formats.openscenario.nodes import ScopedElement

ROAD_END_TOLERANCE = 0.01  # m by which s may exceed the range of its road or trajectory
MAX_VERTICES = 20_000
MIN_VERTEX_SPACING = 1e-4  # m; closer vertices are treated as coincident


@dataclass(frozen=True)
class ResolvedPose:
    point: complex  # m, x + iy in file coordinates
    heading: float  # rad
    z: float | None = None  # m
    # Set if the pose is specified in road or lane coordinates; for a lane, t is its center.
    road_position: RoadPosition | None = None
    has_explicit_heading: bool = True  # False if the file omits the heading
    lateral_offset: float = 0.0  # m in t, from `road_position`


@dataclass(frozen=True)
class TrajectoryPolyline:
    points: np.ndarray  # [vertex] m, x + iy in file coordinates
    headings: FloatArray  # [vertex] rad, unwrapped; all NaN if the file omits any
    times: FloatArray | None  # [vertex] s

    @property
    def arc_length(self) -> FloatArray:
        return np.r_[0.0, np.cumsum(np.abs(np.diff(self.points)))]

    def fill_headings(self) -> TrajectoryPolyline:
        """Return a polyline in which missing headings are replaced by the segment directions.

        Interior vertices are duplicated, so the heading is constant along each segment.
        """
        if not np.isnan(self.headings[0]):
            return self
        segments = np.diff(self.points)
        is_nonzero = np.abs(segments) > MIN_VERTEX_SPACING
        nonzero_indices = np.flatnonzero(is_nonzero) if is_nonzero.any() else [0]
        # A zero-length segment inherits the direction of the preceding nonzero segment.
        nonzero_ranks = np.maximum(
            np.searchsorted(nonzero_indices, np.arange(len(segments)), "right") - 1, 0
        )
        headings = np.unwrap(np.angle(segments[np.take(nonzero_indices, nonzero_ranks)])).repeat(2)
        vertex_indices = np.arange(len(self.points)).repeat(2)[1:-1]
        times = None if self.times is None else self.times[vertex_indices]
        return TrajectoryPolyline(self.points[vertex_indices], headings, times)


@dataclass(frozen=True)
class PositionResolver:
    """Converts <Position>, <Route> and <Trajectory> elements. Errors cite the `node` argument."""

    network: RoadNetwork | None
    # Returns the pose of the entity that an element references, if it is known before simulation.
    get_anchor_pose: Callable[[ScopedElement], ResolvedPose]
    # Whether the heading without an <Orientation> is +s instead of the lane's travel direction.
    is_aligned_with_s: bool = False

    def resolve_pose(self, position: ScopedElement) -> ResolvedPose:
        node = position.get_child()
        readers = {
            "WorldPosition": self._read_world_position,
            "RelativeWorldPosition": self._read_relative_cartesian_position,
            "RelativeObjectPosition": self._read_relative_cartesian_position,
            "RoadPosition": self._read_road_position,
            "LanePosition": self._read_road_position,
            "RelativeRoadPosition": self._read_relative_road_position,
            "RelativeLanePosition": self._read_relative_road_position,
            "RoutePosition": self._read_route_position,
            "TrajectoryPosition": self._read_trajectory_position,
        }
        if node.tag not in readers:
            raise node.build_unsupported_error()
        return readers[node.tag](node)

    def find_road_position(self, pose: ResolvedPose) -> RoadPosition | None:
        if pose.road_position or self.network is None:
            return pose.road_position
        return self.network.locate_point(pose.point, pose.z, pose.heading)

    def is_facing_forward(self, pose: ResolvedPose, position: RoadPosition) -> bool:
        """Return whether `pose` faces +s at `position`; if perpendicular, whether its lane does."""
        assert self.network is not None
        alignment = math.cos(pose.heading - self.network.compute_pose(position)[2])
        return alignment > 0 if abs(alignment) > 0.1 else self.network.is_forward_lane(position)

    def compute_longitudinal_offset(self, anchor: ResolvedPose, pose: ResolvedPose) -> float | None:
        """Return the distance (m of s) of `pose` ahead of `anchor`; None unless on one road."""
        start_position, end_position = (
            self.find_road_position(anchor),
            self.find_road_position(pose),
        )
        if not (start_position and end_position and start_position.road_id == end_position.road_id):
            return None
        return (end_position.s - start_position.s) * (
            1 if self.is_facing_forward(anchor, start_position) else -1
        )

    def advance_pose(
        self, node: ScopedElement, pose: ResolvedPose, distance: float
    ) -> ResolvedPose:
        """Move `pose` forward by `distance` (m) along its lane, or along its heading off-road."""
        if (start_position := self.find_road_position(pose)) is None:
            return replace(pose, point=pose.point + distance * cmath.exp(1j * pose.heading))
        network = self._require_network(node)
        ds = distance if self.is_facing_forward(pose, start_position) else -distance
        road_id, s, _, sign = self._advance_position(node, start_position, ds)
        end_position = RoadPosition(road_id, s, sign * start_position.t)
        lateral_offset = sign * pose.lateral_offset
        point, z, heading = network.compute_pose(
            end_position._replace(t=end_position.t + lateral_offset)
        )
        heading += pose.heading - network.compute_pose(start_position)[2] + math.pi * (sign < 0)
        return ResolvedPose(
            point, heading, z, end_position, pose.has_explicit_heading, lateral_offset
        )

    def resolve_waypoints(self, parent: ScopedElement) -> list[ResolvedPose]:
        """Return the waypoints of the <Route> in `parent`. A closed route ends with its first."""
        route = parent.resolve_child("Route")
        poses = [self._resolve_child_pose(waypoint) for waypoint in route.get_children("Waypoint")]
        if not poses:
            raise route.build_error("requires a <Waypoint>")
        if route.get_boolean("closed"):
            poses.append(poses[0])
        return [replace(pose, has_explicit_heading=False) for pose in poses]

    def plan_lane_sequence(
        self, node: ScopedElement, start_pose: ResolvedPose, goals: Sequence[ResolvedPose]
    ) -> LaneSequence:
        """Return a lane sequence from `start_pose` through `goals`.

        If `start_pose` has no explicit heading and no sequence exists, try the reverse direction.
        """
        network = self._require_network(node)
        start_position = self._require_road_position(node, start_pose)
        # A world position in a junction matches several roads, so it is skipped unless last.
        goal_positions = tuple(
            position
            for index, goal in enumerate(goals)
            if not network.is_in_junction(position := self._require_road_position(node, goal))
            or goal.road_position
            or index == len(goals) - 1
        )
        is_forward = self.is_facing_forward(start_pose, start_position)
        # Without goals the result is independent of s, and a constant improves the cache hit rate.
        s = start_position.s if goal_positions else 0.0
        for direction in (
            [is_forward] if start_pose.has_explicit_heading else [is_forward, not is_forward]
        ):
            entry = network.get_entry_endpoint(start_position, direction)
            if entry.lane_id and (sequence := network.find_lane_sequence(entry, s, goal_positions)):
                return sequence
        raise node.build_error(
            "has a goal that is unreachable from the entity's lane; routes cannot change lanes"
        )

    def drop_passed_waypoints(
        self, node: ScopedElement, start_pose: ResolvedPose, goals: Sequence[ResolvedPose]
    ) -> Sequence[ResolvedPose]:
        """Return the route waypoints `goals` without the leading ones at or behind `start_pose`."""
        network = self._require_network(node)
        sequence = self.plan_lane_sequence(node, goals[0], goals[1:])
        start_length, *goal_lengths = (
            network.compute_arc_length(sequence, self._require_road_position(node, pose))
            for pose in (start_pose, *goals)
        )
        is_passed = (
            start_length is not None and (length or 0) <= start_length for length in goal_lengths
        )
        return goals[sum(takewhile(bool, is_passed)) :]

    def align_with_lane(self, pose: ResolvedPose, entry: LaneEndpoint) -> ResolvedPose:
        """Orient `pose` along its lane, away from `entry`, unless its heading is explicit."""
        if (
            pose.has_explicit_heading
            or self.network is None
            or (position := self.find_road_position(pose)) is None
        ):
            return pose
        road_heading = self.network.compute_pose(position)[2]
        return replace(pose, heading=road_heading + math.pi * entry.is_high_s)

    def resolve_trajectory(self, parent: ScopedElement) -> TrajectoryPolyline:
        """Return the <Trajectory> in `parent` as a polyline."""
        trajectory = (parent.find_child("TrajectoryRef") or parent).resolve_child("Trajectory")
        if trajectory.get_boolean("closed"):
            raise trajectory.build_unsupported_error("with `closed` set to true")
        if (shape := trajectory.get_child("Shape").get_child()).tag == "Clothoid":
            start_pose = self._resolve_child_pose(shape)
            return TrajectoryPolyline(*sample_clothoid(shape, start_pose.point, start_pose.heading))
        if shape.tag == "Nurbs":
            control_points = shape.get_children("ControlPoint")
            points = [self._resolve_child_pose(node).point for node in control_points]
            return TrajectoryPolyline(*sample_nurbs(shape, control_points, points))
        if shape.tag != "Polyline":
            raise shape.build_unsupported_error()
        vertices = shape.get_children("Vertex")
        if not 2 <= len(vertices) <= MAX_VERTICES:
            raise shape.build_error(
                f"requires 2 to {MAX_VERTICES:,} <Vertex>, got {len(vertices):,}"
            )
        poses = [self._resolve_child_pose(vertex) for vertex in vertices]
        headings = [pose.heading for pose in poses]
        has_headings = all(pose.has_explicit_heading for pose in poses)
        has_times = all(vertex.has_attribute("time") for vertex in vertices)
        return TrajectoryPolyline(
            np.array([pose.point for pose in poses]),
            np.unwrap(headings) if has_headings else np.full(len(poses), np.nan),
            np.array([vertex.get_number("time") for vertex in vertices]) if has_times else None,
        )

    def _resolve_child_pose(self, parent: ScopedElement) -> ResolvedPose:
        return self.resolve_pose(parent.get_child("Position"))

    def _require_network(self, node: ScopedElement) -> RoadNetwork:
        if self.network is None:
            raise node.build_error("requires a road, but the scenario has no <LogicFile>")
        return self.network

    def _require_road_position(self, node: ScopedElement, pose: ResolvedPose) -> RoadPosition:
        if (position := self.find_road_position(pose)) is None:
            raise node.build_error(
                "references a position that is not on any road, "
                f"({pose.point.real:g}, {pose.point.imag:g})"
            )
        return position

    def _read_world_position(self, node: ScopedElement) -> ResolvedPose:
        point = complex(node.get_number("x"), node.get_number("y"))
        z = node.get_number("z") if node.has_attribute("z") else None
        heading = node.get_number("h", 0.0)
        return ResolvedPose(point, heading, z, has_explicit_heading=node.has_attribute("h"))

    def _read_relative_cartesian_position(self, node: ScopedElement) -> ResolvedPose:
        anchor = self.get_anchor_pose(node)
        offset = complex(node.get_number("dx"), node.get_number("dy"))
        if node.tag == "RelativeObjectPosition":
            offset *= cmath.exp(1j * anchor.heading)
        pose = ResolvedPose(
            anchor.point + offset, anchor.heading, anchor.z, has_explicit_heading=False
        )
        return apply_orientation(node, pose)

    def _read_road_position(self, node: ScopedElement) -> ResolvedPose:
        roads = self._require_network(node).roads
        road_id = node.get_string("roadId")
        s = node.get_number("s")
        if road_id not in roads:
            hint = suggest_name(road_id, roads, "see sf3d inspect")
            raise node.build_error(f"references the unknown road {road_id[:40]!r}; {hint}")
        length = roads[road_id].length
        if not -ROAD_END_TOLERANCE <= s <= length + ROAD_END_TOLERANCE:
            raise node.build_error(f"has s = {s:g}, outside its road's range of 0 to {length:g} m")
        if node.tag == "RoadPosition":
            return self._build_road_pose(node, RoadPosition(road_id, s, node.get_number("t")))
        lane_id = node.get_integer("laneId")
        return self._build_lane_pose(node, road_id, s, lane_id, node.get_number("offset", 0.0))

    def _read_relative_road_position(self, node: ScopedElement) -> ResolvedPose:
        network = self._require_network(node)
        anchor = self.get_anchor_pose(node)
        start_position = self._require_road_position(node, anchor)
        ds = node.get_number("ds", 0.0)
        if node.has_attribute("dsLane"):
            ds = self._convert_to_ds(
                start_position, network.find_lane_id(start_position), node.get_number("dsLane")
            )
        road_id, s, lane_id, sign = self._advance_position(node, start_position, ds)
        if node.tag == "RelativeRoadPosition":
            t = start_position.t + anchor.lateral_offset + node.get_number("dt")
            return self._build_road_pose(node, RoadPosition(road_id, s, sign * t))
        lane_id = shift_lane_id(lane_id, sign * node.get_integer("dLane"))
        offset = sign * node.get_number("offset", 0.0)
        return self._build_lane_pose(node, road_id, s, lane_id, offset)

    def _advance_position(
        self, node: ScopedElement, start_position: RoadPosition, ds: float
    ) -> tuple[str, float, int, int]:
        """Return (road id, s, lane id, sign) at `ds` (m) from `start_position`, via lane links.

        The sign is -1 if the s axis of that road opposes that at `start_position`, otherwise 1.
        """
        network = self._require_network(node)
        entry = network.get_entry_endpoint(start_position, ds >= 0)
        if entry.lane_id:
            sequence = network.find_lane_sequence(entry) or ()
            if target := network.find_position_ahead(sequence, start_position.s, abs(ds)):
                target_entry, s = target
                sign = 1 if target_entry.is_high_s == entry.is_high_s else -1
                return target_entry.road_id, s, target_entry.lane_id, sign
        if not 0 <= start_position.s + ds <= network.roads[start_position.road_id].length:
            raise node.build_error(f"is {abs(ds):g} m from its entity, past the end of the road")
        return start_position.road_id, start_position.s + ds, entry.lane_id, 1

    def _convert_to_ds(self, start_position: RoadPosition, lane_id: int, distance: float) -> float:
        """Return the change in s over `distance` (m) along the center of the lane `lane_id`."""
        assert self.network is not None
        road = self.network.roads[start_position.road_id]
        t = np.mean(self.network.compute_lane_spans(*start_position[:2])[lane_id])
        ds = np.linspace(0, 2 * distance, 400)
        points = road.compute_pose(start_position.s + ds, np.full(len(ds), t))[0]
        arc_length = np.r_[0, np.cumsum(np.hypot(*np.diff(points[:, :2], axis=0).T))]
        return float(np.interp(abs(distance), arc_length, ds))

    def _read_route_position(self, node: ScopedElement) -> ResolvedPose:
        start_pose, *goals = self.resolve_waypoints(node.get_child("RouteRef"))
        tags = "FromRoadCoordinates", "FromLaneCoordinates"
        coordinates = node.get_child("InRoutePosition").get_child(*tags)
        sequence = self.plan_lane_sequence(node, start_pose, goals)
        start_s = self._require_road_position(node, start_pose).s
        distance = coordinates.get_number("pathS", minimum=0)
        target = self._require_network(node).find_position_ahead(sequence, start_s, distance)
        if target is None:
            raise coordinates.build_error(f"has pathS = {distance:g}, past the end of its route")
        entry, s = target
        if coordinates.has_attribute("t"):
            position = RoadPosition(entry.road_id, s, coordinates.get_number("t"))
            return self.align_with_lane(self._build_road_pose(node, position), entry)
        lane_id = coordinates.get_integer("laneId")
        offset = coordinates.get_number("laneOffset", 0.0)
        pose = self._build_lane_pose(node, entry.road_id, s, lane_id, offset)
        return self.align_with_lane(pose, entry)

    def _read_trajectory_position(self, node: ScopedElement) -> ResolvedPose:
        polyline = self.resolve_trajectory(node)
        s = node.get_number("s", minimum=0)
        is_distinct = np.r_[True, np.diff(polyline.arc_length) > MIN_VERTEX_SPACING]
        arc_length, points = polyline.arc_length[is_distinct], polyline.points[is_distinct]
        if s > arc_length[-1] + ROAD_END_TOLERANCE or len(arc_length) < 2:
            raise node.build_error(f"has s = {s:g}, outside its trajectory of {arc_length[-1]:g} m")
        index = min(int(np.searchsorted(arc_length, s, "right")), len(arc_length) - 1) - 1
        heading = cmath.phase(points[index + 1] - points[index])
        offset = complex(s - arc_length[index], node.get_number("t", 0.0)) * cmath.exp(1j * heading)
        pose = ResolvedPose(points[index] + offset, heading, has_explicit_heading=False)
        return apply_orientation(node, pose)

    def _build_lane_pose(
        self, node: ScopedElement, road_id: str, s: float, lane_id: int, offset: float
    ) -> ResolvedPose:
        if lane_id not in (
            lane_spans := self._require_network(node).compute_lane_spans(road_id, s)
        ):
            lane_ids = ", ".join(map(str, sorted(lane_spans)))
            raise node.build_error(
                f"uses lane {lane_id} of road {road_id}, which has lanes {lane_ids} at s = {s:g}"
            )
        return self._build_road_pose(
            node, RoadPosition(road_id, s, sum(lane_spans[lane_id]) / 2), offset
        )

    def _build_road_pose(
        self, node: ScopedElement, position: RoadPosition, offset: float = 0.0
    ) -> ResolvedPose:
        network = self._require_network(node)
        point, z, heading = network.compute_pose(position._replace(t=position.t + offset))
        pose = apply_orientation(node, ResolvedPose(point, heading, z, position, False, offset))
        if pose.has_explicit_heading or self.is_aligned_with_s or network.is_forward_lane(position):
            return pose
        return replace(pose, heading=heading + math.pi)


def apply_orientation(node: ScopedElement, pose: ResolvedPose) -> ResolvedPose:
    """Apply the <Orientation> of `node`, if any, to `pose`. Its default `type` is relative."""
    orientation = node.find_child("Orientation")
    if orientation is None:
        return pose
    is_relative = orientation.get_enum("type", {"relative": True, "absolute": False}, "relative")
    heading = pose.heading * is_relative + orientation.get_number("h", 0.0)
    return replace(pose, heading=heading, has_explicit_heading=True)
