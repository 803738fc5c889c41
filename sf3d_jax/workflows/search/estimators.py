"""Estimators of the failure probability under the constrained nominal distribution."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.metrics.statistics import (
    compute_binomial_interval,
    compute_lognormal_interval,
    compute_zero_event_bound,
)
from sf3d_jax.workflows.search.cross_entropy import (
    NOMINAL_WEIGHT,
    adapt_proposal,
    evaluate_proposal_samples,
)
from sf3d_jax.workflows.search.gaussian_mixture import compute_effective_sample_size
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.objective import (
    MAX_SAMPLE_BATCH_SIZE,
    SearchObjective,
    to_standard_normal,
)

MIN_ESTIMATE_BUDGET = 5000  # smaller budgets often miss a second failure region
MIN_EFFECTIVE_SAMPLE_SIZE = 100
MAX_WEIGHT_FRACTION = 0.05  # maximum contribution of a single run to the estimate


@dataclass(frozen=True)
class ProbabilityEstimate:
    """A probability with its 95% interval. `doubts` lists warnings that it is unreliable."""

    value: float
    low: float
    high: float
    effective_sample_size: float  # of the failures' weights
    runs: int  # sample count, excluding the runs that adapted the proposal
    failures: int  # failure count among those samples
    doubts: tuple[str, ...] = ()

    @property
    def half_width(self) -> float | None:
        """Return the interval's half-width relative to `value`, or None if `value` is zero."""
        return (self.high - self.low) / (2 * self.value) if self.value else None


def estimate_binomial_probability(failure_count: int, run_count: int) -> ProbabilityEstimate:
    lower_bound, upper_bound = compute_binomial_interval(failure_count, run_count)
    warnings = (
        () if failure_count else ("no failure was observed, so there is only an upper bound",)
    )
    return ProbabilityEstimate(
        failure_count / run_count,
        lower_bound,
        upper_bound,
        failure_count,
        run_count,
        failure_count,
        warnings,
    )


def run_monte_carlo(
    history: SearchHistory, rng: np.random.Generator
) -> tuple[ProbabilityEstimate, FloatArray]:
    while history.remaining_budget:
        history.evaluate_nominal_batch(rng)
    weights = np.full(history.run_count, 1 / history.run_count)
    return estimate_binomial_probability(history.failure_count, history.run_count), weights


def run_importance_sampling(
    history: SearchHistory, rng: np.random.Generator
) -> tuple[ProbabilityEstimate, FloatArray]:
    """Adapt a proposal, freeze it, and estimate the probability from new samples only.

    Infeasible samples are not simulated and count as non-failures. The resulting probability
    of a feasible failure is divided by the feasible fraction.
    """
    feasible_fraction, feasible_variance = estimate_feasible_fraction(history.objective, rng)
    proposal = adapt_proposal(history, rng)
    first_index = history.run_count
    sample_count = 0
    while history.remaining_budget:
        sample_count += evaluate_proposal_samples(
            proposal, history, rng, min(history.batch_size, history.remaining_budget)
        )[1]
    weights = np.zeros(history.run_count)
    weights[first_index:] = proposal.compute_importance_weights(
        to_standard_normal(history.points[first_index:])
    ) / (sample_count * feasible_fraction)
    failure_weights = weights[first_index:][history.failed[first_index:]]
    run_count = history.run_count - first_index
    if not len(failure_weights):
        # Only the nominal component is guaranteed to cover every region.
        upper_bound = min(
            compute_zero_event_bound(NOMINAL_WEIGHT * sample_count * feasible_fraction), 1.0
        )
        reason = "no failure was observed"
        if history.failure_count:
            reason = "failures occurred only during proposal adaptation"
        warning = f"{reason}, so there is only an upper bound"
        return ProbabilityEstimate(0.0, 0.0, upper_bound, 0.0, run_count, 0, (warning,)), weights
    value = float(failure_weights.sum())
    effective_size = compute_effective_sample_size(failure_weights)
    # Use a log-scale interval, since the mean of right-skewed weights is usually an underestimate.
    relative_error = math.sqrt(max(1 / effective_size - 1 / sample_count, 0) + feasible_variance)
    value, lower_bound, upper_bound = (
        min(probability, 1.0)
        for probability in (value, *compute_lognormal_interval(value, relative_error))
    )
    warnings = _collect_warnings(failure_weights)
    estimate = ProbabilityEstimate(
        value, lower_bound, upper_bound, effective_size, run_count, len(failure_weights), warnings
    )
    return estimate, weights


def estimate_feasible_fraction(
    objective: SearchObjective, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the feasible fraction of the unit cube and its relative variance."""
    objective.sample_nominal(rng, 1000)  # raises if the feasible region is nearly empty
    points, sample_count = objective.rejection_sample(
        lambda block_size: rng.random((block_size, objective.dimension_count)),
        MAX_SAMPLE_BATCH_SIZE,
    )
    return len(points) / sample_count, 1 / len(points) - 1 / sample_count


def _collect_warnings(failure_weights: FloatArray) -> tuple[str, ...]:
    effective_size = compute_effective_sample_size(failure_weights)
    max_fraction = failure_weights.max() / failure_weights.sum()
    warnings = []
    if effective_size < MIN_EFFECTIVE_SAMPLE_SIZE:
        warnings.append(
            f"the effective sample size is {effective_size:.0f}, below {MIN_EFFECTIVE_SAMPLE_SIZE}"
        )
    if max_fraction > MAX_WEIGHT_FRACTION:
        warnings.append(f"a single run contributes {max_fraction:.0%} of the estimate")
    return tuple(warnings)


# Each estimator also returns run weights, whose sum over a set is that set's probability.
ESTIMATORS: dict[
    str, Callable[[SearchHistory, np.random.Generator], tuple[ProbabilityEstimate, FloatArray]]
] = {"cross-entropy": run_importance_sampling, "random": run_monte_carlo}
