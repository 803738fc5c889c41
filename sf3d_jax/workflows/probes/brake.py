"""The brake probe: stopping distance under full straight-line braking."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from pydantic import Field

from sf3d_jax.core.config.base import Settings
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.drivetrain import Pedals
from sf3d_jax.sim.physics.settle import settle
from sf3d_jax.sim.physics.step import TICK_RATE, TICK_SECONDS, step_vehicle_dynamics
from sf3d_jax.sim.physics.vehicle import GRAVITY, Motion, Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.tasks.config.condition import FrictionScale, GradePercent
from sf3d_jax.tasks.config.vehicle import VehicleInput, resolve_single_vehicle

FULL_BRAKE = Pedals(brake=1.0)
STOP_SPEED_THRESHOLD = 0.05  # m/s; a linear-slip tire on a slope creeps, and never reaches zero
BRAKING_TIMEOUT = 1800  # s


class BrakingState(struct.PyTreeNode):
    motion: Motion
    distance: Array  # m along the road
    speed: Array  # m/s along the road
    tick_count: Array


@jax.jit
def simulate_braking(
    initial_motion: Motion, vehicle: Vehicle, condition: Condition, max_distance: float
) -> BrakingState:
    """Brake until the vehicle stops, travels `max_distance` m, gains 10 m/s or times out."""
    heading = initial_motion.attitude.to_frame().forward.xy.normalize()

    def compute_road_speed(motion: Motion) -> Array:
        _, height_gradient = condition.sample_smooth_height(motion.position.xy)
        speed = motion.velocity.xy.dot(heading) * jnp.sqrt(1 + height_gradient.dot(heading) ** 2)
        return speed[0]

    def advance_tick(state: BrakingState) -> BrakingState:
        motion, _ = step_vehicle_dynamics(state.motion, FULL_BRAKE, vehicle, condition)
        speed = compute_road_speed(motion)
        stop_distance = state.distance + (state.speed + speed) * (TICK_SECONDS / 2)
        return BrakingState(motion, stop_distance, speed, state.tick_count + 1)

    def is_moving(state: BrakingState) -> Array:
        is_accelerating = state.speed > compute_road_speed(initial_motion) + 10
        return (
            (state.speed > STOP_SPEED_THRESHOLD)
            & (state.distance < max_distance)
            & (state.tick_count < BRAKING_TIMEOUT * TICK_RATE)
            & ~is_accelerating
        )

    return jax.lax.while_loop(
        is_moving,
        advance_tick,
        BrakingState(
            initial_motion, jnp.zeros(()), compute_road_speed(initial_motion), jnp.zeros((), int)
        ),
    )


class _BrakeSettings(Settings):
    speed: float = Field(ge=0, le=100)
    """Initial speed in m/s."""
    mu: FrictionScale
    """Friction coefficient of the road."""
    grade: GradePercent
    """Grade in percent, positive uphill."""


@dataclass(frozen=True)
class BrakeProbeResult:
    speed: float  # m/s
    mu: float
    grade: float  # percent
    stop_distance: float | None  # m along the road; None if the vehicle does not stop
    stop_time: float | None  # s
    holds: bool  # tire friction and brakes can hold a stopped vehicle on the grade
    d_stop_distance_d_mu: float | None  # m, by automatic differentiation; requires `grad`


def probe_brake(
    speed: float, mu: float, grade: float = 0.0, vehicle: VehicleInput = None, grad: bool = False
) -> BrakeProbeResult:
    """Simulate full braking on a uniform road.

    Args:
        speed: Initial speed in m/s.
        mu: Friction coefficient.
        grade: Grade in percent, positive uphill.
        vehicle: Vehicle to simulate, or None for the default.
        grad: Also compute the derivative of the stopping distance with respect to `mu`.

    Returns:
        The stopping distance and time.

    Raises:
        InputError: If an argument is invalid.
    """
    settings = _BrakeSettings.parse({"speed": speed, "mu": mu, "grade": grade})
    vehicle = resolve_single_vehicle(vehicle)
    road = Condition.plane(settings.mu, settings.grade / 100)
    zero = jnp.zeros(1)
    initial_motion = jax.jit(settle)(Vec2(zero, zero), zero, zero + settings.speed, vehicle, road)
    final_state = simulate_braking(initial_motion, vehicle, road, np.inf)
    slope = abs(settings.grade) / 100
    slope_acceleration = GRAVITY * slope / np.hypot(1, slope)
    has_traction = (
        slope <= vehicle.tire.mu * settings.mu and slope_acceleration <= vehicle.max_braking
    )
    can_hold_grade = bool(vehicle.bicycle or has_traction)
    has_stopped = final_state.speed <= STOP_SPEED_THRESHOLD and (
        can_hold_grade or settings.grade > 0
    )
    stop_distance = stop_time = distance_gradient = None
    if has_stopped:
        stop_distance = float(final_state.distance)
        stop_time = int(final_state.tick_count) / TICK_RATE
        if grad:
            distance_gradient = float(_compute_distance_gradient(initial_motion, vehicle, road))
    return BrakeProbeResult(
        settings.speed,
        settings.mu,
        settings.grade,
        stop_distance,
        stop_time,
        can_hold_grade,
        distance_gradient,
    )


@jax.jit
def _compute_distance_gradient(initial_motion: Motion, vehicle: Vehicle, road: Condition) -> Array:
    # The stop time also depends on mu, but contributes no gradient because the final speed is 0.
    return jax.jacfwd(
        lambda mu: simulate_braking(initial_motion, vehicle, road.replace(mu=mu), np.inf).distance
    )(road.mu)
