"""Conversion of commands to pedal inputs, wheel torques and steering angles."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.vehicle import Vehicle, select_by_axle

TORQUE_FADE_FRACTION = 0.1  # fraction of the top speed over which drive torque falls to 0


class Command(struct.PyTreeNode):
    """A controller's output. Fields are scalars or `[vehicle, *batch]`."""

    acceleration: Number  # m/s², requested; friction limits the actual acceleration
    steering: Number  # fraction of the steering lock, -1 (right) to 1 (left)


class Pedals(struct.PyTreeNode):
    """The actuator inputs of the physics step. Fields are scalars or `[vehicle, *batch]`."""

    throttle: Number = 0.0  # 0 to 1
    brake: Number = 0.0  # 0 to 1
    steering: Number = 0.0  # -1 (right) to 1 (left)


class WheelInput(struct.PyTreeNode):
    """The torques and direction of each wheel, constant during a tick."""

    drive_torque: Array  # [wheel, vehicle, *batch] N m
    brake_torque: Array  # [wheel, vehicle, *batch] N m, at least 0
    heading: Vec2  # [wheel, vehicle, *batch] body frame, not normalized


def convert_command_to_pedals(command: Command, vehicle: Vehicle) -> Pedals:
    """Scale `command` to pedal inputs, without compensating for friction, grade or drag."""
    return Pedals(
        throttle=jnp.clip(command.acceleration / vehicle.max_acceleration, 0.0, 1.0),
        brake=jnp.clip(-command.acceleration / vehicle.max_braking, 0.0, 1.0),
        steering=jnp.clip(command.steering, -1.0, 1.0),
    )


def update_steering_angle(angle: Array, pedals: Pedals, vehicle: Vehicle, dt: float) -> Array:
    """Move `angle` toward the requested steering angle, limited by `vehicle.steering_rate`."""
    max_change = vehicle.steering_rate * dt
    return angle + jnp.clip(
        pedals.steering * vehicle.steering_lock - angle, -max_change, max_change
    )


def compute_wheel_input(pedals: Pedals, angle: Array, spin: Array, vehicle: Vehicle) -> WheelInput:
    """Distribute the torques between the axles, and apply Ackermann steering geometry."""

    def distribute_torque(acceleration: Number, front_fraction: Number) -> Array:
        fraction = select_by_axle(front_fraction, 1 - front_fraction, angle) / 2
        return fraction * (acceleration * vehicle.mass * vehicle.wheel_radius)

    fade_factor = (1 - spin * (vehicle.wheel_radius / vehicle.top_speed)) / TORQUE_FADE_FRACTION
    drive_torque = distribute_torque(
        pedals.throttle * vehicle.max_acceleration, vehicle.front_drive_share
    )
    direction = Vec2.from_angle(angle)
    cos, sin = select_by_axle(direction.x, 1.0, angle), select_by_axle(direction.y, 0.0, angle)
    drive_torque = drive_torque * jnp.clip(fade_factor, 0.0, 1.0)
    brake_torque = distribute_torque(pedals.brake * vehicle.max_braking, vehicle.front_brake_share)
    heading = Vec2(cos - sin * (vehicle.compute_wheel_mounts(angle).y / vehicle.wheelbase), sin)
    return WheelInput(drive_torque, brake_torque, heading)


def apply_brake_impulse(momentum: Array, brake_impulse: Array) -> Array:
    """Return `momentum` after `brake_impulse`, which can stop a wheel but not reverse it."""
    # `clip` has the wrong derivative for an unbraked wheel at rest, where its bounds are equal.
    is_rotating = jnp.abs(momentum) >= brake_impulse
    return jnp.where(is_rotating, momentum - jnp.sign(momentum) * brake_impulse, 0.0)
