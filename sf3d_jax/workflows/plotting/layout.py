"""Layout of report figures: a legend above a grid of axes with labels on its outer edges.

Matplotlib's constrained layout measures every artist twice and adds a draw. Here only the legend
and the y tick labels are measured, once.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from sf3d_jax.workflows.plotting.style import build_unique_labels
from sf3d_jax.workflows.plotting.ticks import (
    LABEL_OFFSET,
    TickLabels,
    draw_x_ticks,
    draw_y_ticks,
    locate_ticks,
)

FIGURE_WIDTH = 9.5  # inches
POINTS_PER_INCH = 72
PADDING = 4.0  # points around the labels
RIGHT_MARGIN = 13.0  # points, half the width of the last x tick label
COLUMN_GAP = 26.0  # points between axes; separates two tick labels such as 1.00 and 0.00
ROW_GAP = 10.0  # points
MAX_SINGLE_ROW_LENGTH = 90  # characters; a longer legend is wrapped to `LEGEND_WIDTH`
LEGEND_WIDTH, LEGEND_HANDLE_WIDTH = 130, 6  # characters


@dataclass(frozen=True)
class AxisLabels:
    """The labels of one row's y axis or one column's x axis."""

    title: str = ""
    ticks: TickLabels | None = None  # automatic if None


def create_grid(height: float, row_count: int, column_count: int, **options: Any) -> np.ndarray:
    """Return the axes, `[row, column]`, of a new figure of `height` inches.

    `options` are those of `Figure.subplots`. The figure's display coordinates are points.
    """
    no_layout: Any = "none"  # None would select the engine of the user's matplotlibrc
    figure = Figure(figsize=(FIGURE_WIDTH, height), dpi=POINTS_PER_INCH, layout=no_layout)
    grid = figure.subplots(row_count, column_count, squeeze=False, **options)
    for axes in grid.flat:
        axes.xaxis.set_visible(False)  # `finish_layout` draws the ticks
        axes.yaxis.set_visible(False)
    return grid


def add_legend(figure: Figure, handles: Mapping[str, Any], max_columns: int) -> Legend:
    texts = build_unique_labels(handles)
    if sum(map(len, texts)) > MAX_SINGLE_ROW_LENGTH:
        column_width = max(map(len, texts)) + LEGEND_HANDLE_WIDTH
        max_columns = min(max_columns, LEGEND_WIDTH // column_width)
    style: dict[str, Any] = {"loc": "upper center", "frameon": False, "columnspacing": 1.2}
    return figure.legend(list(handles.values()), texts, ncols=max_columns, **style)


def finish_layout(
    grid: np.ndarray,
    legend: Legend,
    rows: Sequence[AxisLabels],
    columns: Sequence[AxisLabels],
    y_tick_column_count: int | None = None,
) -> None:
    """Draw the ticks and titles of `grid`, and fit its margins. Call it after the limits are set.

    Only the first `y_tick_column_count` columns get y ticks (all if None). Automatic ticks
    depend on the length of their axis, so each direction is fitted before its ticks are located.
    """
    figure = grid[0, 0].figure
    width, height = figure.bbox.size
    renderer = RendererSVG(width, height, io.StringIO())
    line_height = matplotlib.rcParams["font.size"] + PADDING

    bottom = LABEL_OFFSET + 2 * line_height
    top = legend.get_window_extent(renderer).y0 - PADDING
    spacing = _compute_spacing(ROW_GAP, top - bottom, len(rows))
    figure.subplots_adjust(bottom=bottom / height, top=top / height, hspace=spacing)
    label_width = 0.0
    for row_axes, row in zip(grid, rows, strict=True):
        ticks = row.ticks or locate_ticks(row_axes[0].yaxis)
        for index, axes in enumerate(row_axes[:y_tick_column_count]):
            for label in draw_y_ticks(axes, ticks, show_labels=index == 0):
                label_width = max(label_width, label.get_window_extent(renderer).width)
        y = row_axes[0].get_position().intervaly.mean()
        figure.text(PADDING / width, y, row.title, rotation="vertical", va="center")

    title_width = line_height if any(row.title for row in rows) else 0
    left = PADDING + title_width + label_width + LABEL_OFFSET
    right = width - RIGHT_MARGIN
    spacing = _compute_spacing(COLUMN_GAP, right - left, len(columns))
    figure.subplots_adjust(left=left / width, right=right / width, wspace=spacing)
    for column_axes, column in zip(grid.T, columns, strict=True):
        ticks = column.ticks or locate_ticks(column_axes[-1].xaxis)
        for axes in column_axes:
            draw_x_ticks(axes, ticks, show_labels=axes is column_axes[-1])
        x = column_axes[-1].get_position().intervalx.mean()
        figure.text(x, PADDING / height, column.title, ha="center", va="bottom")


def _compute_spacing(gap: float, total_length: float, axes_count: int) -> float:
    """Return `gap` over the mean size of `axes_count` axes that together span `total_length`."""
    return gap * axes_count / (total_length - gap * (axes_count - 1))
