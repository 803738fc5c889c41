"""Synthetic driving logs with known ground-truth events."""

from dataclasses import replace

import numpy as np
from scipy.integrate import cumulative_trapezoid

from helpers.synthetic_maps import UTM_OFFSET, build_lane, build_source, sample_line
from sf3d_jax.formats.source import Track

VEHICLE_LENGTH, VEHICLE_WIDTH = 4.6, 1.85  # m
LANE_WIDTH = 3.5  # m
DEFAULT_LANES = [
    build_lane(str(y), sample_line((-200, y, 0), (700, y, 0)), LANE_WIDTH, translation=UTM_OFFSET)
    for y in (0, LANE_WIDTH)
]


def build_vehicle_track(
    name, x, speed, y=0.0, heading=0.0, duration=12, sample_rate=10, kind="vehicle"
):
    """Build a track by integrating `speed` along `heading` from `x`, and adding the offset `y`.

    `speed` (m/s), `y` (m) and `heading` (rad) are constants or functions of time.
    """
    times = np.arange(duration * 100 + 1) / 100
    speed, y, heading = (
        value(times) if callable(value) else value + 0 * times for value in (speed, y, heading)
    )
    points = x + 1j * y + cumulative_trapezoid(speed * np.exp(1j * heading), times, initial=0)
    heading = heading + np.arctan2(np.gradient(y, times), np.maximum(speed, 1))
    sample_slice = slice(None, None, 100 // sample_rate)
    size = (VEHICLE_LENGTH, VEHICLE_WIDTH) if kind == "vehicle" else (0.5, 0.5)
    position = np.c_[points.real, points.imag, 0 * times] + UTM_OFFSET
    return Track(
        name,
        kind,
        *size,
        1.5,
        times[sample_slice],
        position[sample_slice],
        heading[sample_slice],
        speed[sample_slice],
    )


def build_linear_profile(*points):
    """Return the piecewise linear function of time through `points`, `(time, value)` pairs."""
    return lambda time: np.interp(time, *zip(*points, strict=True))


def build_lane_change_profile(start_time, duration, start_y, end_y):
    """Return y as a function of time for a sinusoidal lane change."""
    get_phase = build_linear_profile((start_time, 0), (start_time + duration, 1))
    return lambda time: start_y + (end_y - start_y) * (1 - np.cos(np.pi * get_phase(time))) / 2


def add_noise(track, rng, position_std=0.1):
    def perturb_values(values, std):
        return values + rng.normal(0, std, values.shape)

    return replace(
        track,
        position=perturb_values(track.position, np.array([position_std, position_std, 0])),
        speed=perturb_values(track.speed, 3 * position_std),
        heading=perturb_values(track.heading, 0.2 * position_std),
    )


def build_log(*tracks, lanes=DEFAULT_LANES):
    return build_source(lanes, tracks, "planted")
