"""Bayesian optimization with a Gaussian process and batched expected improvement."""

from functools import partial

import numpy as np
from scipy.special import ndtr

from sf3d_jax.core.types import FloatArray, IntArray
from sf3d_jax.workflows.search.gaussian_process import GaussianProcess
from sf3d_jax.workflows.search.genetic import generate_offspring
from sf3d_jax.workflows.search.history import SearchHistory

MAX_TRAINING_POINTS = 192  # half highest-risk runs, half a random sample
CANDIDATE_COUNT = 512  # nominal samples; as many offspring of the best runs are added
PARENT_COUNT = 12


def run_bayesian_search(history: SearchHistory, rng: np.random.Generator) -> None:
    objective = history.objective
    run_indices = history.evaluate_nominal_batch(rng)
    process = GaussianProcess(objective.encode_features(history.points[run_indices]).shape[1])
    for _ in history.iterate_rounds(run_indices):
        ranked_indices = history.select_highest_risk(run_indices, len(run_indices))
        training_indices = np.append(
            ranked_indices[: MAX_TRAINING_POINTS // 2],
            rng.permutation(ranked_indices[MAX_TRAINING_POINTS // 2 :]),
        )[:MAX_TRAINING_POINTS]
        inputs = objective.encode_features(history.points[training_indices])
        targets = _standardize_risk(history.risk[training_indices])
        process.fit_hyperparameters(inputs, targets)
        candidate_count = max(CANDIDATE_COUNT, history.batch_size)
        sample_offspring = partial(
            generate_offspring, objective, history.points[ranked_indices[:PARENT_COUNT]], rng
        )
        candidates = np.concatenate(
            [
                objective.sample_nominal(rng, candidate_count),
                objective.sample_proposal(rng, sample_offspring, candidate_count),
            ]
        )
        selected_indices = select_candidate_batch(
            process, inputs, targets, objective.encode_features(candidates), history.batch_size
        )
        run_indices = np.append(run_indices, history.evaluate_points(candidates[selected_indices]))


def _standardize_risk(risk: FloatArray) -> FloatArray:
    return (risk - risk.mean()) / (risk.std() or 1.0)


def compute_expected_improvement(mean: FloatArray, std: FloatArray) -> FloatArray:
    """Return `E[max(x, 0)]` for a normal `x` with the given `mean` and `std`."""
    ratio = mean / std
    return mean * ndtr(ratio) + std * np.exp(-(ratio**2) / 2) / np.sqrt(2 * np.pi)


def select_candidate_batch(
    process: GaussianProcess,
    inputs: FloatArray,
    targets: FloatArray,
    candidates: FloatArray,
    batch_size: int,
) -> IntArray:
    """Select `batch_size` candidates greedily, conditioning on each one's predicted mean."""
    mean, factor = process.predict_posterior(inputs, targets, candidates)
    variance = process.signal_variance - (factor**2).sum(axis=0)
    best_target = targets.max()
    factor = np.concatenate([factor, np.zeros((batch_size, len(candidates)))])
    selected_indices: list[int] = []
    for row in range(len(inputs), len(factor)):
        improvement = compute_expected_improvement(
            mean - best_target, np.sqrt(np.maximum(variance, 1e-12))
        )
        improvement[selected_indices] = -np.inf
        selected_indices.append(index := int(improvement.argmax()))
        covariance = (
            process.compute_kernel(candidates[[index]], candidates)[0] - factor[:, index] @ factor
        )
        factor[row] = covariance / np.sqrt(max(variance[index], 0) + process.noise_variance)
        variance = variance - factor[row] ** 2
        best_target = max(best_target, mean[index])
    return np.array(selected_indices)
