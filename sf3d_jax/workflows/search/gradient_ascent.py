"""Batched multi-start gradient ascent with a line search."""

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.objective import SearchObjective, to_standard_normal, to_unit_cube

# A simulation costs far less than a gradient, so each line search tests many step sizes.
STEP_SIZES = np.geomspace(0.04, 3.0, 8)  # nominal standard deviations
DIRECTION_NOISE_SCALES = np.linspace(1e-6, 2, 16)


def run_gradient_ascent(history: SearchHistory, rng: np.random.Generator) -> None:
    objective = history.objective
    if objective.gradient_fn is None:
        raise InputError("this template has no gradient; choose another method")
    initial_indices = history.evaluate_nominal_batch(rng)
    iterates = history.select_highest_risk(
        initial_indices, max(history.batch_size // len(STEP_SIZES), 1)
    )
    is_stalled = np.zeros(len(iterates), bool)
    for _ in history.iterate_rounds(initial_indices):
        max_iterates = history.remaining_budget // (objective.gradient_cost + len(STEP_SIZES))
        iterates, is_stalled = iterates[:max_iterates], is_stalled[:max_iterates]
        if not max_iterates:
            return
        positions = to_standard_normal(history.points[iterates])
        gradients = np.zeros((len(iterates), objective.dimension_count))
        if not is_stalled.all():
            gradients[~is_stalled] = history.compute_gradients(iterates[~is_stalled])
        trial_points = _propose_trial_points(
            objective, positions, gradients * np.exp(-(positions**2) / 2), rng
        )
        trial_indices = history.evaluate_points(
            trial_points.reshape(-1, objective.dimension_count)
        ).reshape(len(iterates), -1)
        candidates = np.column_stack([iterates, trial_indices])
        best_indices = history.risk[candidates].argmax(axis=1)
        iterates = candidates[np.arange(len(best_indices)), best_indices]
        is_stalled = best_indices == 0


def _propose_trial_points(
    objective: SearchObjective,
    positions: FloatArray,
    gradients: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Return feasible points along each gradient, `[iterate, step size, dimension]`.

    A zero gradient gives a random direction per step size. Infeasible steps are retried with
    increasing direction noise, so that an iterate can move along a constraint.
    """
    shape = (len(positions), len(STEP_SIZES), objective.dimension_count)
    ascent_direction = _normalize_vectors(np.where(np.isfinite(gradients), gradients, 0.0))[:, None]
    trial_points, is_feasible = np.empty(shape), np.zeros(shape[:2], bool)
    for noise_scale in DIRECTION_NOISE_SCALES:
        direction = _normalize_vectors(
            ascent_direction + noise_scale * _normalize_vectors(rng.standard_normal(shape))
        )
        trial_points[~is_feasible] = to_unit_cube(
            positions[:, None] + STEP_SIZES[:, None] * direction
        )[~is_feasible]
        is_feasible[~is_feasible] = objective.is_feasible(trial_points[~is_feasible])
        if is_feasible.all():
            return trial_points
    trial_points[~is_feasible] = objective.sample_nominal(rng, int((~is_feasible).sum()))
    return trial_points


def _normalize_vectors(vectors: FloatArray) -> FloatArray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)
