"""Contact between the body's eight corners and the ground, in bottoming out or a rollover."""

import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import (
    materialize_arrays,
    materialize_tangent,
    min_leading_axis,
    sum_leading_axis,
    to_leading_axis,
)
from sf3d_jax.core.geometry.rotation import BodyFrame
from sf3d_jax.core.geometry.vectors import Vec3, safe_rsqrt
from sf3d_jax.sim.physics.contact import BODY_FRICTION_COEFFICIENT
from sf3d_jax.sim.physics.suspension import SurfacePlane, sample_surface
from sf3d_jax.sim.physics.vehicle import Motion, Vehicle, Wrench
from sf3d_jax.sim.road.condition import Condition

# Per kilogram of a corner's effective mass, so that any body is stable at 240 Hz.
GROUND_STIFFNESS = 4000.0  # 1/s²
GROUND_DAMPING = 70.0  # 1/s
GROUND_CHECK_MARGIN = 0.05  # m, clearance below which the corners are tested


def is_near_ground(
    motion: Motion, frame: BodyFrame, surface: SurfacePlane, vehicle: Vehicle, dt: float
) -> Array:
    """Return whether a corner could reach the road plane under its wheel within `dt`."""
    normal, omega = frame.to_body(surface.normal), motion.angular_velocity
    floor_z, roof_z = (
        vehicle.clearance - vehicle.centre_height,
        vehicle.height - vehicle.centre_height,
    )
    clearance = (
        surface.distance
        + jnp.minimum(normal.z * floor_z, normal.z * roof_z)
        + normal.x * (to_leading_axis([0.5, 0.5, -0.5, -0.5], omega.x) * vehicle.length)
        + normal.y * (to_leading_axis([0.5, -0.5, 0.5, -0.5], omega.x) * vehicle.width)
    )
    rotation_speed = (jnp.abs(omega.x) + jnp.abs(omega.y) + jnp.abs(omega.z)) * (vehicle.length / 2)
    next_clearance = materialize_arrays(clearance + surface.normal.dot(motion.velocity) * dt)
    return min_leading_axis(next_clearance) < GROUND_CHECK_MARGIN + rotation_speed * dt


def compute_ground_wrench(
    motion: Motion, frame: BodyFrame, condition: Condition, vehicle: Vehicle
) -> Wrench:
    """Compute the wrench of a spring-damper contact at each corner, with Coulomb friction."""
    reference_array = motion.steering_angle
    x = to_leading_axis([0.5, -0.5] * 4, reference_array) * vehicle.length
    y = to_leading_axis([0.5, 0.5, -0.5, -0.5] * 2, reference_array) * vehicle.width
    is_floor = to_leading_axis([True] * 4 + [False] * 4, reference_array)
    z = jnp.where(is_floor, vehicle.clearance, vehicle.height) - vehicle.centre_height
    corner = Vec3(x, y, z)
    surface = sample_surface(condition, motion, frame, corner, 0.0)
    normal = materialize_arrays(frame.to_body(surface.normal))
    depth = materialize_tangent(-(surface.distance + normal.dot(corner)))
    velocity = materialize_arrays(
        frame.to_body(motion.velocity) + motion.angular_velocity.cross(corner)
    )
    normal_speed = materialize_tangent(velocity.dot(normal))
    slip_velocity = materialize_tangent(velocity - normal * normal_speed)

    # A lower bound of the corner's effective mass over all directions.
    corner_squared = corner.multiply_elementwise(corner)
    arm_squared = Vec3(
        corner_squared.y + corner_squared.z,
        corner_squared.x + corner_squared.z,
        corner_squared.x + corner_squared.y,
    )
    mass = 1 / (1 / vehicle.mass + arm_squared.dot(vehicle.inverse_inertia))
    mass = materialize_tangent(mass)
    normal_force = mass * jnp.maximum(GROUND_STIFFNESS * depth - GROUND_DAMPING * normal_speed, 0.0)
    load = materialize_arrays(jnp.where(depth > 0, normal_force, 0.0))
    friction_limit = materialize_tangent(BODY_FRICTION_COEFFICIENT * surface.mu * load)
    max_damping = mass * GROUND_DAMPING
    inverse_speed = safe_rsqrt(materialize_tangent(slip_velocity.dot(slip_velocity)))
    damping = materialize_arrays(jnp.minimum(max_damping, friction_limit * inverse_speed))
    force = materialize_arrays(normal * load - slip_velocity * damping)
    return sum_leading_axis(Wrench.from_point_force(corner, force))
