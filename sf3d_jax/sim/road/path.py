"""Paths sampled at uniform arc length, and the projection of points onto them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from sf3d_jax.core.arrays import gather_flat, materialize_arrays
from sf3d_jax.core.geometry.vectors import Vec2

PATH_SAMPLE_SPACING = 0.5  # m of arc between samples


class PathPoint(struct.PyTreeNode):
    """A point on a path, with the path's tangent and curvature."""

    position: Vec2  # m, world frame
    tangent: Vec2  # unit, world frame
    curvature: Array  # 1/m, positive to the left

    def project_point(self, point: Vec2) -> Vec2:
        """Return the arc length (x) and leftward offset (y) of a nearby `point` from this point."""
        local_point = (point - self.position).seen_from(self.tangent)
        return Vec2(local_point.x, local_point.y - self.curvature * local_point.x**2 / 2)

    def offset_laterally(self, offset: Array) -> PathPoint:
        """Return this point shifted `offset` m to the left, with unchanged curvature."""
        return self.replace(position=self.position + self.tangent.rotate_left() * offset)

    def extrapolate(self, distance: Array) -> PathPoint:
        """Return the point a short `distance` ahead, assuming constant curvature."""
        angle = self.curvature * distance
        return PathPoint(
            self.position + Vec2(distance, angle * distance / 2).rotate_by(self.tangent),
            Vec2(1 - angle**2 / 2, angle).rotate_by(self.tangent),
            self.curvature,
        )


class PathCursor(struct.PyTreeNode):
    """The projection of a vehicle onto a path. Fields are `[vehicle, *batch]`."""

    progress: Array  # m, arc length of the nearest point
    offset: Array  # m, of the vehicle to the left of that point
    nearest: PathPoint


class PathTable(struct.PyTreeNode):
    """Paths shared by all worlds. Each is extrapolated linearly beyond its ends."""

    samples: PathPoint  # [path, sample]

    @staticmethod
    def from_polylines(
        polylines: Sequence[NDArray[np.float64]], min_sample_count: int = 0
    ) -> PathTable:
        """Resample smooth `[point, 2]` polylines on the host to at least `min_sample_count`."""
        max_length = max(compute_arc_lengths(polyline)[-1] for polyline in polylines)
        sample_count = max(int(max_length / PATH_SAMPLE_SPACING) + 3, min_sample_count)
        arc_lengths = np.arange(sample_count) * PATH_SAMPLE_SPACING
        x, y, heading, curvature = np.stack(
            [_resample_polyline(polyline, arc_lengths) for polyline in polylines], axis=1
        )
        position = Vec2(jnp.asarray(x), jnp.asarray(y))
        tangent = Vec2(jnp.asarray(np.cos(heading)), jnp.asarray(np.sin(heading)))
        return PathTable(PathPoint(position, tangent, jnp.asarray(curvature)))

    def sample_point(self, path: Array | int, progress: Array) -> PathPoint:
        """Return the point at arc length `progress` (m) on each `path`."""
        point, residual = sample_path_tables(self.samples, path, progress)
        return point.extrapolate(residual)

    def project_point(self, path: Array | int, point: Vec2, progress: Array) -> PathCursor:
        """Project `point` onto `path`, from an estimate `progress` accurate to a few meters."""
        estimate = self.sample_point(path, progress)
        local_point = materialize_arrays(estimate.project_point(point))
        return PathCursor(
            progress + local_point.x, local_point.y, estimate.extrapolate(local_point.x)
        )


def sample_path_tables[Tree](
    tables: Tree, path: Array | int, progress: Array
) -> tuple[Tree, Array]:
    """Return the sample of `[path, sample]` tables nearest to `progress`, and the residual in m."""
    sample_count = jax.tree.leaves(tables)[0].shape[1]
    sample_index = jnp.clip(jnp.floor(progress / PATH_SAMPLE_SPACING + 0.5), 0, sample_count - 1)
    index = materialize_arrays(path * sample_count + sample_index.astype(int))
    nearest_sample = materialize_arrays(
        jax.tree.map(lambda table: gather_flat(table, index), tables)
    )
    return nearest_sample, progress - sample_index * PATH_SAMPLE_SPACING


def compute_arc_lengths(polyline: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.concatenate([[0.0], np.cumsum(np.hypot(*np.diff(polyline, axis=0).T))])


def _resample_polyline(
    polyline: NDArray[np.float64], arc_lengths: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return rows of x, y, heading and curvature at `arc_lengths`."""
    vertex_lengths = compute_arc_lengths(polyline)
    segments = np.diff(polyline, axis=0)
    headings = np.unwrap(np.arctan2(segments[:, 1], segments[:, 0]))
    heading = np.interp(arc_lengths, (vertex_lengths[1:] + vertex_lengths[:-1]) / 2, headings)
    overshoot = np.maximum(arc_lengths - vertex_lengths[-1], 0.0)
    curvature = np.gradient(heading, PATH_SAMPLE_SPACING)
    curvature[[0, -1]] = 0.0
    x = np.interp(arc_lengths, vertex_lengths, polyline[:, 0]) + overshoot * np.cos(heading)
    y = np.interp(arc_lengths, vertex_lengths, polyline[:, 1]) + overshoot * np.sin(heading)
    return np.stack([x, y, heading, curvature])
