"""Weighted sums of cell metrics, which define every level, change, contrast and interaction."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.metrics.statistics import Statistic
from sf3d_jax.workflows.results.metrics import CellRows, RatioMetric

CellTerm = tuple[float, Mapping[str, CellRows]]  # a weight, and the cell of each training seed


@dataclass(frozen=True)
class TotalsLoader:
    """Loads per-world totals. Equal loaders, with the same cell and metric, are resampled once."""

    cell_rows: CellRows
    metric: RatioMetric

    def __call__(self) -> FloatArray:
        return self.metric.compute_totals(self.cell_rows)


def define_weighted_sum(
    terms: Sequence[CellTerm], metric: RatioMetric, is_paired: bool
) -> Statistic:
    """Define the sum of `terms`, each averaged over the seeds for which `metric` is defined.

    If `is_paired`, each cell's reference is subtracted from it. There is a seed interval if the
    terms with several seeds all have the same seeds.
    """
    loaders = [
        TotalsLoader(cell, metric)
        for _, seed_cells in terms
        for cell_rows in seed_cells.values()
        for cell in ((cell_rows, cell_rows.reference) if is_paired else (cell_rows,))
    ]

    def compute_terms(sums: Sequence[FloatArray]) -> Iterator[FloatArray]:
        """Yield each term's weighted values, `[seed, sample]`."""
        ratios = (totals[:, 0] / totals[:, 1] for totals in sums)
        for weight, seed_cells in terms:
            values = [
                next(ratios) - next(ratios) if is_paired else next(ratios) for _ in seed_cells
            ]
            yield weight * np.array(values)

    def compute_total(*sums: FloatArray) -> Any:
        return sum(map(_average_seeds, compute_terms(sums)))

    def compute_seed_totals(*sums: FloatArray) -> Any:
        return sum(compute_terms(sums))

    has_seeds = len({tuple(seed_cells) for _, seed_cells in terms if len(seed_cells) > 1}) == 1
    return Statistic(loaders, compute_total, compute_seed_totals if has_seeds else None)


def _average_seeds(values: FloatArray) -> FloatArray:
    if len(values) == 1:
        return values[0]
    return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)
