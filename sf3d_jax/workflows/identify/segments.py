"""Log segments of driver commands and measured motion, and sensor noise estimation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

COMMAND_COLUMNS = ("throttle", "brake", "steering")
WHEEL_SPEED_COLUMNS = tuple(f"wheel_speed_{corner}" for corner in ("fl", "fr", "rl", "rr"))
# (unit, noise standard deviation of an accurate sensor) by measurement
SENSOR_SPECS = {
    "x": ("m", 0.02),
    "y": ("m", 0.02),
    "yaw": ("rad", 0.002),
    "speed": ("m/s", 0.02),
    "lateral_speed": ("m/s", 0.02),
    "yaw_rate": ("rad/s", 0.002),
    "steering_angle": ("rad", 0.001),
    **dict.fromkeys(WHEEL_SPEED_COLUMNS, ("rad/s", 0.1)),
}
# Course and ground speed are derived from positions and substitute for missing yaw and speed.
CHANNELS = (*SENSOR_SPECS, "course", "ground_speed")
ANGLE_CHANNELS = ("yaw", "course")
DEFAULT_SURFACE = "road"  # for logs without a surface column
MAX_SURFACES = 16


@dataclass(frozen=True)
class LogSegment:
    """A continuous maneuver in SI units. Commands and surface are constant between rows."""

    name: str
    time: np.ndarray  # [row] s, strictly increasing
    commands: np.ndarray  # [row, command]
    surface: np.ndarray  # [row] surface name
    measurements: dict[str, np.ndarray]  # [row] for each logged sensor; NaN where a cell was empty

    @property
    def duration(self) -> float:
        return float(self.time[-1] - self.time[0])

    def get_series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the times and values of sensor `name`, without NaNs and with angles unwrapped."""
        values = self.measurements.get(name, np.full_like(self.time, np.nan))
        is_valid = np.isfinite(values)
        values = values[is_valid]
        return self.time[is_valid], np.unwrap(values) if name in ANGLE_CHANNELS else values

    def compute_rate(self, name: str, window_duration: float = 0.5) -> np.ndarray:
        """Return a sensor's mean rate over `window_duration` (s) per row; NaN if unmeasured."""
        sample_times, values = self.get_series(name)
        if len(sample_times) < 2:
            return np.full_like(self.time, np.nan)
        start_time, end_time = (
            np.clip(self.time + sign * window_duration / 2, sample_times[0], sample_times[-1])
            for sign in (-1, 1)
        )
        change = np.interp(end_time, sample_times, values) - np.interp(
            start_time, sample_times, values
        )
        return change / np.where(end_time > start_time, end_time - start_time, np.nan)


def wrap_angle(angle: Any) -> Any:
    """Wrap `angle` to [-pi, pi]."""
    return angle - 2 * np.pi * (angle / (2 * np.pi)).round()


def list_surfaces(segments: list[LogSegment]) -> list[str]:
    return sorted({str(name) for segment in segments for name in np.unique(segment.surface)})


def estimate_sensor_noise(segments: list[LogSegment]) -> dict[str, float]:
    """Estimate each sensor's noise from the residuals of linear interpolation.

    The lower bound in `SENSOR_SPECS` keeps a noise-free channel from dominating the loss.
    """
    noise_stds = {}
    for name, (_, min_noise) in SENSOR_SPECS.items():
        residuals = []
        for sample_times, values in (segment.get_series(name) for segment in segments):
            fraction = (sample_times[1:-1] - sample_times[:-2]) / (
                sample_times[2:] - sample_times[:-2]
            )
            interpolated_values = values[:-2] + fraction * (values[2:] - values[:-2])
            residuals.append(
                (values[1:-1] - interpolated_values)
                / np.sqrt(1 + fraction**2 + (1 - fraction) ** 2)
            )
        if (pooled_residuals := np.concatenate(residuals)).size:
            # 0.6745 is the median absolute value of a standard normal variable.
            noise_stds[name] = max(min_noise, float(np.median(np.abs(pooled_residuals))) / 0.6745)
    return noise_stds
