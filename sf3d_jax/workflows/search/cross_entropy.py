"""The cross-entropy method: iteratively refit a proposal to the highest-risk samples."""

from functools import partial

import numpy as np

from sf3d_jax.core.types import IntArray
from sf3d_jax.workflows.search.gaussian_mixture import GaussianMixture
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.objective import to_standard_normal

ELITE_FRACTION = 0.2  # fraction of a round's samples
MAX_COMPONENTS = 6
# Mixture weights of a proposal. The nominal component bounds every importance weight by
# 1 / NOMINAL_WEIGHT. The wide component covers failure regions that the risk does not indicate. The
# broadened component is the fit with a minimum standard deviation of 1, which prevents light tails
# and premature convergence.
NOMINAL_WEIGHT, WIDE_WEIGHT, BROADENED_WEIGHT, FITTED_WEIGHT = 0.1, 0.1, 0.3, 0.5
WIDE_STD = 2.0
ADAPTATION_ROUND_COUNT = 10
MAX_ROUND_SIZE = 2048


def run_cross_entropy_search(history: SearchHistory, rng: np.random.Generator) -> None:
    """Run one search attempt, without importance weights, which would favor likely failures."""
    run_indices = history.evaluate_nominal_batch(rng)
    for _ in history.iterate_rounds(run_indices):
        run_indices = history.select_highest_risk(
            run_indices, max(round(ELITE_FRACTION * history.batch_size), 2)
        )
        fitted_mixture = GaussianMixture.fit_clusters(
            to_standard_normal(history.points[run_indices]),
            np.ones(len(run_indices)),
            MAX_COMPONENTS,
            rng,
        )
        proposal = GaussianMixture.combine_mixtures(
            (BROADENED_WEIGHT, fitted_mixture.with_min_std(1.0)), (FITTED_WEIGHT, fitted_mixture)
        )
        samples = history.objective.sample_proposal(
            rng, partial(proposal.sample_points, rng), history.batch_size
        )
        run_indices = np.append(history.evaluate_points(samples), run_indices)


def evaluate_proposal_samples(
    proposal: GaussianMixture, history: SearchHistory, rng: np.random.Generator, run_count: int
) -> tuple[IntArray, int]:
    """Evaluate `run_count` feasible samples; return their indices and the number of draws."""
    points, sample_count = history.objective.rejection_sample(
        partial(proposal.sample_points, rng), run_count
    )
    return history.evaluate_points(points), sample_count


def adapt_proposal(history: SearchHistory, rng: np.random.Generator) -> GaussianMixture:
    """Fit a proposal to the nominal failure distribution, using up to half of the budget."""
    nominal_mixture, wide_mixture = (
        GaussianMixture.create_isotropic(history.objective.dimension_count, std)
        for std in (1.0, WIDE_STD)
    )
    proposal = GaussianMixture.combine_mixtures((0.5, nominal_mixture), (0.5, wide_mixture))
    round_size = history.remaining_budget // (2 * ADAPTATION_ROUND_COUNT)
    previous_proposals: list[tuple[float, GaussianMixture]] = []
    # Continue after the first failures so that later rounds cover newly found regions.
    for _ in range(ADAPTATION_ROUND_COUNT):
        run_indices, sample_count = evaluate_proposal_samples(
            proposal, history, rng, min(round_size, MAX_ROUND_SIZE)
        )
        previous_proposals.append((sample_count, proposal))
        group_masks = [history.failed]
        if history.failed[run_indices].sum() < ELITE_FRACTION * len(run_indices):
            # Fit near misses separately, since they may be far from any failure and their weights
            # would dominate. The comparison is strict to exclude a risk plateau.
            group_masks.append(
                history.risk > np.quantile(history.risk[run_indices], 1 - ELITE_FRACTION)
            )
        # Treat the runs of all rounds as samples from the mixture of all proposals.
        sampling_mixture = GaussianMixture.combine_mixtures(*previous_proposals)
        fitted_mixtures = [
            (
                1.0,
                GaussianMixture.fit_clusters(
                    points, sampling_mixture.compute_importance_weights(points), MAX_COMPONENTS, rng
                ),
            )
            for points in (
                to_standard_normal(history.points[mask]) for mask in group_masks if mask.any()
            )
        ]
        if fitted_mixtures:
            fitted_mixture = GaussianMixture.combine_mixtures(*fitted_mixtures)
            broadened_mixture = fitted_mixture.with_min_std(1.0)
            proposal = GaussianMixture.combine_mixtures(
                (NOMINAL_WEIGHT, nominal_mixture),
                (WIDE_WEIGHT, wide_mixture),
                (BROADENED_WEIGHT, broadened_mixture),
                (FITTED_WEIGHT, fitted_mixture),
            )
    return proposal
