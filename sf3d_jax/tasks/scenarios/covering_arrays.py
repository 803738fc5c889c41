"""Covering arrays: small test sets that cover every allowed pair or triple of factor levels.

Rows are chosen greedily, as in AETG: each row starts from an uncovered combination and is the best
of several candidates that were optimized one factor at a time.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from sf3d_jax.core.types import BoolArray
from sf3d_jax.errors import InputError

MAX_COMBINATIONS = 200_000
CANDIDATE_COUNT = 24  # per row
IMPROVEMENT_PASS_COUNT = 2  # per row

LevelIndexRows = NDArray[np.int64]  # [row, factor] level indices


class _CombinationIndex:
    """Assigns an id to each combination of levels of each group of `strength` factors."""

    def __init__(self, level_counts: Sequence[int], strength: int) -> None:
        self.level_counts = np.array(level_counts)
        self.groups = np.array(list(combinations(range(len(level_counts)), strength)))
        shapes = self.level_counts[self.groups]
        self.offsets = np.concatenate([[0], np.cumsum(shapes.prod(1))])
        if self.offsets[-1] > MAX_COMBINATIONS:
            raise InputError(
                f"there are {self.offsets[-1]:,} combinations to cover, and the limit is "
                f"{MAX_COMBINATIONS:,}; lower the strength or the levels, or fix some parameters"
            )
        self.strides = np.cumprod(shapes[:, ::-1], 1)[:, ::-1] // shapes

    def encode_rows(
        self, rows: LevelIndexRows, groups: BoolArray | slice = slice(None)
    ) -> LevelIndexRows:
        """Return the combination ids `[..., group]` that `rows` `[..., factor]` cover."""
        local_ids = (rows[..., self.groups[groups]] * self.strides[groups]).sum(-1)
        return self.offsets[:-1][groups] + local_ids

    def decode_combination(self, combination_id: int) -> dict[int, int]:
        """Return the level of each factor in the combination `combination_id`."""
        group_index = np.searchsorted(self.offsets, combination_id, "right") - 1
        group = self.groups[group_index]
        levels = np.unravel_index(
            combination_id - self.offsets[group_index], self.level_counts[group]
        )
        return dict(zip(group.tolist(), map(int, levels), strict=True))

    def compute_feasible_mask(self, allowed_mask: BoolArray) -> BoolArray:
        """Return, for each combination id, whether any row in `allowed_mask` covers it."""
        masks = []
        for group in self.groups:
            other_axes = tuple(axis for axis in range(allowed_mask.ndim) if axis not in group)
            masks.append(
                np.broadcast_to(allowed_mask.any(other_axes), self.level_counts[group]).ravel()
            )
        return np.concatenate(masks)


def build_covering_array(
    level_counts: Sequence[int],
    strength: int,
    rng: np.random.Generator,
    allowed_mask: BoolArray | None = None,
) -> LevelIndexRows:
    """Return allowed rows that cover every feasible combination of `strength` factors.

    `level_counts` has one entry per factor. `allowed_mask` has one axis per factor, of length 1
    for an unconstrained factor. A combination is feasible if any allowed row covers it.
    """
    allowed_mask = np.ones((1,) * len(level_counts), bool) if allowed_mask is None else allowed_mask
    index = _CombinationIndex(level_counts, min(strength, len(level_counts)))
    uncovered_mask = index.compute_feasible_mask(allowed_mask)
    rows = []
    while uncovered_mask.any():
        fixed_levels = index.decode_combination(int(rng.choice(np.flatnonzero(uncovered_mask))))
        candidates = _sample_candidates(level_counts, fixed_levels, allowed_mask, rng)
        for _ in range(IMPROVEMENT_PASS_COUNT):
            for factor in rng.permutation(len(level_counts)).tolist():
                if factor not in fixed_levels:
                    _optimize_factor(candidates, factor, index, uncovered_mask, allowed_mask, rng)
        covered_ids = index.encode_rows(candidates)
        best_index = uncovered_mask[covered_ids].sum(1).argmax()
        uncovered_mask[covered_ids[best_index]] = False
        rows.append(candidates[best_index])
    return _remove_redundant_rows(np.array(rows, np.int64).reshape(-1, len(level_counts)), index)


def _sample_candidates(
    level_counts: Sequence[int],
    fixed_levels: dict[int, int],
    allowed_mask: BoolArray,
    rng: np.random.Generator,
) -> LevelIndexRows:
    """Return `CANDIDATE_COUNT` random allowed rows that contain `fixed_levels`."""
    is_constrained = np.array(allowed_mask.shape) > 1
    slices = [slice(None)] * len(level_counts)
    for factor, level in fixed_levels.items():
        if is_constrained[factor]:
            slices[factor] = slice(level, level + 1)
    submask = allowed_mask[tuple(slices)]
    levels = np.unravel_index(rng.choice(np.flatnonzero(submask), CANDIDATE_COUNT), submask.shape)
    unconstrained_levels = rng.integers(level_counts, size=(CANDIDATE_COUNT, len(level_counts)))
    rows = np.where(is_constrained, np.stack(levels, -1), unconstrained_levels)
    rows[:, list(fixed_levels)] = list(fixed_levels.values())
    return rows


def _optimize_factor(
    rows: LevelIndexRows,
    factor: int,
    index: _CombinationIndex,
    uncovered_mask: BoolArray,
    allowed_mask: BoolArray,
    rng: np.random.Generator,
) -> None:
    """Set `factor` in each of `rows` to the allowed level that maximizes new coverage.

    Ties are broken at random.
    """
    levels = np.arange(index.level_counts[factor])
    trial_rows = np.repeat(rows[:, None], len(levels), 1)
    trial_rows[..., factor] = levels
    coverage_gain = uncovered_mask[
        index.encode_rows(trial_rows, (index.groups == factor).any(1))
    ].sum(-1)
    cell_indices = np.ravel_multi_index(
        tuple(np.moveaxis(trial_rows, -1, 0)), allowed_mask.shape, mode="clip"
    )
    scores = np.where(
        allowed_mask.flat[cell_indices], coverage_gain + rng.random(coverage_gain.shape), -1
    )
    rows[:, factor] = scores.argmax(1)


def _remove_redundant_rows(rows: LevelIndexRows, index: _CombinationIndex) -> LevelIndexRows:
    """Return `rows` without those whose combinations are all covered by the remaining rows."""
    covered_ids = index.encode_rows(rows)
    coverage_counts = np.bincount(covered_ids.ravel())
    is_required = np.ones(len(rows), bool)
    for row_index, row_ids in enumerate(covered_ids):
        if coverage_counts[row_ids].min() > 1:
            coverage_counts[row_ids] -= 1
            is_required[row_index] = False
    return rows[is_required]
