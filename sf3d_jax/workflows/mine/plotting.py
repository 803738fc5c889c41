"""The figure of event locations and clusters."""

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sf3d_jax.workflows.mine.clustering import CLUSTER_FEATURES, build_feature_matrix
from sf3d_jax.workflows.mine.events import EVENT_UNITS
from sf3d_jax.workflows.mine.track_table import Clip
from sf3d_jax.workflows.plotting.style import LANE_COLORS, MUTED_COLOR, SERIES_COLORS, TEXT_COLOR

EVENT_MARKERS = dict(zip(EVENT_UNITS, "osDv^P", strict=True))
CLUSTER_COLORS = SERIES_COLORS[:-1]  # for the largest clusters
MAP_MARGIN = 15.0  # m around the events
MAX_TITLE_LENGTH = 56  # characters
AXIS_LABELS = {
    "speed": "Speed, m/s",
    "acceleration": "Acceleration, m/s²",
    "lateral_acceleration": "Lateral acceleration, m/s²",
    "lane_offset": "Offset, lane widths",
    "gap": "Gap, m (capped at 60)",
    "closing_speed": "Closing speed, m/s",
    "angle": "Angle to the other actor, rad",
}


def build_events_figure(events: pa.Table, clip: Clip, rows: slice) -> Figure:
    """Plot `events[rows]` on the map of `clip`, and all `events` in feature space."""
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    map_axes, feature_axes = figure.subplots(1, 2)
    _draw_scene(map_axes, clip, events[rows])
    points = build_feature_matrix(events)
    feature_indices = (
        np.argsort(-points.std(axis=0), kind="stable")[:2] if len(points) else np.arange(2)
    )
    names = [list(CLUSTER_FEATURES)[index] for index in feature_indices]
    _scatter_events(
        feature_axes,
        events,
        *(points[:, feature_indices] * [CLUSTER_FEATURES[name][0] for name in names]).T,
    )
    feature_axes.set(xlabel=AXIS_LABELS[names[0]], ylabel=AXIS_LABELS[names[1]])
    feature_axes.set_title(f"All {len(events):,} events, by highest-variance features", loc="left")

    def build_handle(label: str, marker: str, edge_color: str, face_color: str) -> Line2D:
        return Line2D([], [], ls="", marker=marker, mec=edge_color, mfc=face_color, label=label)

    cluster_count = max(events["cluster"].drop_null().to_pylist(), default=-1) + 1
    handles = [
        build_handle(kind, marker, TEXT_COLOR, TEXT_COLOR) for kind, marker in EVENT_MARKERS.items()
    ]
    handles += [
        build_handle(f"cluster {index}", "o", color, color)
        for index, color in enumerate(CLUSTER_COLORS[:cluster_count])
    ]
    if cluster_count > len(CLUSTER_COLORS):
        handles.append(build_handle("smaller clusters", "o", MUTED_COLOR, MUTED_COLOR))
    figure.legend(
        handles=[*handles, build_handle("outlier", "o", TEXT_COLOR, "none")],
        loc="outside right upper",
        frameon=False,
    )
    return figure


def _draw_scene(axes: Axes, clip: Clip, events: pa.Table) -> None:
    origin = [clip.origin.real, clip.origin.imag]
    source = clip.source
    outlines = [np.r_[lane.left, lane.right[::-1]][:, :2] + origin for lane in source.lanes]
    colors = [LANE_COLORS[lane.use] for lane in source.lanes]
    axes.add_collection(PolyCollection(outlines, facecolors=colors, edgecolors="white"))
    paths = [track.position[:, :2] + origin for track in source.tracks]
    axes.add_collection(LineCollection(paths, colors=MUTED_COLOR, linewidths=0.4))
    x, y = events["x"].to_numpy(), events["y"].to_numpy()
    _scatter_events(axes, events, x, y)
    if len(events):
        axes.ignore_existing_data_limits = True
        axes.update_datalim(
            [
                (x.min() - MAP_MARGIN, y.min() - MAP_MARGIN),
                (x.max() + MAP_MARGIN, y.max() + MAP_MARGIN),
            ]
        )
    axes.autoscale_view()
    axes.set_aspect("equal", "datalim")
    axes.set(xlabel="x, m", ylabel="y, m")
    axes.set_title(
        f"Scene with the most events\n{clip.display_name[-MAX_TITLE_LENGTH:]}", loc="left"
    )


def _scatter_events(axes: Axes, events: pa.Table, x: np.ndarray, y: np.ndarray) -> None:
    cluster = events["cluster"].fill_null(-1).to_numpy()
    edge_color = np.array([*CLUSTER_COLORS, MUTED_COLOR, TEXT_COLOR])[
        np.minimum(cluster, len(CLUSTER_COLORS))
    ]
    is_outlier = events["outlier"].to_numpy()
    marker_size = 30 if len(events) < 300 else 8
    for kind, marker in EVENT_MARKERS.items():
        for is_hollow in (False, True):
            if (mask := (events["kind"].to_numpy() == kind) & (is_outlier == is_hollow)).any():
                face_color = "none" if is_hollow else edge_color[mask]
                axes.scatter(
                    x[mask],
                    y[mask],
                    marker_size,
                    marker=marker,
                    ec=edge_color[mask],
                    fc=face_color,
                    lw=0.7,
                    zorder=3,
                )
