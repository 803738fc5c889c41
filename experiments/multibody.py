"""Reference maneuvers from the multi-body model of commonroad-vehicle-models.

The model is its BMW 320i, with 29 states and Magic Formula tires. Its inputs are a steering rate
and an acceleration. The training and held-out sets were fixed before any fit and share no speed.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import product

import numpy as np
from vehiclemodels.init_mb import init_mb
from vehiclemodels.parameters_vehicle2 import parameters_vehicle2
from vehiclemodels.vehicle_dynamics_mb import vehicle_dynamics_mb

from sf3d_jax.workflows.identify.segments import WHEEL_SPEED_COLUMNS, LogSegment

VEHICLE = parameters_vehicle2()
GRAVITY = 9.81
SAMPLE_RATE, SUBSTEP_COUNT, MANEUVER_SECONDS = 60, 10, 7
# Values at a command of 1, in m/s², m/s² and rad.
MAX_ACCELERATION, MAX_DECELERATION, MAX_STEERING_ANGLE = 4.0, 10.0, 0.5
STATE_INDICES = {"x": 0, "y": 1, "steering_angle": 2, "speed": 3, "yaw": 4, "yaw_rate": 5}
# The model's y axis points right and sf3d's points left, so left and right wheels are swapped.
STATE_INDICES |= {"lateral_speed": 10} | dict(
    zip(WHEEL_SPEED_COLUMNS, (24, 23, 26, 25), strict=True)
)
ROLL_INDEX = 6
SAMPLE_TIMES = np.arange(MANEUVER_SECONDS * SAMPLE_RATE + 1) / SAMPLE_RATE
ManeuverCase = tuple[str, float, float]  # shape, speed in m/s, and level in g


def compute_ramp(start_time: float, duration: float) -> np.ndarray:
    return (1 - np.cos(np.pi * np.clip((SAMPLE_TIMES - start_time) / duration, 0, 1))) / 2


def compute_pulse(start_time: float, end_time: float) -> np.ndarray:
    return compute_ramp(start_time, 0.4) - compute_ramp(end_time, 0.4)


def compute_sine(start_time: float, frequency: float, cycle_count: int) -> np.ndarray:
    return np.sin(2 * np.pi * np.clip((SAMPLE_TIMES - start_time) * frequency, 0, cycle_count))


# The target lateral and longitudinal acceleration of each shape, per unit of level.
SHAPES: dict[str, Callable[[], tuple]] = {
    "step": lambda: (compute_ramp(1, 0.5) - compute_ramp(5, 0.5), 0),
    "slow sine": lambda: (compute_sine(1, 0.4, 2), 0),
    "quick sine": lambda: (-compute_sine(1, 1.0, 5), 0),
    "pedals": lambda: (0, 0.4 * compute_pulse(1, 3) - compute_pulse(4, 5)),
    "pedals in a turn": lambda: (
        -0.75 * compute_ramp(1, 0.6),
        0.3 * compute_pulse(2, 3) - 0.6 * compute_pulse(4, 5),
    ),
    "lane change": lambda: (compute_sine(1, 0.5, 1) - compute_sine(4, 0.5, 1), 0),
    "spiral": lambda: (-np.clip((SAMPLE_TIMES - 1) / 6, 0, 1), 0),
    "sweep": lambda: (np.sin(2 * np.pi * 0.125 * np.maximum(SAMPLE_TIMES - 1, 0) ** 2), 0),
    "fishhook": lambda: (compute_ramp(1, 0.6) - 2 * compute_ramp(2.2, 1.2), 0),
    "braking into a turn": lambda: (0.9 * compute_ramp(1.5, 1), -0.5 * compute_pulse(1, 2.5)),
    "power out of a turn": lambda: (
        0.9 * (compute_ramp(1, 1) - compute_ramp(3.5, 3)),
        0.3 * compute_ramp(3, 0.5),
    ),
}
TRAINING_CASES = list(product(list(SHAPES)[:5], (11, 18, 26), (0.15, 0.4, 0.65)))
HELD_OUT_CASES = list(product(list(SHAPES)[5:], (14, 22, 29), (0.2, 0.4, 0.55, 0.7, 0.85, 1.0)))


def simulate_maneuver(case: ManeuverCase) -> LogSegment:
    """Integrate `case` by Runge-Kutta at 600 Hz, stopping early on a spin or rollover."""
    shape, speed, level = case
    lateral_acceleration, longitudinal_acceleration = (
        np.broadcast_to(part, SAMPLE_TIMES.shape) * level * GRAVITY for part in SHAPES[shape]()
    )
    planned_speed = speed + np.cumsum(longitudinal_acceleration) / SAMPLE_RATE
    angle = np.clip(
        lateral_acceleration * (VEHICLE.a + VEHICLE.b) / planned_speed**2,
        -MAX_STEERING_ANGLE,
        MAX_STEERING_ANGLE,
    )
    state = np.array(init_mb([0, 0, 0, speed, 0, 0, 0], VEHICLE), float)
    states = []
    with suppress(ZeroDivisionError):  # raised once a wheel travels backward
        for target_angle, acceleration in zip(angle[1:], longitudinal_acceleration, strict=False):
            if abs(state[STATE_INDICES["yaw_rate"]]) > 2 or abs(state[ROLL_INDEX]) > 0.5:
                break
            states.append(state)
            # The model applies its steering rate limit.
            steering_rate = (target_angle - state[STATE_INDICES["steering_angle"]]) * SAMPLE_RATE
            for _ in range(SUBSTEP_COUNT):
                state = _step_runge_kutta(
                    state, [steering_rate, acceleration], 1 / (SAMPLE_RATE * SUBSTEP_COUNT)
                )
    row_count = len(states)
    table = np.array(states)
    # A row's command holds until the next row, so it is the mean over that time.
    steering = (angle[1:] + angle[:-1])[:row_count] / (2 * MAX_STEERING_ANGLE)
    pedals = (
        np.maximum(longitudinal_acceleration[:row_count] / MAX_ACCELERATION, 0),
        np.maximum(-longitudinal_acceleration[:row_count] / MAX_DECELERATION, 0),
    )
    return LogSegment(
        f"{shape}, {speed} m/s, {level:g} g",
        SAMPLE_TIMES[:row_count],
        np.stack([*pedals, steering], axis=1),
        np.full(row_count, "dry"),
        {name: table[:, index] for name, index in STATE_INDICES.items()},
    )


def _step_runge_kutta(state: np.ndarray, inputs: list[float], dt: float) -> np.ndarray:
    def compute_derivative(point: np.ndarray) -> np.ndarray:
        return np.array(vehicle_dynamics_mb(point.tolist(), inputs, VEHICLE))

    k1 = compute_derivative(state)
    k2 = compute_derivative(state + dt / 2 * k1)
    k3 = compute_derivative(state + dt / 2 * k2)
    return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + compute_derivative(state + dt * k3))
