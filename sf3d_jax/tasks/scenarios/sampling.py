"""Sampling methods for a parameter space. All returned samples satisfy its constraints."""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
from scipy.stats import qmc

from sf3d_jax.core.types import BoolArray, FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.tasks.scenarios.covering_arrays import LevelIndexRows, build_covering_array
from sf3d_jax.tasks.scenarios.distributions import Distribution
from sf3d_jax.tasks.scenarios.parameter_space import ParameterSpace, ParameterValues

MAX_SCENARIOS = 2_000_000
MAX_FACTORS = 60  # grids and covering arrays use one NumPy axis per factor
MIN_ACCEPTANCE_RATE = 1e-3  # the fraction of samples that must satisfy the constraints
SAMPLE_CHUNK_SIZE = 1 << 14
MAX_LEVEL_Z_SCORE = 3  # a normal distribution's grid levels span at most ±3 standard deviations
DEFAULT_LEVEL_COUNT = 3

GridLevels = dict[str, FloatArray]  # the levels of each free parameter


def sample_random(space: ParameterSpace, sample_count: int, seed: int) -> ParameterValues:
    """Return `sample_count` independent samples, a prefix of those for any larger count."""
    rng = np.random.default_rng(seed)
    shape = (SAMPLE_CHUNK_SIZE, len(space.free_names))
    return _rejection_sample(space, sample_count, lambda: space.from_unit_cube(rng.random(shape).T))


def sample_sobol(space: ParameterSpace, sample_count: int, seed: int) -> ParameterValues:
    """Return the first `sample_count` feasible points of a scrambled Sobol sequence."""
    sequence = qmc.Sobol(len(space.free_names), rng=seed)
    return _rejection_sample(
        space, sample_count, lambda: space.from_unit_cube(sequence.random(SAMPLE_CHUNK_SIZE).T)
    )


def sample_latin_hypercube(space: ParameterSpace, sample_count: int, seed: int) -> ParameterValues:
    """Return one sample in each of `sample_count` equiprobable strata of each parameter.

    With constraints, the result is the feasible part of a larger hypercube, so each stratum of
    that hypercube has at most one sample.
    """
    sampler = qmc.LatinHypercube(len(space.free_names), rng=seed)
    point_count = sample_count
    while True:
        values = space.from_unit_cube(sampler.random(point_count).T)
        accepted_indices = np.flatnonzero(space.compute_violation(values) <= 0)
        if len(accepted_indices) >= sample_count:
            return take_values(values, accepted_indices[:sample_count])
        _check_acceptance_rate(len(accepted_indices), point_count)
        point_count = math.ceil(1.02 * point_count * sample_count / max(len(accepted_indices), 1))
        _check_point_count(
            point_count, "under these constraints the hypercube would have", 2 * MAX_SCENARIOS
        )


def sample_mutations(
    space: ParameterSpace,
    parent: ParameterValues,
    sample_count: int,
    seed: int,
    step: float,
    overridden_names: Collection[str] = (),
) -> ParameterValues:
    """Return `sample_count` random perturbations of the scenario `parent`.

    A continuous parameter gets Gaussian noise with standard deviation `step` in the unit cube,
    reflected at the bounds. A discrete parameter is resampled with probability `step`. A parent
    value outside its distribution's support, such as a mined or edited one, remains the center of
    the perturbation unless the parameter is in `overridden_names`.
    """
    rng = np.random.default_rng(seed)
    center_point = space.to_unit_cube(parent)
    is_discrete = np.array(
        [space.parameters[name].distribution.values is not None for name in space.free_names]
    )
    nearest_values = space.from_unit_cube(center_point)
    recentered_names = space.parameters.keys() - set(map(space.resolve_name, overridden_names))

    def recenter_samples(name: str, samples: FloatArray) -> FloatArray:
        parameter = space.parameters[name]
        if parameter.distribution.values is not None:
            return np.where(samples == nearest_values[name], parent[name], samples)
        offset = parent[name] - np.clip(parent[name], *parameter.distribution.bounds)
        return np.clip(samples + offset, *parameter.limits)

    def sample_chunk() -> ParameterValues:
        shape = (len(center_point), SAMPLE_CHUNK_SIZE)
        perturbed_points = np.abs((center_point + step * rng.standard_normal(shape) + 1) % 2 - 1)
        resampled_points = np.where(rng.random(shape) < step, rng.random(shape), center_point)
        values = space.from_unit_cube(
            np.where(is_discrete.reshape(-1, 1), resampled_points, perturbed_points)
        )
        return values | {name: recenter_samples(name, values[name]) for name in recentered_names}

    return _rejection_sample(space, sample_count, sample_chunk)


def build_grid(space: ParameterSpace, axes: GridLevels) -> tuple[ParameterValues, int]:
    """Return all feasible combinations of the levels in `axes`, and the infeasible count."""
    feasible_mask = _compute_feasible_mask(space, axes, space.free_names, "the grid has")
    return _decode_levels(space, axes, np.argwhere(feasible_mask)), int((~feasible_mask).sum())


def build_covering_design(
    space: ParameterSpace, axes: GridLevels, strength: int, seed: int
) -> ParameterValues:
    """Return grid points that cover every feasible level combination of `strength` parameters."""
    constrained_names = {name for constraint in space.constraints for name in constraint.names}
    feasible_mask = _compute_feasible_mask(
        space, axes, constrained_names, "the constrained parameters have"
    )
    level_counts = [len(axis) for axis in axes.values()]
    if not level_counts:
        return build_grid(space, axes)[0]
    level_index_rows = build_covering_array(
        level_counts, strength, np.random.default_rng(seed), feasible_mask
    )
    return _decode_levels(space, axes, level_index_rows)


def compute_grid_levels(
    space: ParameterSpace,
    default_count: int = DEFAULT_LEVEL_COUNT,
    level_counts: Mapping[str, int] = {},
) -> GridLevels:
    """Return each free parameter's discrete values, or evenly spaced levels between its bounds.

    A normal distribution's bounds are narrowed to `MAX_LEVEL_Z_SCORE` standard deviations from its
    mean, if that range overlaps them. With `log`, the spacing is geometric. A single level is the
    median.
    """
    if len(space.free_names) > MAX_FACTORS:
        raise InputError(f"at most {MAX_FACTORS} parameters may vary, not {len(space.free_names)}")
    resolved_counts = {space.resolve_name(name): level_counts[name] for name in level_counts}
    for name in resolved_counts:
        if space.parameters[name].distribution.values is not None:
            raise InputError(f"levels: {name} is fixed or discrete, so all of its values are used")
    return {
        name: _compute_levels(
            space.parameters[name].distribution, resolved_counts.get(name, default_count)
        )
        for name in space.free_names
    }


def take_values(values: ParameterValues, indices: np.ndarray | slice) -> ParameterValues:
    return {name: column[indices] for name, column in values.items()}


def _compute_levels(distribution: Distribution, level_count: int) -> FloatArray:
    if distribution.values is not None:
        return np.array(distribution.values)
    if level_count == 1:
        return distribution.compute_quantile([0.5])
    apply_scale = np.log if distribution.log else np.asarray
    bounds = apply_scale(distribution.bounds)
    if distribution.sd and distribution.mean is not None:
        offsets = MAX_LEVEL_Z_SCORE * distribution.sd * np.array([-1, 1])
        central_bounds = np.clip(apply_scale(distribution.mean) + offsets, *bounds)
        bounds = central_bounds if central_bounds[0] < central_bounds[1] else bounds
    levels = np.linspace(bounds[0], bounds[1], level_count)
    # Round so that a comparison such as `friction = 0.6` matches its level exactly.
    rounded_levels = [
        float(f"{level:.12g}") for level in (np.exp(levels) if distribution.log else levels)
    ]
    return np.clip(rounded_levels, *distribution.bounds)


def _compute_feasible_mask(
    space: ParameterSpace, axes: GridLevels, varied_names: Collection[str], error_prefix: str
) -> BoolArray:
    """Return the mask of feasible grid points. Axes not in `varied_names` have length 1."""
    shape = [len(axis) if name in varied_names else 1 for name, axis in axes.items()]
    _check_point_count(point_count := math.prod(shape), error_prefix)
    level_index_rows = np.argwhere(np.ones(shape, bool))
    chunks = (
        _decode_levels(space, axes, level_index_rows[start_index : start_index + SAMPLE_CHUNK_SIZE])
        for start_index in range(0, point_count, SAMPLE_CHUNK_SIZE)
    )
    feasible_mask = np.concatenate(
        [space.compute_violation(chunk) <= 0 for chunk in chunks]
    ).reshape(shape)
    if not feasible_mask.any():
        raise InputError(
            f"constraints: no grid point satisfies them ({point_count:,} tested); increase levels"
        )
    return feasible_mask


def _decode_levels(
    space: ParameterSpace, axes: GridLevels, level_index_rows: LevelIndexRows
) -> ParameterValues:
    """Convert `level_index_rows` to values of all parameters, including the fixed ones."""
    medians = space.from_unit_cube(np.full((len(axes), 1), 0.5))
    levels = {
        name: axes[name][indices] for name, indices in zip(axes, level_index_rows.T, strict=True)
    }
    return {
        name: np.broadcast_to((medians | levels)[name].astype(median.dtype), len(level_index_rows))
        for name, median in medians.items()
    }


def _rejection_sample(
    space: ParameterSpace, sample_count: int, sample_chunk: Callable[[], ParameterValues]
) -> ParameterValues:
    """Return the first `sample_count` samples from `sample_chunk` that satisfy the constraints."""
    chunks: list[ParameterValues] = []
    accepted_count = 0
    while accepted_count < sample_count:
        _check_acceptance_rate(accepted_count, len(chunks) * SAMPLE_CHUNK_SIZE)
        values = sample_chunk()
        is_accepted = space.compute_violation(values) <= 0
        chunks.append(take_values(values, is_accepted))
        accepted_count += int(is_accepted.sum())
    return {
        name: np.concatenate([chunk[name] for chunk in chunks])[:sample_count] for name in values
    }


def _check_acceptance_rate(accepted_count: int, sample_count: int) -> None:
    if sample_count >= SAMPLE_CHUNK_SIZE and accepted_count < MIN_ACCEPTANCE_RATE * sample_count:
        raise InputError(
            f"constraints: only {accepted_count:,} of {sample_count:,} samples satisfy them, "
            f"fewer than 1 in {1 / MIN_ACCEPTANCE_RATE:,.0f}; narrow the parameter ranges to the "
            "feasible region"
        )


def _check_point_count(
    point_count: int, error_prefix: str, max_point_count: int = MAX_SCENARIOS
) -> None:
    if point_count > max_point_count:
        raise InputError(
            f"{error_prefix} {point_count:,} points, and the limit is {max_point_count:,}; "
            "request fewer points or fix some parameters"
        )
