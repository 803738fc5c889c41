"""Sampling of lane centerlines and road edges as points, and their nearest-neighbor grid index."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from sf3d_jax.core.arrays import round_up_to_power_of_two
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.path import compute_arc_lengths
from sf3d_jax.sim.road.road_points import (
    LEVEL_HEIGHT_TOLERANCE,
    NO_POINT,
    POINT_CELL_SIZE,
    RoadPointIndex,
    RoadPointSet,
    Sight,
)
from sf3d_jax.tasks.maps.drivable_area import LANE_HIT_RADIUS
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap
from sf3d_jax.tasks.maps.surface_samples import USE_OTHER, find_true_runs, resample_polyline

EDGE_PROBE_OFFSET = 0.6  # m outside a lane border; pavement there means that it is not a road edge
EDGE_PROBE_SPACING = 0.5  # m between the probes
DUPLICATE_DISTANCE_RATIO = 0.3  # of the point spacing; closer points can be duplicates
DUPLICATE_ANGLE = 0.35  # rad, maximum direction difference between duplicates
ROADSIDE_MARGIN = 5.0  # m beside the road, within which queries still return points
CELL_HALF_DIAGONAL = POINT_CELL_SIZE / np.sqrt(2)  # m from a cell's center to its corners
MAX_CANDIDATES = 2**28  # 1 GB
SENTINEL_POINT = np.array([[1e6, 1e6, 0, 1, 0, 0]])  # the row at index NO_POINT

PointIndices = NDArray[np.int32]


def build_road_points(
    maps: Sequence[PreprocessedMap], route_map_indices: Sequence[int], sight: Sight
) -> RoadPointIndex:
    """Build the road-point index of `maps` for `sight`, with tables padded to powers of two.

    `route_map_indices` gives the index into `maps` of each route.
    """
    point_tables = [SENTINEL_POINT]
    candidate_tables = [np.full((1, sight.points), NO_POINT, np.int32)]
    cell_tables: list[NDArray] = []
    headers = []
    for road_map in maps:
        points = sample_road_points(road_map, sight.spacing)
        origin, is_used = _build_cell_grid(points, sight)
        cell_centers = origin + (np.argwhere(is_used) + 0.5) * POINT_CELL_SIZE
        candidates = _find_candidates(points, cell_centers, sight)
        headers.append([*origin, *is_used.shape, sum(map(len, cell_tables))])
        candidate_rows = is_used.cumsum() - 1 + sum(map(len, candidate_tables))
        cell_tables.append(np.where(is_used.ravel(), candidate_rows, NO_POINT))
        point_offset = sum(map(len, point_tables))
        candidate_tables.append(np.where(candidates < 0, NO_POINT, candidates + point_offset))
        point_tables.append(points)
        width = -(-max(table.shape[1] for table in candidate_tables) // 16) * 16
        if round_up_to_power_of_two(sum(map(len, candidate_tables))) * width > MAX_CANDIDATES:
            raise InputError("scene: the road-point index would exceed 1 GB; split the directory")

    def concatenate_and_pad(tables: Sequence[NDArray]) -> NDArray:
        table = np.concatenate(tables)
        padding_count = round_up_to_power_of_two(len(table)) - len(table)
        return np.pad(table, [(0, padding_count), *[(0, 0)] * (table.ndim - 1)])

    x, y, z, cos, sin, edge_flag = concatenate_and_pad(point_tables).T
    header = concatenate_and_pad([np.array(headers)[list(route_map_indices)]]).T
    *shape, first_cell = header[2:].astype(int)
    padded_tables = [
        np.pad(table, [(0, 0), (0, width - table.shape[1])]) for table in candidate_tables
    ]
    point_index = RoadPointIndex(
        RoadPointSet(Vec2(x, y), Vec2(cos, sin), z, edge_flag > 0),
        concatenate_and_pad(padded_tables),  # type: ignore[arg-type]
        concatenate_and_pad(cell_tables),  # type: ignore[arg-type]
        Vec2(*header[:2]),
        (shape[0], shape[1]),
        first_cell,
        sight,
    )
    return jax.device_put(point_index)


def sample_road_points(road_map: PreprocessedMap, spacing: float) -> FloatArray:
    """Return `[point, 6]` rows of x, y, z, the unit direction, and a flag that is 1 on an edge.

    Points are at most `spacing` (m) apart. Duplicates from overlapping lanes are removed.
    """
    centerlines = [lane.centerline for lane in road_map.source.lanes if lane.use == "driving"]
    edges = road_map.source.edges or _infer_edges(road_map)
    tables = [_sample_midpoints(polyline, spacing, 0) for polyline in centerlines]
    tables += [_sample_midpoints(polyline, spacing, 1) for polyline in edges]
    rows = np.concatenate([np.zeros((0, 6)), *tables])
    scale = [*[1 / (DUPLICATE_DISTANCE_RATIO * spacing)] * 3, *[1 / DUPLICATE_ANGLE] * 2, 2]
    is_unique = np.ones(len(rows), bool)
    for index, duplicate_index in sorted(KDTree(rows * scale).query_pairs(1.0)):
        is_unique[duplicate_index] &= not is_unique[index]
    return rows[is_unique]


def _infer_edges(road_map: PreprocessedMap) -> Iterator[FloatArray]:
    """Yield the sections of paved lane borders that have no pavement beyond them."""
    paved_samples = road_map.samples[road_map.samples.lane_use != USE_OTHER]
    for lane in road_map.source.lanes if len(paved_samples) else ():
        if lane.use == "other":
            continue
        for border, opposite_border, stride in (
            (lane.right, lane.left, 1),
            (lane.left, lane.right, -1),
        ):
            table = np.column_stack([border, border - opposite_border])[::stride]
            table = resample_polyline(table, EDGE_PROBE_SPACING)
            polyline = table[:, :3]
            width = np.linalg.norm(table[:, 3:], axis=1, keepdims=True)
            probes = polyline + EDGE_PROBE_OFFSET * table[:, 3:] / np.maximum(width, 1e-9)
            distance, _ = paved_samples.kd_tree.query(probes, distance_upper_bound=LANE_HIT_RADIUS)
            for start_index, end_index in find_true_runs(np.isinf(distance)):
                if end_index - start_index > 2:
                    yield polyline[start_index:end_index]


def _sample_midpoints(polyline: FloatArray, spacing: float, edge_flag: int) -> FloatArray:
    """Split `polyline` into equal segments of at most `spacing`, and return a row per midpoint."""
    arc_lengths = compute_arc_lengths(polyline[:, :2])
    segment_count = int(np.ceil(arc_lengths[-1] / spacing))
    segment_length = arc_lengths[-1] / max(segment_count, 1)
    stations = (np.arange(segment_count) + np.array([[0.25], [0.5], [0.75]])) * segment_length
    columns = [np.interp(stations, arc_lengths, column) for column in polyline.T]
    previous_point, midpoint, next_point = np.stack(columns, axis=-1)
    chord = (next_point - previous_point)[:, :2]
    direction = chord / np.maximum(np.linalg.norm(chord, axis=1, keepdims=True), 1e-9)
    return np.column_stack([midpoint, direction, np.full(segment_count, edge_flag)])


def _build_cell_grid(points: FloatArray, sight: Sight) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return the grid origin, and a mask of the cells that a vehicle on the road can query."""
    if not len(points):
        return np.zeros(2), np.zeros((1, 1), bool)
    margin = int(np.ceil((sight.ahead + sight.spacing / 2 + ROADSIDE_MARGIN) / POINT_CELL_SIZE))
    cells = np.floor(points[:, :2] / POINT_CELL_SIZE).astype(int)
    corner = cells.min(axis=0) - margin
    is_occupied = np.zeros(cells.max(axis=0) + margin + 1 - corner, bool)
    is_occupied[tuple((cells - corner).T)] = True
    is_used = ndimage.maximum_filter(is_occupied, 2 * margin + 1, mode="constant")
    return corner * POINT_CELL_SIZE, is_used


def _find_candidates(points: FloatArray, centers: FloatArray, sight: Sight) -> PointIndices:
    """Return, for each cell, the points that can be among the nearest to a query inside it.

    `centers` is `[cell, 2]`. The result is `[cell, candidate]`, padded with -1.
    """
    if not len(points):
        return np.zeros((0, 1), np.int32)
    tree = KDTree(points[:, :2])
    radius = sight.radius + CELL_HALF_DIAGONAL
    max_count = max(tree.query_ball_point(centers, radius, return_length=True).max(), sight.points)
    distance, index = tree.query(centers, range(1, max_count + 1), distance_upper_bound=radius)
    is_in_range = np.isfinite(distance)
    z = points[np.where(is_in_range, index, index[:, :1]) % len(points), 2]
    # On an overpass or a slope, the query's height filter can reject any point, so list them all.
    is_multilevel = np.ptp(z, axis=1) > LEVEL_HEIGHT_TOLERANCE / 2
    cutoff = np.where(is_multilevel, radius, distance[:, sight.points - 1] + 2 * CELL_HALF_DIAGONAL)
    is_candidate = is_in_range & (distance <= cutoff[:, None])
    column_count = max(is_candidate.sum(axis=1).max(), 1)
    return np.where(is_candidate, index, -1)[:, :column_count].astype(np.int32)
