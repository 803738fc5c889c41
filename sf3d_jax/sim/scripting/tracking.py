"""Setpoint synchronization, integration, and tracking control for dynamic actors."""

import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import materialize_arrays
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.physics.vehicle import GRAVITY, Vehicle
from sf3d_jax.sim.road.path import PathPoint
from sf3d_jax.sim.scripting.events import select_setpoint
from sf3d_jax.sim.scripting.setpoint import Ramp, Setpoint, compute_arc_length_scale
from sf3d_jax.sim.scripting.stanley import compute_stanley_steering
from sf3d_jax.sim.scripting.state import ScriptContext

SPEED_TRACKING_GAIN = 3.0  # 1/s
STANDSTILL_SPEED = 0.05  # m/s, target speed below which the brake is held
STANDSTILL_DECELERATION = 4.0  # m/s², commanded at standstill
MIN_TARGET_SPEED = 0.01  # m/s, since controllers divide by it
MAX_LANE_KEEPING_HEADING = 0.35  # rad; lane keeping resets smaller relative headings to 0


def synchronize_setpoint(
    setpoint: Setpoint, context: ScriptContext, keeps_lane: Array | None = None
) -> Setpoint:
    """Advance `setpoint` to each dynamic actor's position, and copy the unscripted channels."""
    cursor = context.cursor
    is_dynamic = context.dynamic & context.present
    arc_error = cursor.progress - setpoint.arc_length
    lateral_error = cursor.offset - setpoint.compute_lateral_offset(context.tick)
    distance = Vec2(arc_error, lateral_error).dot(Vec2.from_angle(setpoint.relative_heading))
    setpoint = select_setpoint(is_dynamic, setpoint.move_along_heading(distance), setpoint)
    actual_state = setpoint.replace(
        arc_length=cursor.progress,
        offset_ramp=Ramp.from_constant(cursor.offset),
        lateral_drift=0.0,
        relative_heading=0.0,
    )
    setpoint = select_setpoint(~setpoint.controls_steering, actual_state, setpoint)
    if (override := setpoint.pose_override) is not None:
        bearing = context.box.heading.seen_from(cursor.nearest.tangent).angle()
        projected_setpoint = actual_state.replace(
            offset_ramp=actual_state.offset_ramp.replace(
                start_tick=setpoint.offset_ramp.start_tick
            ),
            relative_heading=bearing,
        )
        setpoint = select_setpoint(jnp.asarray(override.is_active), projected_setpoint, setpoint)
        setpoint = setpoint.replace(
            pose_override=override.replace(is_active=jnp.zeros_like(override.is_active))
        )
    if keeps_lane is not None:
        is_keeping_lane = keeps_lane & (context.speed != 0)
        is_reset = is_keeping_lane & (jnp.abs(setpoint.relative_heading) < MAX_LANE_KEEPING_HEADING)
        setpoint = setpoint.replace(
            relative_heading=jnp.where(is_reset, 0.0, setpoint.relative_heading)
        )
    is_unscripted = ~setpoint.controls_speed
    actual_state = setpoint.replace(speed_ramp=Ramp.from_constant(context.speed))
    setpoint = select_setpoint(is_unscripted, actual_state, setpoint)
    return setpoint.replace(is_teleported=jnp.zeros_like(setpoint.is_teleported))


def track_setpoint(
    setpoint: Setpoint, point: PathPoint, context: ScriptContext, vehicle: Vehicle, command: Command
) -> Command:
    """Return `command` with the script's overrides. `point` is the route point at `setpoint`."""
    speed, target_acceleration, _ = setpoint.speed_ramp.evaluate_at(context.tick)
    grade = context.box.slope.dot(context.box.heading)
    resistance_deceleration = (
        GRAVITY * (grade + vehicle.rolling_resistance) + vehicle.drag / vehicle.mass * speed**2
    )
    acceleration = (
        target_acceleration
        + SPEED_TRACKING_GAIN * (speed - context.speed)
        + resistance_deceleration
    )
    is_stopping = (speed < STANDSTILL_SPEED) & (target_acceleration <= 0)
    acceleration = jnp.where(
        is_stopping, jnp.minimum(acceleration, -STANDSTILL_DECELERATION), acceleration
    )
    target = materialize_arrays(setpoint.compute_path_point(point, context.tick))
    steering = compute_stanley_steering(target, context.box, context.speed, vehicle)
    controls_speed, controls_steering = setpoint.controls_speed, setpoint.controls_steering
    if (delegation := setpoint.delegation) is not None:
        controls_speed = controls_speed & ~delegation.pedals
        controls_steering = controls_steering & ~delegation.steering
    return Command(
        jnp.where(controls_speed, acceleration, command.acceleration),
        jnp.where(controls_steering, steering, command.steering),
    )


def get_delegated_targets(
    setpoint: Setpoint, tick: Array, default_speed: Array
) -> tuple[Array, Array]:
    """Return the controllers' target speed and offset; `default_speed` and 0 unless delegated."""
    assert setpoint.delegation is not None
    speed = jnp.maximum(setpoint.speed_ramp.evaluate_at(tick)[0], MIN_TARGET_SPEED)
    is_steering_delegated = setpoint.delegation.steering
    if setpoint.pose_override is not None:  # an active trajectory is already the actor's route
        is_steering_delegated &= ~jnp.asarray(setpoint.pose_override.is_active)
    speed = jnp.where(setpoint.delegation.pedals, speed, default_speed)
    return speed, is_steering_delegated * setpoint.compute_lateral_offset(tick)


def advance_setpoint(setpoint: Setpoint, point: PathPoint, tick: Array) -> Setpoint:
    """Integrate `setpoint` from `tick` to the next tick."""
    speed_sum = setpoint.compute_velocity(tick)[0] + setpoint.compute_velocity(tick + 1)[0]
    distance = speed_sum * (TICK_SECONDS / 2)
    scale = compute_arc_length_scale(point, setpoint.compute_lateral_offset(tick))
    return materialize_arrays(setpoint.move_along_heading(distance, scale))
