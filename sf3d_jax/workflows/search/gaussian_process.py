"""A Gaussian process with a Matérn 5/2 kernel, per-axis length scales and observation noise."""

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from sf3d_jax.core.types import FloatArray

# (initial, minimum, maximum), for standardized inputs and targets.
LENGTH_SCALE_SPEC = (3.0, 0.1, 100.0)
SIGNAL_VARIANCE_SPEC = (1.0, 0.05, 100.0)
NOISE_VARIANCE_SPEC = (0.03, 1e-4, 1.0)
MAX_LOSS_EVALUATIONS = 12  # per fit; each fit is warm-started from the previous one


class GaussianProcess:
    def __init__(self, dimension_count: int) -> None:
        initial_values, *bounds = np.log(
            [LENGTH_SCALE_SPEC] * dimension_count + [SIGNAL_VARIANCE_SPEC, NOISE_VARIANCE_SPEC]
        ).T
        self.log_hyperparameters = initial_values  # length scales, signal variance, noise variance
        self.bounds = np.transpose(bounds)

    def fit_hyperparameters(self, inputs: FloatArray, targets: FloatArray) -> None:
        """Update the hyperparameters to increase the marginal likelihood of `targets`."""
        self.log_hyperparameters = minimize(
            compute_marginal_likelihood_loss,
            self.log_hyperparameters,
            (inputs, targets),
            "L-BFGS-B",
            jac=True,
            bounds=self.bounds,
            options={"maxfun": MAX_LOSS_EVALUATIONS},
        ).x

    @property
    def signal_variance(self) -> float:
        return float(np.exp(self.log_hyperparameters[-2]))

    @property
    def noise_variance(self) -> float:
        return float(np.exp(self.log_hyperparameters[-1]))

    def compute_kernel(self, first_points: FloatArray, second_points: FloatArray) -> FloatArray:
        length_scales = np.exp(self.log_hyperparameters[:-2])
        return (
            self.signal_variance
            * _compute_matern(cdist(first_points / length_scales, second_points / length_scales))[0]
        )

    def predict_posterior(
        self, inputs: FloatArray, targets: FloatArray, queries: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the mean at `queries` and `F`, where the covariance is `kernel - F.T @ F`."""
        cholesky_factor = cholesky(
            self.compute_kernel(inputs, inputs) + self.noise_variance * np.eye(len(inputs)),
            lower=True,
        )
        factor = solve_triangular(cholesky_factor, self.compute_kernel(inputs, queries), lower=True)
        return solve_triangular(cholesky_factor, targets, lower=True) @ factor, factor


def _compute_matern(distance: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the correlation and -2 times its derivative with respect to `distance**2`."""
    scaled_distance = np.sqrt(5) * distance
    decay = np.exp(-scaled_distance)
    return (1 + scaled_distance + scaled_distance**2 / 3) * decay, 5 / 3 * (
        1 + scaled_distance
    ) * decay


def compute_marginal_likelihood_loss(
    log_parameters: FloatArray, inputs: FloatArray, targets: FloatArray
) -> tuple[float, FloatArray]:
    """Return the negative log marginal likelihood per target (plus a constant) and its gradient."""
    scaled_inputs = inputs / np.exp(log_parameters[:-2])
    signal_variance, noise_variance = np.exp(log_parameters[-2:])
    correlation, derivative = _compute_matern(cdist(scaled_inputs, scaled_inputs))
    identity = np.eye(len(inputs))
    cholesky_factor = cholesky(
        signal_variance * correlation + noise_variance * identity, lower=True
    )
    inverse_kernel = cho_solve((cholesky_factor, True), identity)
    weights = inverse_kernel @ targets
    kernel_gradient = (
        inverse_kernel - np.outer(weights, weights)
    ) / 2  # d(loss) / d(kernel matrix)
    pair_terms = kernel_gradient * derivative * signal_variance
    length_gradient = 2 * (
        pair_terms.sum(axis=1) @ scaled_inputs**2
        - (scaled_inputs * (pair_terms @ scaled_inputs)).sum(axis=0)
    )
    gradients = np.append(
        length_gradient,
        [
            signal_variance * (kernel_gradient * correlation).sum(),
            noise_variance * kernel_gradient.trace(),
        ],
    )
    loss = targets @ weights / 2 + np.log(cholesky_factor.diagonal()).sum()
    return loss / len(inputs), gradients / len(inputs)
