"""`Grid`: a spline-interpolated raster of heights or friction, shared by all worlds."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, gather_flat, materialize_arrays
from sf3d_jax.core.geometry.vectors import Vec2


class Grid(struct.PyTreeNode):
    """A quadratic B-spline over a rotated lattice of values, constant beyond its boundary.

    The slope is continuous, so gradients capture the change of grade along a road. The spline is
    exact for planes. At a node, its error is one eighth of the second difference.
    """

    values: Array  # [x, y] in the grid frame; an axis of length 1 is uniform and needs no gather
    origin: Vec2  # m, world frame, the node [0, 0]
    axis: Vec2  # unit, world frame, the grid's x axis; its y axis points to the left
    spacing: Number  # m

    @staticmethod
    def from_constant(value: Number) -> Grid:
        """Create a grid that equals `value` everywhere."""
        zero, unit_length = jnp.zeros(()), jnp.ones(())
        return Grid(
            jnp.full((1, 1), value, float), Vec2(zero, zero), Vec2(unit_length, zero), unit_length
        )

    def sample_value(self, point: Vec2) -> tuple[Array, Vec2]:
        """Return the value at `point` (m, world frame) and its world-frame gradient per meter."""
        row_count, column_count = self.values.shape
        coordinate = (point - self.origin).seen_from(self.axis) * (1 / self.spacing)
        stencil_x = SplineStencil.from_coordinate(coordinate.x, row_count)
        stencil_y = SplineStencil.from_coordinate(coordinate.y, column_count)
        corner_index = stencil_x.first_index * column_count + stencil_y.first_index
        shape = min(row_count, 3), min(column_count, 3)
        value, slope = evaluate_spline(
            self.values, corner_index, column_count, stencil_x, stencil_y, shape
        )
        return value, slope.rotate_by(self.axis) * (1 / self.spacing)


def evaluate_spline(
    table: Array,
    corner_index: Array,
    stride: Array | int,
    stencil_x: SplineStencil,
    stencil_y: SplineStencil,
    stencil_shape: tuple[int, int] = (3, 3),
) -> tuple[Array, Vec2]:
    """Return the value and gradient per node spacing of the stencil at the flat `corner_index`."""
    corner_index = materialize_arrays(corner_index)
    rows, columns = map(range, stencil_shape)
    nodes = [[gather_flat(table, corner_index + (i * stride + j)) for i in rows] for j in columns]
    nodes = materialize_arrays(nodes)
    values, slopes = zip(*map(stencil_x.interpolate_nodes, nodes), strict=True)
    value, slope_y = stencil_y.interpolate_nodes(values)
    return value, Vec2(stencil_y.interpolate_nodes(slopes)[0], slope_y)


class SplineStencil(struct.PyTreeNode):
    """The interpolation support of a point along one axis: at most three nodes."""

    first_index: Array  # int, index of the first node
    offset: Array  # distance from the first node, in node spacings
    is_inside: Array  # bool, the point lies on the grid

    @staticmethod
    def from_coordinate(coordinate: Array, node_count: int) -> SplineStencil:
        if node_count == 1:
            return SplineStencil(jnp.zeros((), int), jnp.zeros(()), jnp.zeros((), bool))
        is_inside = (coordinate >= 0) & (coordinate <= node_count - 1)
        clamped_coordinate = jnp.where(
            is_inside, coordinate, jnp.clip(coordinate, 0, node_count - 1)
        )
        first_index = jnp.clip(jnp.floor(clamped_coordinate - 0.5), 0, max(node_count - 3, 0))
        return SplineStencil(first_index.astype(int), clamped_coordinate - first_index, is_inside)

    def interpolate_nodes(self, nodes: Sequence[Array]) -> tuple[Array, Array]:
        """Return the interpolated value and its slope per node spacing."""
        if len(nodes) == 1:
            return nodes[0], jnp.zeros_like(nodes[0])
        slope = nodes[1] - nodes[0]
        value = nodes[0] + slope * self.offset
        if len(nodes) == 3:
            # The slope changes around the middle node and is constant in the outer half cells.
            second_difference = nodes[2] - nodes[1] - slope
            position = self.offset - 0.5
            t = jnp.where(position < 0, 0.0, jnp.where(position > 1, 1.0, position))
            value = value + second_difference * t * (position - t / 2)
            slope = slope + second_difference * t
        return value, jnp.where(self.is_inside, slope, 0.0)
