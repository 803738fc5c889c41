"""The data of the report's figures, as unestimated statistics. `figures.py` renders them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from sf3d_jax.metrics.statistics import Statistic
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.tasks.registry import describe_task
from sf3d_jax.workflows.plotting.style import OUTCOME_COLORS
from sf3d_jax.workflows.report.selection import (
    find_worst_condition,
    get_start_lanes,
    select_key_conditions,
    select_sweep_conditions,
)
from sf3d_jax.workflows.results.comparison import Comparison
from sf3d_jax.workflows.results.metrics import define_gate_speed, define_outcome_rate

SWEEP_LABELS = {"mu": "Friction, mu", "grade": "Grade, % (uphill is positive)"}

PlotCurve = Sequence[tuple[float, Statistic]]  # the x and y of each point
PlotPanel = Mapping[str, PlotCurve]  # by legend label
AxisRange = tuple[float, float]


@dataclass(frozen=True)
class ResponsePlot:
    """Metrics against friction and grade, with a curve for each controller."""

    y_ranges: Mapping[str, AxisRange]  # by y label: the minimum range of the axis
    x_values: Mapping[str, Sequence[float]]  # by key of `SWEEP_LABELS`
    panels: Sequence[PlotPanel]  # in row-major order: a row for each y label

    def iter_statistics(self) -> Iterator[Statistic]:
        return _iter_panel_statistics(self.panels)


@dataclass(frozen=True)
class LossPlot:
    """The change in passage under each condition, and the outcomes by start lane."""

    changes: Mapping[str, Statistic]  # by condition
    outcome_rates: Mapping[str | None, Mapping[str, Sequence[Statistic]]]  # by lane and outcome
    is_family: bool

    def iter_statistics(self) -> Iterator[Statistic]:
        yield from self.changes.values()
        for outcome_rates in self.outcome_rates.values():
            for statistics in outcome_rates.values():
                yield from statistics


@dataclass(frozen=True)
class SpeedPlot:
    """Speed along the road, with a curve for each condition."""

    panels: Mapping[str | None, PlotPanel]  # by start lane
    treatment_range: AxisRange  # m along the road

    def iter_statistics(self) -> Iterator[Statistic]:
        return _iter_panel_statistics(self.panels.values())


ReportPlot = ResponsePlot | LossPlot | SpeedPlot


def define_passage_plot(comparison: Comparison) -> ResponsePlot | None:
    rows = {
        "Passage": (comparison.define_level, (0.0, 1.0)),
        "Change from the reference": (comparison.define_change, (-0.05, 0.0)),
    }
    return _define_response_plot(comparison, rows)


def define_safety_plot(comparison: Comparison) -> ResponsePlot | None:
    metrics = {
        "Fraction with TTC below 1.5 s": "low_ttc_share",
        "Fraction with excess braking demand": "excess_share",
    }
    rows = {
        label: (partial(comparison.define_level, measure=metric), (0.0, 0.05))
        for label, metric in metrics.items()
    }
    return _define_response_plot(comparison, rows)


def define_loss_plot(comparison: Comparison, controller: str) -> LossPlot:
    conditions = comparison.get_common_conditions(controller)

    def define_rates(outcome: str, lane: str | None) -> list[Statistic]:
        metric = define_outcome_rate(outcome).restrict_to_lane(lane)
        return [comparison.define_level(controller, name, metric) for name in conditions]

    return LossPlot(
        changes={name: comparison.define_change(controller, name) for name in conditions},
        outcome_rates={
            lane: {outcome: define_rates(outcome, lane) for outcome in OUTCOME_COLORS}
            for lane in get_start_lanes(comparison)
        },
        is_family=len(comparison.get_members(controller)) > 1,
    )


def define_speed_plot(comparison: Comparison, controller: str) -> SpeedPlot | None:
    """Define curves for the reference, key and worst conditions. Return None for a map task."""
    description = describe_task(comparison.config)
    if not description.gates:
        return None
    conditions = comparison.get_common_conditions(controller)
    selected_conditions = {
        REFERENCE_CONDITION,
        *(names[0] for names in select_key_conditions(comparison).values()),
        find_worst_condition(comparison, controller, select_sweep_conditions(comparison, "grade")),
        find_worst_condition(comparison, controller, conditions),
    }

    def define_curve(condition: str, lane: str | None) -> PlotCurve:
        metrics = (
            define_gate_speed(i).restrict_to_lane(lane) for i in range(len(description.gates))
        )
        speeds = (comparison.define_level(controller, condition, metric) for metric in metrics)
        return list(zip(description.gates, speeds, strict=True))

    panels = {
        lane: {name: define_curve(name, lane) for name in conditions if name in selected_conditions}
        for lane in get_start_lanes(comparison)
    }
    return SpeedPlot(panels, description.treatment_range)


def _define_response_plot(
    comparison: Comparison, rows: Mapping[str, tuple[Callable[[str, str], Statistic], AxisRange]]
) -> ResponsePlot | None:
    """Define a plot. `rows` maps a y label to a (controller, condition) function and a y range."""
    sweeps = {
        field: values
        for field in SWEEP_LABELS
        if len(values := select_sweep_conditions(comparison, field)) > 1
    }
    if not sweeps:
        return None
    conditions = {
        name: comparison.get_common_conditions(name) for name in comparison.controller_groups
    }
    panels = [
        {
            name: [
                (x, define_statistic(name, key))
                for key, x in values.items()
                if key in conditions[name]
            ]
            for name in comparison.controller_groups
        }
        for define_statistic, _ in rows.values()
        for values in sweeps.values()
    ]
    return ResponsePlot(
        y_ranges={label: y_range for label, (_, y_range) in rows.items()},
        x_values={field: list(values.values()) for field, values in sweeps.items()},
        panels=panels,
    )


def _iter_panel_statistics(panels: Iterable[PlotPanel]) -> Iterator[Statistic]:
    return (statistic for panel in panels for curve in panel.values() for _, statistic in curve)
