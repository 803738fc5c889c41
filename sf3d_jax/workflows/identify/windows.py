"""Resampling of log segments to simulator ticks, in windows that are simulated as a batch."""

import math
from typing import Any

import jax
import numpy as np
from flax import struct

from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.step import TICK_RATE, TICK_SECONDS
from sf3d_jax.workflows.identify.segments import (
    ANGLE_CHANNELS,
    CHANNELS,
    COMMAND_COLUMNS,
    WHEEL_SPEED_COLUMNS,
    LogSegment,
)

WINDOW_TICKS = 15 * TICK_RATE
# Overlap with the previous window, during which suspension and wheel transients decay.
OVERLAP_TICKS = 2 * TICK_RATE
BURN_IN_TICKS = TICK_RATE // 2  # unscored ticks at a segment's start, for state estimation
MAX_WINDOWS = 1000
MIN_MOVING_SPEED = 2.0  # m/s, below which the course is not derived from positions


class LogWindows(struct.PyTreeNode):
    """A batch of log windows. The last axis is `window`; ticks from `tick_count` on are zero."""

    segment_index: Any  # [window]
    tick_count: Any  # [window]
    initial_heading: Any  # [window] rad, initial estimate
    initial_speed: Any  # [window] m/s, initial estimate
    odometry_weight: Any  # [window], fraction of each wheel speed correction applied to the body
    commands: Any  # [tick, command, window], mean over the tick
    surface_index: Any  # [tick, window], index into the sorted surface names
    measurements: Any  # [tick, channel, window], mean over the tick; positions start at zero
    phase: Any  # [tick, channel, window], measurement time within the tick, in [0, 1)
    measurement_count: Any  # [tick, channel, window], number of measurements in the loss
    observer_gain: Any  # [tick, channel, window], fraction of the residual added to the state

    def select_windows(self, indices: Any) -> LogWindows:
        return jax.tree.map(lambda field: np.take(field, indices, axis=-1), self)

    def to_open_loop(self) -> LogWindows:
        """Return a copy with zero observer gain from the first scored tick on."""
        is_scored = np.cumsum(self.measurement_count.any(axis=1, keepdims=True), axis=0) > 0
        return self.replace(observer_gain=self.observer_gain * ~is_scored)


def split_into_windows(
    segments: list[LogSegment], surfaces: list[str], time_constant: float
) -> LogWindows:
    """Split `segments` into overlapping windows. `time_constant` is the observer's, in s."""
    window_starts = [
        (index, first_tick)
        for index, segment in enumerate(segments)
        for first_tick in range(
            0, max(_count_ticks(segment) - OVERLAP_TICKS, 1), WINDOW_TICKS - OVERLAP_TICKS
        )
    ]
    if len(window_starts) > MAX_WINDOWS:
        raise InputError(
            f"the logs require {len(window_starts):,} windows "
            f"of up to {WINDOW_TICKS * TICK_SECONDS:g} s, "
            f"but the limit is {MAX_WINDOWS:,}; fit a subset of the logs"
        )
    series_by_segment = [_collect_series(segment) for segment in segments]
    windows = [
        _build_window(
            segments[index], series_by_segment[index], first_tick, surfaces, time_constant
        ).replace(segment_index=index)
        for index, first_tick in window_starts
    ]
    return jax.tree.map(lambda *fields: np.stack(fields, axis=-1), *windows)


def _to_ticks(segment: LogSegment, sample_times: np.ndarray) -> np.ndarray:
    """Convert `sample_times` to ticks, rounded so a boundary row is not in the previous tick."""
    return np.round((sample_times - segment.time[0]) * TICK_RATE, 3)


def _count_ticks(segment: LogSegment) -> int:
    return math.floor(_to_ticks(segment, segment.time[-1])) + 1


def _collect_series(segment: LogSegment) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return (time, values) by channel, deriving a missing speed or yaw from positions."""
    series_by_channel = {
        name: series
        for name in segment.measurements
        if len((series := segment.get_series(name))[0])
    }
    velocity_x, velocity_y = segment.compute_rate("x"), segment.compute_rate("y")
    speed = np.hypot(velocity_x, velocity_y)
    if "speed" not in series_by_channel and (is_valid := np.isfinite(speed)).any():
        series_by_channel["ground_speed"] = segment.time[is_valid], speed[is_valid]
    if "yaw" not in series_by_channel and (is_moving := speed > MIN_MOVING_SPEED).any():
        series_by_channel["course"] = (
            segment.time[is_moving],
            np.unwrap(np.arctan2(velocity_y, velocity_x)[is_moving]),
        )
    return series_by_channel


def _build_window(
    segment: LogSegment,
    series_by_channel: dict[str, tuple[np.ndarray, np.ndarray]],
    first_tick: int,
    surfaces: list[str],
    time_constant: float,
) -> LogWindows:
    tick_count = min(_count_ticks(segment) - first_tick, WINDOW_TICKS)
    measurements, phase, scored_counts, gain = np.zeros(
        (4, WINDOW_TICKS, len(CHANNELS)), np.float32
    )
    initial_values = {}
    first_measurement_tick = _find_first_measurement_tick(
        segment, series_by_channel, first_tick, tick_count
    )
    for name, (sample_times, values) in series_by_channel.items():
        tick_times = _to_ticks(segment, sample_times) - first_tick
        window_slice = slice(*np.searchsorted(tick_times, [first_measurement_tick, tick_count]))
        tick_times, values = tick_times[window_slice], values[window_slice]
        channel = CHANNELS.index(name)
        if not len(tick_times):
            continue
        # Subtract an offset: map coordinates and unwrapped angles lose precision in float32.
        if name in ("x", "y"):
            values = values - values[0]
        elif name in ANGLE_CHANNELS:
            values = values - 2 * np.pi * round(values[0] / (2 * np.pi))
        initial_values[name] = values[0]
        measured_ticks, inverse_indices, counts_per_tick = np.unique(
            tick_times.astype(int), False, True, True
        )
        measurements[measured_ticks, channel] = (
            np.bincount(inverse_indices, values) / counts_per_tick
        )
        phase[measured_ticks, channel] = (
            np.bincount(inverse_indices, tick_times % 1) / counts_per_tick
        )
        # Start with a running mean, so that one noisy measurement does not determine the state.
        steady_gain = -np.expm1(
            -np.diff(measured_ticks, prepend=measured_ticks[0]) * TICK_SECONDS / time_constant
        )
        gain[measured_ticks, channel] = np.maximum(
            counts_per_tick / np.cumsum(counts_per_tick), steady_gain
        )
        if np.isfinite(segment.measurements.get(name, np.nan)).any():
            scored_counts[measured_ticks[1:], channel] = counts_per_tick[1:]
    scored_counts[
        : max(first_measurement_tick + BURN_IN_TICKS, OVERLAP_TICKS if first_tick else 0)
    ] = 0
    commands, surface_indices = _resample_commands(segment, first_tick, tick_count, surfaces)
    heading = initial_values.get("yaw", initial_values.get("course", 0.0))
    speed = initial_values.get("speed", initial_values.get("ground_speed"))
    # Wheels slip, so they correct the speed only without a speed or position measurement.
    odometry_weight = (
        1 / max(len(initial_values.keys() & set(WHEEL_SPEED_COLUMNS)), 1) if speed is None else 0.0
    )
    return LogWindows(
        0,
        tick_count,
        heading,
        speed or 0.0,
        odometry_weight,
        commands,
        surface_indices,
        measurements,
        phase,
        scored_counts,
        gain,
    )


def _find_first_measurement_tick(
    segment: LogSegment,
    series_by_channel: dict[str, tuple[np.ndarray, np.ndarray]],
    first_tick: int,
    tick_count: int,
) -> int:
    """Return the first tick of the window whose measurements are used.

    Without a yaw measurement, the heading is unknown until the vehicle moves. The position error
    accumulated until then would bias the fit.
    """
    if "course" not in series_by_channel:
        return 0
    tick_times = _to_ticks(segment, series_by_channel["course"][0]) - first_tick
    moving_ticks = tick_times[(tick_times >= 0) & (tick_times < tick_count)]
    return int(moving_ticks[0]) if len(moving_ticks) else 0


def _resample_commands(
    segment: LogSegment, first_tick: int, tick_count: int, surfaces: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean commands and the surface index of each tick."""
    tick_boundaries = first_tick + np.arange(tick_count + 1)
    row_ticks = np.append(_to_ticks(segment, segment.time), _count_ticks(segment))
    commands = np.zeros((WINDOW_TICKS, len(COMMAND_COLUMNS)), np.float32)
    surface_indices = np.zeros(WINDOW_TICKS, np.int32)
    for index, values in enumerate(segment.commands.T):
        integral = np.append(0.0, np.cumsum(values * np.diff(row_ticks)))
        commands[:tick_count, index] = np.diff(np.interp(tick_boundaries, row_ticks, integral))
    names = segment.surface[
        np.searchsorted(row_ticks, tick_boundaries[:-1] + 0.5, side="right") - 1
    ]
    surface_indices[:tick_count] = np.searchsorted(surfaces, names)
    return commands, surface_indices
