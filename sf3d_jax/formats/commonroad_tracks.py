"""Conversion of CommonRoad obstacles and planning problems to tracks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats import commonroad_shapes as shapes
from sf3d_jax.formats.source import Lane, Track, TrackKind
from sf3d_jax.formats.xml import Element, build_element_error, get_required_child

VEHICLE_TYPES = ("car", "truck", "bus", "motorcycle", "taxi", "priorityVehicle", "parkedVehicle")
KIND_BY_OBSTACLE_TYPE: dict[str, TrackKind] = {"pedestrian": "pedestrian", "bicycle": "cyclist"}
KIND_BY_OBSTACLE_TYPE |= dict.fromkeys(VEHICLE_TYPES, "vehicle")
EGO_LENGTH, EGO_WIDTH = 4.5, 1.8  # m; a planning problem does not specify the vehicle
STATE_CHILD_TAGS = {"time", "position", "orientation", "velocity", "velocityY"}
OBSTACLE_CHILD_TAGS = {"role", "type", "shape", "initialState", "trajectory"}
SHAPE_CHILD_TAGS = {"length", "width", "orientation", "center", "radius", "point"}
MIN_HEADING_SPEED = 0.05  # m/s; at lower speeds the velocity is not a reliable heading estimate


@dataclass(frozen=True)
class CommonRoadTrackReader:
    """Reads the tracks of one scenario and adds unsupported content to `ignored_counts`."""

    time_step: float  # s
    lanes_by_id: Mapping[str, Lane]  # keyed by lanelet ID
    ignored_counts: Counter[str]

    def read_obstacle(self, element: Element) -> Track:
        """Convert the static or dynamic obstacle `element` to a track with its bounding box."""
        role = element.findtext("role", "").strip()
        is_static = element.tag == "staticObstacle" or role == "static"
        states = [get_required_child(element, "initialState")]
        states += [] if is_static else element.findall("trajectory/state")
        step_times, position, heading, speed = self._parse_trajectory(states)
        corners = self._parse_corners(get_required_child(element, "shape"))
        # Dynamic obstacles need a heading-aligned box; static obstacles use the minimum-area box.
        angle = shapes.find_min_area_angle(corners) if is_static else 0.0
        center, (length, width) = shapes.compute_bounding_box(corners, angle)
        position[:, :2] += shapes.rotate_points(center, heading)
        self._count_ignored_children(element, OBSTACLE_CHILD_TAGS, "element(s) of obstacles")
        return Track(
            name=element.get("id", ""),
            kind=KIND_BY_OBSTACLE_TYPE.get(element.findtext("type", "").strip(), "other"),
            length=float(length),
            width=float(width),
            height=np.nan,
            time=step_times,
            position=position,
            heading=heading + angle,
            speed=np.zeros(1) if is_static else speed,
            motion="standing" if is_static else "recorded",
        )

    def read_planning_problem(self, element: Element) -> Track:
        """Convert `element` to a planned ego track whose goal is the first goal region's center."""
        state = self._parse_trajectory([get_required_child(element, "initialState")])
        regions = [region for parent in element.iterfind("goalState/position") for region in parent]
        self.ignored_counts["goal region(s) after the first"] += len(regions[1:])
        self.ignored_counts.update(
            f"goal condition(s) on <{condition.tag!s}>"
            for condition in element.iterfind("goalState/*")
            if condition.tag != "position"
        )
        goal = self._compute_region_center(regions[0])[:2] if regions else None
        size = EGO_LENGTH, EGO_WIDTH, np.nan
        return Track(element.get("id", ""), "vehicle", *size, *state, "planned", goal, ego=True)

    def _count_ignored_children(self, parent: Element, parsed_tags: set[str], label: str) -> None:
        tags = (str(element.tag) for element in parent)
        self.ignored_counts.update(f"<{tag}> {label}" for tag in tags if tag not in parsed_tags)

    def _parse_corners(self, shape: Element) -> FloatArray:
        if not (primitives := list(shape.iter(*shapes.SHAPE_TAGS))):
            raise build_element_error(shape, "requires a <rectangle>, <circle> or <polygon>")
        if [primitive.tag for primitive in primitives] != ["rectangle"]:
            self.ignored_counts["obstacle outline(s), approximated by a bounding box"] += 1
        for primitive in primitives:
            self._count_ignored_children(primitive, SHAPE_CHILD_TAGS, "element(s) of shapes")
        return np.concatenate([shapes.parse_outline(primitive) for primitive in primitives])

    def _compute_region_center(self, region: Element) -> FloatArray:
        if region.tag in ("point", *shapes.SHAPE_TAGS):
            return shapes.compute_centroid(region)
        if region.tag != "lanelet":
            reason = "is not a point, rectangle, circle, polygon or lanelet"
            raise build_element_error(region, reason)
        if (lanelet_id := region.get("ref", "").strip()) not in self.lanes_by_id:
            reason = f"refers to lanelet {lanelet_id[:40]!r}, which is not in the file"
            raise build_element_error(region, reason)
        return shapes.compute_midpoint(self.lanes_by_id[lanelet_id].centerline)

    def _parse_position(self, state: Element) -> FloatArray:
        if not len(position := get_required_child(state, "position")):
            raise build_element_error(position, "requires a point, a shape or a lanelet")
        return np.mean([self._compute_region_center(region) for region in position], axis=0)

    def _parse_trajectory(
        self, states: list[Element]
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return the time, position, heading and speed of `states`, sorted by time.

        Missing headings and speeds are estimated by finite differences of the positions.
        """
        states = sorted(states, key=_parse_step_index)
        for state in states:
            self._count_ignored_children(state, STATE_CHILD_TAGS, "value(s) of states")
            if state.find("*/intervalStart") is not None or state.find("position/point") is None:
                self.ignored_counts["uncertainty range(s) of states, replaced by the center"] += 1
        step_times, heading, speed, velocity_y = (
            np.array([shapes.parse_state_value(state, tag) for state in states])
            for tag in ("time", "orientation", "velocity", "velocityY")
        )
        step_times = step_times * self.time_step
        position = np.array([self._parse_position(state) for state in states])
        velocity = np.zeros((len(states), 2))
        if len(states) > 1:
            velocity = np.gradient(position[:, :2], axis=0) / np.gradient(step_times)[:, None]
            velocity = np.nan_to_num(velocity, posinf=0.0, neginf=0.0)
        # A point-mass state has no orientation, and its velocity is in the map frame.
        is_point_mass = np.isnan(heading) & np.isfinite(speed + velocity_y)
        velocity[is_point_mass] = np.stack([speed, velocity_y], axis=-1)[is_point_mass]
        heading = fill_missing_headings(heading, velocity)
        longitudinal_speed = shapes.rotate_points(velocity, -heading)[:, 0]
        speed = np.where(np.isnan(speed) | is_point_mass, longitudinal_speed, speed)
        return step_times, position, heading, speed


def _parse_step_index(state: Element) -> float:
    if np.isnan(step_index := shapes.parse_state_value(state, "time")):
        raise build_element_error(state, "requires a <time>")
    return step_index


def fill_missing_headings(heading: FloatArray, velocity: FloatArray) -> FloatArray:
    """Replace NaN in `heading` `[step]` (rad) by the direction of `velocity` `[step, 2]` (m/s).

    Stationary steps use the previous finite heading, otherwise the first finite heading, or 0.
    """
    use_velocity = np.isnan(heading) & (np.hypot(*velocity.T) > MIN_HEADING_SPEED)
    heading = np.where(use_velocity, np.arctan2(velocity[:, 1], velocity[:, 0]), heading)
    if not (finite_indices := np.flatnonzero(np.isfinite(heading))).size:
        return np.zeros_like(heading)
    previous_index = np.searchsorted(finite_indices, np.arange(len(heading)), side="right") - 1
    return heading[finite_indices[np.maximum(previous_index, 0)]]
