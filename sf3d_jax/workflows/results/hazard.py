"""The hazard ratio: the failure rate after excess braking demand, over the baseline rate."""

from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.metrics.statistics import IntervalEstimate, Statistic
from sf3d_jax.workflows.results.metrics import CellRows, sum_over_vehicles

MIN_FAILURE_COUNT = 5  # required in both the exposed and the unexposed group


@dataclass(frozen=True)
class HazardAnalysis[Ratio: (IntervalEstimate, Statistic)]:
    """Failures and time at risk, with and without an exposure."""

    ratio: Ratio | None  # None if either count is below MIN_FAILURE_COUNT
    exposed_failure_count: int
    unexposed_failure_count: int
    exposed_time: float  # s
    unexposed_time: float  # s


def sum_exposure(cell_rows: CellRows, clear_ttc_only: bool) -> tuple[FloatArray, FloatArray]:
    """Return failures before passing and time at risk, `[world, 2]`: exposed, then unexposed.

    If `clear_ttc_only`, count only the time at which the TTC was at least 1.5 s throughout the lag.
    """
    has_failed = (
        ~np.isnan(cell_rows["failure_time"]) & ~cell_rows["passed"] & cell_rows["ended_at_risk"]
    )
    if clear_ttc_only:
        has_failed &= cell_rows["ended_clear"]
    time_at_risk = cell_rows["clear_time" if clear_ttc_only else "risk_time"]
    exposed_time = cell_rows["clear_exposed_time" if clear_ttc_only else "exposed_time"]
    is_exposed = cell_rows["ended_exposed"]
    return (
        sum_over_vehicles(cell_rows.tested_mask, has_failed & is_exposed, has_failed & ~is_exposed),
        sum_over_vehicles(cell_rows.tested_mask, exposed_time, time_at_risk - exposed_time),
    )


def define_hazard(
    failure_counts: FloatArray, time_at_risk: FloatArray
) -> HazardAnalysis[Statistic]:
    """Define the stratified Mantel-Haenszel ratio of exposed to unexposed failure rates.

    Both arguments are `[world, stratum, 2]`, with the exposed first. Rates are per time at risk,
    since a vehicle that fails early has had less time in which to be exposed.
    """
    failure_totals, time_totals = (
        failure_counts.sum(axis=0).sum(axis=0),
        time_at_risk.sum(axis=0).sum(axis=0),
    )
    has_min_failures = failure_totals.min() >= MIN_FAILURE_COUNT
    ratio = (
        Statistic([lambda: failure_counts, lambda: time_at_risk], _pool_strata)
        if has_min_failures
        else None
    )
    return HazardAnalysis(
        ratio,
        int(failure_totals[0]),
        int(failure_totals[1]),
        float(time_totals[0]),
        float(time_totals[1]),
    )


def estimate_hazard(hazard: HazardAnalysis[Statistic]) -> HazardAnalysis[IntervalEstimate]:
    return HazardAnalysis(
        hazard.ratio.compute_estimate() if hazard.ratio else None,
        hazard.exposed_failure_count,
        hazard.unexposed_failure_count,
        hazard.exposed_time,
        hazard.unexposed_time,
    )


def _pool_strata(failure_totals: FloatArray, time_totals: FloatArray) -> FloatArray:
    weights = time_totals[..., ::-1] / np.maximum(time_totals.sum(axis=-1, keepdims=True), 1e-9)
    exposed_rate, unexposed_rate = (failure_totals * weights).sum(axis=1).T
    return exposed_rate / unexposed_rate
