"""Lane boundaries and road coordinates along each route, for scripts that reference lanes."""

from flax import struct
from jax import Array

SIDE_LANE_COUNT = 7  # on each side of the route's lane


class LaneTable(struct.PyTreeNode):
    """Tables `[route, sample]`. Lanes of a default width extend beyond the outermost lane."""

    station_offset: Array  # m, station on the road reference lines minus route arc length
    lane_index: Array  # index of the route's lane within its road, increasing with t
    direction_sign: Array  # 1 if the route runs toward increasing s, otherwise -1
    end_arc_length: Array  # m, where the route's lanes end; equal for all samples
    # m to the left, ordered right to left; the route's lane is in the middle
    boundaries: tuple[Array, ...]
