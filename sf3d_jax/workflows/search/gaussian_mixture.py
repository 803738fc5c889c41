"""Gaussian mixtures, in coordinates where the nominal distribution is standard normal."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from sf3d_jax.core.types import FloatArray, IntArray
from sf3d_jax.workflows.search.objective import to_unit_cube

MIN_POINTS_PER_DIMENSION = 4  # minimum mean cluster size per dimension
VARIANCE_INFLATION = 1.3  # an underestimated variance causes high-variance importance weights
MIN_VARIANCE = 1e-6


@dataclass(frozen=True)
class GaussianMixture:
    component_weights: FloatArray  # [component]
    means: FloatArray  # [component, dimension]
    principal_axes: FloatArray  # [component, dimension, dimension], orthonormal columns
    stds: FloatArray  # [component, dimension], standard deviation along each principal axis

    @classmethod
    def create_isotropic(cls, dimension_count: int, std: float = 1.0) -> Self:
        return cls(
            np.ones(1),
            np.zeros((1, dimension_count)),
            np.eye(dimension_count)[None],
            np.full((1, dimension_count), std),
        )

    @classmethod
    def combine_mixtures(cls, *components: tuple[float, GaussianMixture]) -> Self:
        fields = (
            (
                weight * component.component_weights,
                component.means,
                component.principal_axes,
                component.stds,
            )
            for weight, component in components
        )
        weights, *other_fields = map(np.concatenate, zip(*fields, strict=True))
        return cls(weights / weights.sum(), *other_fields)

    @classmethod
    def fit_clusters(
        cls, points: FloatArray, weights: FloatArray, max_components: int, rng: np.random.Generator
    ) -> Self:
        """Fit a Gaussian to each of up to `max_components` clusters of weighted `points`.

        Clustering ignores `weights`, and half of the mixture weight is split evenly, so a
        newly found region is sampled until its weight is known.
        """
        cluster_count = np.clip(
            len(points) // (MIN_POINTS_PER_DIMENSION * points.shape[1]), 1, max_components
        )
        labels = _assign_clusters(points, int(cluster_count), rng)
        cluster_masks = [labels == label for label in np.unique(labels)]
        cluster_weights = np.array([weights[mask].sum() for mask in cluster_masks])
        moments = (_compute_moments(points[mask], weights[mask]) for mask in cluster_masks)
        means, covariances, effective_sizes = map(np.array, zip(*moments, strict=True))
        pooled_covariance = np.average(covariances, axis=0, weights=effective_sizes)
        pooled_covariance = _shrink_covariance(
            pooled_covariance, effective_sizes.sum() - len(effective_sizes), np.eye(points.shape[1])
        )
        variances, axes = np.linalg.eigh(
            _shrink_covariance(covariances, effective_sizes[:, None, None] - 1, pooled_covariance)
        )
        stds = np.sqrt(np.maximum(VARIANCE_INFLATION * variances, MIN_VARIANCE))
        return cls(
            (cluster_weights / cluster_weights.sum() + 1 / len(cluster_weights)) / 2,
            means,
            axes,
            stds,
        )

    def with_min_std(self, min_std: float) -> GaussianMixture:
        return GaussianMixture(
            self.component_weights, self.means, self.principal_axes, np.maximum(self.stds, min_std)
        )

    def sample_points(self, rng: np.random.Generator, point_count: int) -> FloatArray:
        """Sample `point_count` independent points in the unit cube."""
        component_indices = rng.choice(
            len(self.component_weights), point_count, p=self.component_weights
        )
        normal_points = (
            rng.standard_normal((point_count, self.means.shape[1])) * self.stds[component_indices]
        )
        for index, (mean, axes) in enumerate(zip(self.means, self.principal_axes, strict=True)):
            normal_points[component_indices == index] = (
                mean + normal_points[component_indices == index] @ axes.T
            )
        return to_unit_cube(normal_points)

    def compute_importance_weights(self, points: FloatArray) -> FloatArray:
        """Return the nominal density divided by the mixture density, bounded away from zero."""
        nominal_squares = (points**2).sum(axis=1)
        density_ratio = np.zeros(len(points))
        for weight, mean, axes, stds in zip(*vars(self).values(), strict=True):
            component_squares = (((points - mean) @ (axes / stds)) ** 2).sum(axis=1)
            density_ratio += weight * np.exp(
                np.minimum((nominal_squares - component_squares) / 2 - np.log(stds).sum(), 300)
            )
        return 1 / density_ratio


def compute_effective_sample_size(weights: FloatArray) -> float:
    """Return Kish's effective sample size of `weights`."""
    return float(1 / ((weights / weights.sum()) ** 2).sum()) if weights.any() else 0.0


def _compute_moments(
    points: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray, float]:
    """Return the weighted mean, covariance and effective sample size of `points`."""
    # Clip the largest weights so that no single point dominates the fit.
    weights = np.minimum(weights, np.sort(weights)[-int(np.sqrt(len(weights)))])
    weights = weights / weights.sum()
    mean = weights @ points
    return (
        mean,
        (weights * (points - mean).T) @ (points - mean),
        compute_effective_sample_size(weights),
    )


def _shrink_covariance(
    covariance: FloatArray, sample_count: FloatArray, prior: FloatArray
) -> FloatArray:
    """Shrink `covariance` toward `prior`, more strongly with fewer samples per dimension."""
    shrinkage = 1 / (1 + (sample_count / len(prior)) ** 2)
    return (1 - shrinkage) * covariance + shrinkage * prior


def _assign_clusters(points: FloatArray, cluster_count: int, rng: np.random.Generator) -> IntArray:
    """Return cluster labels from 8 k-means iterations with farthest-point initialization."""
    centers = points[farthest_point_sample(points, [int(rng.integers(len(points)))], cluster_count)]
    for _ in range(8):
        labels = cdist(points, centers, "sqeuclidean").argmin(axis=1)
        cluster_masks = labels == np.unique(labels)[:, None]
        centers = cluster_masks @ points / cluster_masks.sum(axis=1, keepdims=True)
    return labels


def farthest_point_sample(
    points: FloatArray, initial_indices: list[int], point_count: int
) -> list[int]:
    """Extend `initial_indices` to `point_count` indices by farthest-point sampling."""
    selected_indices = list(initial_indices)
    distances = cdist(points, points[initial_indices]).min(axis=1)
    while len(selected_indices) < min(point_count, len(points)):
        distances[selected_indices] = -1
        selected_indices.append(int(distances.argmax()))
        distances = np.minimum(
            distances, np.linalg.norm(points - points[selected_indices[-1]], axis=1)
        )
    return selected_indices[:point_count]
