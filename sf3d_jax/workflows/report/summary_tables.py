"""Report tables that compare controllers, with a row for each controller or pair."""

from collections.abc import Iterable, Sequence

from sf3d_jax.control.registry import BLIND_SUFFIX
from sf3d_jax.metrics.statistics import Statistic
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.workflows.report.selection import (
    MAX_CONDITION_COLUMNS,
    find_worst_condition,
    select_key_conditions,
    select_sweep_conditions,
)
from sf3d_jax.workflows.report.tables import ReportColumn, ReportTable, TableValue
from sf3d_jax.workflows.results.comparison import Comparison
from sf3d_jax.workflows.results.hazard import MIN_FAILURE_COUNT
from sf3d_jax.workflows.results.metrics import METRICS

CONTROLLER_COLUMN, CONDITION_COLUMN = ReportColumn("Controller"), ReportColumn("Condition")

ControllerPairs = Sequence[tuple[str, str]]


def format_interval_legend(comparison: Comparison) -> str:
    seed_legend = " and (over training seeds)" if comparison.has_families else ""
    return f"95% intervals are [over worlds]{seed_legend}."


def define_summary_table(comparison: Comparison) -> ReportTable:
    caption = (
        "Passage (success) rate on the reference road, and its paired change under each condition. "
        f"The last two columns are on the reference road. {format_interval_legend(comparison)}"
    )
    columns, rows = _build_summary_columns(comparison, comparison.controller_groups)
    return ReportTable("headline", "Passage rate and its change", caption, columns, rows)


def define_seed_table(comparison: Comparison) -> ReportTable:
    families = [group for group in comparison.controller_groups.values() if len(group) > 1]
    members = [member for family in families for member in family.values()]
    caption = "The summary table for each member of a family, with 95% intervals over worlds."
    columns, rows = _build_summary_columns(comparison, members)
    return ReportTable("seeds", "Results by training seed", caption, columns, rows)


def _build_summary_columns(
    comparison: Comparison, controllers: Iterable[str]
) -> tuple[list[ReportColumn], list[list[TableValue]]]:
    key_conditions = select_key_conditions(comparison)
    grades = select_sweep_conditions(comparison, "grade")
    has_grade_columns = (
        len(comparison.condition_configs) - 1 > MAX_CONDITION_COLUMNS and len(grades) > 1
    )
    reference_metrics = ("low_ttc_share", "mean_speed")

    def build_row(name: str) -> list[TableValue]:
        evaluated_conditions = set(comparison.get_common_conditions(name))
        row: list[TableValue] = [name, comparison.define_level(name, REFERENCE_CONDITION)]
        for conditions in key_conditions.values():
            is_evaluated = set(conditions) <= evaluated_conditions
            row.append(comparison.define_change(name, conditions) if is_evaluated else None)
        if has_grade_columns:
            worst_grade = find_worst_condition(comparison, name, grades)
            change = None
            if len(evaluated_conditions & {*grades}) > 1:
                change = comparison.define_change(name, worst_grade or REFERENCE_CONDITION)
            row += [change, worst_grade]
        for metric in reference_metrics:
            row.append(comparison.define_level(name, REFERENCE_CONDITION, metric))
        return row

    columns = [
        CONTROLLER_COLUMN,
        ReportColumn("Reference", "passage rate on the reference road", ".3f", show_intervals=True),
        *(ReportColumn(title, "change in passage rate", "+.3f", True) for title in key_conditions),
    ]
    if has_grade_columns:
        columns.append(ReportColumn("Worst grade", "the largest decrease", "+.3f", True))
        columns.append(ReportColumn("Which"))
    columns += map(build_metric_column, reference_metrics)
    return columns, [build_row(name) for name in controllers]


def build_metric_column(name: str) -> ReportColumn:
    return ReportColumn(METRICS[name].title, METRICS[name].description, METRICS[name].format_spec)


def select_default_pairs(comparison: Comparison) -> ControllerPairs:
    """Pair each controller with the first, but `NAME+blind` with `NAME` if that was evaluated."""
    groups = comparison.controller_groups
    first_name = next(iter(groups))
    all_members = {member for group in groups.values() for member in group.values()}

    def select_pairs(name: str) -> ControllerPairs:
        base_name = name.removesuffix(BLIND_SUFFIX)
        if base_name != name and groups.get(base_name, {}).keys() == groups[name].keys():
            return [(name, base_name)]
        member_pairs = [
            (member, base_member)
            for member in groups[name].values()
            if (base_member := member.removesuffix(BLIND_SUFFIX)) in all_members - {member}
        ]
        return member_pairs or ([] if name == first_name else [(name, first_name)])

    return [pair for name in groups for pair in select_pairs(name)]


def define_contrast_table(comparison: Comparison, pairs: ControllerPairs) -> ReportTable:
    condition_sets = {"Reference": [REFERENCE_CONDITION]} | select_key_conditions(comparison)

    def define_cell(pair: tuple[str, str], conditions: list[str]) -> Statistic | None:
        is_evaluated = set(conditions) <= set(comparison.get_common_conditions(*pair))
        return comparison.define_contrast(*pair, conditions) if is_evaluated else None

    return ReportTable(
        "contrasts",
        "Controller contrasts",
        f"Paired difference in passage rate on the same road. {format_interval_legend(comparison)}",
        [
            CONTROLLER_COLUMN,
            ReportColumn("Against"),
            *(ReportColumn(title, "", "+.3f", True) for title in condition_sets),
        ],
        [
            [*pair, *(define_cell(pair, names) for names in condition_sets.values())]
            for pair in pairs
        ],
    )


def define_interaction_table(comparison: Comparison) -> ReportTable:
    def has_components(name: str, condition: str) -> bool:
        is_evaluated = condition in comparison.get_common_conditions(name)
        return is_evaluated and bool(comparison.get_component_conditions(name, condition))

    def define_cell(name: str, condition: str) -> Statistic | None:
        is_defined = has_components(name, condition)
        return comparison.define_interaction(name, condition) if is_defined else None

    groups = comparison.controller_groups
    conditions = [
        condition
        for condition in comparison.condition_configs
        if any(has_components(name, condition) for name in groups)
    ]
    return ReportTable(
        "interactions",
        "Interaction of grade and friction",
        "The passage rate change under both, minus the sum of the changes under each alone. Zero "
        f"is additive, and negative is worse than additive. {format_interval_legend(comparison)}",
        [CONTROLLER_COLUMN, *(ReportColumn(title, "", "+.3f", True) for title in conditions)],
        [[name, *(define_cell(name, key) for key in conditions)] for name in groups if conditions],
    )


def define_hazard_table(comparison: Comparison) -> ReportTable:
    def build_row(name: str) -> list[TableValue]:
        conditions = comparison.get_common_conditions(name)
        hazard = comparison.define_hazard(name, conditions)
        clear_ttc_hazard = comparison.define_hazard(name, conditions, clear_ttc_only=True)
        exposed_totals = hazard.exposed_failure_count, hazard.exposed_time
        unexposed_totals = hazard.unexposed_failure_count, hazard.unexposed_time
        return [name, *exposed_totals, *unexposed_totals, hazard.ratio, clear_ttc_hazard.ratio]

    count_format = ",.0f"
    return ReportTable(
        "hazard",
        "Failure after excess braking demand",
        "A vehicle is exposed if its braking demand exceeded the available tire friction 1 to 2 s "
        "earlier. The ratio compares failures per second at risk (moving and not yet passed), "
        "within each condition and seed; it excludes vehicles that were hit while stationary. "
        f"It requires {MIN_FAILURE_COUNT} failures per group and shows association, not causation.",
        [
            CONTROLLER_COLUMN,
            ReportColumn("Exposed failures", "before passing", count_format),
            ReportColumn("Exposed s", "time at risk", count_format),
            ReportColumn("Other failures", "before passing", count_format),
            ReportColumn("Other s", "time at risk", count_format),
            ReportColumn("Hazard ratio", "exposed over unexposed failure rate", ".1f", True),
            ReportColumn("With TTC>=1.5", "the ratio while TTC was at least 1.5 s", ".1f", True),
        ],
        [build_row(name) for name in comparison.controller_groups],
    )
