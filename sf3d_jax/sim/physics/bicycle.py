"""The kinematic bicycle model, which is independent of friction and grade."""

import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import materialize_arrays
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.drivetrain import Pedals, update_steering_angle
from sf3d_jax.sim.physics.settle import settle
from sf3d_jax.sim.physics.suspension import (
    compute_static_load,
    compute_wheel_points,
    sample_surface,
)
from sf3d_jax.sim.physics.vehicle import GRAVITY, Motion, Vehicle
from sf3d_jax.sim.physics.wheels import RoadInteraction, TireForces
from sf3d_jax.sim.road.condition import Condition


def step_kinematic_bicycle(
    motion: Motion, pedals: Pedals, vehicle: Vehicle, condition: Condition, dt: float
) -> tuple[Motion, RoadInteraction]:
    """Advance by `dt` with exactly the commanded acceleration, without reversing.

    Height and attitude follow the terrain but do not affect the motion. The reported tire forces
    are those required by the motion, regardless of the friction limit.
    """
    frame = materialize_arrays(motion.attitude.to_frame())
    previous_course = _compute_course(motion.steering_angle, vehicle)
    start_speed = frame.to_body(motion.velocity).xy.dot(
        previous_course
    )  # discards lateral velocity
    acceleration = pedals.throttle * vehicle.max_acceleration - pedals.brake * vehicle.max_braking
    speed = jnp.clip(start_speed + acceleration * dt, 0.0, vehicle.top_speed)

    angle = update_steering_angle(motion.steering_angle, pedals, vehicle, dt)
    course = materialize_arrays(_compute_course(angle, vehicle))
    distance = (jnp.maximum(start_speed, 0.0) + speed) * (dt / 2)
    yaw_change = distance * course.y / vehicle.rear_axle
    heading = frame.forward.xy.normalize()
    chord = course.rotate_by(heading).rotate_by(Vec2.from_angle(yaw_change / 2)) * distance
    position, yaw = materialize_arrays((motion.position.xy + chord, heading.angle() + yaw_change))

    next_motion = settle(
        position, yaw, speed, vehicle, condition, condition.compute_level(motion.position)
    )
    next_frame = next_motion.attitude.to_frame()
    yaw_rate = speed * course.y / vehicle.rear_axle
    next_motion = next_motion.replace(
        velocity=(next_frame.forward * course.x + next_frame.left * course.y) * speed,
        angular_velocity=next_motion.angular_velocity.replace(z=yaw_rate),
        steering_angle=angle,
    )
    load = jnp.broadcast_to(compute_static_load(vehicle, speed), next_motion.wheel_spin.shape)
    force = Vec2((speed - start_speed) / dt, speed * yaw_rate) * (load / GRAVITY)
    mu = sample_surface(condition, motion, frame, compute_wheel_points(vehicle, angle), dt).mu
    return next_motion, RoadInteraction(
        TireForces(force, load), mu, jnp.ones_like(speed), frame.forward.z
    )


def _compute_course(angle: Array, vehicle: Vehicle) -> Vec2:
    """Return the body-frame velocity direction of the center of mass at steering `angle`."""
    wheel_direction = Vec2.from_angle(angle)
    return Vec2(
        wheel_direction.x, wheel_direction.y * (vehicle.rear_axle / vehicle.wheelbase)
    ).normalize()
