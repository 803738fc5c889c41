"""The rigid chassis, with six degrees of freedom."""

from sf3d_jax.core.arrays import materialize_arrays
from sf3d_jax.core.geometry.rotation import BodyFrame
from sf3d_jax.core.geometry.vectors import safe_rsqrt
from sf3d_jax.sim.physics.vehicle import GRAVITY, Motion, Vehicle, Wrench


def integrate_chassis(
    motion: Motion, frame: BodyFrame, wrench: Wrench, vehicle: Vehicle, dt: float
) -> Motion:
    """Apply one semi-implicit Euler step of `dt` under `wrench`, air drag and gravity."""
    speed_squared = motion.velocity.dot(motion.velocity)
    drag = motion.velocity * (vehicle.drag * speed_squared * safe_rsqrt(speed_squared))
    velocity = motion.velocity + (frame.to_world(wrench.force) - drag) * (dt / vehicle.mass)
    velocity = materialize_arrays(velocity.replace(z=velocity.z - GRAVITY * dt))

    omega = motion.angular_velocity
    torque = wrench.torque - omega.cross(omega.multiply_elementwise(vehicle.inertia))
    omega = materialize_arrays(omega + torque.multiply_elementwise(vehicle.inverse_inertia) * dt)

    return motion.replace(
        position=motion.position + velocity * dt,
        attitude=motion.attitude.apply_small_rotation(omega * dt),
        velocity=velocity,
        angular_velocity=omega,
    )
