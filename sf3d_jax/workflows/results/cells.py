"""`CellSummary`: the per-cell metrics stored in `summary.json`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sf3d_jax.metrics.statistics import estimate_bootstrap
from sf3d_jax.workflows.results.metrics import METRICS, CellRows
from sf3d_jax.workflows.results.vehicle_table import FAILURE_NAMES

MAX_MU = 1e6  # `min_mu` of a cell without scored vehicles


@dataclass(frozen=True)
class CellSummary:
    """Metrics of a (controller, condition) cell. `METRICS` defines uncommented fields."""

    controller: str
    condition: str
    worlds: int
    passage: float  # success rate
    reference_passage: float  # passage rate under the reference condition
    delta: float  # `passage` minus `reference_passage`
    delta_low: float  # 95% confidence interval of `delta`
    delta_high: float
    passage_open: float | None
    passage_closing: float | None
    passage_others: float | None
    strict_success: float
    censored: float
    failed: float
    collided: float
    failures: dict[str, float]  # by kind, including those that follow passage
    failures_before_passing: dict[str, float]  # with `passage` and `censored`, these sum to 1
    low_ttc_share: float
    low_ttc_exposure: float
    high_drac_share: float
    excess_share: float
    mean_min_headway: float
    mean_friction_use: float | None
    mean_speed: float
    mean_passage_time: float | None
    min_mu: float  # minimum friction coefficient under any valid vehicle's wheels
    touched: bool = True  # a wheel contacted a surface that differs from the reference
    log_error: float | None = None


def summarize_cell(cell_rows: CellRows) -> CellSummary:
    tested_mask = cell_rows.tested_mask
    passage_totals = METRICS["passage"].compute_totals(cell_rows)
    reference_totals = METRICS["passage"].compute_totals(cell_rows.reference)
    change = estimate_bootstrap(
        np.stack([passage_totals[:, 0] - reference_totals[:, 0], passage_totals[:, 1]], -1),
        _compute_ratio,
    )
    assert change is not None  # every world has a vehicle under test
    metric_values: dict[str, Any] = {
        name: metric.compute_value(cell_rows) for name, metric in METRICS.items()
    }
    return CellSummary(
        controller=cell_rows.controller,
        condition=cell_rows.condition,
        worlds=cell_rows.world_count,
        reference_passage=float(_compute_ratio(reference_totals.sum(axis=0))),
        delta=change.value,
        delta_low=change.low,
        delta_high=change.high,
        failures={
            failure_name: float(
                cell_rows.get_equality_mask("failure", failure_name)[tested_mask].mean()
            )
            for failure_name in FAILURE_NAMES
        },
        failures_before_passing={
            failure_name: float(cell_rows.get_outcome_mask(failure_name)[tested_mask].mean())
            for failure_name in FAILURE_NAMES
        },
        min_mu=float(np.nanmin(cell_rows["min_mu"][tested_mask], initial=MAX_MU)),
        touched=_differs_from_reference(cell_rows),
        **metric_values,
    )


def _compute_ratio(sums: np.ndarray) -> np.ndarray:
    return sums[..., 0] / sums[..., 1]


def _differs_from_reference(cell_rows: CellRows) -> bool:
    """Compare with the reference, which is bit-identical unless a wheel contacts the change."""
    driven_mask = cell_rows.driven_mask
    return not all(
        np.array_equal(
            cell_rows[name][driven_mask], cell_rows.reference[name][driven_mask], equal_nan=True
        )
        for name in ("min_mu", "mean_friction_use", "final_x", "final_y")
    )
