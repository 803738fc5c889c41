"""Tests of search methods and estimators on analytic objectives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

from sf3d_jax.errors import InputError
from sf3d_jax.workflows.search import bayesian
from sf3d_jax.workflows.search.estimators import (
    estimate_binomial_probability,
    run_importance_sampling,
    run_monte_carlo,
)
from sf3d_jax.workflows.search.gaussian_mixture import GaussianMixture
from sf3d_jax.workflows.search.gaussian_process import (
    GaussianProcess,
    compute_marginal_likelihood_loss,
)
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.methods import SEARCH_METHODS
from sf3d_jax.workflows.search.objective import SearchObjective, to_standard_normal

compute_tail_probability = stats.norm.sf
ADAPTIVE_METHODS = [name for name in SEARCH_METHODS if name != "random"]


def build_objective(dimension_count, risk_fn, **overrides):
    """Build an objective from `risk_fn`, which maps standard normal points to > 0 on failure."""

    def evaluate_risk(points, run_indices):
        risk = risk_fn(to_standard_normal(points))
        return risk, risk > 0

    def compute_gradients(points, run_indices):
        normal_points = to_standard_normal(points)
        differences = [
            risk_fn(normal_points + 1e-6 * axis) - risk_fn(normal_points)
            for axis in np.eye(dimension_count)
        ]
        return np.transpose(differences) / 1e-6 / stats.norm.pdf(normal_points)

    return SearchObjective(
        dimension_count,
        evaluate_risk,
        **{"gradient_fn": compute_gradients, "gradient_cost": 5} | overrides,
    )


def run_search(name, objective, budget, seed=0, batch_size=None):
    history = SearchHistory(
        objective, budget, batch_size or SEARCH_METHODS[name].default_batch_size
    )
    SEARCH_METHODS[name].run_with_restarts(history, np.random.default_rng(seed))
    return history


def estimate_probability(objective, seed=0, budget=6000):
    return run_importance_sampling(
        SearchHistory(objective, budget, 1024), np.random.default_rng(seed)
    )[0]


@pytest.mark.parametrize("name", ADAPTIVE_METHODS)
def test_search_finds_a_failure_region_of_probability_below_1e_5(name):
    assert stats.ncx2.cdf(0.4**2, 4, 4 * 1.72**2) < 1e-5
    objective = build_objective(4, lambda z: 0.4 - np.linalg.norm(z - 1.72, axis=1))
    assert run_search(name, objective, 640).failure_count


@settings(max_examples=25)
@given(
    st.sampled_from(list(SEARCH_METHODS)),
    st.integers(1, 150),
    st.integers(2, 40),
    st.integers(2, 4),
    st.sampled_from([0.0, 1.0]),
)
def test_search_uses_exactly_its_budget_and_only_feasible_points(
    name, budget, batch_size, dimension_count, slope
):
    evaluated_indices, gradient_indices = [], []
    base_objective = build_objective(dimension_count, lambda z: slope * z[:, 0])
    recording_objective = SearchObjective(
        dimension_count,
        lambda points, run_indices: (
            evaluated_indices.extend(run_indices) or base_objective.risk_fn(points, run_indices)
        ),
        lambda points: points[:, 0] < 0.5 * points[:, 1],
        {1: np.array([0.5, 0.3, 0.2])},
        lambda points, run_indices: (
            gradient_indices.extend(run_indices) or base_objective.gradient_fn(points, run_indices)
        ),
        gradient_cost=7,
    )
    history = run_search(name, recording_objective, budget, batch_size=batch_size)
    assert evaluated_indices == list(range(history.run_count))
    assert len(evaluated_indices) + 7 * len(gradient_indices) == budget
    assert recording_objective.is_feasible(history.points).all()


@pytest.mark.parametrize("name", ADAPTIVE_METHODS)
def test_min_typicality_bounds_the_search_radius(name):
    objective = build_objective(3, lambda z: z[:, 0]).with_min_typicality(1e-3)
    radius = np.sqrt(stats.chi2.isf(1e-3, 3))
    assert 0.95 * radius < run_search(name, objective, 640).risk.max() <= radius


def test_category_typicality_depends_on_probability_not_order():
    objective = SearchObjective(1, None, category_probabilities={0: np.array([0.9, 0.01, 0.09])})
    points = np.array([[1e-9], [0.5], [0.905], [0.95]])
    np.testing.assert_allclose(objective.compute_typicality(points), [1, 1, 0.01, 0.1])


def test_first_failure_cost_includes_the_entire_batch():
    history = run_search("random", build_objective(1, lambda z: z[:, 0]), 100, batch_size=30)
    assert history.first_failure_cost == 30


def test_gradient_ascent_tolerates_non_finite_gradients():
    objective = build_objective(
        2, lambda z: z[:, 0] - 4, gradient_fn=lambda points, run_indices: points * np.nan
    )
    assert run_search("gradient", objective, 600).failure_count


def test_infeasible_constraints_are_rejected():
    objective = build_objective(1, lambda z: z[:, 0], is_feasible=lambda points: points[:, 0] > 1)
    with pytest.raises(InputError, match="satisfy the constraints"):
        run_search("genetic", objective, 10)


def test_marginal_likelihood_and_gradient_match_references():
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(size=(20, 3)), rng.normal(size=20)
    process = GaussianProcess(3)
    value, gradients = compute_marginal_likelihood_loss(
        process.log_hyperparameters, inputs, targets
    )
    covariance = process.compute_kernel(inputs, inputs) + process.noise_variance * np.eye(20)
    density = stats.multivariate_normal(cov=covariance).logpdf(targets)
    assert value == pytest.approx(-density / 20 - np.log(2 * np.pi) / 2)
    differences = optimize.approx_fprime(
        process.log_hyperparameters,
        lambda log_parameters: compute_marginal_likelihood_loss(log_parameters, inputs, targets)[0],
    )
    np.testing.assert_allclose(gradients, differences, rtol=1e-3)


def test_expected_improvement_matches_numerical_integration():
    integral, _ = integrate.quad(lambda x: x * stats.norm.pdf(x, -0.7, 1.3), 0, np.inf)
    assert bayesian.compute_expected_improvement(-0.7, 1.3) == pytest.approx(integral)


def test_bayesian_batch_avoids_near_duplicates():
    candidates = np.array([[9.0], [9.001], [-8.0]])
    selected_indices = bayesian.select_candidate_batch(
        GaussianProcess(1), np.zeros((1, 1)), np.zeros(1), candidates, 2
    )
    assert 2 in selected_indices


def test_importance_weights_recover_nominal_expectations():
    rng = np.random.default_rng(0)
    correlated_points = rng.normal(size=(200, 3)) @ [[1, 0.8, 0], [0, 0.4, 0.3], [0, 0, 0.5]] + 0.5
    fitted_mixture = GaussianMixture.fit_clusters(correlated_points, np.ones(200), 3, rng)
    mixture = GaussianMixture.combine_mixtures(
        (0.3, GaussianMixture.create_isotropic(3, 1.5)), (0.7, fitted_mixture)
    )
    points = mixture.sample_points(rng, 100_000)
    weights = mixture.compute_importance_weights(to_standard_normal(points))
    assert weights.mean() == pytest.approx(1, abs=0.02)
    assert (weights * points.prod(axis=1)).mean() == pytest.approx(1 / 8, rel=0.02)


def test_rare_event_interval_has_expected_coverage_and_width():
    objective = build_objective(4, lambda z: z.sum(axis=1) / 2 - stats.norm.isf(1e-5))
    estimates = [estimate_probability(objective, seed, 5000) for seed in range(40)]
    assert sum(estimate.low <= 1e-5 <= estimate.high for estimate in estimates) >= stats.binom.ppf(
        0.01, 40, 0.95
    )
    relative_std = np.std([estimate.value / 1e-5 for estimate in estimates])
    assert np.median([estimate.half_width for estimate in estimates]) == pytest.approx(
        1.96 * relative_std, rel=0.3
    )
    assert max(estimate.half_width for estimate in estimates) < 0.2


def test_estimate_includes_a_failure_region_without_a_risk_gradient():
    objective = build_objective(5, lambda z: np.where(z[:, 1] < -4, 1.0, z[:, 0] - 4.2))
    estimate = estimate_probability(objective, budget=10_000)
    assert estimate.value == pytest.approx(
        compute_tail_probability(4) + compute_tail_probability(4.2), rel=0.1
    )
    assert not estimate.doubts


def test_estimate_respects_constraints_and_category_probabilities():
    probabilities = np.array([0.8, 0.15, 0.05])
    failure_thresholds = np.array([4.0, 9.0, 3.3])

    def compute_risk(z):
        return z[:, 0] - failure_thresholds[np.digitize(stats.norm.cdf(z[:, 1]), [0.8, 0.95])]

    def is_feasible(points):  # also excludes part of the failure region
        return (points[:, 0] > 0.75) & (points[:, 0] < 1 - compute_tail_probability(4.2))

    expected_probability = (
        probabilities
        @ np.maximum(
            compute_tail_probability(failure_thresholds) - compute_tail_probability(4.2), 0
        )
        / (0.25 - compute_tail_probability(4.2))
    )
    estimate = estimate_probability(
        build_objective(
            3, compute_risk, is_feasible=is_feasible, category_probabilities={1: probabilities}
        )
    )
    assert estimate.value == pytest.approx(expected_probability, rel=0.08)


def test_zero_failures_give_an_upper_bound_and_a_warning():
    objective = build_objective(3, lambda z: np.full(len(z), -1.0))
    estimate = estimate_probability(objective)
    assert (estimate.value, estimate.half_width) == (0, None)
    assert estimate_binomial_probability(0, 6000).high < estimate.high < 0.02
    assert "no failure was observed" in estimate.doubts[0]


def test_low_effective_sample_size_gives_a_warning():
    def evaluate_periodic_failures(points, run_indices):
        return np.zeros(len(run_indices)), run_indices % 500 == 0

    estimate = estimate_probability(SearchObjective(3, evaluate_periodic_failures))
    assert "effective sample size" in estimate.doubts[0]


def test_monte_carlo_gives_the_exact_binomial_interval():
    history = SearchHistory(build_objective(2, lambda z: z[:, 0] - 2), 3000, 700)
    estimate, weights = run_monte_carlo(history, np.random.default_rng(0))
    expected_interval = stats.binomtest(estimate.failures, 3000).proportion_ci()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected_interval))
    assert estimate.low < compute_tail_probability(2) < estimate.high
    assert weights[history.failed].sum() == pytest.approx(estimate.value)
