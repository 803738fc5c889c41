"""Poses relative to actors, distance queries, and the actions that use them."""

from functools import reduce
from typing import Literal

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, abs_zero_subgradient, min_leading_axis, to_leading_axis
from sf3d_jax.core.geometry.boxes import NO_COLLISION_TIME, OrientedBox, compute_separating_axes
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.scripting.lane_actions import compute_lane_center, find_relative_lane
from sf3d_jax.sim.scripting.setpoint import Ramp, Setpoint
from sf3d_jax.sim.scripting.state import ScriptContext

CoordinateSystem = Literal["world", "entity", "road", "lane"]
DistanceDirection = Literal["longitudinal", "lateral", "straight"]
MIN_CLOSING_SPEED = 1e-3  # m/s, below which a time gap is NO_COLLISION_TIME
GAP_TOLERANCE, SPEED_TOLERANCE = 0.05, 0.1  # m and m/s, convergence tolerances of `MaintainGap`
GAP_GAIN, SPEED_GAIN = 1.0, 4.0  # 1/s
DEFAULT_ACCELERATION_LIMIT = 4.0  # m/s², for a dynamic actor in a `MaintainGap` without `limits`


class RelativePose(struct.PyTreeNode):
    """A pose in the world frame, or relative to `reference_actor`.

    `frame` selects the axes of `offset`: the world's, the reference actor's, or its road's s and t.
    In the "lane" frame, t is measured from the center of the lane that is `lane_delta` lanes from
    the reference actor's lane, in the direction of increasing t.
    """

    offset: Vec2
    heading: Number = 0.0  # rad, relative to the actor or road unless `is_heading_absolute`
    lane_delta: Number = 0.0
    reference_actor: int | None = struct.field(pytree_node=False, default=None)
    frame: CoordinateSystem = struct.field(pytree_node=False, default="world")
    is_heading_absolute: bool = struct.field(pytree_node=False, default=True)

    def compute_world_pose(self, context: ScriptContext) -> tuple[Vec2, Vec2]:
        """Return the position and the unit heading vector in the world frame."""
        point, axis = self.offset, Vec2.from_angle(0.0)
        if self.reference_actor is not None and self.frame in ("world", "entity"):
            axis = context.get_box(self.reference_actor).heading
            shift = point.rotate_by(axis) if self.frame == "entity" else point
            point = context.get_reference_point(self.reference_actor) + shift
        elif self.reference_actor is not None:
            point, axis = self._compute_road_pose(context, self.reference_actor)
        heading = Vec2.from_angle(self.heading)
        return point, heading if self.is_heading_absolute else heading.rotate_by(axis)

    def _compute_road_pose(self, context: ScriptContext, actor: int) -> tuple[Vec2, Vec2]:
        lanes = context.sample_lanes(actor)
        offset = context.cursor.offset[actor]
        progress = start_progress = context.cursor.progress[actor]
        for _ in range(3):
            station_delta = context.compute_station(actor, progress) - context.compute_station(
                actor, start_progress
            )
            progress += lanes.direction_sign * self.offset.x - station_delta
        if self.frame == "lane":
            lane_delta = find_relative_lane(context, actor, start_progress, offset)
            lane_delta = lane_delta + lanes.direction_sign * self.lane_delta
            offset = compute_lane_center(
                context.sample_lanes(actor, progress).boundaries, lane_delta
            )
        path_point = context.routes.paths.sample_point(context.route[actor], progress)
        normal = path_point.tangent.rotate_left()
        point = path_point.position + normal * (offset + lanes.direction_sign * self.offset.y)
        return point, path_point.tangent * lanes.direction_sign


class DistanceQuery(struct.PyTreeNode):
    """The definition of a distance from `actor` to the actor `other` or to `target_pose`.

    A directional distance between bounding boxes is negative if they overlap in that direction.
    """

    actor: int = struct.field(pytree_node=False)
    other: int | None = struct.field(pytree_node=False, default=None)
    target_pose: RelativePose | None = None
    direction: DistanceDirection = struct.field(pytree_node=False, default="longitudinal")
    # "road" measures along the road coordinate s, and "lane" along the actor's route.
    frame: CoordinateSystem = struct.field(pytree_node=False, default="entity")
    # False measures between reference points.
    uses_bounding_boxes: bool = struct.field(pytree_node=False, default=False)

    def measure_distance(self, context: ScriptContext) -> tuple[Array, Array, Array]:
        """Return the distance, the closing speed, and the target's signed longitudinal offset."""
        actor_box, other_box = self._get_boxes(context)
        offset = other_box.centre - actor_box.centre
        axes = actor_box.heading, actor_box.heading
        local_offset = offset.seen_from(actor_box.heading)
        if self.direction == "straight":
            closing_speed = (actor_box.velocity - other_box.velocity).dot(offset.normalize())
            if self.uses_bounding_boxes:
                return _compute_box_distance(actor_box, other_box), closing_speed, local_offset.x
            return offset.length(), closing_speed, local_offset.x
        if self.frame in ("road", "lane"):
            actor_cursor = context.project_point(self.actor, actor_box.centre)
            other_cursor = context.project_point(self.actor, other_box.centre)
            stations = [actor_cursor.progress, other_cursor.progress]
            if self.frame == "road":
                stations = [context.compute_station(self.actor, progress) for progress in stations]
            local_offset = Vec2(
                stations[1] - stations[0], other_cursor.offset - actor_cursor.offset
            )
            axes = actor_cursor.nearest.tangent, other_cursor.nearest.tangent
        separation = local_offset.x
        if self.direction == "lateral":
            separation, axes = local_offset.y, (axes[0].rotate_left(), axes[1].rotate_left())
        sign = jnp.sign(separation)
        closing_speed = sign * (actor_box.velocity.dot(axes[0]) - other_box.velocity.dot(axes[1]))
        distance = abs_zero_subgradient(separation) - _compute_half_extent(actor_box, axes[0])
        return distance - _compute_half_extent(other_box, axes[1]), closing_speed, local_offset.x

    def _get_boxes(self, context: ScriptContext) -> tuple[OrientedBox, OrientedBox]:
        def get_query_box(actor: int) -> OrientedBox:
            box = context.get_box(actor)
            if self.uses_bounding_boxes:
                return box
            return _to_point_box(box, context.get_reference_point(actor))

        actor_box = get_query_box(self.actor)
        if self.other is not None:
            return actor_box, get_query_box(self.other)
        assert self.target_pose is not None
        target = _to_point_box(actor_box, self.target_pose.compute_world_pose(context)[0])
        return actor_box, target.replace(velocity=actor_box.velocity * 0.0)


class MeasuredDistance(struct.PyTreeNode):
    query: DistanceQuery

    def of(self, context: ScriptContext) -> Array:
        return self.query.measure_distance(context)[0]


class TimeGap(struct.PyTreeNode):
    """The time headway to a target ahead, or with `uses_closing_speed` the time to collision."""

    query: DistanceQuery
    uses_closing_speed: bool = struct.field(pytree_node=False, default=False)

    def of(self, context: ScriptContext) -> Array:
        distance, speed, forward_offset = self.query.measure_distance(context)
        if not self.uses_closing_speed:
            speed = jnp.where(forward_offset > 0, context.speed[self.query.actor], 0.0)
        time_gap = jnp.maximum(distance, 0.0) / jnp.maximum(speed, MIN_CLOSING_SPEED)
        return jnp.where(speed > MIN_CLOSING_SPEED, time_gap, NO_COLLISION_TIME)


class Teleport(struct.PyTreeNode):
    """Action that moves `actor` to `target_pose` and makes it present."""

    actor: int = struct.field(pytree_node=False)
    target_pose: RelativePose
    # m, initial guess for the projection onto the route; None uses the actor's position
    initial_arc_length: Number | None = None
    # True uses the route's heading instead of that of `target_pose`.
    is_route_aligned: bool = struct.field(pytree_node=False, default=False)

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        point, heading = self.target_pose.compute_world_pose(context)
        cursor = context.project_point(self.actor, point, self.initial_arc_length)
        bearing = (
            0.0 if self.is_route_aligned else heading.seen_from(cursor.nearest.tangent).angle()
        )
        offset_ramp = Ramp.from_constant(cursor.offset)
        setpoint = setpoint.replace(arc_length=cursor.progress, offset_ramp=offset_ramp)
        setpoint = setpoint.replace(lateral_drift=0.0, relative_heading=bearing)
        return setpoint.replace(is_hidden=False, is_teleported=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> bool:
        return False


class MaintainGap(struct.PyTreeNode):
    """Action that reaches a gap to a reference actor and matches its speed.

    The gap is `distance` plus `time_gap` times the follower's speed. `query` measures from the
    reference actor to the controlled actor. Without `limits`, a kinematic actor moves instantly.
    """

    query: DistanceQuery
    distance: Number
    time_gap: Number
    side: Number  # 1: ahead of the reference actor; -1: behind it; 0: the current side
    limits: tuple[Number, Number, Number] | None = None  # of acceleration, braking and speed
    continuous: bool = struct.field(pytree_node=False, default=False)

    @property
    def actor(self) -> int:
        assert self.query.other is not None
        return self.query.other

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        ramp = setpoint.speed_ramp.replace(start_tick=context.tick)
        return setpoint.replace(speed_ramp=ramp, controls_speed=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> Array:
        speed_error = context.speed[self.actor] - context.speed[self.query.actor]
        is_converged = abs_zero_subgradient(self._compute_gap_error(context)) < GAP_TOLERANCE
        is_converged &= abs_zero_subgradient(speed_error) < SPEED_TOLERANCE
        is_active = setpoint.speed_ramp.start_tick[self.actor] == start_tick
        return is_active & (self.continuous | ~is_converged)

    def update_setpoint(
        self, context: ScriptContext, setpoint: Setpoint, start_tick: Array
    ) -> Setpoint:
        gap_error = self._compute_gap_error(context)
        other_speed = context.speed[self.query.actor]
        default_limits = DEFAULT_ACCELERATION_LIMIT, DEFAULT_ACCELERATION_LIMIT, NO_COLLISION_TIME
        max_acceleration, max_braking, max_speed = self.limits or default_limits
        abs_error = abs_zero_subgradient(gap_error)
        speed = context.speed[self.actor]
        # Half of the acceleration limit must cancel the closing speed within the gap error.
        linear_speed = GAP_GAIN * abs_error
        speed_limit = jnp.sqrt(jnp.minimum(max_acceleration, max_braking) * abs_error + 1e-9)
        closing_speed = jnp.minimum(linear_speed, speed_limit)
        target_speed = jnp.clip(other_speed + jnp.sign(gap_error) * closing_speed, 0.0, max_speed)
        acceleration = jnp.clip(SPEED_GAIN * (target_speed - speed), -max_braking, max_acceleration)
        is_instant = ~context.dynamic & (self.limits is None)
        start_speed = jnp.where(is_instant, other_speed, speed)
        ramp = Ramp.from_rate(start_speed, acceleration * ~is_instant, context.tick, start_tick)
        arc_length = setpoint.arc_length + gap_error * is_instant
        return setpoint.replace(arc_length=arc_length, speed_ramp=ramp)

    def _compute_gap_error(self, context: ScriptContext) -> Array:
        """Return the forward displacement that would give the target gap, in m."""
        distance, _, forward_offset = self.query.measure_distance(context)
        side = jnp.where(self.side == 0, jnp.where(forward_offset < 0, -1, 1), self.side)
        follower_speed = jnp.where(
            side > 0, context.speed[self.query.actor], context.speed[self.actor]
        )
        if self.limits is None:  # the actor's speed is about to equal the reference speed
            follower_speed = context.speed[self.query.actor]
        extents = abs_zero_subgradient(forward_offset) - distance
        target_gap = self.distance + self.time_gap * abs_zero_subgradient(follower_speed)
        return side * (target_gap + extents) - forward_offset


def _to_point_box(box: OrientedBox, point: Vec2) -> OrientedBox:
    return box.replace(centre=point, half_length=jnp.zeros(()), half_width=jnp.zeros(()))


def _compute_half_extent(box: OrientedBox, axis: Vec2) -> Array:
    local_heading = box.heading.seen_from(axis)
    return (
        abs_zero_subgradient(local_heading.x) * box.half_length
        + abs_zero_subgradient(local_heading.y) * box.half_width
    )


def _compute_box_distance(first_box: OrientedBox, second_box: OrientedBox) -> Array:
    """Return the distance between two boxes. The shortest segment always ends at a corner."""

    def compute_corner_distance(box: OrientedBox, other_box: OrientedBox) -> Array:
        x_signs, y_signs = (
            to_leading_axis(signs, first_box.centre.x) for signs in ([1, 1, -1, -1], [1, -1, 1, -1])
        )
        corners = Vec2(x_signs * box.half_length, y_signs * box.half_width).rotate_by(box.heading)
        local_corners = (box.centre + corners - other_box.centre).seen_from(other_box.heading)
        excess = (
            abs_zero_subgradient(local_corners.x) - other_box.half_length,
            abs_zero_subgradient(local_corners.y) - other_box.half_width,
        )
        return min_leading_axis(
            Vec2(*(jnp.maximum(component, 0.0) for component in excess)).length()
        )

    gap = reduce(jnp.maximum, (axis.gap for axis in compute_separating_axes(first_box, second_box)))
    is_separated = gap > 0
    first_distance = compute_corner_distance(first_box, second_box)
    second_distance = compute_corner_distance(second_box, first_box)
    return jnp.where(is_separated, jnp.minimum(first_distance, second_distance), 0.0)
