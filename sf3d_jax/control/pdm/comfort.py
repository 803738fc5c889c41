"""nuPlan's comfort bounds, with each Savitzky-Golay filter expressed as a constant matrix."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from sf3d_jax.control.pdm.forecast import PLANNING_STEP_COUNT, PLANNING_TIME_STEP

ACCELERATION_BOUNDS = (-4.05, 2.40)  # m/s²
MAX_LONGITUDINAL_JERK, MAX_JERK_MAGNITUDE = 4.13, 8.37  # m/s³
MAX_YAW_RATE, MAX_YAW_ACCELERATION = 0.95, 1.93  # rad/s and rad/s²


def is_comfortable(acceleration: Array, heading_change: Array) -> Array:
    """Return whether `acceleration` (m/s²) and `heading_change` (rad) meet the comfort bounds.

    Both have 41 time samples on axis 0. The bicycle model reports no lateral acceleration.
    """
    sample_count = PLANNING_STEP_COUNT + 1
    jerk_filter = _build_filter_matrix(sample_count, 2, 1) @ _build_filter_matrix(8, 2, 0)
    checks = (
        (_build_filter_matrix(sample_count, 2, 0), acceleration, *ACCELERATION_BOUNDS),
        (jerk_filter, acceleration, -MAX_LONGITUDINAL_JERK, MAX_LONGITUDINAL_JERK),
        (jerk_filter, jnp.abs(acceleration), -MAX_JERK_MAGNITUDE, MAX_JERK_MAGNITUDE),
        (_build_filter_matrix(5, 2, 1), heading_change, -MAX_YAW_RATE, MAX_YAW_RATE),
        (
            _build_filter_matrix(5, 3, 2),
            heading_change,
            -MAX_YAW_ACCELERATION,
            MAX_YAW_ACCELERATION,
        ),
    )
    is_within_bounds = jnp.ones(heading_change.shape[1:], bool)
    for matrix, signal, lower_bound, upper_bound in checks:
        filtered_signal = jnp.tensordot(matrix, signal, 1, precision="highest")
        is_within_bounds &= ((lower_bound < filtered_signal) & (filtered_signal < upper_bound)).all(
            axis=0
        )
    return is_within_bounds


@cache
def _build_filter_matrix(
    window_length: int, polynomial_order: int, derivative_order: int
) -> np.ndarray:
    from scipy.signal import savgol_filter  # takes a second to import

    return savgol_filter(
        np.eye(PLANNING_STEP_COUNT + 1),
        window_length,
        polynomial_order,
        derivative_order,
        PLANNING_TIME_STEP,
        axis=0,
    )
