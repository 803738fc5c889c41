"""Polygons of lanes, friction patches and water patches, colored by friction coefficient."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, TypedDict

import jax
import numpy as np
from matplotlib.colors import to_hex, to_rgb
from scipy.spatial import KDTree

from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.formats.source import Lane, LaneUse
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.patches import FrictionPatch
from sf3d_jax.tasks.maps.surface_samples import find_true_runs, resample_polyline
from sf3d_jax.workflows.plotting.style import ASPHALT_COLOR, ICE_COLOR, LANE_COLORS

WATER_COLOR = "#4f8fc9"
POINT_SPACING = 2.0  # m between the points of a map's polylines
DASH_PERIOD = 12.0  # m between the starts of consecutive lane marking dashes

# Each lane's use and its `[point, 9]` table: (x, y, z) of the centerline, left and right borders.
LaneSamples = list[tuple[LaneUse, np.ndarray]]


class ColoredPolygon(TypedDict):
    points: np.ndarray  # [point, 2] m, a polygon in the world frame
    color: str


def select_nearby_lanes(
    lanes: Sequence[Lane], points: np.ndarray, max_distance: float
) -> LaneSamples:
    """Return the parts of `lanes` within `max_distance` m of any of `points`, in drawing order."""
    tree = KDTree(points)

    def clip_lane(lane: Lane) -> np.ndarray:
        table = resample_polyline(np.c_[lane.centerline, lane.left, lane.right], POINT_SPACING)
        nearby_indices = np.flatnonzero(tree.query(table[:, :2])[0] < max_distance)
        return (
            table[nearby_indices[0] : nearby_indices[-1] + 1] if len(nearby_indices) else table[:0]
        )

    tables = [(lane.use, table) for lane in lanes if len(table := clip_lane(lane)) > 1]
    # Driving lanes are drawn over other lanes, and higher lanes over lower ones.
    return sorted(tables, key=lambda entry: entry[1][:, 2].mean() - (entry[0] != "driving"))


def iter_lane_polygons(
    lanes: LaneSamples, condition: Condition, is_dashed: bool = False
) -> Iterator[ColoredPolygon]:
    """Yield each lane's sections of equal friction at 14 m/s, and its left border marking."""
    if not lanes:
        return
    x, y, level = np.concatenate([table[:, :3] for _, table in lanes]).T[..., None]
    unpatched_condition = condition.replace(
        patches=condition.patches.replace(mu=0 * condition.patches.mu + 1)
    )
    sample_friction = jax.jit(
        lambda road, point, level: road.sample_friction(point, None, 14.0, level)
    )
    friction = sample_friction(unpatched_condition, Vec2(x, y), level)
    lane_ends = np.cumsum([len(table) for _, table in lanes])
    lane_frictions = np.split(np.round(friction[:, 0], 1), lane_ends[:-1])
    for (lane_use, table), mu in zip(lanes, lane_frictions, strict=True):
        left, right = table[:, 3:5], table[:, 6:8]
        for run_indices in np.split(np.arange(len(table)), np.flatnonzero(np.diff(mu)) + 1):
            point_slice = slice(run_indices[0], run_indices[-1] + 2)
            color = _tint_by_friction(
                LANE_COLORS[lane_use], mu[run_indices[0]] if lane_use != "other" else 1.0
            )
            yield {
                "points": np.concatenate([left[point_slice], right[point_slice][::-1]]),
                "color": color,
            }
        if lane_use == "driving":
            width = np.maximum(np.linalg.norm(right - left, axis=1, keepdims=True), 0.1)
            marking_edge = left + (right - left) * 0.1 / width
            for point_slice in _compute_dash_slices(left) if is_dashed else [slice(None)]:
                points = np.concatenate([left[point_slice], marking_edge[point_slice][::-1]])
                yield {"points": points, "color": "#ffffff"}


def _compute_dash_slices(polyline: np.ndarray) -> list[slice]:
    """Return the index slices of the dashes along `polyline`.

    The phase depends on the world position, so lanes that share a border get the same dashes
    regardless of their direction.
    """
    points = polyline @ [1, 1j]
    direction = np.exp(1j * ((np.angle(np.diff(points)) + 1) % np.pi - 1))
    distances = ((points[1:] + points[:-1]) / 2 / direction).real
    return [
        slice(start_index, end_index + 1)
        for start_index, end_index in find_true_runs(distances % DASH_PERIOD < DASH_PERIOD / 3)
    ]


def iter_patch_polygons(condition: Condition) -> Iterator[ColoredPolygon]:
    def iter_patches(patches: FrictionPatch) -> Iterator[Any]:
        patches = jax.tree.map(np.ravel, jax.device_get(patches))  # the batch has a single world
        for index in np.flatnonzero(patches.half_size.x):
            yield jax.tree.map(itemgetter(index), patches)

    for patch in iter_patches(condition.patches):
        yield {
            "points": _build_outline(patch),
            "color": _tint_by_friction(ASPHALT_COLOR, patch.mu),
        }
    if water := condition.water:
        for water_patch in iter_patches(water.pools.replace(mu=water.depths)):
            yield {
                "points": _build_outline(water_patch),
                "color": WATER_COLOR if water_patch.mu else ASPHALT_COLOR,
            }


def _build_outline(patch: Any) -> np.ndarray:
    if patch.is_disc:
        outline = patch.half_size.x * np.exp(2j * np.pi * np.arange(32) / 32)
    else:
        longitudinal_signs, lateral_signs = np.array([[1, 1, -1, -1], [1, -1, -1, 1]])
        outline = longitudinal_signs * patch.half_size.x + 1j * lateral_signs * patch.half_size.y
    points = complex(patch.center.x, patch.center.y) + outline * complex(patch.axis.x, patch.axis.y)
    return np.stack([points.real, points.imag], axis=-1)


def _tint_by_friction(color: str, mu: Any) -> str:
    ice_fraction = float(np.clip(1 - mu, 0, 1))
    rgb = (1 - ice_fraction) * np.array(to_rgb(color)) + ice_fraction * np.array(to_rgb(ICE_COLOR))
    return to_hex(tuple(rgb))
