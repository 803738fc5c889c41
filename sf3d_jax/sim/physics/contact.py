"""Rigid contact between vehicles: planar inelastic impulses with friction.

Contacts are speculative: a pair is in contact if it would touch within the tick. The impulse
removes only the closing speed in excess of `gap / dt`, which prevents tunneling at any speed.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import (
    abs_zero_subgradient,
    materialize_arrays,
    materialize_tangent,
    sum_leading_axis,
    tree_where,
)
from sf3d_jax.core.geometry.boxes import OrientedBox, compute_separating_axes
from sf3d_jax.core.geometry.neighbors import NeighborList, get_vehicle_indices
from sf3d_jax.core.geometry.vectors import Vec2, Vec3
from sf3d_jax.sim.physics.vehicle import Motion, Vehicle

BODY_FRICTION_COEFFICIENT = 0.4  # between two bodies, and between a body and a dry road
SOLVER_ITERATION_COUNT = 4  # iterations per tick, which propagate impulses along a chain
PENETRATION_SLOP = 0.01  # m of uncorrected penetration, which prevents contact jitter
POSITION_CORRECTION_FACTOR = 0.3  # fraction of the excess penetration corrected per tick
PARALLEL_FACE_TOLERANCE = 0.02  # m of gap variation below which two faces count as parallel


class ContactPoint(struct.PyTreeNode):
    """The contact geometry of two boxes."""

    normal: Vec2  # unit, world frame, from the first box toward the second
    lever_arm: Vec2  # m, world frame, from the first box's center to the point of contact
    gap: Array  # m, negative where they overlap


class PlanarBody(struct.PyTreeNode):
    """The velocity of a rigid body in the xy plane."""

    velocity: Vec2  # m/s, world frame
    yaw_rate: Array  # rad/s about the world's z axis

    def compute_point_velocity(self, arm: Vec2) -> Vec2:
        return self.velocity + arm.rotate_left() * self.yaw_rate


def find_contact(box_a: OrientedBox, box_b: OrientedBox) -> ContactPoint:
    """Compute the contact of two boxes that overlap or are about to overlap.

    The normal is the separating axis that closes last, or the axis of minimum penetration.
    """
    candidates = [
        (
            jnp.where(axis.gap > 0, axis.compute_overlap_interval()[0], axis.gap),
            tree_where(axis.offset < 0, -axis.direction, axis.direction),
            axis.gap,
        )
        for axis in compute_separating_axes(box_a, box_b)
    ]
    candidates = [
        (materialize_arrays(priority), normal, gap) for priority, normal, gap in candidates
    ]
    best_candidate = reduce(
        lambda left, right: tree_where(right[0] > left[0], right, left), candidates
    )
    _, normal, gap = materialize_arrays(best_candidate)

    # Contact frame: the origin is the first box's center, and x is along the normal.
    midpoint_a, extent_a, slope_a = _find_contact_face(box_a, normal, 1.0)
    midpoint_b, extent_b, slope_b = _find_contact_face(box_b, normal, -1.0)
    midpoint_b += (box_b.centre - box_a.centre).seen_from(normal)
    min_y = materialize_arrays(jnp.maximum(midpoint_a.y - extent_a, midpoint_b.y - extent_b))
    max_y = materialize_arrays(jnp.minimum(midpoint_a.y + extent_a, midpoint_b.y + extent_b))
    gap_change = (slope_b - slope_a) * jnp.maximum(max_y - min_y, 0.0)
    # Parallel faces alternate between corners, and the gradient of that switch would overflow.
    corner_weight = jax.lax.stop_gradient(jnp.clip(gap_change / PARALLEL_FACE_TOLERANCE, -1.0, 1.0))
    y = materialize_arrays((min_y + max_y) / 2 - (max_y - min_y) / 2 * corner_weight)
    x = (
        midpoint_a.x + slope_a * (y - midpoint_a.y) + midpoint_b.x + slope_b * (y - midpoint_b.y)
    ) / 2
    return ContactPoint(
        normal, materialize_arrays(Vec2(materialize_arrays(x), y).rotate_by(normal)), gap
    )


def _find_contact_face(box: OrientedBox, normal: Vec2, sign: float) -> tuple[Vec2, Array, Array]:
    """Return the midpoint, y half-extent and dx/dy of the face toward `sign * normal`."""
    heading = materialize_tangent(box.heading.seen_from(normal))
    is_end_face = abs_zero_subgradient(heading.x) > abs_zero_subgradient(heading.y)
    outward_normal = tree_where(is_end_face, heading, heading.rotate_left())
    outward_normal = materialize_arrays(
        tree_where(outward_normal.x * sign < 0, -outward_normal, outward_normal)
    )
    depth = jnp.where(is_end_face, box.half_length, box.half_width)
    half_extent = jnp.where(is_end_face, box.half_width, box.half_length)
    slope = -outward_normal.y * sign / jnp.maximum(abs_zero_subgradient(outward_normal.x), 0.5)
    return materialize_tangent(
        (outward_normal * depth, half_extent * abs_zero_subgradient(outward_normal.x), slope)
    )


def resolve_collisions(
    motion: Motion,
    box: OrientedBox,
    vehicle: Vehicle,
    is_movable: Array,
    is_touching: Array,
    neighbors: NeighborList,
    dt: float,
) -> Motion:
    """Apply impulses between `is_touching` pairs. Mass is infinite where `is_movable` is False.

    Each contact uses an equal fraction of each body's mass (mass splitting), so all contacts can be
    solved in parallel without adding kinetic energy.
    """
    # Order each pair by index, so that both bodies compute an identical contact.
    other_box = neighbors.of(box)
    indices = get_vehicle_indices(is_movable)
    is_first = indices < neighbors.of(indices)
    first_box = tree_where(is_first, box, other_box)
    contact = find_contact(first_box, tree_where(is_first, other_box, box))
    normal = tree_where(is_first, contact.normal, -contact.normal)
    arm = contact.lever_arm + (first_box.centre - box.centre)
    other_arm = contact.lever_arm + (first_box.centre - other_box.centre)
    normal, arm, other_arm = materialize_tangent((normal, arm, other_arm))

    contact_count = is_touching.sum(0)
    vertical_axis = motion.attitude.to_frame().world_up
    inverse_inertia_axis = vertical_axis.multiply_elementwise(vehicle.inverse_inertia)
    inverse_mass = jnp.where(is_movable, 1 / vehicle.mass, 0.0)
    inverse_inertia = jnp.where(is_movable, vertical_axis.dot(inverse_inertia_axis), 0.0)
    split_inverse_mass, split_inverse_inertia = materialize_arrays(
        (contact_count * inverse_mass, contact_count * inverse_inertia)
    )

    def compute_moment_arm(arm: Vec2, direction: Vec2) -> Array:
        return materialize_tangent(arm.cross(direction))

    def compute_response(axis: Vec2, impulse_axis: Vec2) -> Array:
        """Return the relative speed change along `axis` per unit `impulse_axis` impulse."""
        return (
            (split_inverse_mass + neighbors.of(split_inverse_mass)) * axis.dot(impulse_axis)
            + split_inverse_inertia
            * compute_moment_arm(arm, axis)
            * compute_moment_arm(arm, impulse_axis)
            + neighbors.of(split_inverse_inertia)
            * compute_moment_arm(other_arm, axis)
            * compute_moment_arm(other_arm, impulse_axis)
        )

    def compute_effective_mass(direction: Vec2) -> Array:
        return jnp.where(
            is_touching, 1 / jnp.maximum(compute_response(direction, direction), 1e-9), 0.0
        )

    tangent = normal.rotate_left()
    normal_mass, tangent_mass = compute_effective_mass(normal), compute_effective_mass(tangent)
    coupling = compute_response(tangent, normal)
    allowed_speed = jnp.maximum(contact.gap, 0.0) / dt

    @jax.checkpoint  # recomputing the pairwise arrays is cheaper than storing them
    def apply_impulses(body: PlanarBody, _: None) -> tuple[PlanarBody, None]:
        relative_velocity = materialize_tangent(
            body.compute_point_velocity(arm) - neighbors.of(body).compute_point_velocity(other_arm)
        )
        closing_velocity = materialize_tangent(relative_velocity.seen_from(normal))
        normal_impulse = materialize_arrays(
            jnp.maximum(closing_velocity.x - allowed_speed, 0.0) * normal_mass
        )
        friction_limit = BODY_FRICTION_COEFFICIENT * normal_impulse
        friction_impulse = materialize_arrays(
            jnp.clip(
                (closing_velocity.y - coupling * normal_impulse) * tangent_mass,
                -friction_limit,
                friction_limit,
            )
        )
        impulse = materialize_tangent(-Vec2(normal_impulse, friction_impulse).rotate_by(normal))
        return PlanarBody(
            body.velocity + sum_leading_axis(impulse) * inverse_mass,
            body.yaw_rate + sum_leading_axis(arm.cross(impulse)) * inverse_inertia,
        ), None

    initial_body = PlanarBody(motion.velocity.xy, motion.angular_velocity.dot(vertical_axis))
    final_body, _ = jax.lax.scan(apply_impulses, initial_body, length=SOLVER_ITERATION_COUNT)
    angular_impulse = (final_body.yaw_rate - initial_body.yaw_rate) / vertical_axis.dot(
        inverse_inertia_axis
    )

    # Penetration is corrected by position projection, because an impulse would add energy.
    depth = jnp.where(is_touching, jnp.maximum(-contact.gap - PENETRATION_SLOP, 0.0), 0.0)
    weight = (
        POSITION_CORRECTION_FACTOR
        * depth
        / jnp.maximum(split_inverse_mass + neighbors.of(split_inverse_mass), 1e-9)
    )
    shift = sum_leading_axis(normal * materialize_arrays(weight)) * -inverse_mass

    return motion.replace(
        position=motion.position + Vec3(shift.x, shift.y, jnp.zeros_like(shift.x)),
        velocity=Vec3(final_body.velocity.x, final_body.velocity.y, motion.velocity.z),
        angular_velocity=motion.angular_velocity + inverse_inertia_axis * angular_impulse,
    )
