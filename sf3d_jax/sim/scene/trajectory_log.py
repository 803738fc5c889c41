"""Recorded trajectories, for log replay and log-following controllers."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import gather_flat, materialize_arrays
from sf3d_jax.core.geometry.vectors import Vec2

LOG_SAMPLE_RATE = 10  # Hz
NO_TRACK = -1


class TrajectoryLog(struct.PyTreeNode):
    """Shared `[track, step]` tables, or a `[vehicle, *batch]` sample of them at one time."""

    position: Vec2  # m, world frame
    heading: Array  # rad, world frame, unwrapped
    speed: Array  # m/s, along the heading
    arc_length: Array  # m along the actor's route
    route_speed: Array  # m/s, smoothed time derivative of `arc_length`
    acceleration: Array  # m/s², time derivative of `route_speed`
    is_valid: Array  # 1 between the first and last record of the track, otherwise 0

    def interpolate_at(self, track_index: Array, sample_time: Array) -> TrajectoryLog:
        step_count = self.speed.shape[1]
        coordinate = jnp.minimum(sample_time * LOG_SAMPLE_RATE, step_count - 1)
        step_index = jnp.minimum(jnp.floor(coordinate), step_count - 2)
        index = materialize_arrays(
            jnp.maximum(track_index, 0) * step_count + step_index.astype(int)
        )

        def interpolate_table(table: Array) -> Array:
            start_value = gather_flat(table, index)
            return start_value + (gather_flat(table, index + 1) - start_value) * (
                coordinate - step_index
            )

        sample = jax.tree.map(interpolate_table, self)
        is_valid = jnp.where((track_index != NO_TRACK) & (sample.is_valid > 0.99), 1.0, 0)
        return materialize_arrays(sample.replace(is_valid=is_valid))
