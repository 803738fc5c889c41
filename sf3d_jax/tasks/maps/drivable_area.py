"""The lateral bounds of the drivable area along a line."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from sf3d_jax.core.types import FloatArray
from sf3d_jax.tasks.maps.surface_samples import (
    USE_DRIVING,
    USE_OTHER,
    SurfaceSamples,
    resample_polyline,
)

MAX_SEARCH_DISTANCE = 15.0  # m, lateral
PROBE_OFFSETS = np.arange(0.5, MAX_SEARCH_DISTANCE + 0.1, 0.5)  # m, lateral
LANE_HIT_RADIUS = 0.85  # m, maximum distance from a probe to a surface sample
EDGE_HIT_RADIUS = 0.4  # m, maximum distance from a probe to an edge point
# Curb heights vary, so z is scaled to match edges up to 4 m above or below a probe.
EDGE_DISTANCE_SCALE = np.array([1, 1, 0.1])
MIN_SAME_DIRECTION_COSINE = 0.7  # between the headings of two lanes of one carriageway


class DrivableArea:
    """The area within `edges` if there are any, and otherwise the area of the paved lanes."""

    def __init__(self, samples: SurfaceSamples, edges: Sequence[FloatArray]) -> None:
        self._paved_samples = samples[samples.lane_use != USE_OTHER]
        self._edge_tree = None
        if edges:
            polylines = [resample_polyline(edge, EDGE_HIT_RADIUS / 2) for edge in edges]
            points = np.concatenate(polylines)
            self._edge_tree = KDTree(points * EDGE_DISTANCE_SCALE, balanced_tree=False)

    def compute_roadway_bounds(
        self, center: FloatArray, left_direction: FloatArray, half_width: FloatArray
    ) -> FloatArray:
        """Return the `Roadway` fields as `[point, 5]` (m) for a lane with `half_width` (m).

        `center` is the lane's centerline, `[point, 3]`. `left_direction` is the lateral direction
        in the road plane, `[point, 3]`, and need not be normalized.
        """
        left_direction = left_direction / np.linalg.norm(left_direction, axis=1, keepdims=True)
        (road_right, carriageway_right), (road_left, carriageway_left) = (
            np.maximum(self._probe_side(center, left_direction, sign), half_width)
            for sign in (-1, 1)
        )
        divider = np.where(road_left >= road_right, half_width, -half_width)
        columns = [-road_right, road_left, -carriageway_right, carriageway_left, divider]
        return np.stack(columns, axis=1)

    def _probe_side(
        self, center: FloatArray, left_direction: FloatArray, sign: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return the distances to the road edge and the carriageway edge. `sign` 1 is left."""
        normal = left_direction[:, None, :2] / np.linalg.norm(
            left_direction[:, None, :2], axis=-1, keepdims=True
        )
        probes = center[:, None] + sign * PROBE_OFFSETS[:, None] * left_direction[:, None]

        def compute_offset(points: FloatArray) -> FloatArray:
            return sign * ((points[..., :2] - center[:, None, :2]) * normal).sum(axis=-1)

        road_extent = carriageway_extent = np.zeros(len(center))
        if len(paved_samples := self._paved_samples):
            distance, index = paved_samples.kd_tree.query(
                probes, distance_upper_bound=LANE_HIT_RADIUS
            )
            index = np.minimum(index, len(paved_samples) - 1)
            is_paved = np.isfinite(distance)
            extent = compute_offset(paved_samples.position[index]) + paved_samples.half_width[index]
            heading = paved_samples.direction[index]
            cosine = heading[..., 0] * normal[..., 1] - heading[..., 1] * normal[..., 0]
            is_driving_lane = is_paved & (paved_samples.lane_use[index] == USE_DRIVING)
            is_carriageway = is_driving_lane & (cosine > MIN_SAME_DIRECTION_COSINE)
            road_extent, carriageway_extent = (
                np.where(np.logical_and.accumulate(mask, axis=1), extent, 0).max(axis=1)
                for mask in (is_paved, is_carriageway)
            )
        if self._edge_tree is not None:
            distance, index = self._edge_tree.query(
                probes * EDGE_DISTANCE_SCALE, distance_upper_bound=EDGE_HIT_RADIUS
            )
            offset = compute_offset(self._edge_tree.data[np.minimum(index, self._edge_tree.n - 1)])
            road_extent = np.where(np.isfinite(distance), offset, MAX_SEARCH_DISTANCE).min(axis=1)
        return road_extent, np.minimum(carriageway_extent, road_extent)
