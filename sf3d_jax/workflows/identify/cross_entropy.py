"""SceneFactory's staged cross-entropy method, a gradient-free optimizer."""

from typing import NamedTuple

import numpy as np

from sf3d_jax.workflows.identify.problem import IdentificationProblem

POPULATION_SIZE, ELITE_COUNT = 16, 4
INITIAL_STD_FRACTION, MIN_STD_FRACTION = 0.25, 0.05  # fractions of a stage's search range
LOG_RANGE = np.log(4.0)  # 0.5 to 2 times the stage's initial value, similar to SceneFactory
LINEAR_RANGE = 0.5
FRICTION_LOG_RANGE = np.log(16.0)
MAX_STRAIGHT_STEERING = 0.02  # fraction of the steering lock


class CrossEntropyStage(NamedTuple):
    window_kind: str  # "straight", "steered", "mixed" (multiple surfaces) or "all"
    parameter_groups: str  # group letters; see `PARAMETER_GROUPS`
    budget_fraction: float  # fraction of the loss evaluations
    range_fraction: float  # fraction of the full search range


STAGES = (
    CrossEntropyStage("straight", "L", 0.30, 1.0),
    CrossEntropyStage("steered", "S", 0.20, 1.0),
    CrossEntropyStage("mixed", "F", 0.15, 1.0),
    CrossEntropyStage("all", "LSF", 0.20, 0.18),
    CrossEntropyStage("straight", "L", 0.15, 0.10),
)
REFINEMENT_STAGE = STAGES[3]


class CrossEntropyOptimizer:
    def __init__(self, trial_count: int, seed: int) -> None:
        self.trial_count = trial_count
        self.rng = np.random.default_rng(seed)

    def minimize_loss(
        self, problem: IdentificationProblem, point: np.ndarray, free_mask: np.ndarray
    ) -> np.ndarray:
        stage_results = [point]
        for stage in STAGES[:-1]:
            stage_results.append(self.run_stage(problem, stage_results[-1], free_mask, stage))
        # To preserve the braking fit, restore the first stage's longitudinal parameters.
        restart_point = np.where(
            problem.parameters.get_group_mask("L"), stage_results[1], stage_results[-1]
        )
        stage_results.append(self.run_stage(problem, restart_point, free_mask, STAGES[-1]))
        # The last stage uses only straight windows, so accept it only if the total loss decreases.
        losses = problem.compute_losses(np.array(stage_results[-2:]), problem.window_indices)
        best_point = stage_results[-2:][losses.argmin()]
        problem.on_progress(best_point, losses.min())
        return best_point

    def refine_solution(
        self, problem: IdentificationProblem, point: np.ndarray, free_mask: np.ndarray
    ) -> np.ndarray:
        return self.run_stage(problem, point, free_mask, REFINEMENT_STAGE)

    def run_stage(
        self,
        problem: IdentificationProblem,
        point: np.ndarray,
        free_mask: np.ndarray,
        stage: CrossEntropyStage,
    ) -> np.ndarray:
        parameters = problem.parameters
        window_indices = _select_windows(problem, stage.window_kind)
        active_mask = free_mask & np.any(
            [parameters.get_group_mask(group) for group in stage.parameter_groups], axis=0
        )
        active_mask[parameters.is_friction] &= problem.count_surface_ticks()[:, window_indices].any(
            1
        )
        if not active_mask.any():
            return point
        search_range = np.select(
            [parameters.is_linear, parameters.is_friction],
            [LINEAR_RANGE, FRICTION_LOG_RANGE],
            LOG_RANGE,
        )
        half_range = active_mask * search_range * stage.range_fraction / 2
        lower_bounds = np.maximum(point - half_range, parameters.lower_bounds)
        upper_bounds = np.minimum(point + half_range, parameters.upper_bounds)
        best_point = point
        best_loss = problem.compute_losses(point[None], window_indices)[0]
        mean = point
        std = INITIAL_STD_FRACTION * (upper_bounds - lower_bounds)
        for _ in range(max(round(self.trial_count * stage.budget_fraction / POPULATION_SIZE), 1)):
            samples = self.rng.normal(mean, std, (POPULATION_SIZE, len(point)))
            candidates = np.clip(samples, lower_bounds, upper_bounds)
            losses = problem.compute_losses(candidates, window_indices)
            elites = candidates[np.argsort(losses)[:ELITE_COUNT]]
            mean = elites.mean(0)
            std = np.maximum(elites.std(0), MIN_STD_FRACTION * (upper_bounds - lower_bounds))
            if losses.min() < best_loss:
                best_point, best_loss = elites[0], losses.min()
            problem.on_progress(best_point, best_loss)
        return best_point


def _select_windows(problem: IdentificationProblem, kind: str) -> np.ndarray:
    """Return the indices of windows of `kind`, or all indices if there are none."""
    is_steered = np.abs(problem.windows.commands[:, 2]).max(0) > MAX_STRAIGHT_STEERING
    has_multiple_surfaces = np.count_nonzero(problem.count_surface_ticks(), axis=0) > 1
    masks = {"straight": ~is_steered, "steered": is_steered, "mixed": has_multiple_surfaces}
    if kind in masks and masks[kind].any():
        return np.flatnonzero(masks[kind])
    return problem.window_indices
