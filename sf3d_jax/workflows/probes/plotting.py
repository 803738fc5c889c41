"""The plot of the grip sensitivity probe."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sf3d_jax.workflows.plotting.style import MUTED_COLOR, truncate_label
from sf3d_jax.workflows.probes.grip_sensitivity import GripSensitivityMap


def build_grip_figure(grip_map: GripSensitivityMap) -> Figure:
    """Plot `grip_map` by station and lateral offset. Blue means that friction lowers the risk."""
    color_limit = np.abs(grip_map.sensitivity).max() or 1.0
    lane_width = grip_map.offsets[-1] - 1
    figure = Figure(figsize=(9.5, 2.7), layout="constrained")
    axes = figure.subplots()
    options: dict[str, Any] = {"vmin": -color_limit, "vmax": color_limit, "rasterized": True}
    mesh = axes.pcolormesh(
        grip_map.stations, grip_map.offsets, grip_map.sensitivity.T, cmap="RdBu_r", **options
    )
    axes.axhline(0, color=MUTED_COLOR, linestyle="--", linewidth=0.8)
    for edge in (-lane_width, lane_width):
        axes.axhline(edge, color=MUTED_COLOR, linewidth=0.8)
    axes.set_yticks([-lane_width / 2, lane_width / 2], ["closing lane", "open lane"])
    axes.set_xlabel("Station, m")
    subject = f"{truncate_label(grip_map.controller)} under {truncate_label(grip_map.condition)}"
    axes.set_title(
        f"Friction sensitivity of the risk in the first {grip_map.seconds:g} s: {subject}",
        loc="left",
    )
    figure.colorbar(mesh, label="s per m², per 100% of friction")
    return figure
