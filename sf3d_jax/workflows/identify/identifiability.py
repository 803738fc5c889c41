"""Parameter identifiability and error estimates from the Jacobian."""

import numpy as np

from sf3d_jax.workflows.identify.problem import Linearization

# Maximum standard error of an identifiable parameter, in optimizer coordinates.
MAX_STANDARD_ERROR = 0.05
# The limit rises to at most `MAX_RELAXED_ERROR` for an estimate that differs from its initial
# value by at least `MIN_SHIFT_Z_SCORE` standard errors.
MIN_SHIFT_Z_SCORE = 5.0
MAX_RELAXED_ERROR = 0.2
ROUNDING_TOLERANCE = 1e-7  # fraction of a parameter's information attributable to float32 rounding
COVERAGE_FACTOR = 3.0  # ratio of the worst-case shift from model bias to the reported error
PRIOR_ERROR = 0.2  # assumed error of an unidentifiable parameter's initial value
MIN_COUPLING = 0.1  # minimum derivative of a fitted value with respect to a fixed one in `tied_to`


def compute_error_limits(point: np.ndarray) -> np.ndarray:
    """Return the maximum error at which each parameter counts as identified."""
    return np.clip(np.abs(point) / MIN_SHIFT_Z_SCORE, MAX_STANDARD_ERROR, MAX_RELAXED_ERROR)


class Identifiability:
    """Error analysis. Masks span all parameters and are subsets of `linearization.is_free`."""

    def __init__(self, linearization: Linearization) -> None:
        self.is_free = linearization.is_free
        self.information = np.zeros((len(self.is_free),) * 2)
        self.negative_gradient = np.zeros(len(self.is_free))
        self.information[np.ix_(self.is_free, self.is_free)] = (
            linearization.information / linearization.variance_inflation
        )
        self.negative_gradient[self.is_free] = (
            linearization.negative_gradient / linearization.variance_inflation
        )
        self.linearization = linearization

    def compute_errors(self, mask: np.ndarray) -> np.ndarray:
        """Return errors from noise and model bias if only the `mask` parameters are unknown.

        Other errors are zero. Unlike noise, bias does not decrease with more measurements.
        """
        linearization = self.linearization
        standard_errors = self._compute_standard_errors(mask)
        influence = (
            self._compute_covariance(mask)[:, self.is_free] / linearization.variance_inflation
        )
        # Noise also enters through the observer, which only the between-window variance captures.
        empirical_errors = np.linalg.norm(
            influence @ linearization.window_negative_gradients.T, axis=1
        )
        bias_shift = np.sqrt(
            np.abs((influence @ linearization.bias_information * influence).sum(-1))
        ).sum(0)
        bias_shift += standard_errors * np.sqrt(
            linearization.pooled_bias_squares / linearization.variance_inflation
        )
        return np.maximum(standard_errors, empirical_errors) + bias_shift / COVERAGE_FACTOR

    def compute_propagated_errors(
        self, fit_mask: np.ndarray, is_uncertain: np.ndarray
    ) -> np.ndarray:
        """Return the errors propagated to `fit_mask` from fixed `is_uncertain` parameters."""
        return PRIOR_ERROR * np.linalg.norm(self.compute_couplings(fit_mask) * is_uncertain, axis=1)

    def compute_remaining_step(self, mask: np.ndarray) -> np.ndarray:
        """Return the remaining Gauss-Newton step of the `mask` parameters."""
        return self._compute_covariance(mask) @ self.negative_gradient

    def compute_sequential_errors(self) -> np.ndarray:
        """Return standard errors with all preceding parameters unknown; infinite if collinear."""
        pivots = np.diag(np.linalg.cholesky(self.information + np.eye(len(self.is_free))))
        is_independent = self.is_free & (pivots**2 > ROUNDING_TOLERANCE * np.diag(self.information))
        return np.where(is_independent, 1 / pivots, np.inf)

    def select_identifiable(self, point: np.ndarray, candidate_mask: np.ndarray) -> np.ndarray:
        """Select independent candidates, dropping the least precise until errors are in bounds."""
        error_limits = compute_error_limits(point)
        # Treat all preceding parameters as unknown; a fixed one would make the mass identifiable.
        fit_mask = candidate_mask & (self.compute_sequential_errors() <= error_limits)
        while True:
            error_ratios = np.maximum(
                self._compute_standard_errors(fit_mask) / error_limits,
                self.compute_errors(fit_mask) / PRIOR_ERROR,
            )
            if error_ratios.max() <= 1:
                return fit_mask
            fit_mask[error_ratios.argmax()] = False

    def has_effect(self) -> np.ndarray:
        """Return whether each parameter is identifiable when all others are known."""
        return np.diag(self.information) * MAX_STANDARD_ERROR**2 >= 1

    def compute_couplings(self, fit_mask: np.ndarray) -> np.ndarray:
        """Return the derivatives of the optimum with respect to fixed values, `[fitted, fixed]`."""
        return -self._compute_covariance(fit_mask) @ self.information * (self.is_free & ~fit_mask)

    def _compute_standard_errors(self, mask: np.ndarray) -> np.ndarray:
        return np.sqrt(np.diag(self._compute_covariance(mask)))

    def _compute_covariance(self, mask: np.ndarray) -> np.ndarray:
        # A weak unit-variance prior (a factor of e) regularizes a singular information matrix.
        block = np.ix_(mask, mask)
        covariance = np.zeros_like(self.information)
        covariance[block] = np.linalg.inv(self.information[block] + np.eye(mask.sum()))
        return covariance
