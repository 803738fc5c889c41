"""Headless Matplotlib rendering of the report's plots."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sf3d_jax.metrics.statistics import EstimatesByStatistic, IntervalEstimate
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.workflows.plotting.figure_export import encode_figure
from sf3d_jax.workflows.plotting.layout import AxisLabels, add_legend, create_grid, finish_layout
from sf3d_jax.workflows.plotting.style import (
    MUTED_COLOR,
    OUTCOME_COLORS,
    RC_PARAMS,
    SERIES_COLORS,
    TEXT_COLOR,
    build_unique_labels,
)
from sf3d_jax.workflows.report.plots import (
    SWEEP_LABELS,
    LossPlot,
    PlotCurve,
    ReportPlot,
    ResponsePlot,
    SpeedPlot,
)

MAX_TICK_COUNT = 10
LEGEND_COLUMN_COUNT = 5
BAR_HEIGHT = 0.72  # fraction of the row height
MARKERS, LINE_STYLES = "osD^vP", ("-", "--", ":", "-.")


def render_plot(
    plot: ReportPlot, estimates: EstimatesByStatistic, formats: Sequence[str]
) -> dict[str, bytes]:
    """Return the file content for each of `formats`. `estimates` covers the plot's statistics."""
    with matplotlib.rc_context(RC_PARAMS):
        match plot:
            case ResponsePlot():
                figure = _draw_responses(plot, estimates)
            case LossPlot():
                figure = _draw_losses(plot, estimates)
            case SpeedPlot():
                figure = _draw_speeds(plot, estimates)
        return {file_format: encode_figure(figure, file_format) for file_format in formats}


def _draw_responses(plot: ResponsePlot, estimates: EstimatesByStatistic) -> Figure:
    legend_row_count = -(-len(plot.panels[0]) // LEGEND_COLUMN_COUNT)
    shape = len(plot.y_ranges), len(plot.x_values)
    grid = create_grid(5.2 + 0.2 * legend_row_count, *shape, sharex="col", sharey="row")
    for axes, y_range in zip(grid[:, 0], plot.y_ranges.values(), strict=True):
        axes.update_datalim([(1, y) for y in y_range], updatex=False)
    lines = {}
    for axes, panel in zip(grid.flat, plot.panels, strict=True):
        for index, (name, curve) in enumerate(panel.items()):
            lines[name] = _draw_curve(axes, curve, estimates, index, show_seeds=True)
    columns = []
    for axes, (field, values) in zip(grid[-1], plot.x_values.items(), strict=True):
        if field == "mu":
            axes.set_xscale("symlog", linthresh=0.05, linscale=0.2)
        ticks = sorted(set(values))[:: -(-len(values) // MAX_TICK_COUNT)]
        columns.append(AxisLabels(SWEEP_LABELS[field], {tick: f"{tick:g}" for tick in ticks}))
    figure = grid[0, 0].figure
    legend = add_legend(figure, lines, LEGEND_COLUMN_COUNT)
    finish_layout(grid, legend, list(map(AxisLabels, plot.y_ranges)), columns)
    return figure


def _draw_losses(plot: LossPlot, estimates: EstimatesByStatistic) -> Figure:
    rows = np.arange(len(plot.changes))
    widths = [3] + [2] * len(plot.outcome_rates)
    grid = create_grid(1.2 + 0.22 * len(rows), 1, len(widths), sharey=True, width_ratios=widths)
    change_axes, *lane_axes = grid[0]
    handles = _draw_changes(change_axes, plot, estimates)
    columns = [AxisLabels("Change in passage")]
    for axes, (lane, outcome_rates) in zip(lane_axes, plot.outcome_rates.items(), strict=True):
        left = np.zeros(len(rows))
        for outcome, statistics in outcome_rates.items():
            [width] = _get_fields([estimates[statistic] for statistic in statistics], "value")
            if (is_visible := width > 0).any():
                color = OUTCOME_COLORS[outcome]
                _draw_bars(axes, rows[is_visible], left[is_visible], width[is_visible], color)
                handles[outcome.replace("_", " ")] = Patch(color=color)
            left = left + width
        axes.set_xlim(0, 1)
        columns.append(AxisLabels(f"Fraction of {lane}-lane vehicles" if lane else "Fraction"))
    legend = add_legend(change_axes.figure, handles, len(handles))
    conditions = AxisLabels(ticks=dict(enumerate(build_unique_labels(plot.changes))))
    finish_layout(grid, legend, [conditions], columns, y_tick_column_count=1)
    return change_axes.figure


def _draw_changes(axes: Axes, plot: LossPlot, estimates: EstimatesByStatistic) -> dict[str, Any]:
    """Draw a row with intervals for each condition, and return the legend handles."""
    changes = [estimates[statistic] for statistic in plot.changes.values()]
    rows = np.arange(len(changes))
    value, lower_bounds, upper_bounds = _get_fields(changes, "value", "low", "high")
    axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
    handles: dict[str, Any] = {
        "95% over worlds": axes.hlines(rows, lower_bounds, upper_bounds, TEXT_COLOR, linewidth=2.5)
    }
    axes.plot(value, rows, "|", color=TEXT_COLOR, markersize=7)
    if plot.is_family:
        seed_low, seed_high = _get_fields(changes, "seed_low", "seed_high")
        handles["over seeds"] = axes.hlines(
            rows, seed_low, seed_high, SERIES_COLORS[0], linewidth=0.7, zorder=1
        )
        seed_rows, seed_values = _get_seed_points(rows, changes)
        [handles["training seed"]] = axes.plot(
            seed_values, seed_rows, ".", color=SERIES_COLORS[0], zorder=1
        )
    x_limits = np.clip(axes.get_xlim(), (-1.03, 0.03), (-0.03, 1.03))
    axes.set(xlim=x_limits, ylim=(len(rows) - 0.4, -0.6))
    return handles


def _draw_bars(
    axes: Axes, rows: np.ndarray, left: np.ndarray, width: np.ndarray, color: str
) -> None:
    """Draw horizontal bars as one collection; `Axes.barh` would create an artist for each."""
    x = left[:, None] + width[:, None] * [0, 1, 1, 0]
    y = rows[:, None] + BAR_HEIGHT * np.array([-0.5, -0.5, 0.5, 0.5])
    bars = PolyCollection(list(np.stack([x, y], axis=-1)), facecolor=color, linewidth=0)
    axes.add_collection(bars, autolim=False)


def _draw_speeds(plot: SpeedPlot, estimates: EstimatesByStatistic) -> Figure:
    grid = create_grid(3.1, 1, len(plot.panels), sharex=True, sharey=True)
    lines = {}
    for axes, panel in zip(grid.flat, plot.panels.values(), strict=True):
        axes.axvspan(*plot.treatment_range, color="#f4f6f8", zorder=0)
        for index, (condition, curve) in enumerate(panel.items()):
            lines[condition] = _draw_curve(axes, curve, estimates, index - 1, show_seeds=False)
        lines[REFERENCE_CONDITION].set(color=TEXT_COLOR, linestyle="--", marker="", zorder=3)
    grid[0, 0].set_ylim(0, None)
    figure = grid[0, 0].figure
    columns = [AxisLabels(f"Station, m ({lane}-lane vehicles)") for lane in plot.panels]
    legend = add_legend(figure, lines, max_columns=6)
    finish_layout(grid, legend, [AxisLabels("Speed, m/s")], columns)
    return figure


def _draw_curve(
    axes: Axes, curve: PlotCurve, estimates: EstimatesByStatistic, index: int, show_seeds: bool
) -> Line2D:
    """Draw a line in style `index` with its interval over worlds as a band, and return the line."""
    x = [position for position, _ in curve]
    points = [estimates[statistic] for _, statistic in curve]
    value, lower_bounds, upper_bounds = _get_fields(points, "value", "low", "high")
    color = SERIES_COLORS[index % len(SERIES_COLORS)]
    axes.fill_between(x, lower_bounds, upper_bounds, color=color, alpha=0.18, linewidth=0)
    if show_seeds and (seed_points := _get_seed_points(x, points)).size:
        axes.plot(*seed_points, ".", color=color, markersize=3.5, alpha=0.5)
    [line] = axes.plot(
        x,
        value,
        color=color,
        linestyle=LINE_STYLES[index // len(SERIES_COLORS) % len(LINE_STYLES)],
        linewidth=1.3,
        marker=MARKERS[index % len(MARKERS)],
        markersize=3.5,
    )
    return line


def _get_fields(estimates: Sequence[IntervalEstimate | None], *names: str) -> list[np.ndarray]:
    """Return an array for each field in `names`, with NaN for a missing estimate or field."""
    return [
        np.array([getattr(estimate, name, None) for estimate in estimates], float) for name in names
    ]


def _get_seed_points(
    positions: Iterable[float], estimates: Sequence[IntervalEstimate | None]
) -> np.ndarray:
    """Return the position and the value of each training seed, `[2, point]`."""
    points = [
        (position, value)
        for position, estimate in zip(positions, estimates, strict=True)
        if estimate
        for value in estimate.seeds
    ]
    return np.reshape(points, (-1, 2)).T
