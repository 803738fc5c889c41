"""The perception model: range, occlusion, noise and dropout."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import (
    Number,
    abs_zero_subgradient,
    fold_in,
    materialize_arrays,
    sample_uniform,
)
from sf3d_jax.core.geometry.boxes import OrientedBox
from sf3d_jax.core.geometry.neighbors import NeighborList, get_vehicle_indices
from sf3d_jax.core.geometry.vectors import Vec2

NOISE_REFRESH_TICKS = 6  # ticks between samples of noise and dropout
PERCEPTION_KEY_OFFSET = 2**30  # separates these PRNG keys from those of decisions and previews


class Perception(struct.PyTreeNode):
    """Limits on the observation of other actors.

    Fields are scalars or `[*batch]`. A field that is None is disabled and adds no computation.
    """

    range: Number | None = None  # m between centers, and to a signal's stop line
    noise: Number | None = None  # standard deviation of positions in m, and of velocities in m/s
    dropout: Number | None = None  # probability that an actor is undetected for 0.1 s
    occlusion: bool = struct.field(pytree_node=False, default=False)  # actors block line of sight

    def measure_actors(
        self, box: OrientedBox, present: Array, neighbors: NeighborList, key: Array, tick: Array
    ) -> tuple[OrientedBox, Array]:
        """Apply the perception model. All observers share the same measurement errors.

        Args:
            box: The true bounding boxes, `[vehicle, *batch]`.
            present: The presence mask, `[vehicle, *batch]`.
            neighbors: The pairs to evaluate.
            key: One PRNG key per world.
            tick: The current tick, `[*batch]`.

        Returns:
            The measured boxes, `[vehicle, *batch]`, and the visibility mask,
            `[other, vehicle, *batch]`.
        """
        other_box, is_visible = neighbors.of(box), neighbors.get_pair_mask(present)
        if self.range is not None:
            offset = other_box.centre - box.centre
            is_visible &= offset.dot(offset) <= self.range**2
        if self.occlusion:
            is_visible &= ~_is_occluded(box, present, neighbors)
        if self.noise is None and self.dropout is None:
            return box, is_visible
        key = fold_in(key, PERCEPTION_KEY_OFFSET + tick // NOISE_REFRESH_TICKS)
        samples = materialize_arrays(sample_uniform(key, (5, len(present))))
        if self.dropout is not None:
            is_visible &= neighbors.of(samples[4] >= self.dropout)
        if self.noise is not None:
            error = materialize_arrays(
                self.noise * jax.scipy.special.ndtri(jnp.clip(samples[:4], 1e-6, 1 - 1e-6))
            )
            box = box.replace(
                centre=box.centre + Vec2(*error[:2]), velocity=box.velocity + Vec2(*error[2:])
            )
        return box, is_visible


def _is_occluded(box: OrientedBox, present: Array, neighbors: NeighborList) -> Array:
    """Return whether a third box, taller than both mid-heights, intersects the line of sight."""
    observer_index = get_vehicle_indices(present)
    neighbor_fields = neighbors.of((box, present, observer_index))
    other_box, _, target_index = neighbor_fields
    occluder, is_present, occluder_index = jax.tree.map(
        lambda rows: rows[:, None] if rows.ndim else rows, neighbor_fields
    )
    midpoint = (box.centre + other_box.centre) * 0.5
    midpoint = (midpoint - occluder.centre).seen_from(occluder.heading)
    half_ray = ((other_box.centre - box.centre) * 0.5).seen_from(occluder.heading)
    half_x, half_y = occluder.half_length, occluder.half_width
    intersects = abs_zero_subgradient(midpoint.x) < half_x + abs_zero_subgradient(half_ray.x)
    intersects &= abs_zero_subgradient(midpoint.y) < half_y + abs_zero_subgradient(half_ray.y)
    separation = abs_zero_subgradient(midpoint.cross(half_ray))
    extent = half_x * abs_zero_subgradient(half_ray.y) + half_y * abs_zero_subgradient(half_ray.x)
    intersects &= separation < extent

    def is_below_top(body: OrientedBox) -> Array:
        """Compare the mid-height of `body` with the occluder's top, over its ground plane."""
        mid_height = (body.bottom + body.top) / 2
        return mid_height - (body.centre - occluder.centre).dot(occluder.slope) < occluder.top

    is_between = (
        intersects
        & is_present
        & (occluder_index != observer_index)
        & (occluder_index != target_index)
    )
    return (is_between & is_below_top(box) & is_below_top(other_box)).any(0)
