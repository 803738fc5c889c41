"""Cell metrics, each defined as a ratio of two sums over the vehicles under test."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sf3d_jax.core.types import FloatArray
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.workflows.results.vehicle_table import FAILURE_NAMES

HIGH_DRAC_THRESHOLD = 3.4  # m/s², a common design deceleration for roads
OUTCOMES = ("passed", "censored", *FAILURE_NAMES)  # a vehicle's earliest event


@dataclass(frozen=True, eq=False)
class CellRows:
    """The rows of one controller under one condition. Columns have shape `[world, vehicle]`."""

    controller: str
    condition: str
    world_count: int
    rows: pa.Table
    paired_reference: CellRows | None  # None for the reference itself
    # Boolean arrays by column and compared value. Numeric columns are too large to cache.
    _masks: dict[tuple[str, str | None], np.ndarray] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def reference(self) -> CellRows:
        return self.paired_reference or self

    @property
    def tested_mask(self) -> np.ndarray:
        return self["tested"]

    @cached_property
    def driven_mask(self) -> np.ndarray:
        """The mask of active vehicles that were not replayed from a log."""
        return (self["valid_time"] > 0) & (self.get_optional_column("replayed") != 1)

    def get_optional_column(self, column: str) -> np.ndarray:
        """Return `column`, or NaN if it is absent; some columns exist only for map tasks."""
        return self[column] if column in self.rows.column_names else np.nan * self.tested_mask

    def __getitem__(self, column: str) -> np.ndarray:
        """Return `column` as `[world, vehicle]`, with numeric nulls as NaN."""
        if (column, None) in self._masks:
            return self._masks[column, None]
        values = self._reshape_by_world(self.rows[column])
        if values.dtype == bool:
            self._masks[column, None] = values
        return values

    def get_equality_mask(self, column: str, category: str) -> np.ndarray:
        if (column, category) not in self._masks:
            is_equal = pc.fill_null(pc.equal(self.rows[column], category), False)
            self._masks[column, category] = self._reshape_by_world(is_equal)
        return self._masks[column, category]

    def get_outcome_mask(self, outcome: str) -> np.ndarray:
        if outcome in FAILURE_NAMES:
            return self.get_equality_mask("failure", outcome) & ~self["passed"]
        return self[outcome]

    def get_gate_speed(self, gate_index: int) -> np.ndarray:
        # Every row has all gates, and a strided slice is faster than `pc.list_element`.
        speeds = pc.list_flatten(self.rows["gate_speeds"])
        return self._reshape_by_world(speeds[gate_index :: len(speeds) // len(self.rows)])

    def _reshape_by_world(self, values: pa.ChunkedArray) -> np.ndarray:
        return values.to_numpy().reshape(self.world_count, -1)


def iter_cell_rows(rows: pa.Table, config: EvaluationConfig) -> Iterator[CellRows]:
    """Split `rows` into cells, in the controller and condition order of `config`."""
    row_count = config.worlds * config.vehicle_count
    row_offset = 0
    for controller in config.controllers:
        reference_rows = None
        for condition in config.condition_configs:
            cell_rows = CellRows(
                controller,
                condition,
                config.worlds,
                rows.slice(row_offset, row_count),
                reference_rows,
            )
            if condition == REFERENCE_CONDITION:
                reference_rows = cell_rows
            row_offset += row_count
            yield cell_rows


def sum_over_vehicles(is_counted: np.ndarray, *arrays: Any) -> FloatArray:
    """Sum each array, `[world, vehicle]`, over the counted vehicles. Returns `[world, array]`."""
    sums = np.empty((len(arrays), len(is_counted)))
    for output, values in zip(sums, arrays, strict=True):
        if np.asarray(values).dtype == bool:
            # Counts are exact in float32, and a product is faster than a sum over a short axis.
            output[:] = (is_counted & values).astype("f4") @ np.ones(is_counted.shape[1], "f4")
        else:
            np.where(is_counted, values, 0).sum(axis=1, out=output)
    return sums.T


ColumnGetter = Callable[[CellRows], Any]  # returns `[world, vehicle]`


@dataclass(frozen=True)
class RatioMetric:
    """The sum of `numerator` over the sum of `denominator`, skipping NaN numerators."""

    title: str
    description: str
    numerator: ColumnGetter
    denominator: ColumnGetter = lambda cell_rows: True
    vehicle_mask: ColumnGetter = lambda cell_rows: cell_rows.tested_mask
    format_spec: str = ".3f"
    start_lane: str | None = None  # only vehicles that start in this lane count; all if None

    def compute_totals(self, cell_rows: CellRows) -> FloatArray:
        """Return the numerator and denominator sums, `[world, 2]`."""
        numerator, is_counted = self.numerator(cell_rows), self.vehicle_mask(cell_rows)
        if self.start_lane is not None:
            is_counted = is_counted & cell_rows.get_equality_mask("start_lane", self.start_lane)
        if numerator.dtype != bool:
            numerator = np.asarray(numerator, float)
            is_counted = is_counted & ~np.isnan(numerator)
        return sum_over_vehicles(is_counted, numerator, self.denominator(cell_rows))

    def compute_value(self, cell_rows: CellRows) -> float | None:
        # Summed in world order, which fixes the last bit of the values in `summary.json`.
        numerator, denominator = self.compute_totals(cell_rows).cumsum(axis=0)[-1]
        return float(numerator / denominator) if denominator else None

    def restrict_to_lane(self, lane: str | None, **changes: Any) -> RatioMetric:
        """Restrict the metric to vehicles that start in `lane`; return it unchanged if None."""
        return self if lane is None else dataclasses.replace(self, start_lane=lane, **changes)


@cache  # equal metrics share their resampled sums
def define_outcome_rate(outcome: str) -> RatioMetric:
    title = outcome.replace("_", " ").capitalize()
    return RatioMetric(
        title,
        "fraction of vehicles with this as their earliest outcome",
        lambda cell_rows: cell_rows.get_outcome_mask(outcome),
    )


@cache
def define_gate_speed(gate_index: int) -> RatioMetric:
    description = "mean speed of the vehicles that crossed this station while valid"
    return RatioMetric(
        "Speed m/s",
        description,
        lambda cell_rows: cell_rows.get_gate_speed(gate_index),
        format_spec=".1f",
    )


@cache
def define_gate_speed_change(gate_index: int) -> RatioMetric:
    return RatioMetric(
        "Speed change m/s",
        "relative to the same vehicle on the reference road, for vehicles that crossed on both",
        lambda cell_rows: (
            cell_rows.get_gate_speed(gate_index) - cell_rows.reference.get_gate_speed(gate_index)
        ),
        format_spec="+.2f",
    )


def _make_column_getter(name: str) -> ColumnGetter:
    return lambda cell_rows: cell_rows[name]


_PASSAGE = RatioMetric(
    "Passage",
    "success rate: fraction of vehicles that reached the finish or their goal while valid",
    _make_column_getter("passed"),
)
METRICS = {
    "passage": _PASSAGE,
    "passage_open": _PASSAGE.restrict_to_lane(
        "open", title="Open", description="success rate of vehicles that start in the open lane"
    ),
    "passage_closing": _PASSAGE.restrict_to_lane(
        "closing",
        title="Closing",
        description="success rate of vehicles that start in the closing lane",
    ),
    "passage_others": RatioMetric(
        "Others",
        "success rate of the vehicles that are not under test",
        _make_column_getter("passed"),
        vehicle_mask=lambda cell_rows: ~cell_rows.tested_mask & cell_rows.driven_mask,
    ),
    "strict_success": RatioMetric(
        "Strict",
        "fraction of vehicles that passed, merged if required, and remained valid until the end",
        _make_column_getter("strict_success"),
    ),
    "censored": define_outcome_rate("censored"),
    "failed": RatioMetric(
        "Failed",
        "fraction of vehicles that failed, before or after passing",
        lambda cell_rows: ~np.isnan(cell_rows["failure_time"]),
    ),
    "collided": RatioMetric(
        "Collided",
        "fraction of vehicles whose first failure was a collision, before or after passing",
        lambda cell_rows: cell_rows.get_equality_mask("failure", "collision"),
    ),
    "low_ttc_share": RatioMetric(
        "TTC<1.5",
        "fraction of vehicles whose time to collision fell below 1.5 s",
        lambda cell_rows: cell_rows["low_ttc_time"] > 0,
    ),
    "low_ttc_exposure": RatioMetric(
        "Exposure",
        "fraction of valid time with a time to collision below 1.5 s",
        _make_column_getter("low_ttc_time"),
        _make_column_getter("valid_time"),
        format_spec=".4f",
    ),
    "high_drac_share": RatioMetric(
        f"DRAC>{HIGH_DRAC_THRESHOLD}",
        "fraction of vehicles whose deceleration rate to avoid a crash exceeded "
        f"{HIGH_DRAC_THRESHOLD} m/s²",
        lambda cell_rows: cell_rows["max_drac"] > HIGH_DRAC_THRESHOLD,
    ),
    "excess_share": RatioMetric(
        "Excess",
        "fraction of vehicles whose braking demand exceeded the available tire friction",
        lambda cell_rows: cell_rows["excess_time"] > 0,
    ),
    "mean_min_headway": RatioMetric(
        "Headway s",
        "mean of each vehicle's minimum time headway, capped at 10 s",
        _make_column_getter("min_headway"),
        format_spec=".2f",
    ),
    "mean_friction_use": RatioMetric(
        "Grip used",
        "mean tire friction utilization",
        _make_column_getter("mean_friction_use"),
    ),
    "mean_speed": RatioMetric(
        "Speed m/s", "mean speed while valid", _make_column_getter("mean_speed"), format_spec=".1f"
    ),
    "mean_passage_time": RatioMetric(
        "Time s",
        "mean passage time of the vehicles that passed",
        _make_column_getter("passage_time"),
        format_spec=".1f",
    ),
    "log_error": RatioMetric(
        "Off log m",
        "mean distance from the logged position, for vehicles that have a log",
        lambda cell_rows: cell_rows.get_optional_column("log_error"),
        format_spec=".2f",
    ),
}
