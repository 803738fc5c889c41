"""Point samples of a map's surface with their tangent planes, and polyline utilities."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.source import Lane, LaneUse
from sf3d_jax.sim.road.path import compute_arc_lengths

MAX_SAMPLE_SPACING = 1.0  # m
MIN_SAMPLED_LANE_WIDTH = 0.05  # m, narrower lane sections are not sampled
MIN_TILT_COSINE = 0.1  # of the angle between the surface normal and the vertical
MAX_CROSS_SECTION_SAMPLES = 64
USE_DRIVING, USE_PAVED, USE_OTHER = range(3)  # indices of the `LaneUse` values


@dataclass(frozen=True)
class SurfaceSamples:
    """Points on the lanes of a map, about 1 m apart."""

    position: FloatArray  # [sample, 3] m
    slope: FloatArray  # [sample, 2] dz/dx and dz/dy
    direction: FloatArray  # [sample, 2] unit direction of travel
    half_width: FloatArray  # [sample] m, horizontal, of the strip that the sample represents
    friction: FloatArray  # [sample]
    lane_index: NDArray[np.int_]  # [sample] index into the lanes
    lane_use: NDArray[np.int_]  # [sample] USE_DRIVING, USE_PAVED or USE_OTHER

    @staticmethod
    def from_lanes(lanes: Sequence[Lane]) -> SurfaceSamples:
        lane_fields = [_sample_lane(lane, index) for index, lane in enumerate(lanes)]
        empty_fields = [
            np.zeros((0, 3)),
            *np.zeros((2, 0, 2)),
            *np.zeros((2, 0)),
            *np.zeros((2, 0), int),
        ]
        return SurfaceSamples(*map(np.concatenate, zip(empty_fields, *lane_fields, strict=True)))

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, selection: Any) -> SurfaceSamples:
        fields = dataclasses.fields(self)
        return SurfaceSamples(*(getattr(self, field.name)[selection] for field in fields))

    @cached_property
    def kd_tree(self) -> KDTree:
        return KDTree(self.position, balanced_tree=False)

    @cached_property
    def planar_kd_tree(self) -> KDTree:
        return KDTree(self.position[:, :2], balanced_tree=False)


def resample_polyline(table: FloatArray, step: float) -> FloatArray:
    """Resample `table` uniformly, at most `step` (m) apart along its first two columns (x, y)."""
    arc_lengths = compute_arc_lengths(table[:, :2])
    stations = np.linspace(0, arc_lengths[-1], max(int(np.ceil(arc_lengths[-1] / step)), 1) + 1)
    return np.stack([np.interp(stations, arc_lengths, column) for column in table.T], axis=1)


def find_true_runs(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the start and exclusive end of each run of True in `mask`, as `[run, 2]`."""
    return np.flatnonzero(np.diff(np.r_[False, mask, False])).reshape(-1, 2)


def smooth_rows(rows: FloatArray, sigma: float) -> FloatArray:
    """Apply a Gaussian filter of `sigma` rows. Odd reflection preserves a straight line's ends."""
    radius = int(4 * sigma) + 1
    padding = [(radius, radius)] + [(0, 0)] * (rows.ndim - 1)
    padded_rows = np.pad(rows, padding, "reflect", reflect_type="odd")
    return gaussian_filter1d(padded_rows, sigma, axis=0)[radius:-radius]


def _sample_lane(lane: Lane, index: int) -> list[np.ndarray]:
    """Return the fields of `SurfaceSamples` for `lane`, whose lane index is `index`."""
    arc_lengths = compute_arc_lengths(lane.centerline[:, :2])
    width_vectors = lane.left - lane.right
    row_count = max(int(np.ceil(arc_lengths[-1] / MAX_SAMPLE_SPACING)), 1)
    stations = (np.arange(row_count) + 0.5) * (arc_lengths[-1] / row_count)
    section = np.clip(np.searchsorted(arc_lengths, stations) - 1, 0, len(arc_lengths) - 2)
    section_length = np.maximum(np.diff(arc_lengths)[section], 1e-9)
    # Bilinear coordinates in each section: u runs along the lane, and v from right to left.
    u = ((stations - arc_lengths[section]) / section_length)[:, None, None]
    width_in_samples = np.ceil(np.linalg.norm(width_vectors, axis=1).max() / MAX_SAMPLE_SPACING)
    column_count = int(np.clip(width_in_samples, 1, MAX_CROSS_SECTION_SAMPLES))
    v = ((np.arange(column_count) + 0.5) / column_count)[:, None]

    start_points, end_points = (
        lane.right[row, None] + width_vectors[row, None] * v for row in (section, section + 1)
    )
    width_vector = width_vectors[section, None] * (1 - u) + width_vectors[section + 1, None] * u
    normal = np.cross(end_points - start_points, width_vector)
    width = np.broadcast_to(np.linalg.norm(width_vector[..., :2], axis=-1), normal.shape[:2])
    is_below_max_tilt = abs(normal[..., 2]) > MIN_TILT_COSINE * np.linalg.norm(normal, axis=-1)
    is_valid = (width > MIN_SAMPLED_LANE_WIDTH) & is_below_max_tilt
    normal = normal[is_valid]
    tangent = (end_points - start_points)[..., :2][is_valid]
    ones = np.ones(is_valid.sum(), int)
    return [
        (start_points + (end_points - start_points) * u)[is_valid],
        -normal[:, :2] / normal[:, 2:],
        tangent / np.linalg.norm(tangent, axis=1, keepdims=True),
        width[is_valid] / (2 * column_count),
        np.broadcast_to(lane.friction[section, None], is_valid.shape)[is_valid],
        ones * index,
        ones * get_args(LaneUse).index(lane.use),
    ]
