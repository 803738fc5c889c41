"""Oriented boxes in linear motion, and their time to collision by the separating axis theorem."""

from functools import reduce

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import abs_zero_subgradient
from sf3d_jax.core.geometry.vectors import Vec2

NO_COLLISION_TIME = 1e6  # s, for boxes that never collide; finite to keep gradients finite
LEVEL_SLOPE_TOLERANCE = 0.08  # m/m, allowed rise of a road beyond its slopes at two points
MIN_AXIS_SPEED = 1e-6  # m/s, lower bound of the divisor in overlap times


class OrientedBox(struct.PyTreeNode):
    """An upright box that translates in the xy plane without rotating."""

    centre: Vec2  # m, world
    heading: Vec2  # unit, world
    velocity: Vec2  # m/s, world
    half_length: Array  # m
    half_width: Array  # m
    bottom: Array  # m, world z
    top: Array  # m, world z
    slope: Vec2  # m/m, world, gradient of the supporting plane


class SeparatingAxis(struct.PyTreeNode):
    """Two boxes projected on one direction. They overlap only if they do on all four axes."""

    direction: Vec2  # unit, world
    offset: Array  # m, from the first center to the second
    speed: Array  # m/s, the rate of `offset`
    contact_distance: Array  # m, the offset at which the projections touch

    @property
    def gap(self) -> Array:
        return abs_zero_subgradient(self.offset) - self.contact_distance

    def compute_overlap_interval(self) -> tuple[Array, Array]:
        """Return the times (s) at which the projections start and stop overlapping."""
        inverse_speed = 1 / jnp.maximum(abs_zero_subgradient(self.speed), MIN_AXIS_SPEED)
        approach_distance = jnp.where(self.speed < 0, self.offset, -self.offset)
        return (approach_distance - self.contact_distance) * inverse_speed, (
            approach_distance + self.contact_distance
        ) * inverse_speed


def compute_separating_axes(
    first_box: OrientedBox, second_box: OrientedBox
) -> list[SeparatingAxis]:
    """Project `first_box` and `second_box` on the longitudinal and lateral axes of both."""
    offset, velocity = (
        second_box.centre - first_box.centre,
        second_box.velocity - first_box.velocity,
    )
    cos = abs_zero_subgradient(first_box.heading.dot(second_box.heading))
    sin = abs_zero_subgradient(first_box.heading.cross(second_box.heading))
    return [
        SeparatingAxis(direction, offset.dot(direction), velocity.dot(direction), contact_distance)
        for box, other_box in ((first_box, second_box), (second_box, first_box))
        for direction, contact_distance in (
            (
                box.heading,
                box.half_length + cos * other_box.half_length + sin * other_box.half_width,
            ),
            (
                box.heading.rotate_left(),
                box.half_width + sin * other_box.half_length + cos * other_box.half_width,
            ),
        )
    ]


def compute_time_to_collision(first_box: OrientedBox, second_box: OrientedBox) -> Array:
    """Return the time (s) to contact in xy: 0 if overlapping, `NO_COLLISION_TIME` if never."""
    start_times, end_times = zip(
        *(
            axis.compute_overlap_interval()
            for axis in compute_separating_axes(first_box, second_box)
        ),
        strict=True,
    )
    start_time = jnp.maximum(reduce(jnp.maximum, start_times), 0.0)
    return jnp.where(
        start_time <= reduce(jnp.minimum, end_times),
        jnp.minimum(start_time, NO_COLLISION_TIME),
        NO_COLLISION_TIME,
    )


def is_on_same_level(first_box: OrientedBox, second_box: OrientedBox) -> Array:
    """Return False where the vertical gap between the boxes exceeds the rise of both slopes.

    The tolerance is `LEVEL_SLOPE_TOLERANCE` times the horizontal distance between the centers.
    """
    offset = second_box.centre - first_box.centre
    first_rise, second_rise = offset.dot(first_box.slope), offset.dot(second_box.slope)
    gap_above = (
        second_box.bottom - first_box.top - jnp.maximum(jnp.maximum(first_rise, second_rise), 0.0)
    )
    gap_below = (
        first_box.bottom - second_box.top + jnp.minimum(jnp.minimum(first_rise, second_rise), 0.0)
    )
    vertical_gap = jnp.maximum(gap_above, gap_below)
    return (vertical_gap < 0) | (vertical_gap**2 < LEVEL_SLOPE_TOLERANCE**2 * offset.dot(offset))
