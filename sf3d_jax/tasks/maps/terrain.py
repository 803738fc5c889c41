"""Rasterization of surface samples to height and friction rasters, with layers at overpasses."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from sf3d_jax.core.types import FloatArray
from sf3d_jax.sim.road.raster import MapRaster, RasterTile
from sf3d_jax.tasks.maps.surface_samples import USE_OTHER, SurfaceSamples

TERRAIN_CELL_SIZE = 8.0  # m
HEIGHT_NODES_PER_CELL, VALUE_NODES_PER_CELL = 8, 32  # along each side of a cell
MARGIN_CELL_COUNT = 4  # cells around the map
# The distances (m) from the nearest sample over which the road plane blends into the coarse grid.
ROADSIDE_BLEND_RANGE = (2.5, 6.0)
MIN_LAYER_GAP = 2.0  # m, vertical gap between samples that separates two layers
LAYER_FLOOR_MARGIN = 0.5  # m, by which a layer extends below its lowest sample
PLANE_HEIGHT_TOLERANCE = 0.2  # m, height difference above which planes belong to different roads
# Sidewalk samples this close to the road are excluded, so that curbs do not tilt the lanes.
CURB_EXCLUSION_DISTANCE = 3.5  # m
# The kernels that blend tangent planes: the standard deviation (m) and the neighbor count.
EXACT_BLEND_KERNEL = (0.5, 6)
ESTIMATED_BLEND_KERNEL = (0.9, 16)


def find_layer_starts(z: FloatArray) -> NDArray[np.intp]:
    """Return the index in the sorted heights `z` at which each layer above the lowest starts."""
    return np.flatnonzero(np.diff(z) > MIN_LAYER_GAP) + 1


@dataclass(frozen=True)
class TerrainCellLayer:
    """One road layer within one grid cell."""

    cell: tuple[int, int]
    layer: int  # 0 is the lowest
    min_height: float  # m
    sample_indices: NDArray[np.int_]  # the layer's samples in and around the cell


class Terrain:
    """Rasterizes `samples`. `is_estimated` selects more smoothing, for measured centerlines."""

    def __init__(self, samples: SurfaceSamples, is_estimated: bool = False) -> None:
        self.samples = samples
        self._blend_kernel = ESTIMATED_BLEND_KERNEL if is_estimated else EXACT_BLEND_KERNEL
        xy = samples.position[:, :2]
        first_cell = np.floor(xy.min(axis=0) / TERRAIN_CELL_SIZE) - MARGIN_CELL_COUNT
        self._origin = first_cell * TERRAIN_CELL_SIZE
        self._cells = np.rint((xy - self._origin) / TERRAIN_CELL_SIZE).astype(int)
        self._shape = tuple(self._cells.max(axis=0) + MARGIN_CELL_COUNT + 1)

    @property
    def heights(self) -> MapRaster:
        """The height raster: a coarse grid, with a fine tile for each road layer of a cell."""
        samples = self.samples
        z = samples.position[:, 2]
        if np.ptp(z) < 1e-6:
            return MapRaster.from_constant(z[0])
        coarse_grid = np.full(self._shape, np.inf)
        np.minimum.at(coarse_grid, tuple(self._cells.T), z)
        nearest_indices = ndimage.distance_transform_edt(
            np.isinf(coarse_grid), return_distances=False, return_indices=True
        )
        coarse_grid = ndimage.gaussian_filter(
            coarse_grid[tuple(nearest_indices)], 1.0, mode="nearest"
        )

        is_used = samples.lane_use != USE_OTHER
        if is_used.any() and not is_used.all():
            road_distance, _ = samples[is_used].kd_tree.query(
                samples.position[~is_used], distance_upper_bound=CURB_EXCLUSION_DISTANCE
            )
            is_used[~is_used] = np.isinf(road_distance)
        else:
            is_used[:] = True
        layers = self._cell_layers
        nodes = np.array([self._compute_nodes(layer, HEIGHT_NODES_PER_CELL) for layer in layers])
        coordinates = np.moveaxis((nodes - self._origin) / TERRAIN_CELL_SIZE, -1, 0)
        coarse_heights = ndimage.map_coordinates(coarse_grid, coordinates, order=2, prefilter=False)
        tiles = []
        for layer, layer_nodes, base_heights in zip(layers, nodes, coarse_heights, strict=True):
            indices = layer.sample_indices[is_used[layer.sample_indices]]
            tiles.append(_make_tile(layer, self._blend_planes(indices, layer_nodes, base_heights)))
        return MapRaster(coarse_grid, tuple(self._origin), TERRAIN_CELL_SIZE, tiles)

    def rasterize_values(self, values: FloatArray) -> MapRaster:
        """Rasterize the per-sample `values` by nearest neighbor, with their mode off the road."""
        distinct_values, counts = np.unique(values, return_counts=True)
        mode = distinct_values[counts.argmax()]
        if len(distinct_values) == 1:
            return MapRaster.from_constant(mode)

        def compute_node_values(layer: TerrainCellLayer) -> FloatArray | None:
            layer_values = values[layer.sample_indices]
            if (layer_values == mode).all():
                return None
            tree = KDTree(self.samples.position[layer.sample_indices, :2], balanced_tree=False)
            return layer_values[tree.query(self._compute_nodes(layer, VALUE_NODES_PER_CELL))[1]]

        tiles = [_make_tile(layer, compute_node_values(layer)) for layer in self._cell_layers]
        return MapRaster(np.full(self._shape, mode), tuple(self._origin), TERRAIN_CELL_SIZE, tiles)

    @cached_property
    def _cell_layers(self) -> list[TerrainCellLayer]:
        flat_cells = np.ravel_multi_index(tuple(self._cells.T), self._shape)
        order = np.argsort(flat_cells, kind="stable")
        occupied_cells, start_indices = np.unique(flat_cells[order], return_index=True)
        cell_samples = dict(
            zip(occupied_cells.tolist(), np.split(order, start_indices[1:]), strict=True)
        )
        offsets = [x * self._shape[1] + y for x, y in product((-1, 0, 1), repeat=2)]
        layers: list[TerrainCellLayer] = []
        for cell in np.unique(occupied_cells[:, None] + offsets).tolist():
            neighbors = [cell + offset for offset in offsets if cell + offset in cell_samples]
            indices = np.concatenate([cell_samples[neighbor] for neighbor in neighbors])
            layers.extend(self._split_layers(divmod(cell, int(self._shape[1])), indices))
        return layers

    def _split_layers(
        self, cell: tuple[int, int], sample_indices: NDArray[np.int_]
    ) -> Iterator[TerrainCellLayer]:
        """Cluster the samples nearest to `cell` by height, then assign the others by height."""
        inner_radius, outer_radius = ROADSIDE_BLEND_RANGE
        points = self.samples.position[sample_indices]
        offsets = points[:, :2] - self._origin - np.multiply(cell, TERRAIN_CELL_SIZE)
        cell_distance = abs(offsets).max(axis=1) - TERRAIN_CELL_SIZE / 2
        radius = inner_radius if cell_distance.min() < inner_radius else outer_radius
        is_near = cell_distance < radius
        if not is_near.any():
            return
        heights = np.sort(points[is_near, 2])
        for layer, z in enumerate(np.split(heights, find_layer_starts(heights))):
            is_member = abs(points[:, 2] - (z[0] + z[-1]) / 2) < (z[-1] - z[0] + MIN_LAYER_GAP) / 2
            indices = sample_indices[is_member & (cell_distance < outer_radius)]
            yield TerrainCellLayer(cell, layer, z[0] - LAYER_FLOOR_MARGIN, indices)

    def _compute_nodes(self, layer: TerrainCellLayer, resolution: int) -> FloatArray:
        """Return the xy of a tile's nodes: `resolution` per side, plus a border of one node."""
        offsets = ((np.arange(resolution + 2) - 0.5) / resolution - 0.5) * TERRAIN_CELL_SIZE
        lattice = np.stack(np.broadcast_arrays(offsets[:, None], offsets), axis=-1)
        return self._origin + np.multiply(layer.cell, TERRAIN_CELL_SIZE) + lattice

    def _blend_planes(
        self, sample_indices: NDArray[np.int_], nodes: FloatArray, base_heights: FloatArray
    ) -> FloatArray | None:
        """Return the heights at `nodes`, as a weighted mean of the nearest samples' planes.

        The result is exact on a plane of any slope, and blends into `base_heights` off the road.
        """
        if not len(sample_indices):
            return None
        points = self.samples.position[sample_indices]
        slopes = self.samples.slope[sample_indices]
        sigma, neighbor_count = self._blend_kernel
        tree = KDTree(points[:, :2], balanced_tree=False)
        distance, index = tree.query(nodes, range(1, min(neighbor_count, len(sample_indices)) + 1))
        neighbors = points[index]
        offsets = nodes[..., None, :] - neighbors[..., :2]
        plane_heights = neighbors[..., 2] + (offsets * slopes[index]).sum(axis=-1)
        weight = np.exp((distance[..., :1] ** 2 - distance**2) / (2 * sigma**2))
        height_error = plane_heights - plane_heights[..., :1]
        weight *= np.exp(-((height_error / PLANE_HEIGHT_TOLERANCE) ** 2))
        road_heights = (plane_heights * weight).sum(axis=-1) / weight.sum(axis=-1)
        inner_radius, outer_radius = ROADSIDE_BLEND_RANGE
        t = np.clip((distance[..., 0] - inner_radius) / (outer_radius - inner_radius), 0, 1)
        return road_heights + (base_heights - road_heights) * t**2 * (3 - 2 * t)


def _make_tile(layer: TerrainCellLayer, node_values: FloatArray | None) -> RasterTile:
    return RasterTile(layer.cell, layer.layer, layer.min_height, node_values)
