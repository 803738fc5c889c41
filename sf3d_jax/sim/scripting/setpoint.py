"""The script's setpoint for each actor, in route coordinates, and its ramps."""

import enum
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, tree_where
from sf3d_jax.core.geometry.vectors import Vec2, safe_rsqrt
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.road.path import PathCursor, PathPoint

MIN_RAMP_DURATION = 1e-4  # s, the duration of a step


class Shape(enum.IntEnum):
    """The interpolation profile of a ramp. With a duration of 0, every profile is a step."""

    LINEAR = 0
    CUBIC = 1
    SINUSOIDAL = 2

    @property
    def peak_rate_factor(self) -> float:
        """The ratio of the peak rate of change to the mean rate."""
        return (1.0, 1.5, jnp.pi / 2)[self]


class Ramp(struct.PyTreeNode):
    """A change of one value over time, `[vehicle, *batch]`."""

    start_value: Array
    end_value: Array
    start_tick: Array  # int, a tick
    duration: Array  # s
    shape: Array  # int, a `Shape`
    phase_offset: Number = 0.0  # keeps the phase continuous when the duration changes

    @staticmethod
    def from_constant(value: Array) -> Ramp:
        zero_count = jnp.zeros(value.shape, int)
        return Ramp(value, value, zero_count - 1, jnp.zeros_like(value), zero_count, 0 * value)

    @staticmethod
    def from_rate(value: Array, rate: Array, tick: Array, start_tick: Array) -> Ramp:
        """Create a linear ramp from `value` at `rate`, for the one tick starting at `tick`."""
        linear_shape = jnp.asarray(int(Shape.LINEAR))
        end_value = value + rate * TICK_SECONDS
        return Ramp(
            value, end_value, start_tick, jnp.asarray(TICK_SECONDS), linear_shape, start_tick - tick
        )

    def rescale_duration(self, duration: Array, tick: Array) -> Ramp:
        """Return the ramp with a new total `duration` and an unchanged phase at `tick`."""
        phase_offset = self.compute_phase(tick) - (tick - self.start_tick) * TICK_SECONDS / duration
        return self.replace(duration=duration, phase_offset=phase_offset)

    def compute_phase(self, tick: Array) -> Array:
        """Return the elapsed fraction of the ramp at `tick`, from 0 to 1."""
        elapsed_time = (tick - self.start_tick) * TICK_SECONDS
        return jnp.clip(
            self.phase_offset + elapsed_time / jnp.maximum(self.duration, MIN_RAMP_DURATION),
            0.0,
            1.0,
        )

    def evaluate_at(self, tick: Array) -> tuple[Array, Array, Array]:
        """Return the value at `tick` and its first and second time derivatives."""
        t = self.compute_phase(tick)
        cos, sin = jnp.cos(jnp.pi * t), jnp.sin(jnp.pi * t)
        linear_profile: Any = t, 1.0, 0.0
        cubic_profile = t * t * (3 - 2 * t), 6 * t * (1 - t), 6 - 12 * t
        sinusoidal_profile = (1 - cos) / 2, sin * (jnp.pi / 2), cos * (jnp.pi**2 / 2)
        smooth_profile = tree_where(
            self.shape == int(Shape.CUBIC), cubic_profile, sinusoidal_profile
        )
        fraction, fraction_rate, fraction_acceleration = tree_where(
            self.shape == int(Shape.LINEAR), linear_profile, smooth_profile
        )
        is_active = (t < 1) & (self.duration > MIN_RAMP_DURATION)
        change = self.end_value - self.start_value
        phase_rate = is_active / jnp.maximum(self.duration, MIN_RAMP_DURATION)
        value = self.start_value + change * fraction
        return (
            value,
            change * fraction_rate * phase_rate,
            change * fraction_acceleration * phase_rate**2,
        )


class PoseOverride(struct.PyTreeNode):
    """A world-frame pose that replaces the route coordinates for one tick."""

    is_active: Array | bool
    trajectory_parameter: Array  # m along a trajectory
    pose: PathPoint


class Delegation(struct.PyTreeNode):
    """The channels for which the controller tracks the setpoint instead of the script."""

    pedals: Array  # bool
    steering: Array


class Setpoint(struct.PyTreeNode):
    """Target motion, `[vehicle, *batch]`. Unscripted channels copy the actual state."""

    arc_length: Array  # m along the route
    # m to the left, accumulated from `relative_heading`; added to `offset_ramp`
    lateral_drift: Array
    offset_ramp: Ramp  # m to the left of the route
    speed_ramp: Ramp  # m/s, along the direction of motion
    relative_heading: Array  # rad from the route tangent; pi/2 crosses the route, pi opposes it
    controls_speed: Array  # bool, the script overrides the controller's acceleration
    controls_steering: Array  # bool, the script overrides the controller's steering
    is_hidden: Array  # bool, the actor is absent
    is_teleported: Array  # bool, the actor is moved to the setpoint in this tick, even if dynamic
    # The optional fields are allocated only if an action requires them.
    pose_override: PoseOverride | None = None
    # m to the left of the route, of the current lane's center
    lane_center_offset: Array | None = None
    delegation: Delegation | None = None

    @staticmethod
    def from_initial_state(
        cursor: PathCursor, heading: Array, speed: Array, is_scripted: Array
    ) -> Setpoint:
        bearing = Vec2.from_angle(heading).seen_from(cursor.nearest.tangent).angle()
        ramps = Ramp.from_constant(cursor.offset), Ramp.from_constant(speed + 0 * bearing)
        all_false = jnp.zeros(bearing.shape, bool)
        drift = 0 * bearing
        flags = all_false | is_scripted, all_false | is_scripted, all_false, all_false
        return Setpoint(cursor.progress, drift, *ramps, bearing, *flags)

    def compute_lateral_offset(self, tick: Array) -> Array:
        return self.offset_ramp.evaluate_at(tick)[0] + self.lateral_drift

    def compute_velocity(self, tick: Array) -> tuple[Array, Array]:
        """Return the speed along `relative_heading` and the rate of `offset_ramp`, in m/s."""
        speed = self.speed_ramp.evaluate_at(tick)[0]
        lateral_speed = self.offset_ramp.evaluate_at(tick)[1]
        forward_squared = jnp.maximum(speed**2 - lateral_speed**2, 0.0)
        forward_speed = jnp.sign(speed) * forward_squared * safe_rsqrt(forward_squared)
        return jnp.where(lateral_speed == 0, speed, forward_speed), lateral_speed

    def move_along_heading(self, distance: Number, arc_length_scale: Number = 1.0) -> Setpoint:
        """Move by `distance`. `arc_length_scale` is the path length per meter of arc length."""
        displacement = Vec2.from_angle(self.relative_heading) * distance
        return self.replace(
            arc_length=self.arc_length + displacement.x / arc_length_scale,
            lateral_drift=self.lateral_drift + displacement.y,
        )

    def compute_path_point(self, point: PathPoint, tick: Array) -> PathPoint:
        """Return the target pose and curvature, given the route's `point` at `arc_length`."""
        forward_speed, lateral_speed = self.compute_velocity(tick)
        offset = self.compute_lateral_offset(tick)
        # A stationary or reversing actor still faces along `relative_heading`.
        abs_forward_speed = jnp.maximum(jnp.abs(forward_speed), 1e-3)
        bearing = Vec2.from_angle(self.relative_heading)
        heading = (bearing * abs_forward_speed + Vec2(0 * lateral_speed, lateral_speed)).normalize()
        curvature = point.curvature / compute_arc_length_scale(point, offset)
        ramp_curvature = self.offset_ramp.evaluate_at(tick)[2] / jnp.maximum(forward_speed**2, 1.0)
        offset_point = PathPoint(
            point.position + point.tangent.rotate_left() * offset,
            heading.rotate_by(point.tangent),
            (curvature + ramp_curvature) * bearing.x,
        )
        if (override := self.pose_override) is None:
            return offset_point
        return tree_where(override.is_active, override.pose, offset_point)  # type: ignore[arg-type]


def compute_arc_length_scale(point: PathPoint, offset: Array) -> Array:
    """Return the length of the parallel curve at `offset` per meter of the route at `point`."""
    return jnp.maximum(1 - point.curvature * offset, 0.1)
