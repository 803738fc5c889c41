"""Differentiable surrogates for collision, road departure and skidding."""

from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import abs_zero_subgradient, materialize_arrays, sum_leading_axis
from sf3d_jax.core.geometry.boxes import compute_separating_axes, is_on_same_level
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.sim.road.path import sample_path_tables
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State

SOFTPLUS_SCALE = 0.3  # m, transition width of the softplus
EDGE_SAMPLE_SPACING = 8.0  # m
LOOKAHEAD_TIMES = (0.0, 0.5, 1.0, 1.5)  # s
SKID_SOFTENING_SPEED = 2.0  # m/s, below which the skid term is attenuated


class Risk(struct.PyTreeNode):
    """Risk terms, `[vehicle, *batch]`. Each is near 0 in safe driving and about 1 at failure."""

    collision: Array  # m of mean overlap with others over the next 1.5 s, at constant velocities
    departure: Array  # m, distance of the center beyond the road edge or into a closed lane
    skid: Array  # squared sine of the sideslip angle

    @property
    def total(self) -> Array:
        """The sum of the three terms."""
        return self.collision + self.departure + self.skid


def risk(scene: Scene, state: State) -> Risk:
    """Compute the instantaneous risk of each vehicle, typically in the `record` of a rollout.

    Args:
        scene: The simulated scene.
        state: The current state.

    Returns:
        The risk terms, `[vehicle, *batch]`, which are 0 for absent vehicles.
    """
    motion, cursor = state.motion, state.cursor
    frame = motion.attitude.to_frame()
    box = materialize_arrays(motion.compute_box(scene.vehicle, frame))
    neighbors = NeighborList.from_positions(motion.position.xy, state.present)
    other_box = materialize_arrays(neighbors.of(box))
    separating_axes = compute_separating_axes(box, other_box)
    axes = materialize_arrays(
        [(axis.offset, axis.speed, axis.contact_distance) for axis in separating_axes]
    )

    def compute_overlap(lookahead_time: float) -> Array:
        gaps = (
            abs_zero_subgradient(offset + speed * lookahead_time) - contact_distance
            for offset, speed, contact_distance in axes
        )
        return _apply_softplus(-reduce(jnp.maximum, gaps))

    pair_mask = neighbors.get_pair_mask(state.present) & is_on_same_level(box, other_box)
    overlap = sum(map(compute_overlap, LOOKAHEAD_TIMES)) / len(LOOKAHEAD_TIMES)
    collision = sum_leading_axis(materialize_arrays(jnp.where(pair_mask, overlap, 0.0)))

    departure = jnp.zeros_like(collision)
    if scene.routes.roadway is not None:
        # Interpolate the edges along the road, so that the end of a lane has a nonzero gradient.
        index = jnp.floor(cursor.progress / EDGE_SAMPLE_SPACING)
        start_edges, end_edges = (
            sample_path_tables(
                scene.routes.roadway, scene.actors.route, (index + increment) * EDGE_SAMPLE_SPACING
            )[0]
            for increment in (0, 1)
        )
        fraction = cursor.progress / EDGE_SAMPLE_SPACING - index
        edges = jax.tree.map(
            lambda start_edge, end_edge: start_edge + (end_edge - start_edge) * fraction,
            start_edges,
            end_edges,
        )
        edge_violations = cursor.offset - edges.left, edges.right - cursor.offset
        departure = sum((map(_apply_softplus, edge_violations)), departure)

    velocity = frame.to_body(motion.velocity).xy
    skid = velocity.y**2 / (velocity.dot(velocity) + SKID_SOFTENING_SPEED**2)
    return Risk(*(jnp.where(state.present, term, 0.0) for term in (collision, departure, skid)))


def _apply_softplus(distance: Array) -> Array:
    """Return a smooth `max(distance, 0)`. Unlike a sigmoid, its gradient does not saturate."""
    return SOFTPLUS_SCALE * jax.nn.softplus(distance / SOFTPLUS_SCALE)
