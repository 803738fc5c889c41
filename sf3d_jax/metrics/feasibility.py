"""Feasibility measures: whether the ego (actor 0) can avoid a collision at the local friction."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import abs_zero_subgradient, materialize_arrays, min_leading_axis
from sf3d_jax.core.geometry.boxes import OrientedBox, compute_separating_axes, is_on_same_level
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.metrics.scenepilot_score import compute_scenepilot_score
from sf3d_jax.sim.physics.vehicle import GRAVITY
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.path import sample_path_tables
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State

# Longitudinal and lateral (leftward) acceleration, as fractions of the friction limit.
EVASIVE_MANEUVERS = ((-1, 0), (-0.7, 0.7), (-0.7, -0.7), (0, 0), (0, 0.9), (0, -0.9), (1, 0))
HORIZON_STEP_COUNT = 10  # intervals of the horizon, each with a swept collision test
HORIZON_RANGE = (3.0, 15.0)  # s, bounds of the horizon, which follows the stopping time
STEERING_LAG = 0.15  # s
MAX_LATERAL_OFFSET = 3.5  # m, to either side
MAX_LATERAL_SLOPE = 0.5  # m of lateral offset per m traveled
CLEARANCE_SCALE = 2.0  # m of clearance, at which the margin is 0.76
MIN_DECELERATION = 0.05  # m/s²

FeasibilityFunction = Callable[[Scene, Condition, State], Array]


def compute_feasibility_margin(scene: Scene, condition: Condition, state: State) -> Array:
    """Return `tanh(clearance / 2 m)`, `[*batch]`. It is negative if every maneuver collides."""
    return jnp.tanh(compute_best_clearance(scene, condition, state) / CLEARANCE_SCALE)


def compute_published_feasibility(scene: Scene, condition: Condition, state: State) -> Array:
    return compute_scenepilot_score(*_split_boxes(scene, state))


FEASIBILITY_FUNCTIONS: dict[str, FeasibilityFunction] = {
    "margin": compute_feasibility_margin,
    "published": compute_published_feasibility,
}


def compute_best_clearance(scene: Scene, condition: Condition, state: State) -> Array:
    """Return the maximum over `EVASIVE_MANEUVERS` of the ego's minimum clearance, in m.

    Each other actor either keeps its velocity or brakes at the limit of its local friction and
    grade, whichever gives less clearance. The ego is a point mass limited by a friction circle, and
    follows its route within the road edges.
    """
    ego, other_boxes, mask = _split_boxes(scene, state)
    friction_acceleration, grade_deceleration = _compute_road_accelerations(scene, condition, state)
    max_deceleration = (
        jnp.minimum(friction_acceleration, scene.vehicle.max_braking) + grade_deceleration
    )
    max_deceleration = materialize_arrays(jnp.maximum(max_deceleration, MIN_DECELERATION))
    speed = ego.velocity.length()
    horizon = jnp.clip(speed / max_deceleration[0] + 0.5, *HORIZON_RANGE)
    fractions = [(step / HORIZON_STEP_COUNT) ** 1.5 for step in range(HORIZON_STEP_COUNT + 1)]
    sample_times = materialize_arrays(jnp.stack([horizon * fraction for fraction in fractions]))

    other_speed = other_boxes.velocity.length()
    accelerations = jnp.stack([0 * other_speed, -max_deceleration[1:]])
    # [hypothesis, time, other, *batch]
    distance = _compute_distance(other_speed, accelerations[:, None], sample_times[:, None])
    positions = materialize_arrays(other_boxes.centre + other_boxes.velocity.normalize() * distance)
    paths = _simulate_maneuvers(
        scene,
        state,
        speed,
        friction_acceleration[0],
        max_deceleration[0],
        grade_deceleration[0],
        sample_times,
    )

    def compute_clearance(path: tuple[Vec2, Vec2]) -> Array:
        center, heading = jax.tree.map(lambda field: field[:, None], path)
        offsets = positions - center
        gap = _compute_swept_gap(
            ego.replace(heading=_index_tree(heading, slice(1, None))),
            other_boxes,
            _index_tree(offsets, (slice(None), slice(-1))),
            _index_tree(offsets, (slice(None), slice(1, None))),
        )
        gap = materialize_arrays(jnp.where(mask, gap, 1e3))
        return min_leading_axis(min_leading_axis(min_leading_axis(gap)))

    return -min_leading_axis(-jax.lax.map(compute_clearance, paths))


def _simulate_maneuvers(
    scene: Scene,
    state: State,
    speed: Array,
    friction_acceleration: Array,
    max_deceleration: Array,
    grade_deceleration: Array,
    sample_times: Array,
) -> tuple[Vec2, Vec2]:
    """Return the ego's positions and headings, `[maneuver, time, *batch]`."""
    cursor, route = _index_tree(state.cursor, 0), scene.actors.route[0]
    longitudinal_fraction, lateral_fraction = (
        jnp.reshape(jnp.array(column), (-1, *[1] * sample_times.ndim))
        for column in zip(*EVASIVE_MANEUVERS, strict=True)
    )
    max_acceleration = jnp.broadcast_to(scene.vehicle.max_acceleration, state.present.shape)[0]
    # Only one axle is driven.
    drive_acceleration = jnp.maximum(
        jnp.minimum(friction_acceleration / 2, max_acceleration) - grade_deceleration, 0.0
    )
    acceleration = longitudinal_fraction * jnp.where(
        longitudinal_fraction < 0, max_deceleration, drive_acceleration
    )
    distance = materialize_arrays(_compute_distance(speed, acceleration, sample_times))
    point = scene.routes.paths.sample_point(route, cursor.progress + distance)

    max_offsets = MAX_LATERAL_OFFSET, MAX_LATERAL_OFFSET
    if (roadway := scene.routes.roadway) is not None:
        edges = sample_path_tables((roadway.left, roadway.right), route, cursor.progress)[0]
        max_offsets = edges[0] - cursor.offset, cursor.offset - edges[1]
    target_offset = jnp.clip(jnp.where(lateral_fraction > 0, *max_offsets), 0.0, MAX_LATERAL_OFFSET)
    centripetal_acceleration = speed**2 * cursor.nearest.curvature
    lateral_acceleration = jnp.maximum(
        abs_zero_subgradient(lateral_fraction) * friction_acceleration
        - jnp.sign(lateral_fraction) * centripetal_acceleration,
        0.0,
    )
    # Lateral acceleration is positive over the first half of the offset, and then negative.
    elapsed_time = jnp.maximum(sample_times - STEERING_LAG, 0.0)
    phase = elapsed_time * jnp.sqrt(lateral_acceleration / jnp.maximum(target_offset, 1e-3)) / 2
    fraction = jnp.where(phase < 0.5, 2 * phase**2, 1 - 2 * jnp.maximum(1 - phase, 0.0) ** 2)
    offset = cursor.offset + jnp.sign(lateral_fraction) * jnp.minimum(
        target_offset * fraction, MAX_LATERAL_SLOPE * distance
    )
    position = point.position + point.tangent.rotate_left() * offset
    return materialize_arrays((position, point.tangent))


def _compute_swept_gap(
    ego_box: OrientedBox, other_box: OrientedBox, start_offset: Vec2, end_offset: Vec2
) -> Array:
    """Return the minimum gap as `other_box` moves from `start_offset` to `end_offset`."""
    midpoint = (start_offset + end_offset) * 0.5
    sweep = end_offset - start_offset
    origin_box = ego_box.replace(centre=Vec2(0.0, 0.0), velocity=Vec2(0.0, 0.0))  # type: ignore[arg-type]
    axes = compute_separating_axes(origin_box, other_box.replace(centre=midpoint, velocity=sweep))
    gap = reduce(jnp.maximum, (axis.gap - abs_zero_subgradient(axis.speed) / 2 for axis in axes))
    normal = sweep.normalize().rotate_left()
    extent = sum(
        box.half_length * abs_zero_subgradient(normal.dot(box.heading))
        + box.half_width * abs_zero_subgradient(normal.cross(box.heading))
        for box in (ego_box, other_box)
    )
    normal_gap = jnp.where(
        sweep.dot(sweep) > 1e-6, abs_zero_subgradient(midpoint.dot(normal)) - extent, -jnp.inf
    )
    return jnp.maximum(gap, normal_gap)


def _compute_distance(speed: Array, acceleration: Array, duration: Array) -> Array:
    duration = jnp.minimum(
        duration, speed / jnp.maximum(-acceleration, 1e-9) + 1e3 * (acceleration >= 0)
    )
    return speed * duration + acceleration * duration**2 / 2


def _compute_road_accelerations(
    scene: Scene, condition: Condition, state: State
) -> tuple[Array, Array]:
    """Return each actor's friction-limited acceleration and grade deceleration, in m/s²."""
    position, velocity = state.motion.position.xy, state.motion.velocity.xy
    level = scene.routes.sample_level(scene.actors.route, state.cursor.progress)
    gradient = condition.sample_smooth_height(position, level)[1]
    normal_gravity = GRAVITY * jax.lax.rsqrt(1 + gradient.dot(gradient))
    road_mu = condition.sample_friction(position, speed=velocity.length(), level=level)
    mu = road_mu * scene.vehicle.tire.mu
    heading = state.motion.attitude.to_frame().forward.xy.normalize()
    return materialize_arrays((mu * normal_gravity, gradient.dot(heading) * normal_gravity))


def _split_boxes(scene: Scene, state: State) -> tuple[OrientedBox, OrientedBox, Array]:
    """Return the ego's box, the other boxes, and the mask of those present on the ego's level."""
    box = state.motion.compute_box(scene.vehicle, state.motion.attitude.to_frame())
    box = jax.tree.map(lambda field: jnp.broadcast_to(field, state.present.shape), box)
    box = materialize_arrays(box)
    ego, other_boxes = _index_tree(box, 0), _index_tree(box, slice(1, None))
    return ego, other_boxes, state.present[1:] & is_on_same_level(ego, other_boxes)


def _index_tree(tree: Any, index: Any) -> Any:
    return jax.tree.map(operator.itemgetter(index), tree)
