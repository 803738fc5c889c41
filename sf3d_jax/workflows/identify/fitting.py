"""Parameter fitting: optimize, reset unidentifiable parameters, and optimize the remainder."""

import reprlib
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from sf3d_jax.core.config.base import (
    CASE_INSENSITIVE,
    NameString,
    Seed,
    Settings,
    split_names,
    suggest_name,
)
from sf3d_jax.errors import InputError
from sf3d_jax.tasks.config.vehicle import VehicleSettings, resolve_single_vehicle
from sf3d_jax.workflows.identify import levenberg_marquardt
from sf3d_jax.workflows.identify.cross_entropy import CrossEntropyOptimizer
from sf3d_jax.workflows.identify.identifiability import (
    MIN_COUPLING,
    Identifiability,
    compute_error_limits,
)
from sf3d_jax.workflows.identify.logs import VehicleLogs
from sf3d_jax.workflows.identify.parameters import FRICTION_BOUNDS, FitParameterSpace
from sf3d_jax.workflows.identify.problem import IdentificationProblem
from sf3d_jax.workflows.identify.results import (
    COMBINATION,
    FITTED,
    HELD,
    NO_EFFECT,
    STAND_IN,
    Fit,
    OpenLoopPrediction,
    ParameterEstimate,
)
from sf3d_jax.workflows.identify.segments import estimate_sensor_noise, list_surfaces
from sf3d_jax.workflows.identify.windows import split_into_windows

SATURATION_PARAMETERS = ("friction", "steering_rate", "top_speed")
SCALE_PARAMETERS = ("mass", "tire.mu")  # unobservable; other parameters are relative to these
MASS_RELATIVE_PARAMETERS = (
    *("tire.cornering_stiffness", "tire.slip_stiffness", "spring_rate", "damper_rate", "drag"),
    *("yaw_inertia", "roll_inertia", "pitch_inertia", "wheel_inertia"),
)
POOR_FIT_LOSS_THRESHOLD = 3.0  # a higher loss cannot be explained by sensor noise
ParameterNames = Annotated[tuple[NameString, ...], BeforeValidator(split_names)]


def _parse_frictions(frictions: object) -> object:
    """Parse a string such as `dry=1,wet=0.7` into a dict; return other types unchanged."""
    if not isinstance(frictions, str):
        return frictions
    pairs = [entry.rpartition("=") for entry in frictions.replace(";", ",").split(",")]
    if not all(name for name, _, _ in pairs):
        raise ValueError(
            "expected surface=value with a decimal point, as in road=0.8 or dry=1,wet=0.7, "
            f"got {reprlib.repr(frictions)}"
        )
    return {name: value for name, _, value in pairs}


class FitSettings(Settings):
    """The settings of `identify`."""

    vehicle: VehicleSettings = VehicleSettings()
    """The vehicle that provides the initial parameter values."""
    friction: Annotated[
        dict[str, Annotated[float, Field(gt=FRICTION_BOUNDS[0], lt=FRICTION_BOUNDS[1])]],
        BeforeValidator(_parse_frictions),
        AfterValidator(lambda values: {name.strip().lower(): mu for name, mu in values.items()}),
    ] = Field({})
    """Initial friction coefficient by surface name; 1 if omitted."""
    fit: ParameterNames | None = None
    """Parameters to fit; all if omitted."""
    hold: ParameterNames = ()
    """Parameters to fix at their initial values."""
    method: Annotated[Literal["gradient", "cem"], CASE_INSENSITIVE] = "gradient"
    """Optimizer: Levenberg-Marquardt (`gradient`) or cross-entropy (`cem`)."""
    memory: float = Field(2.0, ge=0.1, le=20)
    """Time constant of the observer that corrects the state, in s."""
    trials: int = Field(320, ge=80, le=100_000)
    """Number of loss evaluations of the cross-entropy method."""
    seed: Seed = 0
    """Random seed of the cross-entropy method."""


def build_problem(
    logs: VehicleLogs, settings: FitSettings
) -> tuple[IdentificationProblem, np.ndarray]:
    """Return the problem and the mask of the requested parameters."""
    surfaces = list_surfaces(logs.segments)
    if unknown_surfaces := [name for name in settings.friction if name not in surfaces]:
        hint = suggest_name(unknown_surfaces[0], surfaces, "available surfaces: {}")
        raise InputError(f"friction: the logs have no surface {unknown_surfaces[0]!r}; {hint}")
    frictions = dict.fromkeys(surfaces, 1.0) | settings.friction
    parameters = FitParameterSpace(
        resolve_single_vehicle(settings.vehicle.build_vehicle()), frictions
    )
    requested_mask = ~parameters.get_name_mask(settings.hold, "hold")
    if settings.fit is not None:
        requested_mask &= parameters.get_name_mask(settings.fit, "fit")
    if not requested_mask.any():
        raise InputError(
            f"fit and hold leave no parameter to fit, got fit={settings.fit}, hold={settings.hold}"
        )
    windows = split_into_windows(logs.segments, surfaces, settings.memory)
    if not windows.measurement_count.any():
        raise InputError("the logs have no measurements after the first 0.5 s of a segment")
    noise_stds = estimate_sensor_noise(logs.segments)
    return IdentificationProblem(parameters, windows, noise_stds), requested_mask


def solve_problem(
    problem: IdentificationProblem,
    requested_mask: np.ndarray,
    logs: VehicleLogs,
    settings: FitSettings,
) -> Fit:
    """Fit the identifiable parameters in `requested_mask` and estimate their errors."""
    parameters = problem.parameters
    initial_point = np.zeros(len(requested_mask))
    cem_optimizer = CrossEntropyOptimizer(settings.trials, settings.seed)
    minimize_loss, refine_solution = (
        (cem_optimizer.minimize_loss, cem_optimizer.refine_solution)
        if settings.method == "cem"
        else (levenberg_marquardt.minimize_loss, levenberg_marquardt.refine_solution)
    )
    fit_mask = requested_mask & ~_get_rollover_only_mask(parameters, requested_mask, settings)
    point = minimize_loss(problem, initial_point, fit_mask)
    linearization = problem.linearize_loss(point, requested_mask, problem.window_indices)
    # A saturation limit has no effect if its value is too high to be reached, so try lower values.
    is_unsaturated = (
        requested_mask
        & parameters.get_name_mask(SATURATION_PARAMETERS, "")
        & ~Identifiability(linearization).has_effect()
    )
    lowered_point = levenberg_marquardt.search_lower_limits(
        problem, point, is_unsaturated, problem.window_indices
    )
    if (lowered_point != point).any():
        point = refine_solution(problem, lowered_point, fit_mask)
        linearization = problem.linearize_loss(point, requested_mask, problem.window_indices)
    while True:  # terminates because each iteration removes a parameter from `fit_mask`
        identifiability = Identifiability(linearization)
        fit_mask = identifiability.select_identifiable(point, candidate_mask=fit_mask)
        if not point[~fit_mask].any():
            break
        point = _reset_unidentifiable(parameters, point, identifiability, fit_mask)
        point = refine_solution(problem, point, fit_mask) if fit_mask.any() else point
        linearization = problem.linearize_loss(point, requested_mask, problem.window_indices)

    initial_prediction, fitted_prediction = (
        OpenLoopPrediction.from_vehicle(*parameters.build_model(candidate), problem.windows)
        for candidate in (initial_point, point)
    )
    start_loss, loss = problem.compute_losses(
        np.array([initial_point, point]), problem.window_indices
    ).tolist()
    initial_rms = initial_prediction.compute_rms_errors()
    fitted_rms = fitted_prediction.compute_rms_errors()
    return Fit(
        *parameters.build_model(point),
        parameters=_build_estimates(parameters, point, identifiability, fit_mask),
        method=settings.method,
        start_loss=start_loss,
        loss=loss,
        steps=problem.simulated_tick_count,
        open_loop_rms={
            name: {
                "start": initial_rms[name],
                "fitted": fitted_rms[name],
                "noise": problem.noise_stds[name],
            }
            for name in fitted_rms
            if name in problem.noise_stds
        },
        log=logs.to_summary(),
        warnings=_collect_warnings(parameters, point, identifiability, fit_mask, loss),
    )


def _get_rollover_only_mask(
    parameters: FitParameterSpace, requested_mask: np.ndarray, settings: FitSettings
) -> np.ndarray:
    """Return the mask of parameters that are observable only near rollover.

    Near rollover, bump stop forces make the mass observable and body contact separates tire from
    road friction, but local minima are indistinguishable from the optimum.
    """
    is_excluded = {
        "bump_rate": settings.fit is None,
        "mass": requested_mask[parameters.get_name_mask(MASS_RELATIVE_PARAMETERS, "")].all(),
        "tire.mu": requested_mask[parameters.is_friction].all(),
    }
    return np.array([is_excluded.get(name, False) for name in parameters.names])


def _reset_unidentifiable(
    parameters: FitParameterSpace,
    point: np.ndarray,
    identifiability: Identifiability,
    fit_mask: np.ndarray,
) -> np.ndarray:
    """Reset parameters outside `fit_mask` and adjust the rest to compensate."""
    shifted_point = point - identifiability.compute_couplings(fit_mask) @ point
    new_point = np.clip(shifted_point, parameters.lower_bounds, parameters.upper_bounds) * fit_mask
    while parameters.get_validation_error(new_point):
        new_point *= 0.9  # terminates because the initial point is valid
    return new_point


def _build_estimates(
    parameters: FitParameterSpace,
    point: np.ndarray,
    identifiability: Identifiability,
    fit_mask: np.ndarray,
) -> dict[str, ParameterEstimate]:
    has_effect = identifiability.has_effect()
    propagated_errors = identifiability.compute_propagated_errors(
        fit_mask, is_uncertain=~parameters.get_name_mask(SCALE_PARAMETERS, "")
    )
    errors = np.hypot(identifiability.compute_errors(fit_mask), propagated_errors)
    is_fitted = fit_mask & (errors <= compute_error_limits(point))
    status = np.select(
        [is_fitted, fit_mask, ~identifiability.is_free, has_effect],
        [FITTED, STAND_IN, HELD, COMBINATION],
        NO_EFFECT,
    )
    # If the optimizer did not converge, the remaining Gauss-Newton step adds to the error.
    errors = np.hypot(
        errors, identifiability.compute_remaining_step(fit_mask & ~parameters.is_at_bound(point))
    )
    errors = errors * parameters.compute_value_derivatives(point)
    values = parameters.to_values(point)
    is_coupled = np.abs(identifiability.compute_couplings(fit_mask)) >= MIN_COUPLING
    return {
        name: ParameterEstimate(
            str(status[index]),
            float(parameters.initial_values[index]),
            float(values[index]),
            float(errors[index]) if fit_mask[index] else None,
            np.array(parameters.names)[is_coupled[index] | is_coupled[:, index]].tolist(),
        )
        for index, name in enumerate(parameters.names)
    }


def _collect_warnings(
    parameters: FitParameterSpace,
    point: np.ndarray,
    identifiability: Identifiability,
    fit_mask: np.ndarray,
    loss: float,
) -> list[str]:
    weights = identifiability.linearization.window_weights
    names = np.array(parameters.names)
    warnings = []
    if not fit_mask.any():
        warnings.append("none of the requested parameters is identifiable from the logs")
    if downweighted_count := np.count_nonzero(weights < 0.5):
        warnings.append(
            f"{downweighted_count} of {len(weights)} windows have a weight below 0.5 because "
            "they are chaotic (such as spins) or have much larger residuals than the others"
        )
    if loss > POOR_FIT_LOSS_THRESHOLD:
        warnings.append(
            "the residuals far exceed the sensor noise, which indicates model mismatch or a "
            "local minimum; the error estimates are unreliable, so check the plot"
        )
    if (is_at_bound := fit_mask & parameters.is_at_bound(point) & (point != 0)).any():
        warnings.append(
            f"parameters at a bound of their allowed range: {', '.join(names[is_at_bound])}"
        )
    step = identifiability.compute_remaining_step(fit_mask & ~parameters.is_at_bound(point))
    if (np.abs(step) > np.maximum(3 * identifiability.compute_errors(fit_mask), 0.01)).any():
        target_point = np.clip(point + step, parameters.lower_bounds, parameters.upper_bounds)
        reason = parameters.get_validation_error(target_point)
        warnings.append(
            "the optimizer did not converge; the error estimates include the remaining step"
            + (f"; that step violates a constraint of the {reason}" if reason else "")
        )
    return warnings
