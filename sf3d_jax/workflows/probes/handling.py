"""The step steer and skidpad probes: standard handling maneuvers on a level, uniform road."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from pydantic import Field
from scipy.ndimage import uniform_filter1d

from sf3d_jax.core.config.base import Settings
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.drivetrain import Command, convert_command_to_pedals
from sf3d_jax.sim.physics.settle import settle
from sf3d_jax.sim.physics.step import TICK_RATE, TICK_SECONDS, step_vehicle_dynamics
from sf3d_jax.sim.physics.tire import MIN_SLIP_SPEED
from sf3d_jax.sim.physics.vehicle import GRAVITY, Motion, Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.tasks.config.vehicle import VehicleInput, resolve_single_vehicle

SPEED_PI_GAINS = (2.0, 1.0)  # 1/s and 1/s², of the speed controller
PRE_STEP_DURATION, POST_STEP_DURATION = 4, 8  # s before and after the steering step
SETTLING_DURATION = 10  # s at constant speed before the skidpad's ramp
RAMP_DURATION = 150  # s over which the skidpad's lateral acceleration rises
# Lateral acceleration at the ends of the ramp, relative to the friction limit (at most 2 g).
INITIAL_UTILIZATION, FINAL_UTILIZATION = 0.03, 1.2
MAX_RADIAL_ERROR = 1.0  # m
SPIN_SIDESLIP_THRESHOLD = 0.35  # rad of sideslip in excess of the steering angle
ROLLOVER_TILT_COSINE = 0.94  # a tilt of 20 degrees


class HandlingTrajectory(struct.PyTreeNode):
    """The vehicle state during a maneuver. Fields have shape `[tick]`."""

    speed: Any  # m/s
    yaw_rate: Any  # rad/s
    sideslip: Any  # rad
    steering_angle: Any  # rad
    tilt_cosine: Any  # cosine of the tilt
    position: Vec2  # m


# Maps the motion, time and controller memory to the steering angle (rad) and the next memory.
SteeringLaw = Callable[[Motion, Array, Array], tuple[Array, Array]]


def _simulate_maneuver(
    vehicle: Vehicle, mu: Array, speeds: Array, compute_steering_angle: SteeringLaw
) -> HandlingTrajectory:
    """Track the target `speeds` (`[tick]`, m/s), starting at the origin with heading along x."""
    road = Condition.plane(mu)
    zero = jnp.zeros(1)

    def advance_tick(
        carry: tuple[Motion, Array, Array], inputs: tuple[Array, Array]
    ) -> tuple[Any, HandlingTrajectory]:
        motion, error_integral, memory = carry
        elapsed_time, target_speed = inputs
        velocity = motion.attitude.to_frame().to_body(motion.velocity).xy
        speed_error = target_speed - velocity.length()
        angle, memory = compute_steering_angle(motion, elapsed_time, memory)
        acceleration = SPEED_PI_GAINS[0] * speed_error + SPEED_PI_GAINS[1] * error_integral
        command = Command(acceleration, angle / vehicle.steering_lock)
        pedals = convert_command_to_pedals(command, vehicle)
        next_motion, report = step_vehicle_dynamics(motion, pedals, vehicle, road)
        frame = HandlingTrajectory(
            velocity.length(),
            motion.angular_velocity.dot(motion.attitude.to_frame().world_up),
            velocity.angle(),
            motion.steering_angle,
            report.tilt_cosine,
            motion.position.xy,
        )
        next_carry = next_motion, error_integral + speed_error * TICK_SECONDS, memory
        return next_carry, jax.tree.map(lambda field: field[0], frame)

    initial_motion = settle(Vec2(zero, zero), zero, speeds[:1], vehicle, road)
    tick_times = jnp.arange(len(speeds)) * TICK_SECONDS
    return jax.lax.scan(advance_tick, (initial_motion, zero, zero), (tick_times, speeds))[1]


def _detect_instabilities(trajectory: HandlingTrajectory) -> dict[str, np.ndarray]:
    max_sideslip = SPIN_SIDESLIP_THRESHOLD + np.abs(trajectory.steering_angle)
    is_spinning = np.abs(trajectory.sideslip) > max_sideslip
    return {"rollover": trajectory.tilt_cosine < ROLLOVER_TILT_COSINE, "spin": is_spinning}


class _StepSteerSettings(Settings):
    speed: float = Field(ge=1, le=100)
    """Target speed in m/s."""
    angle: float = Field(ge=-1.2, le=1.2)
    """Steering angle after the step in rad, positive to the left."""
    mu: float = Field(gt=0, le=10)
    """Friction coefficient of the road."""


@dataclass(frozen=True)
class StepSteerProbeResult:
    speed: float  # m/s, target
    angle: float  # rad
    mu: float
    outcome: str  # steady, unsettled, spin or rollover; the fields below are None unless steady
    steady_speed: float | None = None  # m/s; less than `speed` if the drivetrain cannot sustain it
    yaw_rate: float | None = None  # rad/s
    lateral_acceleration: float | None = None  # m/s²
    sideslip: float | None = None  # rad
    response_time: float | None = None  # s from 50% of the steering angle to 90% of the yaw rate
    overshoot: float | None = None  # fraction by which the peak yaw rate exceeds the final one


@jax.jit
def _simulate_step_steer(
    vehicle: Vehicle, mu: Array, speed: Array, angle: Array
) -> HandlingTrajectory:
    speeds = jnp.full((PRE_STEP_DURATION + POST_STEP_DURATION) * TICK_RATE, speed)
    return _simulate_maneuver(
        vehicle,
        mu,
        speeds,
        lambda _, elapsed_time, memory: (angle * (elapsed_time >= PRE_STEP_DURATION), memory),
    )


def probe_step_steer(
    speed: float, angle: float, mu: float = 1.0, vehicle: VehicleInput = None
) -> StepSteerProbeResult:
    """Simulate a step steer at constant speed, with the steering at its maximum rate.

    Args:
        speed: Target speed in m/s.
        angle: Steering angle after the step in rad, positive to the left.
        mu: Friction coefficient.
        vehicle: Vehicle to simulate, or None for the default.

    Returns:
        The outcome and, if it is steady, the steady state and the transient response.

    Raises:
        InputError: If an argument is invalid.
    """
    settings = _StepSteerSettings.parse({"speed": speed, "angle": angle, "mu": mu})
    vehicle = resolve_single_vehicle(vehicle)
    if not 1e-4 <= abs(settings.angle) <= vehicle.steering_lock:
        raise InputError(
            f"angle: must be from 0.0001 to {vehicle.steering_lock:g} rad in magnitude, "
            f"got {settings.angle:g}"
        )
    inputs = settings.speed, settings.angle, settings.mu
    trajectory = jax.device_get(
        _simulate_step_steer(vehicle, settings.mu, settings.speed, settings.angle)
    )
    for outcome, is_unstable in _detect_instabilities(trajectory).items():
        if is_unstable.any():
            return StepSteerProbeResult(*inputs, outcome)
    yaw_rate_ratio = trajectory.yaw_rate / trajectory.yaw_rate[-1]
    if not np.ptp(yaw_rate_ratio[-TICK_RATE:]) < 0.02:
        return StepSteerProbeResult(*inputs, "unsettled")
    steering_time = _find_crossing_time(trajectory.steering_angle / settings.angle, 0.5)
    response_time = _find_crossing_time(yaw_rate_ratio, 0.9) - steering_time
    speed, yaw_rate = float(trajectory.speed[-1]), float(trajectory.yaw_rate[-1])
    steady_state = speed, yaw_rate, speed * yaw_rate, float(trajectory.sideslip[-1])
    return StepSteerProbeResult(
        *inputs, "steady", *steady_state, max(response_time, 0.0), float(yaw_rate_ratio.max() - 1)
    )


def _find_crossing_time(series: np.ndarray, level: float) -> float:
    """Return the time (s) at which `series`, `[tick]`, first rises through `level`."""
    index = int(np.argmax(series >= level))
    return float(np.interp(level, series[index - 1 : index + 1], [index - 1, index])) * TICK_SECONDS


class _SkidpadSettings(Settings):
    radius: float = Field(ge=15, le=300)
    """Radius of the circle in m."""
    mu: float = Field(ge=0.05, le=10)
    """Friction coefficient of the road."""


@dataclass(frozen=True)
class SkidpadProbeResult:
    radius: float  # m
    mu: float
    lateral_acceleration: float  # m/s², the maximum while within 1 m of the circle
    speed: float  # m/s, at that maximum
    limit: str  # understeer, oversteer, rollover, power, or none
    # rad per m/s², fitted below 40% of `lateral_acceleration`; None if the speed is too low
    understeer_gradient: float | None


@jax.jit
def _simulate_skidpad(
    vehicle: Vehicle, mu: Array, radius: Array, speeds: Array
) -> HandlingTrajectory:
    def compute_steering(
        motion: Motion, elapsed_time: Array, steering_trim: Array
    ) -> tuple[Array, Array]:
        radial_vector = motion.position.xy - Vec2(0 * radius, radius)
        velocity = motion.velocity.xy
        speed = velocity.length()
        radial_error = radial_vector.length() - radius
        # The radial error is critically damped. `steering_trim` integrates the curvature error,
        # which compensates for understeer.
        frequency = jnp.clip(mu, 0.2, 0.5)  # rad/s, natural frequency
        target_curvature = (
            1 / radius
            + frequency
            * (2 * velocity.dot(radial_vector.normalize()) + frequency * radial_error)
            / speed**2
        )
        curvature_error = target_curvature - motion.angular_velocity.z / speed
        steering_trim = jnp.clip(
            steering_trim + vehicle.wheelbase * curvature_error * (2 * TICK_SECONDS), -0.5, 0.5
        )
        return vehicle.wheelbase * (
            target_curvature + curvature_error
        ) + steering_trim, steering_trim

    return _simulate_maneuver(vehicle, mu, speeds, compute_steering)


def probe_skidpad(
    radius: float = 40.0, mu: float = 1.0, vehicle: VehicleInput = None
) -> SkidpadProbeResult:
    """Simulate a left-hand circle at slowly increasing speed, up to the handling limit.

    Args:
        radius: Radius of the circle in m.
        mu: Friction coefficient.
        vehicle: Vehicle to simulate, or None for the default.

    Returns:
        The maximum lateral acceleration, the type of limit and the understeer gradient.

    Raises:
        InputError: If an argument is invalid or `radius` is too small for the steering lock.
    """
    settings = _SkidpadSettings.parse({"radius": radius, "mu": mu})
    vehicle = resolve_single_vehicle(vehicle)
    if vehicle.wheelbase / np.tan(0.8 * vehicle.steering_lock) > settings.radius:
        raise InputError(
            f"radius: {settings.radius:g} m is too small for the steering lock "
            f"of {vehicle.steering_lock:g} rad"
        )
    ticks = np.arange((SETTLING_DURATION + RAMP_DURATION) * TICK_RATE)
    # The speed rises linearly, since a faster start would spin the driven wheels on ice.
    ramp_times = [SETTLING_DURATION, SETTLING_DURATION + RAMP_DURATION]
    ramp_speed_ratios = np.sqrt([INITIAL_UTILIZATION, FINAL_UTILIZATION])
    friction_utilization = np.interp(ticks * TICK_SECONDS, ramp_times, ramp_speed_ratios) ** 2
    max_acceleration = GRAVITY * np.clip(settings.mu * vehicle.tire.mu, 0.01, 2)
    speeds = np.sqrt(friction_utilization * max_acceleration * settings.radius)
    trajectory = jax.device_get(_simulate_skidpad(vehicle, settings.mu, settings.radius, speeds))

    distance = np.hypot(trajectory.position.x, trajectory.position.y - settings.radius)
    is_off_circle = np.abs(distance - settings.radius) > MAX_RADIAL_ERROR
    limit_masks = _detect_instabilities(trajectory) | {"off_circle": is_off_circle}
    limit_ticks = np.flatnonzero(
        np.any(list(limit_masks.values()), axis=0) & (ticks > SETTLING_DURATION * TICK_RATE)
    )
    end_tick = limit_ticks[0] if len(limit_ticks) else len(ticks)
    # A vehicle that drifts outward has a lower course rate than the circle implies.
    course_rate = uniform_filter1d(
        trajectory.yaw_rate + np.gradient(trajectory.sideslip, TICK_SECONDS), TICK_RATE
    )
    turn_rate = np.minimum(trajectory.speed / distance, course_rate)
    acceleration = (trajectory.speed * turn_rate)[:end_tick]
    peak_tick = int(acceleration.argmax())
    limit_window = slice(end_tick, end_tick + 2 * TICK_RATE)
    if not len(limit_ticks):
        limit_type = "power" if trajectory.speed[-1] < 0.98 * speeds[-1] else "none"
    elif limit_masks["rollover"][limit_window].any():
        limit_type = "rollover"
    else:
        limit_type = "oversteer" if limit_masks["spin"][limit_window].any() else "understeer"
    linear_ticks = np.flatnonzero(
        (acceleration < 0.4 * acceleration[peak_tick])
        & (trajectory.speed[:end_tick] > 1.5 * MIN_SLIP_SPEED)
        & (ticks[:end_tick] > SETTLING_DURATION * TICK_RATE)
        & (ticks[:end_tick] < peak_tick)
    )
    understeer_gradient = None
    if len(linear_ticks) > 5 * TICK_RATE:
        kinematic_angle = np.arctan2(
            vehicle.wheelbase * trajectory.yaw_rate, trajectory.speed * np.cos(trajectory.sideslip)
        )
        understeer_angle = (trajectory.steering_angle - kinematic_angle)[linear_ticks]
        lateral_acceleration = (trajectory.speed * trajectory.yaw_rate)[linear_ticks]
        understeer_gradient = float(np.polyfit(lateral_acceleration, understeer_angle, 1)[0])
    peak_state = float(acceleration[peak_tick]), float(trajectory.speed[peak_tick])
    return SkidpadProbeResult(
        settings.radius, settings.mu, *peak_state, limit_type, understeer_gradient
    )
