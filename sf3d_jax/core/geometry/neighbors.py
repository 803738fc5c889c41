"""Neighbor lists, which define the `other` axis of pairwise arrays."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import gather_flat, to_leading_axis
from sf3d_jax.core.geometry.vectors import Vec2

MAX_ALL_PAIRS_VEHICLES = 64  # up to this many vehicles, all pairs are neighbors
NEAREST_NEIGHBOR_COUNT = 24  # neighbors per vehicle in larger worlds


class NeighborList(struct.PyTreeNode):
    """A fixed number of other vehicles for each vehicle."""

    indices: Array | None = None  # [other, vehicle, *batch]; None means all vehicles

    @staticmethod
    def from_positions(position: Vec2, present: Array) -> NeighborList:
        """Select all pairs in a small world, or the nearest `present` ones in a large world."""
        vehicle_count = present.shape[0]
        if vehicle_count <= MAX_ALL_PAIRS_VEHICLES:
            return NeighborList()
        all_pairs, indices = NeighborList(), get_vehicle_indices(present)
        offset = jax.lax.stop_gradient(all_pairs.of(position) - position)
        is_candidate = all_pairs.of(present) & (all_pairs.of(indices) != indices)
        # One integer holds the distance in its high-order digits and the index in the rest.
        max_distance = jnp.iinfo(jnp.int32).max // vehicle_count - 1
        quantized_distance = jnp.minimum(offset.length() * 16, max_distance - 128).astype(jnp.int32)
        sort_key = jnp.where(
            is_candidate, quantized_distance, max_distance
        ) * vehicle_count + all_pairs.of(indices)

        def select_next_nearest(previous_sort_key: Array, _: None) -> tuple[Array, Array]:
            nearest_sort_key = jnp.where(
                sort_key > previous_sort_key, sort_key, jnp.iinfo(jnp.int32).max
            ).min(0)
            return nearest_sort_key, nearest_sort_key % vehicle_count

        initial_sort_key = jnp.full(present.shape, -1, jnp.int32)
        _, neighbors = jax.lax.scan(
            select_next_nearest, initial_sort_key, length=NEAREST_NEIGHBOR_COUNT
        )
        return NeighborList(neighbors)

    def of[Tree](self, tree: Tree) -> Tree:
        """Gather each neighbor's values.

        Args:
            tree: A pytree whose leaves are scalars or `[vehicle, *batch]`.

        Returns:
            A pytree whose leaves broadcast to `[other, vehicle, *batch]`.
        """

        def gather_field(field: Array) -> Array:
            if jnp.ndim(field) == 0:
                return field
            if self.indices is None:
                return field[:, None]
            shape = self.indices.shape[1:]
            world_indices = jnp.arange(math.prod(shape[1:]), dtype=jnp.int32).reshape(shape[1:])
            return gather_flat(
                jnp.broadcast_to(field, shape), self.indices * world_indices.size + world_indices
            )

        return jax.tree.map(gather_field, tree)

    def get_pair_mask(self, present: Array) -> Array:
        """Return the `[other, vehicle, *batch]` mask of pairs of distinct `present` vehicles."""
        indices = get_vehicle_indices(present)
        return present & self.of(present) & (self.of(indices) != indices)


def get_vehicle_indices(reference: Array) -> Array:
    """Return 0, 1, 2, ... along the vehicle axis of `reference`."""
    return to_leading_axis(jnp.arange(reference.shape[0], dtype=jnp.int32), reference[0])
