"""ScenePilot's feasibility score sigma (Ruan et al., 2026), with its released constants.

The score ignores friction, and is 0 for a collinear leader at any distance.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.geometry.boxes import OrientedBox, compute_separating_axes

EGO_DECELERATIONS, OTHER_DECELERATIONS = (3.0, 2.0), (4.0, 1.5)  # m/s², longitudinal and lateral
SCORE_EPSILON = 0.1  # added to denominators, and a dead band on speeds
SAME_DIRECTION_COSINE = math.cos(math.radians(30))
MIN_CLOSING_SPEED = 1e-4  # m/s
MAX_SCORED_DISTANCE = 500.0  # m


def compute_scenepilot_score(ego: OrientedBox, other_boxes: OrientedBox, present: Array) -> Array:
    """Score `ego` against the nearest present box of `other_boxes` (`[other, *batch]`), or 0."""
    distance = jnp.where(present, (other_boxes.centre - ego.centre).length(), jnp.inf)
    nearest_index = distance.argmin(0)[None]
    other_box = jax.tree.map(
        lambda rows: jnp.take_along_axis(rows, nearest_index, 0)[0], other_boxes
    )
    return jnp.where(
        distance.min(0) <= MAX_SCORED_DISTANCE, compute_pair_score(ego, other_box), 0.0
    )


def compute_pair_score(ego: OrientedBox, other_box: OrientedBox) -> Array:
    ego_velocity, other_velocity = (box.velocity.seen_from(ego.heading) for box in (ego, other_box))
    relative_heading = other_box.heading.seen_from(ego.heading)
    cos, sin = jnp.abs(relative_heading.x), jnp.abs(relative_heading.y)

    def compute_stop_distance(speed: Array, deceleration: float) -> Array:
        return speed**2 / (2 * (deceleration + SCORE_EPSILON))

    ego_stop_distance = compute_stop_distance(ego_velocity.x, EGO_DECELERATIONS[0])
    other_stop_distance = compute_stop_distance(other_velocity.x, OTHER_DECELERATIONS[0])
    is_slower = ego_velocity.x <= other_velocity.x + SCORE_EPSILON
    following_gap = jnp.where(is_slower, 0.0, jnp.abs(other_stop_distance - ego_stop_distance))
    is_aligned = relative_heading.x >= SAME_DIRECTION_COSINE
    gap_x = jnp.where(is_aligned, following_gap, ego_stop_distance + other_stop_distance)
    ego_vy, other_vy = ego_velocity.y, other_velocity.y
    is_same_direction = ego_vy * other_vy > 0
    is_same_direction &= jnp.minimum(jnp.abs(ego_vy), jnp.abs(other_vy)) > SCORE_EPSILON
    relative_vy = other_vy - ego_vy
    braking_difference = EGO_DECELERATIONS[1] - OTHER_DECELERATIONS[1]
    relative_stop_distance = jnp.where(
        relative_vy <= SCORE_EPSILON, 0.0, relative_vy**2 / (2 * braking_difference)
    )
    ego_stop_distance = compute_stop_distance(ego_vy, EGO_DECELERATIONS[1])
    other_stop_distance = compute_stop_distance(other_vy, OTHER_DECELERATIONS[1])
    gap_y = jnp.where(
        is_same_direction, relative_stop_distance, ego_stop_distance + other_stop_distance
    )

    axes = compute_separating_axes(ego, other_box)
    required_gaps = (gap_x, gap_y, cos * gap_x + sin * gap_y, sin * gap_x + cos * gap_y)
    gap_deficits, closing_speeds, scales = [], [], []
    for i, relative_speed in enumerate((ego_velocity.x - other_velocity.x, ego_vy - other_vy)):
        ego_axis, other_axis = axes[i], axes[i + 2]
        deficit = jnp.maximum(
            required_gaps[i] - ego_axis.gap, required_gaps[i + 2] - other_axis.gap
        )
        closing_speed = jnp.where(ego_axis.offset < 0, -relative_speed, relative_speed)
        extents = ego_axis.contact_distance, other_axis.contact_distance
        is_separated = jnp.abs(ego_axis.offset) > jnp.maximum(*extents)
        gap_deficits.append(
            jnp.where((closing_speed <= 0) & is_separated, 0.0, jnp.maximum(deficit, 0.0))
        )
        closing_speeds.append(closing_speed)
        scales.append(jnp.maximum(extents[0] + required_gaps[i], extents[1] + required_gaps[i + 2]))

    gap_deficit, closing_speed, scale = map(jnp.stack, (gap_deficits, closing_speeds, scales))
    contact_times = gap_deficit / jnp.maximum(closing_speed, MIN_CLOSING_SPEED)
    contact_time = jnp.where((closing_speed > 0) & (gap_deficit > 0), contact_times, jnp.inf).min(0)
    contact_time = jnp.where(jnp.isinf(contact_time), 0.0, contact_time)
    braking_distance = jnp.stack(
        [deceleration * contact_time**2 / 2 for deceleration in EGO_DECELERATIONS]
    )
    residual = jnp.where(
        closing_speed > 0, jnp.maximum(gap_deficit - braking_distance, 0.0), gap_deficit
    )
    score = 1 - jnp.sqrt(((residual / jnp.maximum(scale, SCORE_EPSILON)) ** 2).sum(0))
    return jnp.where(jnp.maximum(gap_x, gap_y) >= 9000, -1.0, score)
