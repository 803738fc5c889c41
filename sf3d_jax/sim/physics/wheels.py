"""Wheel spin dynamics, and the tire forces on the chassis."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, materialize_arrays, materialize_tangent, sum_leading_axis
from sf3d_jax.core.geometry.vectors import Vec2, Vec3
from sf3d_jax.sim.physics.drivetrain import WheelInput, apply_brake_impulse
from sf3d_jax.sim.physics.slip_control import SlipControl
from sf3d_jax.sim.physics.suspension import SuspensionContact
from sf3d_jax.sim.physics.tire import (
    ContactPatch,
    clip_to_friction_circle,
    compute_inverse_slip_speed,
)
from sf3d_jax.sim.physics.vehicle import Vehicle, Wrench


class TireForces(struct.PyTreeNode):
    """The road's forces on each wheel. Fields are `[wheel, vehicle, *batch]`."""

    force: Vec2  # N, wheel frame (x forward, y left), in the road plane
    load: Array  # N, along the road's normal


class RoadInteraction(struct.PyTreeNode):
    """The tire forces, friction and road orientation of each vehicle during a tick."""

    tire_forces: TireForces  # [wheel, vehicle, *batch], in the last substep
    mu: Array  # [wheel, vehicle, *batch], the surface's friction coefficient
    tilt_cosine: Array  # [vehicle, *batch], cosine of the body's tilt from the road's normal
    slope_sine: Array  # [vehicle, *batch], sine of the road's slope along the body's heading

    def compute_max_tire_force(self, vehicle: Vehicle) -> Array:
        """Return the radius of each wheel's friction circle, in N."""
        return vehicle.tire.grip(self.tire_forces.load, vehicle.nominal_wheel_load, self.mu)


def step_wheels(
    spin: Array,
    contact: SuspensionContact,
    mu: Array,
    wheel: WheelInput,
    vehicle: Vehicle,
    dt: float,
) -> tuple[Array, Wrench, TireForces]:
    """Advance `spin` by `dt`, and return it with the chassis wrench and the tire forces.

    The spin dynamics are too stiff for explicit integration. The spin is predicted implicitly from
    the tire response, the resulting force is clipped to the friction circle, and the spin is then
    integrated with the clipped force.
    """
    heading = Vec3(wheel.heading.x, wheel.heading.y, jnp.zeros_like(spin))
    projected_heading = materialize_tangent(
        heading - contact.normal * wheel.heading.dot(contact.normal.xy)
    )
    forward_axis = materialize_tangent(projected_heading.normalize())
    left_axis = materialize_tangent(contact.normal.cross(forward_axis))
    velocity = materialize_arrays(
        Vec2(contact.velocity.dot(forward_axis), contact.velocity.dot(left_axis))
    )

    radius, inertia, tire = vehicle.wheel_radius, vehicle.wheel_inertia, vehicle.tire
    patch = ContactPatch(velocity, radius * spin, contact.load, vehicle.nominal_wheel_load, mu)
    slip_damping, lateral_force = tire.respond(patch)
    max_force = tire.grip(contact.load, vehicle.nominal_wheel_load, mu)
    coupling = dt * radius * slip_damping

    def compute_momentum(road_impulse: Array, effective_inertia: Number) -> Array:
        """Return the next angular momentum under `road_impulse`, after slip control."""

        def apply_torques(drive_torque: Number, brake_torque: Number) -> Array:
            # Rolling resistance is a wheel torque, so it shares the friction limit with the brake.
            resistance_impulse = dt * (
                brake_torque + vehicle.rolling_resistance * radius * contact.load
            )
            return apply_brake_impulse(
                inertia * spin + dt * drive_torque + road_impulse, resistance_impulse
            )

        def compute_target_momentum(control: SlipControl, sign: Number) -> Array:
            slip_ratio = control.compute_target_slip(tire, vehicle.nominal_wheel_load, mu)
            slip_speed = slip_ratio / compute_inverse_slip_speed(velocity)
            return (velocity.x + sign * slip_speed) * (effective_inertia / radius)

        momentum = apply_torques(wheel.drive_torque, wheel.brake_torque)
        if control := vehicle.traction_control:
            released_momentum = apply_torques(0.0, wheel.brake_torque)
            momentum = control.limit_momentum(
                momentum, released_momentum, compute_target_momentum(control, 1.0)
            )
        if control := vehicle.abs:
            slip_sign = -jnp.sign(velocity.x)
            released_momentum = apply_torques(wheel.drive_torque, 0.0)
            momentum = control.limit_momentum(
                momentum, released_momentum, compute_target_momentum(control, slip_sign)
            )
        return momentum

    implicit_inertia = inertia + coupling * radius
    predicted_spin = compute_momentum(coupling * velocity.x, implicit_inertia) / implicit_inertia
    unclipped_force = materialize_arrays(
        Vec2(slip_damping * (radius * predicted_spin - velocity.x), lateral_force)
    )
    force = materialize_arrays(clip_to_friction_circle(unclipped_force, max_force))
    spin = compute_momentum(-(dt * radius * force.x), inertia) * (1 / inertia)

    chassis_force = materialize_arrays(
        forward_axis * force.x + left_axis * force.y + contact.normal * contact.load
    )
    wrench = sum_leading_axis(Wrench.from_point_force(contact.point, chassis_force))
    return spin, materialize_arrays(wrench), TireForces(force, contact.load)
