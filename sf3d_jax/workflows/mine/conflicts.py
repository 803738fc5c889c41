"""Pairwise time to collision, headway and post-encroachment time.

A k-d tree per block of frames finds candidate pairs in time linear in the log's length.
The simulator's measures then evaluate each pair as a two-actor world.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from sf3d_jax.core.geometry.boxes import (
    NO_COLLISION_TIME,
    OrientedBox,
    compute_time_to_collision,
    is_on_same_level,
)
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import BoolArray, ComplexArray, FloatArray, IntArray
from sf3d_jax.errors import InputError
from sf3d_jax.sim.scene.trajectory_log import LOG_SAMPLE_RATE
from sf3d_jax.sim.surrogate_measures import MAX_HEADWAY, compute_time_headway
from sf3d_jax.tasks.maps.builder import DEFAULT_ACTOR_HEIGHT, MAX_ACTOR_COUNT
from sf3d_jax.workflows.mine.track_table import MIN_MOVING_SPEED, NO_ROW, TrackTable

ROWS_PER_TREE = 4096  # rows per k-d tree
PAIR_BATCH_SIZE = 2048  # pairs per compiled call
MIN_CROSSING_SINE = 0.5  # sine of the minimum angle between crossing paths, 30°


@dataclass(frozen=True)
class ConflictMeasure:
    """A measure's value per track table row, and the row of the other actor involved."""

    value: FloatArray  # [row] s; infinite without a conflict
    other_row: IntArray  # [row]; `NO_ROW` without a conflict

    @staticmethod
    def create_empty(row_count: int) -> ConflictMeasure:
        return ConflictMeasure(np.full(row_count, np.inf), np.full(row_count, NO_ROW))

    def update_minimum(self, row: IntArray, other_row: IntArray, value: FloatArray) -> None:
        np.minimum.at(self.value, row, value)
        is_minimum = value == self.value[row]
        self.other_row[row[is_minimum]] = other_row[is_minimum]


def compute_ttc_and_headway(
    track_table: TrackTable, horizon: float
) -> tuple[ConflictMeasure, ConflictMeasure]:
    """Compute each vehicle's time to collision and headway, exact up to `horizon` (s).

    A conflict between two vehicles is assigned to the one with the higher closing speed. Adjacent
    actors must also collide along their smoothed courses, which filters out lateral oscillation.
    """
    ttc = ConflictMeasure.create_empty(len(track_table))
    headway = ConflictMeasure.create_empty(len(track_table))
    if (actor_count := np.bincount(track_table.frame, minlength=1).max()) > MAX_ACTOR_COUNT:
        raise InputError(
            f"has {actor_count:,} simultaneous actors; the limit is {MAX_ACTOR_COUNT:,}"
        )
    midpoint = track_table.position + track_table.velocity * (horizon / 2)
    radius = _compute_radius(track_table) + track_table.speed * (horizon / 2)
    smoothed_table = replace(track_table, velocity=track_table.speed * track_table.course)
    for pair in _find_candidate_pairs(
        track_table, np.arange(len(track_table)), midpoint, radius, 0
    ):
        pair = pair[:, track_table.is_vehicle[pair].any(axis=0)]
        ttc_values, headways = _measure_pairs(track_table, pair)
        is_adjacent = (
            (ttc_values < horizon)
            & (headways >= MAX_HEADWAY).all(axis=0)
            & ~_is_crossing(track_table, pair)
        )
        ttc_values[is_adjacent] += NO_COLLISION_TIME * (
            _measure_pairs(smoothed_table, pair[:, is_adjacent])[0] >= horizon
        )
        separation = np.diff(track_table.position[pair], axis=0) * [[1], [-1]]
        closing_speed = np.where(
            track_table.is_vehicle[pair],
            (track_table.velocity[pair] / _normalize_vector(separation)).real,
            -np.inf,
        )
        row, other_row = np.where(closing_speed[0] >= closing_speed[1], pair, pair[::-1])[
            :, ttc_values < horizon
        ]
        ttc.update_minimum(row, other_row, ttc_values[ttc_values < horizon])
        is_following = (headways < min(horizon, MAX_HEADWAY)) & track_table.is_vehicle[pair]
        is_following &= track_table.speed[pair] > MIN_MOVING_SPEED
        headway.update_minimum(pair[is_following], pair[::-1][is_following], headways[is_following])
    return ttc, headway


def compute_post_encroachment_time(track_table: TrackTable, horizon: float) -> ConflictMeasure:
    """Return, per row, the time since a crossing actor left the area that it occupies."""
    measure = ConflictMeasure.create_empty(len(track_table))
    moving_rows = np.flatnonzero(track_table.speed > MIN_MOVING_SPEED / 2)
    for pair in _find_candidate_pairs(
        track_table,
        moving_rows,
        track_table.position,
        _compute_radius(track_table),
        int(horizon * LOG_SAMPLE_RATE) + 1,
    ):
        is_candidate = _is_crossing(track_table, pair) & track_table.is_vehicle[pair].any(axis=0)
        is_candidate &= track_table.track_index[pair[0]] != track_table.track_index[pair[1]]
        candidates = pair[:, is_candidate]
        first_rows, second_rows = candidates[:, _measure_pairs(track_table, candidates)[0] == 0]
        # Subtract one frame: on average, the first actor leaves half a frame after its sample
        # and the second arrives half a frame before its sample.
        lag_frames = np.maximum(
            track_table.frame[second_rows] - track_table.frame[first_rows] - 1, 0
        )
        measure.update_minimum(second_rows, first_rows, lag_frames / LOG_SAMPLE_RATE)
    return measure


def _is_crossing(track_table: TrackTable, pair: IntArray) -> BoolArray:
    direction = track_table.travel_direction
    return abs((direction[pair[0]] / direction[pair[1]]).imag) > MIN_CROSSING_SINE


def _compute_radius(track_table: TrackTable) -> FloatArray:
    return np.hypot(track_table.length, track_table.width) / 2


def _normalize_vector(vector: ComplexArray) -> ComplexArray:
    return np.exp(1j * np.angle(vector))


def _find_candidate_pairs(
    track_table: TrackTable,
    rows: IntArray,
    center: ComplexArray,
    radius: FloatArray,
    max_frame_lag: int,
) -> Iterator[IntArray]:
    """Yield `[2, pair]` blocks of `rows` whose discs overlap within `max_frame_lag` frames."""
    rows = rows[np.argsort(track_table.frame[rows], kind="stable")]
    frame = track_table.frame[rows]
    for start_index in range(0, len(rows), ROWS_PER_TREE):
        last_frame = frame[start_index : start_index + ROWS_PER_TREE][-1] + max_frame_lag
        block = rows[start_index : np.searchsorted(frame, last_frame, "right")]
        max_distance = 2 * radius[block].max()
        coordinates = np.c_[
            center[block].real,
            center[block].imag,
            track_table.frame[block] * max_distance / (max_frame_lag + 0.5),
        ]
        pair = KDTree(coordinates).query_pairs(max_distance, p=np.inf, output_type="ndarray").T
        pair = block[pair[:, pair[0] < ROWS_PER_TREE]]
        yield pair[:, abs(center[pair[0]] - center[pair[1]]) <= radius[pair].sum(axis=0)]


def _measure_pairs(track_table: TrackTable, pairs: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return the time to collision, `[pair]`, and each actor's headway, `[2, pair]`."""
    pair_count = pairs.shape[1]
    padded_pairs = np.pad(pairs, [(0, 0), (0, -pair_count % PAIR_BATCH_SIZE)]).reshape(
        2, -1, PAIR_BATCH_SIZE
    )
    batch_results = [
        _measure_boxes(_build_boxes(track_table, pair)) for pair in padded_pairs.swapaxes(0, 1)
    ]
    measures = np.concatenate([np.zeros((3, 0)), *batch_results], axis=1)[:, :pair_count]
    return measures[0], measures[1:]


def _build_boxes(track_table: TrackTable, pair: IntArray) -> OrientedBox:
    """Build boxes relative to the first actor of each pair, to preserve float32 precision."""

    def to_vec2(points: ComplexArray) -> Vec2:
        return Vec2(points.real, points.imag)  # type: ignore[arg-type]

    position = track_table.position[pair]
    z = np.nan_to_num(track_table.z[pair] - track_table.z[pair[0]])
    return OrientedBox(
        centre=to_vec2(position - position[0]),
        heading=to_vec2(track_table.heading[pair]),
        velocity=to_vec2(track_table.velocity[pair]),
        half_length=track_table.length[pair] / 2,  # type: ignore[arg-type]
        half_width=track_table.width[pair] / 2,  # type: ignore[arg-type]
        bottom=z,
        top=z + DEFAULT_ACTOR_HEIGHT,
        slope=to_vec2(track_table.travel_direction[pair] * np.nan_to_num(track_table.grade[pair])),
    )


@jax.jit
def _measure_boxes(box: OrientedBox) -> Array:
    first_box, second_box = (jax.tree.map(lambda field: field[index], box) for index in (0, 1))  # noqa: B023
    ttc = jnp.where(
        is_on_same_level(first_box, second_box),
        compute_time_to_collision(first_box, second_box),
        NO_COLLISION_TIME,
    )
    headway = compute_time_headway(box, box.heading, jnp.ones(box.top.shape, bool), NeighborList())
    return jnp.concatenate([ttc[None], headway])
