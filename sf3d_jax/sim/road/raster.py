"""Height or friction rasters of many maps in one table, with high-resolution tiles on roads."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from sf3d_jax.core.arrays import Number, gather_flat, materialize_arrays, round_up_to_power_of_two
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.road.grid import Grid, SplineStencil, evaluate_spline

NO_TILE = -1
TOP_LEVEL = 1e8  # m, a level above every road


@dataclass(frozen=True)
class RasterTile:
    """High-resolution nodes for one raster cell, used at levels of `min_level` and above."""

    cell: tuple[int, int]
    layer: int  # counted from the lowest road in this cell
    min_level: float  # m
    nodes: NDArray[np.float64] | None  # [resolution + 2, resolution + 2]; None: coarse nodes


@dataclass(frozen=True, eq=False)
class MapRaster:
    """The host-side raster of one map. Each node is at the center of its cell."""

    nodes: NDArray[np.float64]  # [x, y]; the border nodes serve only as spline support
    origin: tuple[float, float] = (0.0, 0.0)  # m, the node [0, 0]
    spacing: float = 1.0  # m
    tiles: Sequence[RasterTile] = ()

    @staticmethod
    def from_constant(value: float) -> MapRaster:
        return MapRaster(np.full((3, 3), value))


class RasterHeader(struct.PyTreeNode):
    """The world position and table offset of each raster. Fields are `[raster]`."""

    origin: Vec2  # m
    nodes_per_meter: Array  # 1/m
    row_count: Array  # int
    column_count: Array  # int
    node_offset: Array  # int, the index of its first node, and of that node's cell


class TiledRaster(struct.PyTreeNode):
    """Rasters shared by all worlds, each a spline like `Grid` and constant beyond its boundary.

    The cost of a sample is independent of map size. Where roads overlap, a cell has a tile per
    road.
    """

    headers: RasterHeader
    nodes: Array  # [node], the nodes of all rasters followed by those of all tiles
    tile_offsets: Array  # [layer, cell] int, index of a tile's first node, or NO_TILE
    min_levels: Array  # [layer, cell] m, the height from which that layer applies
    tile_resolution: int = struct.field(pytree_node=False)  # tile nodes per cell side

    @staticmethod
    def from_rasters(rasters: Sequence[MapRaster], tile_resolution: int = 1) -> TiledRaster:
        """Pack `rasters`, storing shared node arrays once and padding tables to a power of two."""
        distinct_rasters = list({id(raster.nodes): raster for raster in rasters}.values())
        *start_offsets, cell_count = np.cumsum(
            [0, *(raster.nodes.size for raster in distinct_rasters)]
        )
        offsets = {
            id(raster.nodes): start_offset
            for raster, start_offset in zip(distinct_rasters, start_offsets, strict=True)
        }
        max_layer = max(
            (tile.layer for raster in distinct_rasters for tile in raster.tiles), default=0
        )
        shape = max_layer + 1, round_up_to_power_of_two(cell_count)
        tile_offsets = np.full(shape, NO_TILE, np.int32)
        min_levels = np.full(tile_offsets.shape, 2 * TOP_LEVEL)
        nodes = [raster.nodes.ravel() for raster in distinct_rasters]
        node_count = cell_count
        for raster in distinct_rasters:
            for tile in raster.tiles:
                row, column = tile.cell
                cell = offsets[id(raster.nodes)] + row * raster.nodes.shape[1] + column
                min_levels[tile.layer, cell] = tile.min_level
                if tile.nodes is not None:
                    tile_offsets[tile.layer, cell] = node_count
                    nodes.append(tile.nodes.ravel())
                    node_count += tile.nodes.size
        node_offsets = [offsets[id(raster.nodes)] for raster in rasters]
        headers = [
            RasterHeader(Vec2(*raster.origin), 1 / raster.spacing, *raster.nodes.shape, offset)  # type: ignore[arg-type,call-arg]
            for raster, offset in zip(rasters, node_offsets, strict=True)
        ]
        headers += headers[-1:] * (round_up_to_power_of_two(len(headers)) - len(headers))
        header = jax.tree.map(lambda *fields: np.array(fields), *headers)
        padding = np.zeros(round_up_to_power_of_two(node_count) - node_count)
        table = np.concatenate([*nodes, padding])
        return jax.device_put(TiledRaster(header, table, tile_offsets, min_levels, tile_resolution))  # type: ignore[arg-type]

    def sample_value(
        self, point: Vec2, raster_index: Array | int, level: Number
    ) -> tuple[Array, Vec2]:
        """Return the value and gradient at `point`, for the road at or below `level`."""
        header = materialize_arrays(
            jax.tree.map(lambda table: gather_flat(table, jnp.asarray(raster_index)), self.headers)
        )
        coordinate = (point - header.origin) * header.nodes_per_meter
        x = _CellCoordinate.from_coordinate(coordinate.x, header.row_count)
        y = _CellCoordinate.from_coordinate(coordinate.y, header.column_count)
        cell = materialize_arrays(header.node_offset + x.cell * header.column_count + y.cell)
        tile_offset = gather_flat(self.tile_offsets[0], cell)
        for offsets, min_levels in zip(self.tile_offsets[1:], self.min_levels[1:], strict=True):
            is_above = level >= gather_flat(min_levels, cell)
            tile_offset = jnp.where(is_above, gather_flat(offsets, cell), tile_offset)
        tile_offset = materialize_arrays(tile_offset)

        has_tile = tile_offset != NO_TILE
        resolution = jnp.where(has_tile, self.tile_resolution, 1)
        stride = jnp.where(has_tile, self.tile_resolution + 2, header.column_count)
        stride = materialize_arrays(stride)
        stencil_x, stencil_y = x.build_stencil(resolution), y.build_stencil(resolution)
        corner_index = jnp.where(has_tile, tile_offset, cell - header.column_count - 1)
        corner_index = corner_index + stencil_x.first_index * stride + stencil_y.first_index
        value, gradient = evaluate_spline(self.nodes, corner_index, stride, stencil_x, stencil_y)
        return value, gradient * (header.nodes_per_meter * resolution)


def pack_rasters(rasters: Sequence[MapRaster], tile_resolution: int = 1) -> Grid | TiledRaster:
    """Return a `TiledRaster`, or a constant `Grid` if all nodes of `rasters` are equal."""
    value = rasters[0].nodes[0, 0]
    if all(not raster.tiles and (raster.nodes == value).all() for raster in set(rasters)):
        return Grid.from_constant(value)
    return TiledRaster.from_rasters(rasters, tile_resolution)


class _CellCoordinate(struct.PyTreeNode):
    """A position within a raster along one axis."""

    cell: Array  # int
    fraction: Array  # position within the cell, from 0 to 1
    is_inside: Array  # bool, within the raster's bounds

    @staticmethod
    def from_coordinate(coordinate: Array, node_count: Array) -> _CellCoordinate:
        is_inside = (coordinate >= 0.5) & (coordinate <= node_count - 1.5)
        clamped_coordinate = (
            jnp.where(is_inside, coordinate, jnp.clip(coordinate, 0.5, node_count - 1.5)) + 0.5
        )
        cell = jnp.minimum(jnp.floor(clamped_coordinate), node_count - 2)
        return _CellCoordinate(cell.astype(int), clamped_coordinate - cell, is_inside)

    def build_stencil(self, resolution: Array) -> SplineStencil:
        first_index = jnp.minimum(jnp.floor(self.fraction * resolution), resolution - 1)
        return SplineStencil(
            first_index.astype(int), self.fraction * resolution - first_index + 0.5, self.is_inside
        )
