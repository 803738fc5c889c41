"""A top-down plot of a map with its elevation, friction and recorded tracks."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure

from sf3d_jax.formats.source import Source
from sf3d_jax.tasks.maps.surface_samples import resample_polyline
from sf3d_jax.workflows.plotting.style import (
    LANE_COLORS,
    MUTED_COLOR,
    SERIES_COLORS,
    TEXT_COLOR,
    truncate_label,
)

FIGURE_WIDTH = 9.5  # inches
SEGMENT_COUNT = 400  # lane segments across the map's extent
MAX_LABELED_LANES = 40  # labels are omitted if there are more driving lanes
KIND_COLORS = {
    "vehicle": SERIES_COLORS[0],
    "pedestrian": SERIES_COLORS[3],
    "cyclist": SERIES_COLORS[2],
    "other": TEXT_COLOR,
}
_LABEL_BOX_STYLE = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5}


def draw_map_figure(source: Source) -> Figure:
    """Plot `source` with a panel each for height and friction if they vary, else one panel."""
    points = np.concatenate(
        [source.points[:, :2], *(track.position[:, :2] for track in source.tracks)]
    )
    map_size = np.ptp(points, axis=0) + 10
    tables = [
        resample_polyline(
            np.c_[lane.centerline, lane.left, lane.right, lane.friction],
            map_size.max() / SEGMENT_COUNT,
        )
        for lane in source.lanes
    ]
    quads = np.concatenate([np.zeros((0, 4, 2)), *map(_build_quads, tables)])
    lane_uses = np.repeat([lane.use for lane in source.lanes], [len(table) - 1 for table in tables])
    rows = np.concatenate([np.zeros((0, 10)), *(table[:-1] for table in tables)])
    driving_indices = np.flatnonzero(lane_uses == "driving")
    driving_indices = driving_indices[np.argsort(rows[driving_indices, 2], kind="stable")]
    layers = {
        label: (rows[driving_indices, column], colors)
        for label, column, colors in (("Height, m", 2, "viridis"), ("Friction", 9, "cividis"))
        if len(driving_indices) and np.ptp(rows[driving_indices, column]) > 1e-3
    }
    panel_height = np.clip(0.8 * FIGURE_WIDTH * map_size[1] / map_size[0], 1.6, 8)
    figure = Figure(
        figsize=(FIGURE_WIDTH, (panel_height + 0.7) * max(len(layers), 1) + 0.4),
        layout="constrained",
    )
    panels = figure.subplots(max(len(layers), 1), squeeze=False)[:, 0]
    for axes, label in zip(panels, list(layers) or [""], strict=True):
        colors = [LANE_COLORS[use] for use in lane_uses]
        axes.add_collection(PolyCollection(list(quads), color=colors, lw=0.3, rasterized=True))
        if label:
            values, colormap = layers[label]
            road_polygons = PolyCollection(
                list(quads[driving_indices]), array=values, cmap=colormap, rasterized=True
            )
            road_polygons.set(edgecolor="face", linewidth=0.3)
            figure.colorbar(axes.add_collection(road_polygons), label=label)
        _draw_overlays(axes, source, tables)
        axes.set(xlabel="x, m", ylabel="y, m")
        axes.set_aspect(1, "datalim")
        axes.ticklabel_format(useOffset=False, style="plain")
        axes.autoscale_view()
    panels[0].set_title(f"{truncate_label(source.name)} ({source.format})", loc="left")
    handles, names = panels[0].get_legend_handles_labels()
    if legend_entries := dict(zip(names, handles, strict=True)):
        figure.legend(
            legend_entries.values(),
            legend_entries,
            loc="outside lower center",
            ncols=6,
            frameon=False,
        )
    return figure


def _build_quads(table: np.ndarray) -> np.ndarray:
    left, right = table[:, 3:5], table[:, 6:8]
    return np.stack([left[:-1], left[1:], right[1:], right[:-1]], axis=1)


def _draw_overlays(axes: Axes, source: Source, tables: list[np.ndarray]) -> None:
    pairs = zip(source.lanes, tables, strict=True)
    driving_lanes = [(lane.name, table) for lane, table in pairs if lane.use == "driving"]
    borders = [
        table[:, border_column : border_column + 2]
        for _, table in driving_lanes
        for border_column in (3, 6)
    ]
    axes.add_collection(
        LineCollection(borders, color=MUTED_COLOR, lw=0.4 if len(driving_lanes) < 200 else 0)
    )
    axes.add_collection(
        LineCollection([edge[:, :2] for edge in source.edges], color=TEXT_COLOR, lw=0.6)
    )
    for index, (name, table) in enumerate(
        driving_lanes if len(driving_lanes) <= MAX_LABELED_LANES else ()
    ):
        x, y = table[int(len(table) * (0.2 + 0.15 * (index % 5))), :2]
        axes.text(
            x, y, truncate_label(name), size=6, ha="center", va="center", bbox=_LABEL_BOX_STYLE
        )
    for track in reversed(source.tracks):
        label = "ego" if track.ego else track.kind
        color = SERIES_COLORS[1] if track.ego else KIND_COLORS[track.kind]
        style = {"color": color, "linewidth": 0.8, "markersize": 4, "markevery": [0]}
        axes.plot(*track.position[:, :2].T, "o-", label=label, **style)  # type: ignore[arg-type]
        if track.goal is not None:
            axes.plot(*track.goal, "*", color=color, markersize=9, label="goal")
