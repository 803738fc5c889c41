"""Host-side validation of vehicle parameters: ranges, geometry and numerical stability."""

from typing import Any

import jax
import numpy as np

from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.step import SUBSTEP_COUNT, TICK_SECONDS
from sf3d_jax.sim.physics.tire import MIN_SLIP_SPEED, LinearTire
from sf3d_jax.sim.physics.vehicle import Vehicle

DEFAULT_PARAMETER_RANGE = (1e-3, 1e9)
PARAMETER_RANGES = {
    **dict.fromkeys(
        ("drag", "rolling_resistance", "damper_rate", "bump_rate", "tire.mu"), (0, 1e9)
    ),
    **dict.fromkeys(("front_drive_share", "front_brake_share"), (0, 1)),
    **dict.fromkeys(("tire.load_sensitivity", "tire.stiffness_saturation"), (0, 1)),
    **dict.fromkeys(("abs.active", "traction_control.active"), (0, 1)),
    "tire.shape": (1, 1.9),
    "tire.curvature": (-10, 1),
}
STABILITY_LIMIT = 1.8  # damping rate times dt; explicit integration diverges at 2


def check_vehicle(vehicle: Vehicle, vehicle_count: int) -> None:
    """Raise `InputError` unless each field is valid, and is scalar or of length `vehicle_count`."""
    for path, value in jax.tree.leaves_with_path(vehicle):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        _check_condition(
            np.shape(value) in ((), (vehicle_count,)),
            f"{name} (or a list of presets) must have 1 or {vehicle_count} values: one per vehicle"
            f", got shape {np.shape(value)}",
        )
        low, high = PARAMETER_RANGES.get(name, DEFAULT_PARAMETER_RANGE)
        _check_condition(
            (value >= low) & (value <= high), f"{name} must lie between {low:g} and {high:g}", value
        )

    parameters: Any = jax.tree.map(np.asarray, vehicle)
    _check_condition(
        (parameters.clearance < parameters.centre_height)
        & (parameters.centre_height < parameters.height),
        "centre_height must lie between clearance and height",
        parameters.centre_height,
    )
    _check_condition(
        2 * np.maximum(parameters.front_axle, parameters.rear_axle) <= parameters.length,
        "front_axle and rear_axle must be at most length / 2",
        np.maximum(parameters.front_axle, parameters.rear_axle),
    )
    _check_condition(
        parameters.steering_lock <= 1.2,
        "steering_lock must be at most 1.2 rad",
        parameters.steering_lock,
    )

    if vehicle.bicycle:
        custom_tire = None if isinstance(vehicle.tire, LinearTire) else vehicle.tire
        components = {
            "tire": custom_tire,
            "abs": vehicle.abs,
            "traction_control": vehicle.traction_control,
        }
        if names := [name for name, component in components.items() if component]:
            raise InputError(
                "vehicle: the bicycle model supports no tire model, ABS or traction control, "
                f"got {', '.join(names)}"
            )
        return

    dt = TICK_SECONDS / SUBSTEP_COUNT
    arm_squares = 2 * (parameters.front_axle**2 + parameters.rear_axle**2)
    modal_inverse_masses = (
        4 / parameters.mass,
        arm_squares / parameters.pitch_inertia,
        parameters.track**2 / parameters.roll_inertia,
    )
    inverse_mass = np.max(np.broadcast_arrays(*modal_inverse_masses), axis=0)
    _check_condition(
        inverse_mass
        * dt
        * (parameters.damper_rate + (parameters.spring_rate + parameters.bump_rate) * dt / 2)
        < STABILITY_LIMIT,
        "the suspension is too stiff for this mass and inertia at 240 Hz; "
        "lower damper_rate, spring_rate or bump_rate",
    )
    damping_x = parameters.tire.slip_stiffness / MIN_SLIP_SPEED
    damping_y = parameters.tire.cornering_stiffness / MIN_SLIP_SPEED
    for damping_rate in (
        4
        * damping_x
        * (1 / parameters.mass + parameters.centre_height**2 / parameters.pitch_inertia),
        4
        * damping_y
        * (1 / parameters.mass + parameters.centre_height**2 / parameters.roll_inertia),
        (damping_y * arm_squares + damping_x * parameters.track**2) / parameters.yaw_inertia,
    ):
        _check_condition(
            damping_rate * dt < STABILITY_LIMIT,
            "the tires are too stiff for this mass and inertia at 240 Hz; lower "
            "tire.slip_stiffness and tire.cornering_stiffness, or raise the inertia",
        )


def _check_condition(condition: Any, message: str, values: Any = None) -> None:
    """Raise `InputError` with `message` and the first of `values` where `condition` is false."""
    if not np.all(condition):
        if values is not None:
            invalid_value = np.broadcast_to(values, np.shape(condition)).flat[np.argmin(condition)]
            message += f", got {invalid_value:g}"
        raise InputError(f"vehicle: {message}")
