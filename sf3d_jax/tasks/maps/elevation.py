"""Estimation of road surfaces from measured polylines, which are noisy and have no cross slope."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.source import Lane, Track
from sf3d_jax.tasks.maps.recordings import DEFAULT_LANE_HALF_WIDTH, select_forward_steps
from sf3d_jax.tasks.maps.surface_samples import (
    SurfaceSamples,
    find_true_runs,
    resample_polyline,
    smooth_rows,
)

HEIGHT_SMOOTHING_LENGTH = 3.0  # m of arc length over which heights are smoothed
ADJACENT_LANE_OFFSET = 3.6  # m, expected lateral offset of an adjacent lane
ADJACENT_LANE_TOLERANCE = 1.5  # m, search radius around that offset
MAX_CROSS_SLOPE = 0.15  # m/m, between two lanes of one road
MIN_UNMAPPED_DISTANCE = 2.5  # m from all lanes, beyond which a track is on unmapped terrain


def smooth_elevation(lanes: Sequence[Lane], edges: Sequence[FloatArray]) -> tuple[Lane, ...]:
    """Return `lanes` with smoothed heights, and a cross slope fitted to the adjacent lanes.

    Lanes that are separated by one of `edges` do not count as adjacent.
    """
    if not lanes:
        return ()
    tables = []
    for lane in lanes:
        half_span = (lane.left - lane.right) / 2
        table = np.c_[lane.centerline, half_span, lane.friction, lane.speed_limit]
        table = resample_polyline(table, 1.0)
        table[:, 2] = smooth_rows(table[:, 2], HEIGHT_SMOOTHING_LENGTH)
        tables.append(table)
    rows = np.concatenate(tables)
    cross_slopes = _estimate_cross_slopes(rows[:, :3], rows[:, 3:5], edges)
    slopes_by_lane = np.split(cross_slopes, np.cumsum(list(map(len, tables)))[:-1])

    def rebuild_lane(lane: Lane, table: FloatArray, cross_slope: FloatArray) -> Lane:
        rise = smooth_rows(cross_slope, HEIGHT_SMOOTHING_LENGTH) * np.hypot(*table[:, 3:5].T)
        half_span = np.c_[table[:, 3:5], rise]
        borders = {"left": table[:, :3] + half_span, "right": table[:, :3] - half_span}
        return replace(lane, **borders, friction=table[:, 6], speed_limit=table[:, 7])  # type: ignore[arg-type]

    return tuple(map(rebuild_lane, lanes, tables, slopes_by_lane, strict=True))


def infer_unmapped_lanes(tracks: Sequence[Track], samples: SurfaceSamples) -> list[Lane]:
    """Return lanes along the parts of vehicle `tracks` far from all `samples`, as on driveways."""
    lanes = []
    for track in tracks:
        if (
            track.kind != "vehicle"
            or np.isnan(track.position).any()
            or len(polyline := track.position[select_forward_steps(track)]) < 2
        ):
            continue
        polyline = resample_polyline(polyline, 1.0)
        polyline[:, 2] = smooth_rows(polyline[:, 2], HEIGHT_SMOOTHING_LENGTH)
        dx, dy = np.gradient(polyline[:, :2], axis=0).T
        step_length = np.maximum(np.hypot(dx, dy), 1e-9)[:, None]
        half_span = np.c_[-dy, dx, 0 * dx] * DEFAULT_LANE_HALF_WIDTH / step_length
        distance, _ = samples.kd_tree.query(polyline, distance_upper_bound=MIN_UNMAPPED_DISTANCE)
        for start_index, end_index in find_true_runs(np.isinf(distance)):
            if end_index - start_index > 1:
                left_border, right_border = (
                    (polyline + half_span)[start_index:end_index],
                    (polyline - half_span)[start_index:end_index],
                )
                ones = np.ones(end_index - start_index)
                lanes.append(
                    Lane(track.name, left_border, right_border, ones, np.nan * ones, use="other")
                )
    return lanes


def _estimate_cross_slopes(
    center: FloatArray, left_direction: FloatArray, edges: Sequence[FloatArray]
) -> FloatArray:
    """Return each point's least-squares slope along `left_direction` to its two adjacent lanes."""
    left_direction = np.c_[
        left_direction / np.maximum(np.hypot(*left_direction.T), 1e-9)[:, None],
        np.zeros(len(left_direction)),
    ]
    lane_tree = KDTree(center)
    edge_tree = KDTree(np.concatenate([resample_polyline(edge, 0.5) for edge in edges]))
    numerator, denominator = np.zeros((2, len(center)))
    for offset in (-ADJACENT_LANE_OFFSET, ADJACENT_LANE_OFFSET):
        probes = center + offset * left_direction
        distance, index = lane_tree.query(probes, distance_upper_bound=ADJACENT_LANE_TOLERANCE)
        displacement = center[np.minimum(index, len(center) - 1)] - center
        lateral_distance, rise = (displacement * left_direction).sum(axis=1), displacement[:, 2]
        is_separated = edge_tree.query(center + displacement / 2)[0] < abs(lateral_distance) / 2
        is_valid = (
            np.isfinite(distance)
            & ~is_separated
            & (abs(rise) < MAX_CROSS_SLOPE * abs(lateral_distance))
        )
        numerator = numerator + is_valid * rise * lateral_distance
        denominator = denominator + is_valid * lateral_distance**2
    return numerator / np.maximum(denominator, 1e-9)
