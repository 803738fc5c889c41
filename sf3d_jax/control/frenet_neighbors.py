"""Projection of neighboring vehicles into the Frenet frame of each vehicle's route."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import (
    abs_zero_subgradient,
    materialize_arrays,
    to_leading_axis,
    tree_where,
)
from sf3d_jax.core.geometry.boxes import OrientedBox
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.road.path import PathPoint

ROUTE_SAMPLE_COUNT = 3  # route points ahead onto which neighbors are projected
ROUTE_SAMPLE_INTERVAL = 1.3  # s of travel between route samples
MIN_ROUTE_SAMPLE_SPACING = 8.0  # m
MAX_SECTOR_GAP = 60.0  # m between bumpers, beyond which a sector counts as empty
LANE_MARGIN = 0.5  # m of lateral clearance within which a neighbor is in the ego's lane
SECTORS = ("ahead", "ahead_left", "ahead_right", "behind", "behind_left", "behind_right")


class FrenetNeighbors(struct.PyTreeNode):
    """Neighbors in the Frenet frame of the ego's route, `[other, vehicle, *batch]`."""

    arc_length: Array  # m along the route, between centers; negative behind
    lateral_offset: Array  # m to the left of the route
    gap: Array  # m along the route, between bumpers; negative alongside
    contact_offset: Array  # m, lateral distance below which the two boxes overlap laterally
    speed: Array  # m/s along the route
    lateral_speed: Array  # m/s to the left of the route


class SectorNeighbors(struct.PyTreeNode):
    """The nearest vehicle in each of `SECTORS`, `[sector, vehicle, *batch]`; zeros if empty."""

    gap: Array  # m along the route, between bumpers; `MAX_SECTOR_GAP` if the sector is empty
    side: Array  # m, lateral offset to the left of the route
    speed: Array  # m/s along the route, relative to the ego
    drift: Array  # m/s, lateral speed to the left of the route
    joins: Array  # 1 if the neighbor's route is about to merge with the ego's, else 0


def project_neighbors(observation: Observation) -> FrenetNeighbors:
    """Project the traffic of `observation` onto each vehicle's route."""
    distance, sample = _select_route_sample(observation)
    return project_boxes(observation.ego.box, observation.traffic.box, distance, sample)


def project_boxes(
    ego_box: OrientedBox, other_box: OrientedBox, distance: Array, sample: PathPoint
) -> FrenetNeighbors:
    """Project `other_box` onto the route at `sample`, a nearby point `distance` meters ahead."""
    position = sample.project_point(other_box.centre)
    velocity = other_box.velocity.seen_from(sample.tangent)
    heading = other_box.heading.seen_from(sample.tangent)
    cos, sin = abs_zero_subgradient(heading.x), abs_zero_subgradient(heading.y)
    arc_length = distance + position.x
    return FrenetNeighbors(
        arc_length=arc_length,
        lateral_offset=position.y,
        gap=abs_zero_subgradient(arc_length)
        - ego_box.half_length
        - cos * other_box.half_length
        - sin * other_box.half_width,
        contact_offset=ego_box.half_width
        + sin * other_box.half_length
        + cos * other_box.half_width,
        speed=velocity.x,
        lateral_speed=velocity.y,
    )


def find_sector_neighbors(observation: Observation) -> SectorNeighbors:
    """Return the nearest neighbor in each of `SECTORS`.

    Unlike a list sorted by distance, this representation does not depend on the traffic density.
    """
    ego, route, traffic = observation.ego, observation.route, observation.traffic
    frenet_neighbors = project_neighbors(observation)
    gather_neighbors = traffic.neighbours.of
    is_adjacent = (
        abs_zero_subgradient(frenet_neighbors.lateral_offset)
        > frenet_neighbors.contact_offset + LANE_MARGIN
    )
    lateral_sector = jnp.where(is_adjacent, jnp.where(frenet_neighbors.lateral_offset > 0, 1, 2), 0)
    sector = lateral_sector + 3 * (frenet_neighbors.arc_length < 0)
    merge_index = materialize_arrays(jnp.where(route.merging, route.merge, -1))
    is_merging = (
        (merge_index >= 0)
        & (gather_neighbors(merge_index) == merge_index)
        & (gather_neighbors(route.index) != route.index)
    )
    pair_features = SectorNeighbors(
        frenet_neighbors.gap,
        frenet_neighbors.lateral_offset,
        frenet_neighbors.speed - ego.speed,
        frenet_neighbors.lateral_speed,
        is_merging * 1.0,
    )
    sector, pair_features = materialize_arrays((jnp.where(traffic.seen, sector, -1), pair_features))

    sector_indices = to_leading_axis(jnp.arange(len(SECTORS)), ego.speed)
    zero = jnp.zeros((len(SECTORS), *ego.speed.shape), ego.speed.dtype)
    nearest_neighbors = SectorNeighbors(zero + MAX_SECTOR_GAP, zero, zero, zero, zero)
    for index in range(len(sector)):
        candidate = jax.tree.map(lambda rows: rows[index], pair_features)  # noqa: B023
        nearest_neighbors = tree_where(
            (sector[index] == sector_indices) & (candidate.gap < nearest_neighbors.gap),
            candidate,
            nearest_neighbors,
        )
    return materialize_arrays(nearest_neighbors)


def _select_route_sample(observation: Observation) -> tuple[Array, PathPoint]:
    """Return `(distance, point)` of the last route sample that each neighbor is near or past."""
    route, speed = observation.route, observation.ego.speed
    spacing = jnp.maximum(ROUTE_SAMPLE_INTERVAL * speed, MIN_ROUTE_SAMPLE_SPACING)
    distances = to_leading_axis(jnp.arange(1, ROUTE_SAMPLE_COUNT + 1), speed) * spacing
    samples = materialize_arrays((distances, route.ahead(distances)))
    selected_sample = (jnp.zeros_like(speed), route.cursor.nearest)
    for index in range(ROUTE_SAMPLE_COUNT):
        distance, sample = jax.tree.map(lambda rows: rows[index], samples)  # noqa: B023
        longitudinal_offset = (observation.traffic.box.centre - sample.position).dot(sample.tangent)
        selected_sample = tree_where(
            longitudinal_offset > -spacing / 2, (distance, sample), selected_sample
        )
    return selected_sample
