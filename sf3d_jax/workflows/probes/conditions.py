"""The condition probe: verifies without a controller that each condition affects the wheels."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.settle import settle
from sf3d_jax.sim.physics.step import step_vehicle_dynamics
from sf3d_jax.sim.physics.vehicle import Motion, Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.tasks.config.condition import BandPatchConfig, CenteredPatchConfig, ConditionConfig
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.lane_closure.builder import LaneClosure
from sf3d_jax.tasks.lane_closure.conditions import build_closure_condition
from sf3d_jax.workflows.probes.brake import FULL_BRAKE, STOP_SPEED_THRESHOLD, simulate_braking

ENTRY_SPEED = 16.0  # m/s
SAMPLE_SPACING = 2.0  # m


@dataclass(frozen=True)
class ConditionProbeResult:
    condition: str
    reaches_wheels: bool  # a wheel's friction or grade differs from the reference road's
    mu_closing: float  # the wheel friction furthest from 1 in the closing lane, at 16 m/s
    mu_open: float
    grade: float  # percent, the steepest grade under a vehicle
    stop_distance: float | None  # m, braking from 16 m/s at the start of the treated section
    exit_speed: float | None  # m/s, if the front wheels leave the section before the stop


def probe_conditions(config: ConfigInput = None, **settings: Any) -> list[ConditionProbeResult]:
    """Sample wheel friction along both lanes, then simulate braking through the treated section.

    The braking run has no steering, so it is skipped on a curved road.

    Args:
        config: YAML path or mapping of evaluation settings.
        **settings: Overrides of `config`.

    Returns:
        A result for each condition.

    Raises:
        InputError: If an argument is invalid.
    """
    evaluation_config = load_config(config, **settings)
    closure = evaluation_config.build_lane_closure()
    vehicle = closure.vehicle.select_vehicle(-1)
    return [
        _probe_condition(name, condition_config, closure, vehicle)
        for name, condition_config in evaluation_config.condition_configs.items()
    ]


@jax.jit
def _sample_wheel_conditions(
    position: Vec2, heading: Array, vehicle: Vehicle, condition: Condition
) -> tuple[Motion, Array, Array]:
    """Return the settled motion at `ENTRY_SPEED`, the wheel friction and the grade in percent."""
    initial_motion = settle(
        position, heading, jnp.full_like(heading, ENTRY_SPEED), vehicle, condition
    )
    forward = initial_motion.attitude.to_frame().forward
    _, report = step_vehicle_dynamics(initial_motion, FULL_BRAKE, vehicle, condition)
    return initial_motion, report.mu, 100 * forward.z / forward.xy.length()


def _probe_condition(
    name: str, condition_config: ConditionConfig, closure: LaneClosure, vehicle: Vehicle
) -> ConditionProbeResult:
    road = closure.road
    condition = build_closure_condition(condition_config, closure)
    # Station 0 starts the braking run. The final stations align a rear wheel with each patch.
    rear_offset = float(vehicle.rear_axle)
    start_station = road.treatment_start + rear_offset
    patch_centers = [
        (patch.start + patch.end) / 2
        for patch in condition_config.patches
        if isinstance(patch, BandPatchConfig)
    ]
    patch_stations = (
        patch.station
        for patch in condition_config.patches
        if isinstance(patch, CenteredPatchConfig)
    )
    patch_centers += [station for station in patch_stations if station is not None]
    stations = [
        start_station,
        *np.arange(*road.station_range, SAMPLE_SPACING),
        *(x + rear_offset for x in patch_centers),
    ]
    points, heading = road.compute_pose(
        *np.meshgrid(stations, [-road.lane_width / 2, road.lane_width / 2])
    )
    positions = Vec2(*jnp.asarray(points.T).swapaxes(1, 2))
    initial_motions, mu, grade = jax.device_get(
        _sample_wheel_conditions(positions, heading, vehicle, condition)
    )

    def find_extreme(values: np.ndarray, baseline: float) -> float:
        return round(float(values.flat[np.argmax(np.abs(values - baseline))]), 3) + 0.0

    extremes = find_extreme(mu[:, 0], 1.0), find_extreme(mu[:, 1], 1.0), find_extreme(grade, 0.0)
    stop_distance = exit_speed = None
    if road.curve is None:
        max_distance = road.treatment_end - start_station - vehicle.front_axle
        initial_motion = jax.tree.map(lambda field: field[..., :1, 0], initial_motions)
        final_state = simulate_braking(initial_motion, vehicle, condition, float(max_distance))
        if final_state.speed <= STOP_SPEED_THRESHOLD:
            stop_distance = float(final_state.distance)
        else:
            exit_speed = float(final_state.speed)
    return ConditionProbeResult(
        name, extremes != (1.0, 1.0, 0.0), *extremes, stop_distance, exit_speed
    )
