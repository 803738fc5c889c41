"""The identification loss, its normal equations and simulated tick accounting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sf3d_jax.workflows.identify.parameters import FitParameterSpace
from sf3d_jax.workflows.identify.segments import CHANNELS
from sf3d_jax.workflows.identify.simulation import (
    TANGENT_COUNT,
    compute_measurement_jvp,
    compute_residuals,
    predict_measurements,
    select_backend,
)
from sf3d_jax.workflows.identify.windows import LogWindows

CAUCHY_SCALE = 4.0  # residual, in noise standard deviations, above which the loss is subquadratic
# Multiples of the median over windows above which a window's weight decreases.
MAX_SENSITIVITY_RATIO = 30.0
MAX_LOSS_RATIO = 2.0
NOISE_Z_THRESHOLD = 3.0  # z-score below which residual autocovariance is attributed to noise
# Lower sensitivities are never downweighted. At this value, a 0.2% parameter change shifts a
# measurement by one noise standard deviation.
MIN_SENSITIVITY_THRESHOLD = 3e5


@dataclass(frozen=True)
class Linearization:
    """The Gauss-Newton model of the loss in the `is_free` coordinates, summed over measurements."""

    is_free: np.ndarray  # [parameter] bool
    window_weights: np.ndarray  # [window], in [0, 1]
    information: np.ndarray  # [free, free], J^T W J for Jacobian J and weights W
    bias_information: np.ndarray  # [window, free, free], bound on the effect of bias
    pooled_bias_squares: float  # squared bias detectable only across all windows
    window_negative_gradients: np.ndarray  # [window, free], -0.5 times the gradient
    loss: float  # mean over measurements
    variance_inflation: float  # ratio of an estimate's variance to that from sensor noise alone

    @property
    def negative_gradient(self) -> np.ndarray:
        return self.window_negative_gradients.sum(0)


@dataclass
class IdentificationProblem:
    parameters: FitParameterSpace
    windows: LogWindows
    noise_stds: dict[str, float]
    on_progress: Callable[[np.ndarray, float], None] = lambda point, loss: (
        None
    )  # optimizer callback
    simulated_tick_count: int = 0  # each tangent counts as an additional simulation

    @property
    def window_indices(self) -> np.ndarray:
        return np.arange(len(self.windows.tick_count))

    @contextmanager
    def shorten_time_constant(self, factor: float) -> Iterator[None]:
        """Temporarily divide the observer time constant by `factor`."""
        windows = self.windows
        self.windows = windows.replace(
            observer_gain=1 - (1 - windows.observer_gain) ** np.float32(factor)
        )
        try:
            yield
        finally:
            self.windows = windows

    def count_surface_ticks(self) -> np.ndarray:
        """Return the tick count per surface and window, `[surface, window]`."""
        is_valid = np.arange(len(self.windows.surface_index))[:, None] < self.windows.tick_count
        surfaces = range(len(self.parameters.surfaces))
        return np.array(
            [((self.windows.surface_index == surface) & is_valid).sum(0) for surface in surfaces]
        )

    def compute_losses(
        self, points: np.ndarray, window_indices: np.ndarray, window_weights: Any = 1.0
    ) -> np.ndarray:
        """Return the mean loss of each of `points` over the windows with indices `window_indices`.

        The loss is about 1 if the residuals are pure noise, and infinite for an invalid vehicle.
        """
        valid_indices = [
            index
            for index, point in enumerate(points)
            if not self.parameters.get_validation_error(point)
        ]
        packed_values = np.array([self.parameters.to_packed_values(point) for point in points]).T
        pairs = np.array(
            [
                (index, subset_index)
                for subset_index in range(len(window_indices))
                for index in valid_indices
            ],
            int,
        )
        costs = np.full((len(points), len(window_indices)), np.nan)
        batch_size = select_backend().tile_size
        for offset in range(0, len(pairs), batch_size):
            point_indices, subset_indices = pairs[offset : offset + batch_size].T
            windows = self.windows.select_windows(window_indices[subset_indices])
            predictions = predict_measurements(
                self.parameters.vehicle, packed_values[:, point_indices], windows
            )
            residuals = self._compute_scales(windows) * compute_residuals(
                windows.measurements, predictions
            )
            costs[point_indices, subset_indices] = _compute_cauchy_loss(residuals).sum(
                (0, 1), dtype=float
            )
            self.simulated_tick_count += int(windows.tick_count.sum())
        scored_count = np.sum(
            np.count_nonzero(self.windows.measurement_count[..., window_indices], axis=(0, 1))
            * window_weights
        )
        return np.nan_to_num(
            (costs * window_weights).sum(1) / max(scored_count, 1), nan=np.inf, posinf=np.inf
        )

    def linearize_loss(
        self,
        point: np.ndarray,
        free_mask: np.ndarray,
        window_indices: np.ndarray,
        is_near_optimum: bool = True,
    ) -> Linearization:
        """Linearize the loss at `point`. `is_near_optimum` downweights biased windows."""
        free_count = int(free_mask.sum())
        sums: list[_WindowSums] = []
        tangent_group_count = -(-free_count // TANGENT_COUNT)
        windows_per_tile = max(select_backend().tile_size // tangent_group_count, 1)
        for tile in np.split(
            window_indices, range(windows_per_tile, len(window_indices), windows_per_tile)
        ):
            windows = self.windows.select_windows(tile)
            predictions, jacobian = self._compute_jacobian(
                point, free_mask, tile, tangent_group_count
            )
            scale = self._compute_scales(windows)
            residuals = scale * compute_residuals(windows.measurements, predictions)
            # Transpose so that each sensor's measurements are consecutive in time.
            sums += map(_sum_window, scale.T, residuals.T, jacobian.T, strict=True)
            self.simulated_tick_count += int(windows.tick_count.sum()) * (
                tangent_group_count + free_count
            )
        window_sums = _WindowSums(*map(np.array, zip(*sums, strict=True)))
        weights = _compute_window_weights(window_sums, is_near_optimum)
        weighted_sums = _WindowSums(*(np.tensordot(weights, values, 1) for values in window_sums))
        scored_count = max(weighted_sums.scored_count, 1)
        # Model error is autocorrelated, which reduces the effective sample size.
        autocorrelation = np.clip(
            weighted_sums.lagged_products / max(weighted_sums.squared_residuals, 1e-9), 0.0, 0.98
        )
        variance_inflation = max(
            weighted_sums.squared_residuals
            / scored_count
            * (1 + autocorrelation)
            / (1 - autocorrelation),
            1.0,
        )
        # Cauchy-Schwarz bounds the effect of bias by its norm times the Jacobian's norm.
        bias_information = (
            window_sums.information * (weights**2 * window_sums.bias_squares)[:, None, None]
        )
        pooled_bias = max(
            weights @ (window_sums.lagged_products - window_sums.bias_squares)
            - NOISE_Z_THRESHOLD * np.sqrt(scored_count),
            0.0,
        )
        negative_gradients = window_sums.negative_gradient * weights[:, None]
        loss = weighted_sums.cost / scored_count
        return Linearization(
            free_mask,
            weights,
            weighted_sums.information,
            bias_information,
            pooled_bias,
            negative_gradients,
            loss,
            variance_inflation,
        )

    def _compute_jacobian(
        self, point: np.ndarray, free_mask: np.ndarray, tile: np.ndarray, tangent_group_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions and the Jacobian, `[free, tick, channel, window]`.

        Each window is simulated `tangent_group_count` times, with `TANGENT_COUNT` tangents each.
        """
        parameters = self.parameters
        free_count = int(free_mask.sum())
        packed_values = parameters.to_packed_values(point)
        tangents = np.zeros((tangent_group_count * TANGENT_COUNT, len(packed_values)))
        tangents[np.arange(free_count), parameters.packed_indices[free_mask]] = (
            parameters.compute_value_derivatives(point)[free_mask]
        )
        batched_tangents = (
            tangents.reshape(tangent_group_count, TANGENT_COUNT, -1)
            .transpose(1, 2, 0)
            .repeat(len(tile), -1)
        )
        values = packed_values[:, None].repeat(tangent_group_count * len(tile), 1)
        windows = self.windows.select_windows(np.tile(tile, tangent_group_count))
        predictions, jacobian = compute_measurement_jvp(
            parameters.vehicle, values, windows, batched_tangents
        )
        jacobian = np.concatenate(np.split(jacobian, tangent_group_count, -1))[:free_count]
        return predictions[..., : len(tile)], jacobian

    def _compute_scales(self, windows: LogWindows) -> np.ndarray:
        """Return 1 / standard deviation of each tick's mean measurement; 0 if it is not scored."""
        noise_stds = np.array([self.noise_stds.get(name, np.inf) for name in CHANNELS], np.float32)
        return np.sqrt(windows.measurement_count) / noise_stds[:, None]


def _compute_cauchy_loss(residuals: np.ndarray) -> np.ndarray:
    """Return the Cauchy loss, which is quadratic near zero and robust to outliers."""
    return CAUCHY_SCALE**2 * np.log1p((residuals / CAUCHY_SCALE) ** 2)


class _WindowSums(NamedTuple):
    """Sums over the scored measurements of a window."""

    information: Any
    negative_gradient: Any
    cost: Any
    scored_count: Any
    squared_residuals: Any
    lagged_products: Any  # products of consecutive residuals

    @property
    def bias_squares(self) -> Any:
        """Return the squared residual that is correlated in time, and therefore not noise."""
        return np.maximum(
            self.lagged_products - NOISE_Z_THRESHOLD * np.sqrt(self.scored_count), 0.0
        )


def _sum_window(scale: np.ndarray, residuals: np.ndarray, jacobian: np.ndarray) -> _WindowSums:
    is_scored = scale > 0
    residuals = residuals[is_scored].astype(float)
    weight = 1 / np.sqrt(1 + (residuals / CAUCHY_SCALE) ** 2)
    rows = jacobian[is_scored] * (scale[is_scored] * weight)[:, None]
    weighted_residuals = residuals * weight
    if not np.isfinite(rows).all():  # tangents can overflow during a rollover
        rows, weighted_residuals, residuals = rows[:0], weighted_residuals[:0], residuals[:0]
    return _WindowSums(
        information=rows.T @ rows,
        negative_gradient=rows.T @ weighted_residuals,
        cost=_compute_cauchy_loss(residuals).sum(),
        scored_count=len(rows),
        squared_residuals=weighted_residuals @ weighted_residuals,
        lagged_products=weighted_residuals[1:] @ weighted_residuals[:-1],
    )


def _compute_window_weights(window_sums: _WindowSums, is_near_optimum: bool) -> np.ndarray:
    """Return window weights, which are below 1 for outliers in sensitivity or misfit.

    Chaotic windows have large, rapidly varying Jacobians that stall the optimizer and make the
    error estimates too small. Poorly fitted windows cause local minima.
    """
    scored_count = np.maximum(window_sums.scored_count, 1)
    sensitivity = np.trace(window_sums.information, axis1=1, axis2=2) / scored_count
    loss = window_sums.cost / scored_count
    sensitivity_ratio = sensitivity / max(
        MAX_SENSITIVITY_RATIO * np.median(sensitivity), MIN_SENSITIVITY_THRESHOLD
    )
    misfit = window_sums.bias_squares if is_near_optimum else loss
    misfit_ratio = misfit / (MAX_LOSS_RATIO * max(np.median(misfit), 1.0))
    return (window_sums.scored_count > 0) / (
        np.maximum(sensitivity_ratio, 1, dtype=float) ** (1 + is_near_optimum)
        * np.maximum(misfit_ratio, 1)
    )
