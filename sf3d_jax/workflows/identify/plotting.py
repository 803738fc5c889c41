"""The figure of open-loop predictions in the median, 90th percentile and worst windows."""

from typing import IO, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.workflows.identify.results import Fit, OpenLoopPrediction
from sf3d_jax.workflows.identify.segments import (
    CHANNELS,
    SENSOR_SPECS,
    WHEEL_SPEED_COLUMNS,
    LogSegment,
)
from sf3d_jax.workflows.plotting.style import (
    MUTED_COLOR,
    RC_PARAMS,
    SERIES_COLORS,
    TEXT_COLOR,
    truncate_label,
)

WINDOW_QUANTILES = {"Median": 0.5, "90th percentile": 0.9, "Worst": 1.0}
LINE_STYLES: dict[str, dict[str, Any]] = {
    "log": {"color": TEXT_COLOR, "linestyle": "", "marker": ".", "markersize": 2.5, "alpha": 0.6},
    "start": {"color": MUTED_COLOR, "linestyle": "--", "linewidth": 1},
    "fitted": {"color": SERIES_COLORS[1], "linewidth": 1.2},
}


def write_fit_figure(
    file: IO[bytes],
    fit: Fit,
    segments: list[LogSegment],
    initial_prediction: OpenLoopPrediction,
    fitted_prediction: OpenLoopPrediction,
) -> None:
    """Write a PNG to `file` that compares the log with the initial and fitted predictions."""
    windows = fitted_prediction.windows
    logged_sensors = list(fit.open_loop_rms)
    noise_stds = np.array(
        [fit.open_loop_rms.get(name, {}).get("noise", np.inf) for name in CHANNELS]
    )
    measurement_counts = windows.measurement_count.sum((0, 1))
    normalized_errors = (fitted_prediction.compute_squared_errors() / noise_stds[:, None] ** 2).sum(
        0
    )
    misfit = normalized_errors / np.maximum(measurement_counts, 1)
    sorted_indices = np.argsort(misfit)
    titles_by_window = {
        sorted_indices[round(quantile * (len(sorted_indices) - 1))]: title
        for title, quantile in WINDOW_QUANTILES.items()
    }
    # Plot x and y as one path, omit yaw if yaw_rate is logged, and plot only one wheel speed.
    wheel_sensors = [name for name in WHEEL_SPEED_COLUMNS if name in logged_sensors]
    omitted_sensors = (
        ["y", "yaw", *wheel_sensors[:-1]]
        if "yaw_rate" in logged_sensors
        else ["y", *wheel_sensors[:-1]]
    )
    plotted_sensors = [name for name in logged_sensors if name not in omitted_sensors]
    with matplotlib.rc_context(RC_PARAMS):
        figure = Figure(
            (1 + 3.3 * len(titles_by_window), 0.8 + 1.6 * len(plotted_sensors)),
            layout="constrained",
        )
        grid = figure.subplots(len(plotted_sensors), len(titles_by_window), squeeze=False)
        for column, (window_index, title) in zip(grid.T, titles_by_window.items(), strict=True):
            column[0].set_title(
                f"{title}: {truncate_label(segments[windows.segment_index[window_index]].name)}",
                fontsize=9,
            )
            curves = {
                "log": windows.measurements,
                "start": initial_prediction.predicted,
                "fitted": fitted_prediction.predicted,
            }
            for axes, name in zip(column, plotted_sensors, strict=True):
                is_scored = windows.measurement_count[..., window_index] > 0
                for label, values in curves.items():
                    _plot_channel(axes, name, values[..., window_index], is_scored, label)
        handles, labels = grid[0, 0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(file, format="png", dpi=100)


def _plot_channel(
    axes: Axes, name: str, values: np.ndarray, is_scored: np.ndarray, label: str
) -> None:
    channel = CHANNELS.index(name)
    ticks = np.flatnonzero(is_scored[:, channel])
    series = values[ticks, channel]
    if name == "x":
        ticks = ticks[is_scored[ticks, channel + 1]]
        axes.plot(*values[ticks, channel : channel + 2].T, label=label, **LINE_STYLES[label])
        axes.set(xlabel="x, m", ylabel="y, m", aspect="equal", adjustable="datalim")
    else:
        series = np.unwrap(series) if name == "yaw" else series
        axes.plot(ticks * TICK_SECONDS, series, label=label, **LINE_STYLES[label])
        axes.set(xlabel="time in the window, s", ylabel=f"{name}, {SENSOR_SPECS[name][0]}")
