"""Ray-cast suspension: the contact point and normal load of each wheel."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import materialize_arrays, materialize_tangent
from sf3d_jax.core.geometry.rotation import BodyFrame
from sf3d_jax.core.geometry.vectors import Vec2, Vec3
from sf3d_jax.sim.physics.vehicle import GRAVITY, Motion, Vehicle, select_by_axle
from sf3d_jax.sim.road.condition import Condition

MIN_INCIDENCE_COSINE = 0.1  # between suspension axis and road normal; no contact below it


class SurfacePlane(struct.PyTreeNode):
    """The road's tangent plane under each of a set of body points, constant during a tick."""

    normal: Vec3  # [point, vehicle, *batch] unit, world frame
    distance: Array  # m, from the plane up to the center of mass at the start of the tick
    mu: Array  # the surface's friction coefficient


class SuspensionContact(struct.PyTreeNode):
    """Each wheel's contact with the road, `[wheel, vehicle, *batch]` in the body frame."""

    point: Vec3  # m, from the center of mass
    normal: Vec3  # unit
    velocity: Vec3  # m/s, of the chassis at `point`
    load: Array  # N, along `normal`, at least 0


def sample_surface(
    condition: Condition, motion: Motion, frame: BodyFrame, points: Vec3, dt: float
) -> SurfacePlane:
    """Sample the road under the body-frame `points`, at the midpoint of the next `dt` seconds."""
    displacement = motion.velocity.xy * dt
    offset = materialize_arrays(frame.to_world(points).xy + displacement * 0.5)
    sample_point = materialize_tangent(motion.position.xy + offset)
    level = condition.compute_level(motion.position)
    height, gradient = condition.sample_height(sample_point, level)
    normal = Vec3(-gradient.x, -gradient.y, jnp.ones_like(height)).normalize()
    distance = (motion.position.z - height + gradient.dot(offset)) * normal.z
    rotation_velocity = frame.to_world(motion.angular_velocity.cross(points))
    speed = (motion.velocity + rotation_velocity).xy.length()
    mu = condition.sample_friction(sample_point, displacement, speed, level)
    return materialize_arrays(SurfacePlane(normal, distance, mu))


def compute_wheel_points(vehicle: Vehicle, reference_array: Array) -> Vec3:
    """Return the body-frame wheel contact points at rest on a level road."""
    mounts = vehicle.compute_wheel_mounts(reference_array)
    return Vec3(mounts.x, mounts.y, -jnp.asarray(vehicle.centre_height))


def compute_static_load(vehicle: Vehicle, reference_array: Array) -> Array:
    """Return each wheel's static load on a level road, in N. This is the spring preload."""
    fraction = select_by_axle(vehicle.rear_axle, vehicle.front_axle, reference_array) / (
        2 * vehicle.wheelbase
    )
    return fraction * (vehicle.mass * GRAVITY)


def raycast_suspension(
    motion: Motion, frame: BodyFrame, velocity: Vec3, surface: SurfacePlane, vehicle: Vehicle
) -> SuspensionContact:
    """Cast a ray down the chassis's vertical axis from each mount.

    `motion.position` is measured from the start of the tick, and `velocity` is in the body frame.
    """
    mounts: Vec2 = vehicle.compute_wheel_mounts(velocity.x)
    normal = materialize_arrays(frame.to_body(surface.normal))
    secant = 1 / jnp.maximum(normal.z, MIN_INCIDENCE_COSINE)
    mount_height = surface.distance + surface.normal.dot(motion.position) + normal.xy.dot(mounts)
    ray_length = materialize_arrays(mount_height * secant)
    point = Vec3(mounts.x, mounts.y, -ray_length)
    point_velocity = materialize_tangent(velocity + motion.angular_velocity.cross(point))

    compression = vehicle.centre_height - ray_length
    spring_force = (
        compute_static_load(vehicle, velocity.x)
        + vehicle.spring_rate * compression
        + vehicle.bump_rate * jnp.maximum(compression - vehicle.bump_travel, 0.0)
    )
    damper_force = -vehicle.damper_rate * point_velocity.dot(normal) * secant
    is_in_contact = (spring_force > 0) & (normal.z > MIN_INCIDENCE_COSINE)
    load = jnp.where(is_in_contact, jnp.maximum(spring_force + damper_force, 0.0), 0.0)
    return SuspensionContact(point, normal, point_velocity, materialize_arrays(load))
