"""The surface probe: height, friction and slope at a point of a map."""

from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from sf3d_jax.core.config.base import Coordinate, Settings
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.formats.loader import read_source
from sf3d_jax.sim.road.raster import TOP_LEVEL
from sf3d_jax.tasks.maps.builder import build_reference_condition
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap
from sf3d_jax.tasks.maps.terrain import find_layer_starts

LANE_SEARCH_RADIUS = 0.8  # m, horizontal distance from a sample


class _SurfaceProbeSettings(Settings):
    x: Coordinate
    """x coordinate in m."""
    y: Coordinate
    """y coordinate in m."""
    z: Coordinate | None = None
    """Height in m that selects among overlapping roads."""


@dataclass(frozen=True)
class SurfaceProbeResult:
    z: float  # m, in the file's coordinates
    mu: float
    slope: tuple[float, float]  # rise per meter along x and y
    lane: str | None  # None outside the lanes, where the terrain is synthetic
    levels: list[float]  # m, the heights of all roads at this point, ascending


def probe_surface(
    file: str | Path, x: float, y: float, z: float | None = None, index: int = 0
) -> SurfaceProbeResult:
    """Sample the road surface at a point, in the file's coordinates.

    Args:
        file: Map path.
        x: x coordinate in m.
        y: y coordinate in m.
        z: Height in m that selects the nearest of overlapping roads; the highest if None.
        index: Scene index within `file`.

    Returns:
        The height, friction, slope and lane at the point.

    Raises:
        InputError: If an argument is invalid.
    """
    query = _SurfaceProbeSettings.parse({"x": x, "y": y, "z": z})
    preprocessed_map = PreprocessedMap(read_source(file, index))
    point = np.array([query.x, query.y]) - preprocessed_map.origin[:2]
    samples = preprocessed_map.samples
    nearby_indices = samples.planar_kd_tree.query_ball_point(point, LANE_SEARCH_RADIUS)
    nearby_samples = samples[np.array(nearby_indices, int)]
    nearby_samples = nearby_samples[np.argsort(nearby_samples.position[:, 2])]
    layers = np.split(
        np.arange(len(nearby_samples)), find_layer_starts(nearby_samples.position[:, 2])
    )
    distances = np.linalg.norm(nearby_samples.position[:, :2] - point, axis=1)
    nearest_samples = nearby_samples[
        [layer[distances[layer].argmin()] for layer in layers if len(layer)]
    ]

    level = nearest_samples.position[:, 2] if len(nearest_samples) else np.array([TOP_LEVEL])
    position = Vec2(*(point[:, None] + 0 * level))
    sample_surface = jax.jit(
        lambda road, position, level: (
            road.sample_height(position, level),
            road.sample_friction(position, level=level),
        )
    )
    (height, gradient), mu = jax.device_get(
        sample_surface(build_reference_condition([preprocessed_map]), position, level)
    )
    heights = (height.astype(float) + preprocessed_map.origin[2]).round(4)
    level_index = -1 if query.z is None else abs(heights - query.z).argmin()
    lane_index = nearest_samples.lane_index[level_index] if len(nearest_samples) else -1
    return SurfaceProbeResult(
        float(heights[level_index]),
        round(float(mu[level_index]), 5),
        (round(float(gradient.x[level_index]), 5), round(float(gradient.y[level_index]), 5)),
        preprocessed_map.source.lanes[lane_index].name if lane_index >= 0 else None,
        heights.tolist(),
    )
