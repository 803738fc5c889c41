"""Sample points on lane centerlines and road edges, with a nearest-neighbor index."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from pydantic import Field

from sf3d_jax.core.arrays import gather_flat, materialize_arrays
from sf3d_jax.core.config.base import Settings
from sf3d_jax.core.geometry.vectors import Vec2

POINT_CELL_SIZE = 4.0  # m
LEVEL_HEIGHT_TOLERANCE = 2.0  # m, maximum height difference of points on the same road level
LEVEL_GRADE_TOLERANCE = 0.1  # m added to that tolerance per m of distance
NO_POINT = 0  # index of the out-of-range padding point, and of the row that contains only it


class Sight(Settings):
    """Settings of the road point and traffic observation of a controller without a route.

    Road points are selected around a query point, which is `ahead` m in front of the vehicle.
    """

    points: int = Field(32, ge=1, le=512)
    """Number of road points observed: those nearest to the query point."""
    spacing: float = Field(5.0, ge=0.5, le=20)
    """Maximum spacing of the points along one line, in m."""
    radius: float = Field(25.0, ge=1, le=50)
    """Observation radius around the query point, in m."""
    ahead: float = Field(6.0, ge=0, le=20)
    """Distance from the vehicle's center to the query point, in m."""
    neighbours: int = Field(8, ge=1, le=24)
    """Number of nearest vehicles observed."""


class RoadPointSet(struct.PyTreeNode):
    """A `[point]` table of road points, or the observed points, `[point, vehicle, *batch]`."""

    position: Vec2  # m
    direction: Vec2  # unit; a lane's driving direction, or along an edge with the road on its left
    level: Array  # m, the height of the reference road
    is_edge: Array  # bool; False on a lane's center


class RoadPointIndex(struct.PyTreeNode):
    """A uniform grid index of the road points of many maps, shared by all worlds.

    Each cell lists the candidate nearest points of any query within it, so the cost of a query is
    independent of map size.
    """

    points: RoadPointSet
    candidate_indices: Array  # [row, candidate] int, indices of points
    cell_rows: Array  # [cell] int, row of `candidate_indices`
    origin: Vec2  # [route] m, the corner of the cells of that route's map
    grid_shape: tuple[Array, Array]  # [route] int, cell counts along x and y
    cell_offset: Array  # [route] int, the index of its first cell
    sight: Sight = struct.field(pytree_node=False)

    def query_nearest(self, route: Array, query: Vec2, level: Array) -> tuple[RoadPointSet, Array]:
        """Return the points on road `level` nearest to `query`, sorted, and a validity mask."""
        origin, (x_count, y_count), offset = jax.tree.map(
            lambda table: gather_flat(table, route),
            (self.origin, self.grid_shape, self.cell_offset),
        )
        query, level = jax.lax.stop_gradient((query, level))
        x, y = (
            jnp.floor(field / POINT_CELL_SIZE) for field in (query.x - origin.x, query.y - origin.y)
        )
        is_inside = (x >= 0) & (x < x_count) & (y >= 0) & (y < y_count)
        row = gather_flat(self.cell_rows, offset + x.astype(int) * y_count + y.astype(int))
        indices = materialize_arrays(self.candidate_indices[jnp.where(is_inside, row, NO_POINT)])

        candidates = self._gather_points(indices)
        distance = (
            candidates.position - jax.tree.map(lambda field: field[..., None], query)
        ).length()
        level_gap = jnp.abs(candidates.level - level[..., None])
        is_on_level = level_gap < LEVEL_HEIGHT_TOLERANCE + LEVEL_GRADE_TOLERANCE * distance
        is_eligible = is_on_level & (distance < self.sight.radius)
        scores, top_indices = jax.lax.top_k(
            jnp.where(is_eligible, -distance, -jnp.inf), self.sight.points
        )
        nearest_indices = jnp.take_along_axis(indices, top_indices, axis=-1, mode="clip")
        nearest_indices, is_valid = (
            jnp.moveaxis(array, -1, 0) for array in (nearest_indices, jnp.isfinite(scores))
        )
        return materialize_arrays(
            (self._gather_points(materialize_arrays(nearest_indices)), is_valid)
        )

    def _gather_points(self, index: Array) -> RoadPointSet:
        return jax.tree.map(lambda table: gather_flat(table, index), self.points)
