"""Tick marks, tick labels and grid lines that replace those of Matplotlib's `Axis`.

An `Axis` creates five artists for each tick and measures its labels several times in a draw, which
is most of the cost of a report's figure. Here one artist holds all marks of an axis, and one its
grid. Positions and label texts still come from Matplotlib's locator and formatter.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN, TICKLEFT
from matplotlib.text import Text
from matplotlib.ticker import ScalarFormatter
from matplotlib.transforms import Transform
from numpy.typing import ArrayLike

from sf3d_jax.workflows.plotting.style import GRID_COLOR

TICK_LENGTH = 3.5  # points
LABEL_OFFSET = 7.0  # points from the axis to its tick labels
LINE_WIDTH = 0.8  # points

TickLabels = Mapping[float, str]  # labels by position


def locate_ticks(axis: Axis) -> TickLabels:
    """Return the automatic ticks within the limits of a linear `axis`, at its current size."""
    formatter = ScalarFormatter(useOffset=False)
    formatter.set_scientific(False)
    formatter.set_axis(axis)
    positions = list(axis.get_majorticklocs())
    lower_limit, upper_limit = sorted(axis.get_view_interval())
    tolerance = 1e-10 * (upper_limit - lower_limit)
    return {
        position: label
        for position, label in zip(positions, formatter.format_ticks(positions), strict=True)
        if lower_limit - tolerance <= position <= upper_limit + tolerance
    }


def draw_x_ticks(axes: Axes, ticks: TickLabels, show_labels: bool) -> None:
    _draw_marks(axes, list(ticks), np.zeros(len(ticks)), TICKDOWN, axes.get_xaxis_transform())
    if show_labels:
        transform, _, _ = axes.get_xaxis_text1_transform(LABEL_OFFSET)
        for x, label in ticks.items():
            _add_label(axes, Text(x, 0, label, transform=transform, ha="center", va="top"))


def draw_y_ticks(axes: Axes, ticks: TickLabels, show_labels: bool) -> list[Text]:
    """Draw the marks with horizontal grid lines, and return the labels."""
    transform = axes.get_yaxis_transform()
    _draw_marks(axes, np.zeros(len(ticks)), list(ticks), TICKLEFT, transform)
    segments = [[(0, y), (1, y)] for y in ticks]
    grid = LineCollection(
        segments, colors=GRID_COLOR, linewidths=LINE_WIDTH, transform=transform, zorder=0.5
    )
    axes.add_collection(grid, autolim=False)
    if not show_labels:
        return []
    transform, _, _ = axes.get_yaxis_text1_transform(LABEL_OFFSET)
    return [
        _add_label(axes, Text(0, y, label, transform=transform, ha="right", va="center_baseline"))
        for y, label in ticks.items()
    ]


def _draw_marks(axes: Axes, x: ArrayLike, y: ArrayLike, marker: Any, transform: Transform) -> None:
    marks = Line2D(x, y, color="black", linestyle="", marker=marker, markersize=TICK_LENGTH)
    marks.set(markeredgewidth=LINE_WIDTH, transform=transform, clip_on=False, zorder=0.5)
    axes.add_artist(marks)


def _add_label(axes: Axes, label: Text) -> Text:
    label.set_clip_on(False)
    axes.add_artist(label)
    return label
