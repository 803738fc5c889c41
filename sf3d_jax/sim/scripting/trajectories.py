"""The action that follows a polyline trajectory, which may differ between worlds."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, materialize_arrays, to_leading_axis
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.step import TICK_RATE, TICK_SECONDS
from sf3d_jax.sim.road.path import PathPoint
from sf3d_jax.sim.scripting.setpoint import PoseOverride, Ramp, Setpoint
from sf3d_jax.sim.scripting.state import ScriptContext
from sf3d_jax.sim.scripting.triggers import COMPARISON_TOLERANCE


class FollowTrajectory(struct.PyTreeNode):
    """Interpolate linearly between vertices, by time or by distance at the actor's speed.

    Tables are `[vertex, *batch]`. After the last vertex, the actor continues parallel to its route.
    """

    actor: int = struct.field(pytree_node=False)
    knots: Array  # increasing; s if `start_time_weight` is set, otherwise m
    points: Vec2
    headings: Array  # rad, unwrapped
    # 1 measures time from the start of the action, and 0 from the start of the scene.
    start_time_weight: Number | None = None
    initial_distance: Number = 0.0  # m skipped at the start of an untimed trajectory

    def prepare_setpoint(self, setpoint: Setpoint) -> Setpoint:
        zero = jnp.zeros_like(setpoint.arc_length)
        point = PathPoint(Vec2(zero, zero), Vec2(zero + 1, zero), zero)
        return setpoint.replace(pose_override=PoseOverride(zero != 0, zero, point))

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        assert setpoint.pose_override is not None
        offset_ramp = Ramp.from_constant(setpoint.compute_lateral_offset(context.tick))
        offset_ramp = offset_ramp.replace(start_tick=context.tick)
        override = setpoint.pose_override.replace(trajectory_parameter=self.initial_distance)
        setpoint = setpoint.replace(
            offset_ramp=offset_ramp, lateral_drift=0.0, pose_override=override
        )
        if self.start_time_weight is not None:
            speed_ramp = Ramp.from_constant(
                setpoint.speed_ramp.evaluate_at(context.tick)[0]
            ).replace(start_tick=context.tick)
            setpoint = setpoint.replace(speed_ramp=speed_ramp, controls_speed=True)
        return setpoint.replace(controls_steering=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> Array:
        is_active = setpoint.offset_ramp.start_tick[self.actor] == start_tick
        if self.start_time_weight is not None:
            is_active &= setpoint.speed_ramp.start_tick[self.actor] == start_tick
        parameter = self._get_parameter(context.tick, setpoint, start_tick)
        return is_active & (parameter < self.knots[-1] - COMPARISON_TOLERANCE)

    def update_setpoint(
        self, context: ScriptContext, setpoint: Setpoint, start_tick: Array
    ) -> Setpoint:
        """Override the actor's pose with the trajectory's pose at the end of this tick."""
        if self.start_time_weight is None:
            speeds = (
                setpoint.speed_ramp.evaluate_at(context.tick + tick_offset)[0][self.actor]
                for tick_offset in (0, 1)
            )
            speed = jnp.where(
                context.dynamic[self.actor], context.speed[self.actor], sum(speeds) / 2
            )
            distance = (
                self._get_parameter(context.tick, setpoint, start_tick) + speed * TICK_SECONDS
            )
            pose = _get_pose(*self._interpolate_poses(distance[None]), 0)
            return setpoint.replace(pose_override=PoseOverride(True, distance, pose))
        sample_times = self._get_parameter(
            context.tick + to_leading_axis([0, 1, 2], context.tick), setpoint, start_tick
        )
        position, headings = self._interpolate_poses(sample_times)
        has_started = sample_times[1] >= self.knots[0] - COMPARISON_TOLERANCE
        point = _get_pose(position, headings, 1)
        velocity = Vec2(position.x[2] - position.x[0], position.y[2] - position.y[0]) * (
            0.5 / TICK_SECONDS
        )
        speed = jnp.where(velocity.dot(point.tangent) < 0, -1, 1) * velocity.length()
        speed = jnp.where(has_started, speed, setpoint.speed_ramp.end_value)
        override = PoseOverride(has_started, sample_times[1], point)
        ramp = setpoint.speed_ramp.replace(start_value=speed, end_value=speed)
        return setpoint.replace(pose_override=override, speed_ramp=ramp)

    def _get_parameter(self, tick: Array, setpoint: Setpoint, start_tick: Array) -> Array:
        assert setpoint.pose_override is not None
        if self.start_time_weight is None:
            return setpoint.pose_override.trajectory_parameter[self.actor]
        return (tick - self.start_time_weight * start_tick) / TICK_RATE

    def _interpolate_poses(self, parameters: Array) -> tuple[Vec2, Array]:
        """Interpolate at `parameters`, `[sample, *batch]`, extrapolating the end segments."""

        def gather_rows(table: Array, index: Array) -> Array:
            return jnp.take_along_axis(table, index, axis=0, mode="clip")

        last_segment = len(self.knots) - 2
        segment = jnp.zeros(parameters.shape, int)
        for bit in reversed(range(last_segment.bit_length())):
            candidate = jnp.minimum(segment + 2**bit, last_segment)
            segment = materialize_arrays(
                jnp.where(gather_rows(self.knots, candidate) <= parameters, candidate, segment)
            )
        start_knot = gather_rows(self.knots, segment)
        fraction = materialize_arrays(
            (parameters - start_knot)
            / jnp.maximum(gather_rows(self.knots, segment + 1) - start_knot, 1e-6)
        )

        def interpolate_table(table: Array, fraction: Array) -> Array:
            return (
                gather_rows(table, segment)
                + (gather_rows(table, segment + 1) - gather_rows(table, segment)) * fraction
            )

        position = Vec2(
            interpolate_table(self.points.x, fraction), interpolate_table(self.points.y, fraction)
        )
        return materialize_arrays(
            (position, interpolate_table(self.headings, jnp.clip(fraction, 0.0, 1.0)))
        )


def _get_pose(position: Vec2, headings: Array, row: int) -> PathPoint:
    point = Vec2(position.x[row], position.y[row])
    return PathPoint(point, Vec2.from_angle(headings[row]), jnp.zeros(()))
