"""Instantaneous surrogate safety measures. Results are `[vehicle, *batch]`."""

import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import (
    abs_zero_subgradient,
    materialize_arrays,
    min_leading_axis,
    sum_leading_axis,
)
from sf3d_jax.core.geometry.boxes import NO_COLLISION_TIME, OrientedBox, is_on_same_level
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.core.geometry.vectors import Vec2, safe_rsqrt
from sf3d_jax.sim.physics.vehicle import GRAVITY, Vehicle
from sf3d_jax.sim.physics.wheels import RoadInteraction

MAX_HEADWAY = 10.0  # s
MIN_DRAC_TTC = 0.1  # s; DRAC is unbounded as the time to collision approaches 0
MIN_FOLLOWING_COSINE = 0.5  # of the maximum angle between a follower's and a leader's route
RSS_RESPONSE_TIME, RSS_ACCELERATION = 1.0, 3.5  # s, and m/s² during the response time
RSS_DECELERATIONS = (4.0, 8.0)  # m/s², the follower's minimum and the leader's maximum


def compute_drac(box: OrientedBox, pair_ttc: Array, neighbors: NeighborList) -> Array:
    """Compute the maximum deceleration rate to avoid a crash (DRAC) with a vehicle ahead, in m/s².

    DRAC is `closing_speed**2 / (2 * gap)`, which equals `closing_speed / (2 * pair_ttc)`, for a
    neighbor at constant velocity. The speed of an oncoming neighbor is excluded from the closing
    speed, because braking cannot reduce it.
    """
    other_box, direction = neighbors.of(box), materialize_arrays(box.velocity.normalize())
    closing_speed = box.velocity.dot(direction) - jnp.maximum(
        other_box.velocity.dot(direction), 0.0
    )
    is_conflict = (
        (pair_ttc < NO_COLLISION_TIME)
        & ((other_box.centre - box.centre).dot(direction) > 0)
        & (closing_speed > 0)
    )
    negated_drac = -closing_speed / (2 * jnp.maximum(pair_ttc, MIN_DRAC_TTC))
    return -min_leading_axis(materialize_arrays(jnp.where(is_conflict, negated_drac, 0.0)))


def compute_time_headway(
    box: OrientedBox, tangent: Vec2, present: Array, neighbors: NeighborList
) -> Array:
    """Compute the bumper gap to the nearest leader divided by the vehicle's speed, in s.

    The gap is measured along the mean of both route tangents, which is the chord of a curve.
    """
    other_box, other_tangent = neighbors.of((box, tangent))
    offset = (other_box.centre - box.centre).seen_from((tangent + other_tangent).normalize())
    is_leader = (
        neighbors.get_pair_mask(present)
        & is_on_same_level(box, other_box)
        & (tangent.dot(other_tangent) > MIN_FOLLOWING_COSINE)
        & (offset.x > 0)
        & (abs_zero_subgradient(offset.y) < box.half_width + other_box.half_width)
    )
    gaps = offset.x - box.half_length - other_box.half_length
    gap = min_leading_axis(materialize_arrays(jnp.where(is_leader, gaps, NO_COLLISION_TIME)))
    speed = box.velocity.dot(tangent)
    is_in_range = (speed > 0) & (gap < MAX_HEADWAY * speed)
    return jnp.where(
        is_in_range, jnp.maximum(gap, 0.0) / jnp.where(is_in_range, speed, 1.0), MAX_HEADWAY
    )


def compute_friction_use(road: RoadInteraction, vehicle: Vehicle) -> Array:
    """Compute the total tire force as a fraction of the total friction limit, from 0 to 1."""
    return sum_leading_axis(road.tire_forces.force.length()) / jnp.maximum(
        sum_leading_axis(road.compute_max_tire_force(vehicle)), 1.0
    )


def compute_braking_capacity(road: RoadInteraction, vehicle: Vehicle) -> Array:
    """Compute the available deceleration in m/s², given the lateral tire forces and the slope."""
    available_force_squared = jnp.maximum(
        road.compute_max_tire_force(vehicle) ** 2 - road.tire_forces.force.y**2, 0.0
    )
    tire_limit = (
        sum_leading_axis(available_force_squared * safe_rsqrt(available_force_squared))
        / vehicle.mass
    )
    return jnp.minimum(tire_limit, vehicle.max_braking) + GRAVITY * road.slope_sine


def compute_rss_distance(speed: Array, leader_speed: Array) -> Array:
    """Compute the Responsibility-Sensitive Safety gap (Shalev-Shwartz et al., 2017), in m.

    A negative `leader_speed` is treated as 0.
    """
    peak_speed = speed + RSS_RESPONSE_TIME * RSS_ACCELERATION
    stop_distance = (speed + peak_speed) / 2 * RSS_RESPONSE_TIME + peak_speed**2 / (
        2 * RSS_DECELERATIONS[0]
    )
    return jnp.maximum(
        stop_distance - jnp.maximum(leader_speed, 0.0) ** 2 / (2 * RSS_DECELERATIONS[1]), 0.0
    )
