"""Conversion of GeoScenario vehicles, pedestrians and static objects to tracks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats import commonroad_shapes as shapes
from sf3d_jax.formats.commonroad_tracks import fill_missing_headings
from sf3d_jax.formats.osm import OsmDocument, parse_boolean, parse_numeric_tag, read_tags
from sf3d_jax.formats.source import KMH_TO_MPS, Lane, Track, TrackKind
from sf3d_jax.formats.xml import Element, build_element_error

# (length, width) in m
DEFAULT_SIZES = {"vehicle": (4.5, 1.8), "pedestrian": (0.5, 0.6), "other": (1.0, 1.0)}
WALKING_SPEED = 1.4  # m/s, of a pedestrian with a route or destination
MIN_OBJECT_SIZE = 0.1  # m, so that an object whose outline is a line segment has a width
PATH_TIME_STEP = 0.1  # s, the sampling period of a track along a path
UNSUPPORTED_TAGS = ("start_frenet", "collision_vehicle_vid", "collision_point")
# Values of the `btype` tag. nv: stationary. ev: externally controlled. sdv, sp: vehicle or
# pedestrian with a behavior tree. tv, tp: follows a trajectory. pv, pp: follows a path.
BEHAVIOR_TYPES = ("", "nv", "ev", "sdv", "sp", "tv", "tp", "pv", "pp")


@dataclass(frozen=True)
class GeoScenarioActorReader:
    """Reads the tracks of one scenario and adds unsupported content to `ignored_counts`."""

    osm: OsmDocument
    elements_by_role: Mapping[str, list[Element]]  # keyed by the `gs` tag
    lanes: Sequence[Lane]
    timeout: float  # s, at which tracks along paths are truncated
    ignored_counts: Counter[str]

    def read_tracks(self) -> tuple[Track, ...]:
        """Return all tracks, with the ego first.

        The ego is the `egostart` node, otherwise an externally controlled vehicle, otherwise the
        first vehicle with a route.
        """
        elements = self.elements_by_role
        goals = sorted(elements["egogoal"], key=lambda goal: parse_numeric_tag(goal, "order", 0.0))
        vehicles = sorted(elements["vehicle"], key=lambda node: _get_behavior_type(node) != "ev")
        tracks = [self._build_planned_track(node, goals) for node in elements["egostart"]]
        tracks += [self._read_actor(node, "vehicle") for node in vehicles]
        tracks += [self._read_actor(node, "pedestrian") for node in elements["pedestrian"]]
        tracks += [self._read_static_object(element) for element in elements["staticobject"]]
        if not elements["egostart"]:
            self.ignored_counts["ego goal(s) without an ego start"] += len(goals)
        for index, track in enumerate(tracks):
            if track.motion == "planned":
                return replace(track, ego=True), *tracks[:index], *tracks[index + 1 :]
        return tuple(tracks)

    def _read_actor(self, node: Element, kind: TrackKind) -> Track:
        tags = read_tags(node)
        for key in UNSUPPORTED_TAGS:
            if key in tags:
                raise build_element_error(node, f"has the unsupported motion tag `{key}`")
        if (behavior_type := _get_behavior_type(node)) not in BEHAVIOR_TYPES:
            raise build_element_error(node, f"has the unknown `btype` {behavior_type[:40]!r}")
        if behavior_type == "nv" or not parse_boolean(tags.get("start"), True):
            return self._build_stationary_track(node, kind)
        if behavior_type == "ev":
            return self._build_planned_track(node, [])
        if behavior_type == "sdv":
            self.ignored_counts["behavior tree(s) of vehicles, replaced by the controller"] += 1
            route = self.osm.get_way_nodes(self._find_referenced_element(node, "route"))
            return self._build_planned_track(node, route)
        if behavior_type == "sp":
            self.ignored_counts["behavior tree(s) of pedestrians, replaced by straight paths"] += 1
            if "route" in tags:
                waypoints = self._get_nodes(self._find_referenced_element(node, "route"))
            else:
                destination = self._find_referenced_element(node, "destination", "location")
                waypoints = self._get_nodes(destination)[:1]
            points = self.osm.project_nodes([node, *waypoints])
            return self._sample_path(node, kind, points, np.full(len(points), WALKING_SPEED))
        if behavior_type in ("tv", "tp") or (not behavior_type and "trajectory" in tags):
            waypoints = self.osm.get_way_nodes(self._find_referenced_element(node, "trajectory"))
            step_times = np.array([parse_numeric_tag(waypoint, "time") for waypoint in waypoints])
            return self._build_recorded_track(
                node, kind, step_times, self.osm.project_nodes(waypoints)
            )
        if behavior_type or "path" in tags:
            return self._read_path_follower(node, kind)
        return self._build_stationary_track(node, kind)

    def _build_stationary_track(self, node: Element, kind: TrackKind) -> Track:
        """Use the `yaw` tag (degrees clockwise from east), or else the nearest lane's heading."""
        position = self.osm.project_nodes([node]) * [1, 1, np.nan]
        yaw = parse_numeric_tag(node, "yaw", np.nan)
        heading = self._find_lane_heading(position[0]) if np.isnan(yaw) else -np.radians(yaw)
        length, width = DEFAULT_SIZES[kind]
        size = parse_numeric_tag(node, "length", length), parse_numeric_tag(node, "width", width)
        height = parse_numeric_tag(node, "height", np.nan)
        state = np.zeros(1), position, np.array([heading]), np.zeros(1)
        return Track(_get_name(node), kind, *size, height, *state, motion="standing")

    def _read_static_object(self, element: Element) -> Track:
        if element.tag == "node":
            return self._build_stationary_track(element, "other")
        corners = self.osm.project_nodes(self.osm.get_way_nodes(element))[:, :2]
        angle = shapes.find_min_area_angle(corners)
        center, size = shapes.compute_bounding_box(corners, angle)
        self.ignored_counts["object outline(s), approximated by a bounding box"] += 1
        length, width = (max(float(extent), MIN_OBJECT_SIZE) for extent in size)
        height = parse_numeric_tag(element, "height", np.nan)
        state = np.zeros(1), np.array([[*center, np.nan]]), np.array([angle]), np.zeros(1)
        return Track(_get_name(element), "other", length, width, height, *state, motion="standing")

    def _build_planned_track(self, node: Element, route: list[Element]) -> Track:
        speed = parse_numeric_tag(node, "speed", 0.0) * KMH_TO_MPS
        if initial_state := read_tags(node).get("start_cartesian"):
            try:
                velocity_x, _, velocity_y, _ = map(float, initial_state.split(","))
            except ValueError:
                raise build_element_error(
                    node, f"requires four numbers as `start_cartesian`, got {initial_state[:40]!r}"
                ) from None
            speed = np.hypot(velocity_x, velocity_y)
        track = self._build_stationary_track(node, "vehicle")
        track = replace(track, speed=np.array([speed]), motion="planned")
        if not route:
            return track
        points = self.osm.project_nodes(route)[:, :2]
        return replace(track, goal=points[-1], via=points[:-1] if len(points) > 1 else None)

    def _read_path_follower(self, node: Element, kind: TrackKind) -> Track:
        tags = read_tags(node)
        path = self._find_referenced_element(node, "path")
        waypoints = self.osm.get_way_nodes(path)
        if parse_boolean(read_tags(path).get("abstract")):
            raise build_element_error(node, "uses an unsupported abstract path")
        if (cycle_count := parse_numeric_tag(node, "cycles", 1.0)) != 1:
            raise build_element_error(node, f"requires `cycles` to be 1, got {cycle_count:g}")
        points = self.osm.project_nodes(waypoints)
        speeds = np.full(len(waypoints), np.nan)  # km/h
        if parse_boolean(tags.get("usespeedprofile"), True):
            for waypoint in waypoints:
                if "agentacceleration" in read_tags(waypoint):
                    reason = "has `agentacceleration`; only `agentspeed` is supported"
                    raise build_element_error(waypoint, reason)
            speeds[:] = [parse_numeric_tag(point, "agentspeed", np.nan) for point in waypoints]
        if np.isnan(speeds[0]) and ("speed" in tags or np.isnan(speeds).all()):
            speeds[0] = parse_numeric_tag(node, "speed")
        if (speeds < 0).any():
            reason = f"has a negative `speed` or path `agentspeed`, {np.nanmin(speeds):g} km/h"
            raise build_element_error(node, reason)
        has_speed = np.isfinite(speeds)
        fractions = shapes.compute_arc_fractions(points)
        # At constant acceleration, the squared speed is linear in arc length.
        speeds = np.sqrt(np.interp(fractions, fractions[has_speed], speeds[has_speed] ** 2))
        return self._sample_path(node, kind, points, speeds * KMH_TO_MPS)

    def _sample_path(
        self, node: Element, kind: TrackKind, points: FloatArray, speeds: FloatArray
    ) -> Track:
        """Traverse `points` at `speeds` (m/s), with constant acceleration on each segment.

        The actor stops until `timeout` at a segment with zero speed at both ends.
        """
        is_distinct = np.append(True, np.hypot(*np.diff(points[:, :2], axis=0).T) > 0)
        points, speeds = points[is_distinct], speeds[is_distinct]
        if len(points) < 2:
            raise build_element_error(
                node, f"requires a path with at least 2 distinct points, got {len(points)}"
            )
        lengths = np.hypot(*np.diff(points[:, :2], axis=0).T)
        durations = 2 * lengths / np.maximum(speeds[:-1] + speeds[1:], 1e-9)
        arrival_times = np.append(0, np.cumsum(durations))
        arc_lengths = np.append(0, np.cumsum(lengths))
        end_time = min(arrival_times[-1], self.timeout)
        step_times = np.append(
            np.arange(0, end_time - PATH_TIME_STEP / 100, PATH_TIME_STEP), end_time
        )
        segment_index = np.searchsorted(arrival_times[:-1], step_times, "right") - 1
        elapsed_time = step_times - arrival_times[segment_index]
        acceleration = (np.diff(speeds) / durations)[segment_index]
        distance = arc_lengths[segment_index] + elapsed_time * (
            speeds[segment_index] + elapsed_time * acceleration / 2
        )
        position = shapes.resample_polyline(points, distance / arc_lengths[-1])
        return self._build_recorded_track(node, kind, step_times, position)

    def _build_recorded_track(
        self, node: Element, kind: TrackKind, step_times: FloatArray, position: FloatArray
    ) -> Track:
        if len(step_times) < 2 or (np.diff(step_times) <= 0).any():
            reason = "requires a trajectory of at least 2 nodes with strictly increasing times"
            raise build_element_error(node, f"{reason}, got {step_times.tolist()!r:.100}")
        velocity = np.gradient(position[:, :2], step_times, axis=0)
        return replace(
            self._build_stationary_track(node, kind),
            time=step_times,
            position=position * [1, 1, np.nan],
            heading=fill_missing_headings(np.full(len(step_times), np.nan), velocity),
            speed=np.hypot(*velocity.T),
            motion="recorded",
        )

    def _find_referenced_element(self, node: Element, key: str, role: str = "") -> Element:
        """Return the element with `role` (default `key`) that the tag `key` of `node` refers to."""
        if not (name := read_tags(node).get(key)):
            raise build_element_error(node, f"requires the tag `{key}`")
        for element in self.elements_by_role[role or key]:
            if read_tags(element).get("name") == name:
                return element
        reason = f"refers to the {key} {name[:40]!r}, which is not in the file"
        raise build_element_error(node, reason)

    def _get_nodes(self, element: Element) -> list[Element]:
        return [element] if element.tag == "node" else self.osm.get_way_nodes(element)

    def _find_lane_heading(self, point: FloatArray) -> float:
        """Return the heading (rad) of the driving lane segment nearest to `point`, or else 0."""
        # Points are complex numbers x + iy.
        centerlines = [
            lane.centerline[:, :2] @ [1, 1j] for lane in self.lanes if lane.use == "driving"
        ]
        if not centerlines:
            return 0.0
        start_points = np.concatenate([centerline[:-1] for centerline in centerlines])
        segments = np.concatenate([np.diff(centerline) for centerline in centerlines])
        offset = complex(*point[:2]) - start_points
        fraction = np.clip((offset / segments).real, 0, 1)
        return float(np.angle(segments[np.nanargmin(abs(offset - fraction * segments))]))


def _get_behavior_type(node: Element) -> str:
    return read_tags(node).get("btype", "").lower()


def _get_name(element: Element) -> str:
    return read_tags(element).get("name") or element.get("id", "")
