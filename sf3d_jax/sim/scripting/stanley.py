"""The Stanley steering law (Hoffmann, Tomlin, Montemerlo and Thrun, 2007)."""

import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import (
    Number,
    abs_zero_subgradient,
    attach_surrogate_gradient,
    materialize_arrays,
)
from sf3d_jax.core.geometry.boxes import OrientedBox
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.path import PathPoint

STANLEY_GAIN = 2.5  # 1/s
STANLEY_SOFTENING_SPEED = 1.0  # m/s, added to the speed


def compute_stanley_steering(
    nearest_point: PathPoint,
    box: OrientedBox,
    speed: Array,
    vehicle: Vehicle,
    gain: Number = STANLEY_GAIN,
    softening_speed: Number = STANLEY_SOFTENING_SPEED,
) -> Array:
    """Compute the steering, as a fraction of the lock, that tracks the path at `nearest_point`."""
    axle = nearest_point.project_point(box.centre + box.heading * vehicle.front_axle)
    approach_direction = Vec2(softening_speed + abs_zero_subgradient(speed), -gain * axle.y)
    direction = materialize_arrays(
        approach_direction.rotate_by(nearest_point.extrapolate(axle.x).tangent).seen_from(
            box.heading
        )
    )
    # A direction behind the vehicle saturates at 90 degrees, which exceeds any steering lock.
    angle = jnp.arctan(direction.y / jnp.maximum(direction.x, 1e-3))
    # The angle is discontinuous at 180 degrees, where the exact gradient would overflow.
    angle = attach_surrogate_gradient(angle * (direction.x > 1e-3), angle)
    return jnp.clip(angle / vehicle.steering_lock, -1.0, 1.0)
