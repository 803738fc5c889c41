"""The road cross-section along a route: its edges and nearest lane divider."""

import jax.numpy as jnp
from flax import struct
from jax import Array

UNBOUNDED_OFFSET = 1e6  # m


class Roadway(struct.PyTreeNode):
    """Lateral offsets from a route at each of its samples, in m, positive to the left."""

    right: Array  # the edge of the drivable area
    left: Array
    carriageway_right: Array  # the edge of the lanes in the route's direction
    carriageway_left: Array
    lane_divider: Array  # the nearest line between two lanes

    @staticmethod
    def create_unbounded() -> Roadway:
        offset = jnp.asarray(UNBOUNDED_OFFSET)
        return Roadway(-offset, offset, -offset, offset, offset)
