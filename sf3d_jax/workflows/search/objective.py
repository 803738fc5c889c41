"""The search objective: a risk on the unit cube, where the nominal distribution is uniform."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from sf3d_jax.core.types import BoolArray, FloatArray, IntArray
from sf3d_jax.errors import InputError

Sampler = Callable[[int], FloatArray]  # count -> points [count, dimension]

QUANTILE_EPSILON = 1e-15  # margin from 0 and 1, where a quantile can be infinite
MAX_REJECTION_SAMPLES = 2**22  # per call of rejection sampling
MAX_SAMPLE_BATCH_SIZE = 2**16


def to_unit_cube(normal_points: FloatArray) -> FloatArray:
    """Map standard normal coordinates to the unit cube."""
    return np.clip(ndtr(normal_points), QUANTILE_EPSILON, 1 - QUANTILE_EPSILON)


def to_standard_normal(unit_points: FloatArray) -> FloatArray:
    return ndtri(np.clip(unit_points, QUANTILE_EPSILON, 1 - QUANTILE_EPSILON))


def _accept_all_points(points: FloatArray) -> BoolArray:
    return np.ones(len(points), bool)


@dataclass(frozen=True)
class SearchObjective:
    """A risk function of points `[count, dimension]` and the run indices that seed them."""

    dimension_count: int
    risk_fn: Callable[
        [FloatArray, IntArray], tuple[FloatArray, BoolArray]
    ]  # returns (finite risk, failure mask)
    is_feasible: Callable[[FloatArray], BoolArray] = _accept_all_points  # uses no budget
    category_probabilities: Mapping[int, FloatArray] = field(default_factory=dict)  # per axis
    gradient_fn: Callable[[FloatArray, IntArray], FloatArray] | None = None  # [count, dimension]
    gradient_cost: int = 1  # cost of one gradient, in runs

    def get_category_indices(self, points: FloatArray, axis: int) -> IntArray:
        return np.searchsorted(
            np.cumsum(self.category_probabilities[axis])[:-1], points[:, axis], side="right"
        )

    def encode_features(self, points: FloatArray) -> FloatArray:
        """Encode continuous axes as standard normal values and categorical axes as one-hot."""
        continuous_features = np.delete(
            to_standard_normal(points), list(self.category_probabilities), axis=1
        )
        one_hot_features = (
            np.eye(len(probabilities))[self.get_category_indices(points, axis)]
            for axis, probabilities in self.category_probabilities.items()
        )
        return np.column_stack([continuous_features, *one_hot_features])

    def compute_z_scores(self, points: FloatArray) -> FloatArray:
        """Return the absolute z-score of each coordinate of `points`.

        A continuous coordinate uses its quantile. A category uses the two-sided tail whose
        mass equals that of all categories that are at most as probable.
        """
        tail_probabilities = 2 * np.minimum(points, 1 - points)
        for axis, probabilities in self.category_probabilities.items():
            tail_mass = (probabilities <= probabilities[:, None] + 1e-12) @ probabilities
            tail_probabilities[:, axis] = tail_mass[self.get_category_indices(points, axis)]
        return np.abs(to_standard_normal(tail_probabilities / 2))

    def compute_typicality(self, points: FloatArray) -> FloatArray:
        """Return the chi-squared p-value of the z-scores; an upper bound with categorical axes."""
        return chdtrc(self.dimension_count, (self.compute_z_scores(points) ** 2).sum(axis=1))

    def with_min_typicality(self, min_typicality: float) -> SearchObjective:
        return dataclasses.replace(
            self,
            is_feasible=lambda points: (
                self.is_feasible(points) & (self.compute_typicality(points) >= min_typicality)
            ),
        )

    def rejection_sample(
        self, sampler: Sampler, point_count: int, max_sample_count: int = MAX_REJECTION_SAMPLES
    ) -> tuple[FloatArray, int]:
        """Return up to `point_count` feasible samples and the number drawn to obtain them.

        Sampling stops after about `max_sample_count` draws.
        """
        blocks = [np.empty((0, self.dimension_count))]
        sample_count = 0
        block_size = point_count
        while point_count and sample_count < max_sample_count:
            points = sampler(block_size)
            accepted_indices = np.flatnonzero(self.is_feasible(points))[:point_count]
            blocks.append(points[accepted_indices])
            point_count -= len(accepted_indices)
            sample_count += block_size if point_count else int(accepted_indices[-1]) + 1
            block_size = min(2 * block_size, MAX_SAMPLE_BATCH_SIZE)
        return np.concatenate(blocks), sample_count

    def sample_nominal(self, rng: np.random.Generator, point_count: int) -> FloatArray:
        """Sample `point_count` feasible points from the nominal distribution."""
        max_sample_count = max(MAX_REJECTION_SAMPLES, 1000 * point_count)
        points, sample_count = self.rejection_sample(
            lambda size: rng.random((size, self.dimension_count)), point_count, max_sample_count
        )
        if len(points) < point_count:
            raise InputError(
                f"only {len(points):,} of {sample_count:,} scenarios satisfy the constraints; "
                "relax the constraints or narrow the parameter ranges to the feasible region"
            )
        return points

    def sample_proposal(
        self, rng: np.random.Generator, sampler: Sampler, point_count: int
    ) -> FloatArray:
        """Sample `point_count` feasible points from `sampler`, padded with nominal samples."""
        points, _ = self.rejection_sample(sampler, point_count, 100 * point_count)
        return np.concatenate([points, self.sample_nominal(rng, point_count - len(points))])
