"""Conversion of OpenSCENARIO storyboard actions to script actions."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sf3d_jax.core.arrays import round_up_to_power_of_two
from sf3d_jax.core.geometry.boxes import NO_COLLISION_TIME
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.formats.opendrive.network import to_lane_ordinal
from sf3d_jax.formats.openscenario.entities import EntityTable
from sf3d_jax.formats.openscenario.initial_state import (
    DISPLACEMENT_SIGNS,
    EGO_INDEX,
    ROUTING_TAGS,
    InitialState,
    parse_speed_target,
)
from sf3d_jax.formats.openscenario.nodes import ScopedElement
from sf3d_jax.formats.openscenario.positions import (
    PositionResolver,
    ResolvedPose,
    apply_orientation,
)
from sf3d_jax.sim.scripting.actions import (
    Action,
    ChangeOffset,
    ChangeSpeed,
    DelegateControl,
    HandOver,
    Remove,
)
from sf3d_jax.sim.scripting.distances import (
    CoordinateSystem,
    DistanceQuery,
    MaintainGap,
    RelativePose,
    Teleport,
)
from sf3d_jax.sim.scripting.lane_actions import ChangeLane, ChangeLaneOffset
from sf3d_jax.sim.scripting.setpoint import Shape
from sf3d_jax.sim.scripting.trajectories import FollowTrajectory

DYNAMICS_SHAPES = {"step": None, **{shape.name.lower(): shape for shape in Shape}}
DYNAMICS_DIMENSIONS = {"time": "seconds", "distance": "distance", "rate": "rate"}
COORDINATE_FRAMES: dict[str, CoordinateSystem] = {
    "entity": "entity",
    "road": "road",
    "lane": "lane",
}
RELATIVE_POSITION_AXES: dict[str, tuple[CoordinateSystem, str, str]] = {
    "RelativeWorldPosition": ("world", "dx", "dy"),
    "RelativeObjectPosition": ("entity", "dx", "dy"),
    "RelativeRoadPosition": ("road", "ds", "dt"),
    "RelativeLanePosition": ("lane", "ds", "offset"),
}
CONSTRAINT_ATTRIBUTES = ("maxAcceleration", "maxDeceleration", "maxSpeed")


@dataclass(frozen=True)
class ParseContext:
    """Scenario data that is required to parse actions and conditions."""

    entity_table: EntityTable
    initial_states: Sequence[InitialState]
    position_resolver: PositionResolver
    origin: complex  # m, origin of the scene frame in file coordinates

    def parse_relative_pose(self, position: ScopedElement) -> RelativePose:
        """Convert `position` to a pose in the scene frame or relative to an actor at run time."""
        node = position.get_child()
        if node.tag not in RELATIVE_POSITION_AXES:
            pose = self.position_resolver.resolve_pose(position)
            return RelativePose(_to_vec2(pose.point - self.origin), pose.heading)
        frame, x_attribute, y_attribute = RELATIVE_POSITION_AXES[node.tag]
        x_attribute = "dsLane" if node.has_attribute("dsLane") else x_attribute
        orientation = node.find_child("Orientation")
        return RelativePose(
            Vec2(node.get_number(x_attribute, 0.0), node.get_number(y_attribute, 0.0)),  # type: ignore[arg-type]
            apply_orientation(node, ResolvedPose(0j, 0.0)).heading,
            float(node.get_integer("dLane", 0)),
            self.entity_table.resolve_entity(node),
            frame,
            is_heading_absolute=bool(orientation)
            and orientation.get_string("type", "relative") == "absolute",  # type: ignore[union-attr]
        )


def read_action(node: ScopedElement, actor: int, context: ParseContext) -> list[Action]:
    """Convert `node` to at most one script action for the entity at index `actor`.

    Routing actions produce none, because routes are part of the initial state.
    """
    if node.tag in ROUTING_TAGS:
        return []
    if node.tag not in ACTION_READERS:
        _ignore_or_reject_action(node)
        return []
    return [] if (action := ACTION_READERS[node.tag](node, actor, context)) is None else [action]


def _ignore_or_reject_action(node: ScopedElement) -> None:
    """Mark `node` as ignored if it cannot affect motion; otherwise raise `InputError`."""
    if node.tag == "AppearanceAction":
        node.mark_ignored("light or animation action(s)")
    elif (
        node.tag == "VisibilityAction"
        and node.get_boolean("sensors")
        and node.get_boolean("traffic")
    ):
        node.mark_ignored("visibility action(s)")
    elif node.tag == "OverrideControllerValueAction" and not any(
        override.get_boolean("active") for override in node.get_children()
    ):
        node.mark_ignored("inactive controller override(s)")
    else:
        raise node.build_unsupported_error()


def _read_dynamics(node: ScopedElement) -> dict[str, Any]:
    if (shape := node.get_enum("dynamicsShape", DYNAMICS_SHAPES)) is None:
        return {}
    dimension = node.get_enum("dynamicsDimension", DYNAMICS_DIMENSIONS)
    if dimension == "rate":  # files specify a deceleration with either sign
        return {"shape": shape, dimension: abs(node.get_number("value"))}
    return {"shape": shape, dimension: node.get_number("value", minimum=0)}


def _read_speed_action(node: ScopedElement, actor: int, context: ParseContext) -> Action:
    reference_actor, factor, speed = parse_speed_target(node, context.entity_table)
    is_continuous = node.get_child("SpeedActionTarget").get_child().get_boolean("continuous")
    dynamics = _read_dynamics(node.get_child("SpeedActionDynamics"))
    return ChangeSpeed(
        actor,
        speed,
        relative_to=reference_actor,
        factor=factor,
        continuous=is_continuous,
        **dynamics,
    )


def _read_lane_change_action(node: ScopedElement, actor: int, context: ParseContext) -> Action:
    dynamics = _read_dynamics(node.get_child("LaneChangeActionDynamics"))
    offset_action = ChangeOffset(actor, node.get_number("targetLaneOffset", 0.0), **dynamics)
    target = node.get_child("LaneChangeTarget").get_child(
        "RelativeTargetLane", "AbsoluteTargetLane"
    )
    if (sequence := context.initial_states[actor].lane_sequence) is None:
        raise node.build_error("requires an entity that starts on a road and follows a lane")
    if target.tag == "RelativeTargetLane":
        lane_offset = float(target.get_integer("value"))
        return ChangeLane(offset_action, lane_offset, context.entity_table.resolve_entity(target))
    lane_id = target.get_integer("value")
    network = context.position_resolver.network
    assert network is not None
    if not any(lane_id in network.get_section(entry).lanes for entry in sequence):
        raise target.build_error(f"references lane {lane_id}, which is not on the entity's route")
    return ChangeLane(offset_action, float(to_lane_ordinal(lane_id)))


def _read_lane_offset_action(node: ScopedElement, actor: int, context: ParseContext) -> Action:
    dynamics = node.get_child("LaneOffsetActionDynamics")
    target_tags = "AbsoluteTargetLaneOffset", "RelativeTargetLaneOffset"
    target = node.get_child("LaneOffsetTarget").get_child(*target_tags)
    if context.initial_states[actor].lane_sequence is None and actor != EGO_INDEX:
        raise node.build_error("requires an entity that starts on a road and follows a lane")
    offset_action = ChangeOffset(actor, target.get_number("value"))
    shape = dynamics.get_enum("dynamicsShape", DYNAMICS_SHAPES)
    if shape is not None and dynamics.has_attribute("maxLateralAcc"):
        acceleration = dynamics.get_number("maxLateralAcc", minimum=0)
        offset_action = offset_action.replace(shape=shape, acceleration=acceleration)
    is_relative = target.tag == "RelativeTargetLaneOffset"
    reference_actor = context.entity_table.resolve_entity(target) if is_relative else None
    return ChangeLaneOffset(offset_action, reference_actor, node.get_boolean("continuous"))


def _read_distance_action(node: ScopedElement, actor: int, context: ParseContext) -> Action:
    if node.has_attribute("distance") == node.has_attribute("timeGap"):
        raise node.build_error("requires exactly one of `distance` and `timeGap`")
    frame = node.get_enum("coordinateSystem", COORDINATE_FRAMES, "entity")
    constraints = node.find_child("DynamicConstraints")
    return MaintainGap(
        DistanceQuery(
            context.entity_table.resolve_entity(node),
            actor,
            frame=frame,
            uses_bounding_boxes=node.get_boolean("freespace"),
        ),
        node.get_number("distance", 0.0),
        node.get_number("timeGap", 0.0),
        node.get_enum("displacement", DISPLACEMENT_SIGNS, "any"),
        constraints
        and tuple(
            constraints.get_number(name, NO_COLLISION_TIME, minimum=0)
            for name in CONSTRAINT_ATTRIBUTES
        ),  # type: ignore[arg-type]
        node.get_boolean("continuous"),
    )


def _read_teleport_action(node: ScopedElement, actor: int, context: ParseContext) -> Action:
    position = node.get_child("Position")
    state = context.initial_states[actor]
    resolver = context.position_resolver
    pose = context.parse_relative_pose(position)
    arc_length: float | None = state.arc_length if pose.reference_actor is None else None
    if pose.reference_actor is None and state.lane_sequence and resolver.network:
        road_position = resolver.find_road_position(resolver.resolve_pose(position))
        if road_position:
            arc_length = resolver.network.compute_arc_length(state.lane_sequence, road_position)
            if arc_length is None:
                raise node.build_unsupported_error("to a road that is not on the entity's route")
    is_road_frame = pose.frame in ("road", "lane")
    is_route_aligned = is_road_frame and not position.get_child().find_child("Orientation")
    is_route_aligned &= state.lane_sequence is not None
    return Teleport(actor, pose, arc_length, is_route_aligned)


def _read_trajectory_action(node: ScopedElement, actor: int, context: ParseContext) -> Action:
    node.ignore_children(TrajectoryFollowingMode="")
    polyline = context.position_resolver.resolve_trajectory(node).fill_headings()
    initial_distance = node.get_number("initialDistanceOffset", 0.0, minimum=0)
    timing = node.get_child("TimeReference").get_child("Timing", "None")
    knots = polyline.arc_length
    start_time_weight = None
    if timing.tag == "Timing":
        vertex_times = polyline.times
        if vertex_times is None or np.diff(vertex_times).min() < 0 or not np.ptp(vertex_times):
            raise node.build_error(
                "has <Timing> and requires an increasing `time` on each <Vertex>, "
                f"got {reprlib.repr(np.asarray(vertex_times).tolist())}"
            )
        skipped_time = (
            np.interp(initial_distance, polyline.arc_length, vertex_times) - vertex_times[0]
        )
        vertex_times = vertex_times - skipped_time * bool(initial_distance)
        scale = timing.get_number("scale", 1.0, minimum=1e-6)
        knots = vertex_times * scale + timing.get_number("offset", 0.0)
        weights = {"relative": 1.0, "absolute": 0.0}
        start_time_weight = timing.get_enum("domainAbsoluteRelative", weights)
    # Repeat vertex 1 up to a power-of-two length, so that trajectories share compiled programs.
    padding_count = round_up_to_power_of_two(len(knots)) - len(knots)
    row_indices = np.sort(np.r_[: len(knots), np.ones(padding_count, int)])
    points = _to_vec2(polyline.points[row_indices] - context.origin)
    tables: Any = knots[row_indices], points, polyline.headings[row_indices]
    action = FollowTrajectory(actor, *tables)
    return action.replace(start_time_weight=start_time_weight, initial_distance=initial_distance)


def _read_controller_action(
    node: ScopedElement, actor: int, context: ParseContext
) -> Action | None:
    attributes = ("longitudinal", "lateral")
    if node.tag == "AssignControllerAction":
        node.mark_ignored()
        attributes = ("activateLongitudinal", "activateLateral")
    controls_pedals, controls_steering = (
        node.get_boolean(name) if node.has_attribute(name) else None for name in attributes
    )
    if controls_pedals is None and controls_steering is None:
        if (
            node.tag == "AssignControllerAction"
            or node.has_attribute("animation")
            or node.has_attribute("lighting")
        ):
            return None
        controls_pedals = controls_steering = True
    if actor == EGO_INDEX:
        return DelegateControl(actor, controls_pedals, controls_steering)
    if controls_pedals is False:
        return ChangeSpeed(actor, 0.0, relative_to=actor)
    return HandOver(actor, steering=False) if controls_pedals else None


def _to_vec2(point: Any) -> Vec2:
    return Vec2(point.real, point.imag)


ACTION_READERS = {
    "SpeedAction": _read_speed_action,
    "LaneChangeAction": _read_lane_change_action,
    "LaneOffsetAction": _read_lane_offset_action,
    "LongitudinalDistanceAction": _read_distance_action,
    "TeleportAction": _read_teleport_action,
    "AddEntityAction": _read_teleport_action,
    "DeleteEntityAction": lambda node, actor, context: Remove(actor),
    "FollowTrajectoryAction": _read_trajectory_action,
    "ActivateControllerAction": _read_controller_action,
    "AssignControllerAction": _read_controller_action,
}
