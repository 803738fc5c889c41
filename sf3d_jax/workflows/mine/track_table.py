"""A scene's tracks as one smoothed table at 10 Hz. Planar points are complex numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.ndimage import correlate1d

from sf3d_jax.core.types import BoolArray, ComplexArray, FloatArray, IntArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.source import Source, Track
from sf3d_jax.formats.validation import MAX_TIME
from sf3d_jax.sim.scene.trajectory_log import LOG_SAMPLE_RATE

MAX_TRACK_ROWS = 10_000_000  # per scene
MAX_TIME_GAP = 1.05  # s; a longer gap splits a track
MAX_FRAMES = int(MAX_TIME * LOG_SAMPLE_RATE) + 1
MIN_MOVING_SPEED = 1.0  # m/s; at lower speeds, noise dominates the direction of travel
COURSE_WINDOW_FACTOR = 3  # ratio of the course window to the smoothing window
NO_ROW = -1


@dataclass(frozen=True)
class Clip:
    """One scene of a log or one world of a rollout, with its provenance."""

    source: Source
    file: str = ""
    controller: str | None = None
    condition: str | None = None
    world: int | None = None
    friction: tuple[FloatArray, ...] | None = None  # per track and step; None uses lane friction
    origin: complex = 0j  # m, added to positions in the output

    @property
    def display_name(self) -> str:
        parts = self.source.name, self.condition, self.world
        return ", ".join(str(part) for part in parts if part is not None)


@dataclass(frozen=True)
class TrackTable:
    """Actor states at 10 Hz, sorted by track and then frame. Arrays have shape `[row]`."""

    tracks: tuple[Track, ...]
    track_index: IntArray
    frame: IntArray
    position: ComplexArray  # m
    velocity: ComplexArray  # m/s
    heading: ComplexArray  # unit vector
    course: ComplexArray  # unit vector, direction of travel over a longer window
    z: FloatArray  # m, or NaN
    grade: FloatArray  # rise per meter of travel, or NaN
    acceleration: FloatArray  # m/s², derivative of the speed
    lateral_acceleration: FloatArray  # m/s², to the left of travel
    friction: FloatArray  # or NaN
    short_segment_count: int  # track segments too short to smooth, which have zero acceleration

    def __len__(self) -> int:
        return len(self.track_index)

    @cached_property
    def speed(self) -> FloatArray:
        return abs(self.velocity)

    @cached_property
    def travel_direction(self) -> ComplexArray:
        """Return the unit velocity vector, or the heading at low speed."""
        is_moving = self.speed > MIN_MOVING_SPEED
        return np.where(
            is_moving, self.velocity / np.maximum(self.speed, MIN_MOVING_SPEED), self.heading
        )

    @cached_property
    def length(self) -> FloatArray:
        return self.broadcast_to_rows([track.length for track in self.tracks])

    @cached_property
    def width(self) -> FloatArray:
        return self.broadcast_to_rows([track.width for track in self.tracks])

    @cached_property
    def is_vehicle(self) -> BoolArray:
        return self.broadcast_to_rows([track.kind == "vehicle" for track in self.tracks]).astype(
            bool
        )

    @cached_property
    def _keys(self) -> IntArray:
        return self.track_index * MAX_FRAMES + self.frame

    def broadcast_to_rows(self, track_values: list[Any]) -> Any:
        return np.array(track_values)[self.track_index]

    def find_row(self, track: Any, frame: Any) -> Any:
        """Return the row of `track` at `frame`, or `NO_ROW` if there is none."""
        row = np.minimum(np.searchsorted(self._keys, track * MAX_FRAMES + frame), len(self) - 1)
        return np.where((self.track_index[row] == track) & (self.frame[row] == frame), row, NO_ROW)


def build_track_table(clip: Clip, smoothing: float) -> TrackTable:
    """Resample the tracks of `clip` and apply a Savitzky-Golay filter over `smoothing` (s).

    Each acceleration is the minmod of two estimates, from positions and from logged speeds or
    headings, so a glitch in only one signal does not produce an event.
    """
    tracks = clip.source.tracks
    segments = _split_tracks(tracks)
    segment_lengths = np.array([len(frames) for _, frames in segments], int)
    table = np.concatenate(
        [np.zeros((7, 0)), *(_resample_track(clip, *segment) for segment in segments)], axis=1
    )
    frame, x, y, z, heading, logged_speed, friction = table
    half_window = max(round(smoothing * LOG_SAMPLE_RATE / 2), 1)
    end_rows = np.cumsum(segment_lengths)
    first_row, last_row = (
        np.repeat(end_rows - segment_lengths, segment_lengths),
        np.repeat(end_rows - 1, segment_lengths),
    )
    is_smoothed = last_row - first_row >= 2 * half_window
    row = np.arange(len(frame))
    center_row = np.where(
        is_smoothed, np.clip(row, first_row + half_window, last_row - half_window), row
    )
    time_offset = (row - center_row) / LOG_SAMPLE_RATE
    window_times = np.arange(-half_window, half_window + 1) / LOG_SAMPLE_RATE

    def fit_parabola(values: Any) -> tuple[Any, Any, Any]:
        """Return the smoothed `values` and their first and second derivatives."""
        weights = np.linalg.pinv(np.vander(window_times, 3, increasing=True))
        constant_term, slope, quadratic_term = (
            correlate1d(values, kernel)[center_row] for kernel in weights
        )
        value = np.where(
            is_smoothed,
            constant_term + (slope + quadratic_term * time_offset) * time_offset,
            values,
        )
        return (
            value,
            np.where(is_smoothed, slope + 2 * quadratic_term * time_offset, 0),
            np.where(is_smoothed, 2 * quadratic_term, 0),
        )

    position, velocity, acceleration = fit_parabola(x + 1j * y)
    heading, yaw_rate, _ = fit_parabola(heading)
    heading_vector = np.exp(1j * heading)
    velocity = np.where(is_smoothed, velocity, logged_speed * heading_vector)
    speed = abs(velocity)
    acceleration = acceleration * velocity.conj() / np.maximum(speed, 1e-9)
    course_window = COURSE_WINDOW_FACTOR * half_window
    chord = (
        position[np.minimum(row + course_window, last_row)]
        - position[np.maximum(row - course_window, first_row)]
    )
    track_index = np.repeat(np.array([index for index, _ in segments], int), segment_lengths)
    return TrackTable(
        tracks,
        track_index,
        frame.astype(int),
        position,
        velocity,
        heading_vector,
        np.exp(1j * np.angle(np.where(is_smoothed, chord, velocity))),
        z,
        grade=np.where(
            speed > MIN_MOVING_SPEED,
            fit_parabola(z)[1] / np.maximum(speed, MIN_MOVING_SPEED),
            np.nan,
        ),
        acceleration=_apply_minmod(acceleration.real, fit_parabola(abs(logged_speed))[1]),
        lateral_acceleration=_apply_minmod(acceleration.imag, speed * yaw_rate),
        friction=friction,
        short_segment_count=int((segment_lengths <= 2 * half_window).sum()),
    )


def _apply_minmod(first_estimate: FloatArray, second_estimate: FloatArray) -> FloatArray:
    return np.clip(first_estimate, np.minimum(second_estimate, 0), np.maximum(second_estimate, 0))


def _split_tracks(tracks: tuple[Track, ...]) -> list[tuple[int, range]]:
    """Return (track index, frames) for each continuous segment. Planned tracks are skipped."""
    recorded_times = [track.time for track in tracks if track.motion == "recorded"]
    segments = []
    for index, track in enumerate(tracks):
        if track.motion == "recorded":
            parts = np.split(track.time, np.flatnonzero(np.diff(track.time) > MAX_TIME_GAP) + 1)
            segments += [(index, _get_frame_range(part[0], part[-1])) for part in parts]
        elif track.motion == "standing" and recorded_times:
            time_range = (
                min(sample_times[0] for sample_times in recorded_times),
                max(sample_times[-1] for sample_times in recorded_times),
            )
            segments.append((index, _get_frame_range(*time_range)))
    if (row_count := sum(len(frames) for _, frames in segments)) > MAX_TRACK_ROWS:
        raise InputError(f"has {row_count:,} steps at 10 Hz; the limit is {MAX_TRACK_ROWS:,}")
    return segments


def _get_frame_range(start_time: float, end_time: float) -> range:
    # Tolerate a few milliseconds of timestamp jitter around multiples of 0.1 s.
    return range(
        int(np.ceil(start_time * LOG_SAMPLE_RATE - 0.05)),
        int(end_time * LOG_SAMPLE_RATE + 0.05) + 1,
    )


def _resample_track(clip: Clip, track_index: int, frames: range) -> FloatArray:
    track = clip.source.tracks[track_index]
    frame = np.arange(frames.start, frames.stop)
    frame_times = frame / LOG_SAMPLE_RATE
    start_index, end_index = np.searchsorted(
        track.time, np.array([frames.start, frames.stop]) / LOG_SAMPLE_RATE
    )
    sample_slice = slice(max(start_index - 1, 0), end_index + 1)
    friction = (
        clip.friction[track_index][sample_slice]
        if clip.friction
        else np.nan * track.time[sample_slice]
    )
    columns = (
        *track.position[sample_slice].T,
        np.unwrap(track.heading[sample_slice]),
        track.speed[sample_slice],
        friction,
    )
    return np.stack(
        [frame, *(np.interp(frame_times, track.time[sample_slice], column) for column in columns)]
    )
