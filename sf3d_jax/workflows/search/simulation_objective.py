"""An adapter from a scenario `Sweep` to a `SearchObjective`."""

from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.config.base import MAX_SEED
from sf3d_jax.core.types import BoolArray, FloatArray, IntArray
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.workflows.search.objective import SearchObjective, to_standard_normal, to_unit_cube
from sf3d_jax.workflows.search.settings import MAX_BUDGET
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

GRADIENT_COST = 7  # in runs; measured by experiments/compare_searches.py
MAX_CATEGORIES = 32  # longer value lists are treated as ordinal
FINITE_DIFFERENCE_STEP = 1e-3  # standard deviations


@dataclass(frozen=True)
class SimulationObjective:
    """A sweep with a distinct seed per run, so perception noise is another random variable."""

    sweep: Sweep
    seed: int

    def to_search_objective(self) -> SearchObjective:
        space = self.sweep.space
        category_probabilities = {}
        for axis, name in enumerate(space.free_names):
            distribution = space.parameters[name].distribution
            if distribution.values and len(distribution.values) <= MAX_CATEGORIES:
                weights = np.array(distribution.weights or [1.0] * len(distribution.values))
                category_probabilities[axis] = weights / weights.sum()
        gradient_fn = self._compute_gradients if self.sweep.family.is_traceable else None
        return SearchObjective(
            len(space.free_names),
            self._evaluate_risk,
            self._is_feasible,
            category_probabilities,
            gradient_fn,
            GRADIENT_COST,
        )

    def to_parameter_values(self, points: FloatArray) -> ParameterValues:
        return self.sweep.space.from_unit_cube(points.T)

    def compute_seeds(self, run_indices: IntArray) -> IntArray:
        return (self.seed * MAX_BUDGET + run_indices) % (MAX_SEED + 1)

    def _is_feasible(self, points: FloatArray) -> BoolArray:
        if not self.sweep.space.constraints:
            return np.ones(len(points), bool)
        return self.sweep.space.compute_violation(self.to_parameter_values(points)) <= 0

    def _evaluate_risk(
        self, points: FloatArray, run_indices: IntArray
    ) -> tuple[FloatArray, BoolArray]:
        metrics = self.sweep.run(self.to_parameter_values(points), self.compute_seeds(run_indices))
        # A numerical fault can give a non-finite risk, which is replaced by 0.
        return np.nan_to_num(metrics.risk, posinf=0, neginf=0), metrics.failed

    def _compute_gradients(self, points: FloatArray, run_indices: IntArray) -> FloatArray:
        space = self.sweep.space
        gradients = np.zeros_like(points)
        _, value_gradients = self.sweep.slopes(
            self.to_parameter_values(points), self.compute_seeds(run_indices)
        )
        lower_points, upper_points = (
            to_unit_cube(to_standard_normal(points) + step)
            for step in (-FINITE_DIFFERENCE_STEP, FINITE_DIFFERENCE_STEP)
        )
        lower_values, upper_values = (
            self.to_parameter_values(lower_points),
            self.to_parameter_values(upper_points),
        )
        for axis, name in enumerate(space.free_names):
            if space.parameters[name].distribution.values is None:
                interval = np.maximum(upper_points[:, axis] - lower_points[:, axis], 1e-300)
                gradients[:, axis] = (
                    value_gradients[name] * (upper_values[name] - lower_values[name]) / interval
                )
        return gradients
