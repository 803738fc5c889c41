"""Matching of actors to lanes, giving lane offset, friction and grade."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from sf3d_jax.core.types import ComplexArray, FloatArray
from sf3d_jax.formats.source import Lane
from sf3d_jax.tasks.maps.surface_samples import MAX_SAMPLE_SPACING, resample_polyline
from sf3d_jax.workflows.mine.track_table import TrackTable

HEADING_WEIGHT = 3.0  # m/rad, weight of the heading in the nearest-lane search
MIN_LANE_WIDTH = 2.0  # m; narrower parts of a tapering lane are ignored
MAX_LANE_OFFSET = 1.5  # lane widths from the nearest centerline


@dataclass(frozen=True)
class LaneMatch:
    """Lane properties per track table row; NaN if no lane matches the position and heading."""

    lane_offset: FloatArray  # lane widths to the left of the nearest centerline
    friction: FloatArray
    grade: FloatArray


class LaneMatcher:
    """A nearest-neighbor index of the centerlines of a map's driving lanes."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.lanes = lanes
        lane_samples = [_sample_lane(lane) for lane in lanes if lane.use == "driving"]
        table = np.concatenate([np.zeros((0, 6)), *lane_samples])
        table = table[table[:, 3] > MIN_LANE_WIDTH]
        x, y, heading, self._width, self._friction, self._grade = table.T
        self._center = x + 1j * y
        self._tangent = np.exp(1j * heading)
        self._tree = KDTree(_build_features(self._center, self._tangent))

    def match_lanes(self, track_table: TrackTable) -> LaneMatch:
        if not len(self._center):
            return LaneMatch(*np.full((3, len(track_table)), np.nan))
        _, nearest_indices = self._tree.query(
            _build_features(track_table.position, track_table.heading)
        )
        displacement = (track_table.position - self._center[nearest_indices]) / self._tangent[
            nearest_indices
        ]
        offset = displacement.imag / self._width[nearest_indices]
        is_matched = (abs(displacement.real) < 1.5 * MAX_SAMPLE_SPACING) & (
            abs(offset) < MAX_LANE_OFFSET
        )
        is_matched &= (track_table.heading / self._tangent[nearest_indices]).real > 0.5
        return LaneMatch(
            *np.where(
                is_matched,
                [offset, self._friction[nearest_indices], self._grade[nearest_indices]],
                np.nan,
            )
        )


def _build_features(position: ComplexArray, direction: ComplexArray) -> FloatArray:
    return np.c_[
        position.real,
        position.imag,
        HEADING_WEIGHT * direction.real,
        HEADING_WEIGHT * direction.imag,
    ]


def _sample_lane(lane: Lane) -> FloatArray:
    width = np.linalg.norm((lane.left - lane.right)[:, :2], axis=1)
    table = resample_polyline(np.c_[lane.centerline, width, lane.friction], MAX_SAMPLE_SPACING)
    dx, dy, dz = np.gradient(table[:, :3], axis=0).T
    grade = dz / np.maximum(np.hypot(dx, dy), 1e-9)
    return np.c_[table[:, :2], np.arctan2(dy, dx), table[:, 3:], grade]
