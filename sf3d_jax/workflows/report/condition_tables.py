"""Report tables with a row for each controller and condition."""

from collections.abc import Iterator

from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.tasks.registry import describe_task
from sf3d_jax.workflows.report.selection import get_start_lanes
from sf3d_jax.workflows.report.summary_tables import (
    CONDITION_COLUMN,
    CONTROLLER_COLUMN,
    ControllerPairs,
    build_metric_column,
    format_interval_legend,
)
from sf3d_jax.workflows.report.tables import ReportColumn, ReportTable, TableValue
from sf3d_jax.workflows.results.comparison import Comparison
from sf3d_jax.workflows.results.metrics import (
    METRICS,
    OUTCOMES,
    define_gate_speed_change,
    define_outcome_rate,
)

CHANGE_PREFIX = "change:"  # a metric name with this prefix means its change from the reference
APPROACH_GATE_INDICES = (1, 2)  # the gates 20 m before the treatment and at its start


def define_passage_table(comparison: Comparison) -> ReportTable:
    names = ["passage", CHANGE_PREFIX + "passage", *describe_task(comparison.config).measure_names]
    if comparison.config.mixed:
        names += ["passage_others", CHANGE_PREFIX + "passage_others"]
    if any(cell.log_error is not None for results in comparison.runs for cell in results.cells):
        names.append("log_error")
    names += ["strict_success", "failed", "collided", "mean_passage_time", "mean_speed"]
    caption = f"Changes are relative to the reference road. {format_interval_legend(comparison)}"
    return ReportTable("passage", "Passage", caption, *_build_metric_columns(comparison, names))


def define_safety_table(comparison: Comparison) -> ReportTable:
    names = ["low_ttc_share", CHANGE_PREFIX + "low_ttc_share", "low_ttc_exposure"]
    names += ["high_drac_share", "excess_share", "mean_min_headway", "mean_friction_use"]
    caption = f"Metrics cover each vehicle's valid time. {format_interval_legend(comparison)}"
    return ReportTable(
        "safety", "Safety metrics", caption, *_build_metric_columns(comparison, names)
    )


def define_loss_table(comparison: Comparison) -> ReportTable:
    rates_by_lane = {
        lane: [define_outcome_rate(outcome).restrict_to_lane(lane) for outcome in OUTCOMES]
        for lane in get_start_lanes(comparison)
    }
    columns = [CONTROLLER_COLUMN, CONDITION_COLUMN, ReportColumn("Lane")]
    for outcome_rate in map(define_outcome_rate, OUTCOMES):
        columns.append(
            ReportColumn(outcome_rate.title, outcome_rate.description, outcome_rate.format_spec)
        )
    rows: list[list[TableValue]] = [
        [
            *cell,
            lane or "any",
            *(comparison.define_level(*cell, outcome_rate) for outcome_rate in outcome_rates),
        ]
        for cell in _iter_cells(comparison)
        for lane, outcome_rates in rates_by_lane.items()
    ]
    caption = "The fraction of vehicles with each earliest outcome, by start lane."
    return ReportTable("losses", "Outcomes by start lane", caption, columns, rows)


def define_approach_table(comparison: Comparison) -> ReportTable:
    gates = comparison.config.road.gate_stations
    metrics = {
        f"{lane.capitalize()} at {gates[index]:g} m": (
            define_gate_speed_change(index).restrict_to_lane(lane)
        )
        for lane in get_start_lanes(comparison)
        for index in APPROACH_GATE_INDICES
        if lane
    }
    columns = [CONTROLLER_COLUMN, CONDITION_COLUMN]
    for title, metric in metrics.items():
        columns.append(ReportColumn(title, metric.description, metric.format_spec, True))
    rows: list[list[TableValue]] = [
        [*cell, *(comparison.define_level(*cell, metric) for metric in metrics.values())]
        for cell in _iter_cells(comparison)
        if cell[1] != REFERENCE_CONDITION and metrics
    ]
    caption = (
        "The speed change in m/s from the reference road, 20 m before the treated section and at "
        "its start, by start lane. Vehicles that start beyond a station are excluded, but they "
        "slow their followers, so only a contrast with the +blind controller isolates the effect "
        f"of road preview. {format_interval_legend(comparison)}"
    )
    return ReportTable("approach", "Approach speed", caption, columns, rows)


def define_condition_contrast_table(comparison: Comparison, pairs: ControllerPairs) -> ReportTable:
    return ReportTable(
        "contrasts-by-condition",
        "Controller contrasts by condition",
        f"Paired differences from the baseline controller. {format_interval_legend(comparison)}",
        [
            CONTROLLER_COLUMN,
            CONDITION_COLUMN,
            ReportColumn("Against"),
            ReportColumn("Passage", "difference in passage rate", "+.3f", True),
            ReportColumn(
                "Change", "difference in the change from the reference road", "+.3f", True
            ),
            ReportColumn(
                "TTC<1.5",
                "difference in the fraction of vehicles with TTC below 1.5 s",
                "+.3f",
                True,
            ),
        ],
        [
            [
                name,
                condition,
                baseline,
                comparison.define_contrast(name, baseline, condition),
                comparison.define_contrast(name, baseline, condition, relative_to_reference=True),
                comparison.define_contrast(name, baseline, condition, "low_ttc_share"),
            ]
            for name, baseline in pairs
            for condition in comparison.get_common_conditions(name, baseline)
        ],
    )


def _iter_cells(comparison: Comparison) -> Iterator[tuple[str, str]]:
    return (
        (name, condition)
        for name in comparison.controller_groups
        for condition in comparison.get_common_conditions(name)
    )


def _build_metric_columns(
    comparison: Comparison, names: list[str]
) -> tuple[list[ReportColumn], list[list[TableValue]]]:
    def build_column(name: str) -> ReportColumn:
        if name in METRICS:
            return build_metric_column(name)
        title = METRICS[name.removeprefix(CHANGE_PREFIX)].title
        return ReportColumn(
            f"{title} change", "paired change from the reference road", "+.3f", True
        )

    def define_value(controller: str, condition: str, name: str) -> TableValue:
        if name in METRICS:
            return comparison.define_level(controller, condition, name)
        if condition == REFERENCE_CONDITION:
            return None
        return comparison.define_change(controller, condition, name.removeprefix(CHANGE_PREFIX))

    rows = [
        [*cell, *(define_value(*cell, name) for name in names)] for cell in _iter_cells(comparison)
    ]
    return [CONTROLLER_COLUMN, CONDITION_COLUMN, *map(build_column, names)], rows
