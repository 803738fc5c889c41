"""Consistency checks that detect wrong units or signs in logged sensors."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sf3d_jax.errors import InputError
from sf3d_jax.workflows.identify.segments import WHEEL_SPEED_COLUMNS, LogSegment

MIN_ROWS = 10
# Rows with smaller magnitudes are excluded from the ratio checks.
MIN_SPEED = 3.0  # m/s
MIN_YAW_RATE = 0.05  # rad/s
MIN_STEERING = 0.03  # fraction of the steering lock
WHEEL_RADIUS_RANGE = (0.1, 0.8)  # m, with a margin for wheel slip


def check_sensor_consistency(segments: list[LogSegment], source: str) -> None:
    """Raise `InputError` if redundant measurements in `segments` are inconsistent."""

    def concatenate_segments(get_values: Callable[[LogSegment], np.ndarray]) -> np.ndarray:
        return np.concatenate([get_values(segment) for segment in segments])

    def get_measurements(name: str) -> np.ndarray:
        return concatenate_segments(
            lambda segment: segment.measurements.get(name, np.full_like(segment.time, np.nan))
        )

    def check_ratio(
        numerator: np.ndarray,
        denominator: np.ndarray,
        min_denominator: float,
        bounds: tuple[float, float],
        message: str,
    ) -> None:
        is_usable = np.isfinite(numerator) & (np.abs(denominator) > min_denominator)
        if is_usable.sum() >= max(MIN_ROWS, 0.1 * np.isfinite(numerator * denominator).sum()):
            ratio = float(np.median(numerator[is_usable] / denominator[is_usable]))
            if not bounds[0] <= ratio <= bounds[1]:
                raise InputError(f"{source}: {message.format(f'{ratio:.3g}')}")

    velocity_x, velocity_y, yaw_derivative = (
        concatenate_segments(partial(LogSegment.compute_rate, name=name))
        for name in ("x", "y", "yaw")
    )
    speed, yaw_rate, yaw = map(get_measurements, ("speed", "yaw_rate", "yaw"))
    ground_speed = np.hypot(velocity_x, velocity_y)
    if any(map(_has_yaw_jumps, segments)):
        raise InputError(f"{source}: yaw changes implausibly fast; for degrees, use yaw (deg)")
    message = "x and y change at {} times the speed; specify units, as in speed (km/h) and x (m)"
    check_ratio(ground_speed, speed, MIN_SPEED, (0.8, 1.25), message)
    message = (
        "yaw changes at {} times the yaw_rate; specify units, as in yaw (deg), "
        "and make both positive to the left"
    )
    check_ratio(yaw_derivative, yaw_rate, 2 * MIN_YAW_RATE, (0.5, 2), message)
    message = (
        "only {} of the velocity is along yaw, which must be measured from the x axis toward y; "
        "for degrees, use yaw (deg)"
    )
    longitudinal_speed = velocity_x * np.cos(yaw) + velocity_y * np.sin(yaw)
    check_ratio(longitudinal_speed, ground_speed, MIN_SPEED, (0.8, 1.01), message)
    message = "speed is mostly negative; the model has no reverse gear, so log forward driving"
    check_ratio(np.abs(speed), speed, MIN_SPEED, (0, 1), message)
    forward_speed = np.where(np.isnan(speed), ground_speed, speed)
    for name in WHEEL_SPEED_COLUMNS:
        message = (
            f"speed / {name} implies a wheel radius of {{}} m; specify units, "
            f"as in speed (km/h) and {name} (rpm)"
        )
        check_ratio(
            forward_speed, get_measurements(name), 3 * MIN_SPEED, WHEEL_RADIUS_RANGE, message
        )
    steering = concatenate_segments(lambda segment: segment.commands[:, 2])
    turn_rate = np.where(np.isnan(yaw_rate), yaw_derivative, yaw_rate)
    # Outer wheels rotate faster. Take the maximum over axles, since a driven inner wheel may slip.
    left_wheel_speeds, right_wheel_speeds = (
        np.array([get_measurements(name) for name in WHEEL_SPEED_COLUMNS[side::2]])
        for side in (0, 1)
    )
    wheel_speed_difference = ((right_wheel_speeds - left_wheel_speeds) * np.sign(turn_rate)).max(
        axis=0
    )
    message = "the inner wheels are faster than the outer wheels; swap the left and right columns"
    check_ratio(wheel_speed_difference, np.abs(turn_rate), 2 * MIN_YAW_RATE, (0, np.inf), message)
    steering_angle = get_measurements("steering_angle")
    for name, values in (("the yaw rate", turn_rate), ("steering_angle", steering_angle)):
        message = f"steering and {name} have opposite signs; both must be positive to the left"
        moving_values = np.where(forward_speed < MIN_SPEED, np.nan, values)
        check_ratio(moving_values, steering, MIN_STEERING, (0, np.inf), message)


def _has_yaw_jumps(segment: LogSegment) -> bool:
    """Return whether yaw often changes by more than 0.2 rad plus 5 rad/s."""
    sample_times, yaw = segment.get_series("yaw")
    return bool(
        np.sum(np.abs(np.diff(yaw)) > 0.2 + 5 * np.diff(sample_times))
        > 2 + 0.05 * len(sample_times)
    )
