"""The evaluation history and budget accounting of a search."""

from collections.abc import Callable, Iterator

import numpy as np

from sf3d_jax.core.types import BoolArray, FloatArray, IntArray
from sf3d_jax.workflows.search.objective import SearchObjective

MAX_STALLED_ROUNDS = 6  # consecutive rounds without improvement that end an attempt
MIN_RELATIVE_IMPROVEMENT = 0.01  # fraction of the standard deviation of the initial risks


class SearchHistory:
    """All evaluations in order. Search methods evaluate the objective only through this class."""

    def __init__(
        self,
        objective: SearchObjective,
        budget: int,
        batch_size: int,
        on_progress: Callable[[SearchHistory], None] | None = None,
    ) -> None:
        self.objective = objective
        self.budget = budget
        self.batch_size = batch_size
        self.on_progress = on_progress
        self.run_count = 0
        self.spent_budget = 0  # run count plus the cost of gradients
        self.failure_count = 0
        self.first_failure_cost: int | None = None  # spent budget after the first failing batch
        self._points = np.empty((budget, objective.dimension_count))
        self._risk, self._failed = np.empty(budget), np.empty(budget, bool)

    @property
    def remaining_budget(self) -> int:
        return self.budget - self.spent_budget

    @property
    def points(self) -> FloatArray:
        return self._points[: self.run_count]

    @property
    def risk(self) -> FloatArray:
        return self._risk[: self.run_count]

    @property
    def failed(self) -> BoolArray:
        return self._failed[: self.run_count]

    def evaluate_points(self, points: FloatArray) -> IntArray:
        """Evaluate as many `points` as the budget allows and return their run indices."""
        points = points[: self.remaining_budget]
        run_indices = self.run_count + np.arange(len(points))
        if len(run_indices):
            self._points[run_indices] = points
            self._risk[run_indices], self._failed[run_indices] = self.objective.risk_fn(
                points, run_indices
            )
            self.run_count += len(run_indices)
            self.spent_budget += len(run_indices)
            self.failure_count += int(self._failed[run_indices].sum())
            if self.failure_count and self.first_failure_cost is None:
                self.first_failure_cost = self.spent_budget
            if self.on_progress:
                self.on_progress(self)
        return run_indices

    def evaluate_nominal_batch(self, rng: np.random.Generator) -> IntArray:
        return self.evaluate_points(
            self.objective.sample_nominal(rng, min(self.batch_size, self.remaining_budget))
        )

    def compute_gradients(self, run_indices: IntArray) -> FloatArray:
        """Return the risk gradients on the unit cube at `run_indices`; the budget must suffice."""
        cost = len(run_indices) * self.objective.gradient_cost
        assert self.objective.gradient_fn and cost <= self.remaining_budget
        self.spent_budget += cost
        return self.objective.gradient_fn(self._points[run_indices], run_indices)

    def select_highest_risk(self, run_indices: IntArray, max_count: int) -> IntArray:
        """Return the `max_count` of `run_indices` with the highest risk, in descending order."""
        return run_indices[np.argsort(-self._risk[run_indices], kind="stable")[:max_count]]

    def iterate_rounds(self, initial_indices: IntArray) -> Iterator[None]:
        """Yield while budget remains and the maximum risk improves on that of `initial_indices`."""
        best_risk = self._risk[initial_indices].max()
        min_improvement = MIN_RELATIVE_IMPROVEMENT * self._risk[initial_indices].std()
        stalled_rounds = 0
        while self.remaining_budget and stalled_rounds < MAX_STALLED_ROUNDS:
            previous_count = self.run_count
            yield
            round_risk = self.risk[previous_count:].max(initial=-np.inf)
            if round_risk > best_risk + min_improvement:
                best_risk = round_risk
                stalled_rounds = 0
            else:
                stalled_rounds += 1
