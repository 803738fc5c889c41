"""Initialization of vehicles in static equilibrium on the road surface."""

import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import Number, materialize_arrays, sum_leading_axis
from sf3d_jax.core.geometry.rotation import Quaternion
from sf3d_jax.core.geometry.vectors import Vec2, Vec3
from sf3d_jax.sim.physics.vehicle import GRAVITY, Motion, Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.raster import TOP_LEVEL


def settle(
    position: Vec2,
    heading: Array,
    speed: Array,
    vehicle: Vehicle,
    condition: Condition,
    level: Number = TOP_LEVEL,
) -> Motion:
    """Create the state of vehicles in suspension equilibrium, rolling without slip.

    Args:
        position: The world-frame position in m, `[vehicle, *batch]`.
        heading: The world-frame heading, in rad.
        speed: The longitudinal speed, in m/s.
        vehicle: The vehicle parameters.
        condition: The road that determines height, pitch and roll.
        level: The road level in m, where roads overlap. The default selects the highest road.

    Returns:
        The motion, with the broadcast shape of `position`, `heading` and `speed`.
    """
    x, y, heading, speed = jnp.broadcast_arrays(position.x, position.y, heading, speed)
    position = Vec2(x, y)
    mounts = vehicle.compute_wheel_mounts(speed)
    direction = materialize_arrays(Vec2.from_angle(heading))
    z, _ = condition.sample_height(position + mounts.rotate_by(direction), level)
    z = materialize_arrays(z)
    grade = (z[0] + z[1] - z[2] - z[3]) / (2 * vehicle.wheelbase)
    bank = (z[0] - z[1] + z[2] - z[3]) / (2 * vehicle.track)
    road_z = sum_leading_axis(z) / 4 - grade * (vehicle.front_axle - vehicle.rear_axle) / 2
    secant = jnp.sqrt(1 + grade**2 + bank**2)
    # The springs support only the component of the weight that is normal to the slope.
    extension = (1 - 1 / secant) * vehicle.mass * GRAVITY / (4 * vehicle.spring_rate)
    pitch, roll = -jnp.arctan(grade), jnp.arctan(bank / jnp.sqrt(1 + grade**2))
    attitude = materialize_arrays(Quaternion.from_euler_angles(heading, pitch, roll))
    return Motion(
        position=Vec3(
            position.x, position.y, road_z + (vehicle.centre_height + extension) * secant
        ),
        attitude=attitude,
        velocity=attitude.to_frame().forward * speed,
        angular_velocity=Vec3.zeros_like(speed),
        wheel_spin=jnp.broadcast_to(speed / vehicle.wheel_radius, z.shape),
        steering_angle=jnp.zeros_like(speed),
    )
