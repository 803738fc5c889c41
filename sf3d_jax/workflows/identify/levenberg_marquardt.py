"""Levenberg-Marquardt optimization with forward-mode Jacobians on growing window subsets."""

from dataclasses import replace

import numpy as np
from scipy.optimize import lsq_linear

from sf3d_jax.workflows.identify.identifiability import MAX_RELAXED_ERROR, Identifiability
from sf3d_jax.workflows.identify.problem import IdentificationProblem, Linearization

# (window count, time constant divisor) per coarse stage. Far from the optimum a subset
# suffices, and a faster observer gives fewer local minima.
COARSE_STAGES = ((8, 10.0), (32, 4.0))
MAX_ITERATIONS = 30  # per stage
# Relative loss decrease below which the coarse stages and the final stage terminate.
COARSE_TOLERANCE = 2e-2
FINE_TOLERANCE = 1e-4
MAX_STEP_SIZE = 0.5
# Multipliers of the last successful damping value, evaluated as one batch.
DAMPING_FACTORS = np.array([0.03, 0.3, 3.0, 30.0])
LIMIT_SCALE_FACTORS = (1.0, 0.7, 0.5, 0.35, 0.22, 0.12, 0.06)


def minimize_loss(
    problem: IdentificationProblem, point: np.ndarray, free_mask: np.ndarray
) -> np.ndarray:
    friction_mask = free_mask & problem.parameters.is_friction
    for window_count, divisor in COARSE_STAGES:
        with problem.shorten_time_constant(divisor):
            window_indices = select_window_subset(problem, window_count)
            point = search_lower_limits(problem, point, friction_mask, window_indices)
            point = run_levenberg_marquardt(
                problem, point, free_mask, window_indices, is_near_optimum=False
            )
    return refine_solution(problem, point, free_mask)


def refine_solution(
    problem: IdentificationProblem, point: np.ndarray, free_mask: np.ndarray
) -> np.ndarray:
    point = run_levenberg_marquardt(
        problem, point, free_mask, problem.window_indices, is_near_optimum=False
    )
    return run_levenberg_marquardt(
        problem, point, free_mask, problem.window_indices, is_near_optimum=True
    )


def run_levenberg_marquardt(
    problem: IdentificationProblem,
    point: np.ndarray,
    free_mask: np.ndarray,
    window_indices: np.ndarray,
    is_near_optimum: bool,
) -> np.ndarray:
    damping = 1e-4
    tolerance = FINE_TOLERANCE if is_near_optimum else COARSE_TOLERANCE
    for _ in range(MAX_ITERATIONS):
        linearization = problem.linearize_loss(point, free_mask, window_indices, is_near_optimum)
        for _ in range(3):
            dampings = damping * DAMPING_FACTORS
            candidates = np.array(
                [_compute_next_point(problem, point, linearization, value) for value in dampings]
            )
            losses = problem.compute_losses(
                candidates, window_indices, linearization.window_weights
            )
            if losses.min() < linearization.loss:
                break
            damping *= DAMPING_FACTORS[-1] / DAMPING_FACTORS[0] * 10
        else:
            break
        point = candidates[losses.argmin()]
        damping = dampings[losses.argmin()]
        problem.on_progress(point, losses.min())
        # The floor ensures termination on noise-free logs, whose loss approaches zero.
        if linearization.loss - losses.min() < tolerance * max(linearization.loss, 0.1):
            break
    return point


def _compute_next_point(
    problem: IdentificationProblem, point: np.ndarray, linearization: Linearization, damping: float
) -> np.ndarray:
    """Return `point` plus a damped Gauss-Newton step that respects bounds and vehicle validity."""
    parameters = problem.parameters
    free_mask = linearization.is_free
    free_count = len(linearization.negative_gradient)
    ridge = 1 + (damping + 1e-9) * np.trace(linearization.information) / free_count
    cholesky_factor = np.linalg.cholesky(linearization.information + ridge * np.eye(free_count))
    target_vector = np.linalg.solve(cholesky_factor, linearization.negative_gradient)
    min_step = np.maximum(parameters.lower_bounds - point, -MAX_STEP_SIZE)
    max_step = np.minimum(parameters.upper_bounds - point, MAX_STEP_SIZE)
    # Freeze unidentifiable parameters, which would diverge to compensate for other errors.
    active_mask = (
        Identifiability(replace(linearization, variance_inflation=1.0)).compute_sequential_errors()
        < MAX_RELAXED_ERROR
    )
    while active_mask.any():
        step = np.zeros_like(point)
        bounds = min_step[active_mask], max_step[active_mask]
        design_matrix = cholesky_factor.T[:, active_mask[free_mask]]
        step[active_mask] = lsq_linear(design_matrix, target_vector, bounds, "bvls").x
        if not parameters.get_validation_error(point + step):
            return point + step
        # Freeze the first parameter that invalidates the vehicle, so the rest can still change.
        partial_points = point + np.tri(len(point)) * step
        errors = map(parameters.get_validation_error, partial_points)
        active_mask[next(index for index, error in enumerate(errors) if error)] = False
    return point


def select_window_subset(problem: IdentificationProblem, window_count: int) -> np.ndarray:
    """Select `window_count` evenly spaced windows, plus the longest per uncovered surface."""
    indices = ((np.arange(window_count) + 0.5) * len(problem.window_indices) / window_count).astype(
        int
    )
    surface_ticks = problem.count_surface_ticks()
    return np.union1d(indices, surface_ticks.argmax(1)[surface_ticks[:, indices].sum(1) == 0])


def search_lower_limits(
    problem: IdentificationProblem, point: np.ndarray, mask: np.ndarray, window_indices: np.ndarray
) -> np.ndarray:
    """Try lower values of the limits in `mask`, since an unreached limit has zero gradient."""
    parameters = problem.parameters
    is_affected = np.ones((len(point), len(window_indices)), bool)
    is_affected[parameters.is_friction] = problem.count_surface_ticks()[:, window_indices] > 0
    for index in np.flatnonzero(mask & is_affected.any(1)):
        candidates = np.tile(point, (len(LIMIT_SCALE_FACTORS), 1))
        candidates[:, index] = np.maximum(
            point[index] + np.log(LIMIT_SCALE_FACTORS), parameters.lower_bounds[index]
        )
        point = candidates[
            problem.compute_losses(candidates, window_indices[is_affected[index]]).argmin()
        ]
    return point
