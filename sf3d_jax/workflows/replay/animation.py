"""Headless rendering of a replay as a PNG image or a GIF animation."""

from typing import IO, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Circle
from matplotlib.transforms import Affine2D
from PIL import Image

from sf3d_jax.workflows.plotting.style import RC_PARAMS, SIGNAL_COLORS, TEXT_COLOR, truncate_label
from sf3d_jax.workflows.replay.payload import ConditionPayload, ReplayPayload

MAX_FRAME_COUNT = 150  # a longer animation is subsampled
PLAYBACK_SPEED = 2
CHART_HEIGHT_INCHES = 1.05
POST_EVENT_DURATION = 4.0  # s shown after the vehicle passes or fails
# Centers of the friction circles, in a top view with the front at the top.
WHEEL_POSITIONS = np.array([[-1.15, 1.15], [1.15, 1.15], [-1.15, -1.15], [1.15, -1.15]])
UNIT_BOX_CORNERS = np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j]) / 2


def write_png(payload: ReplayPayload, file: IO[bytes]) -> None:
    """Render the selected vehicle's failure, passage or closest approach under the condition."""
    frame_index = _get_frame_index(payload, _get_event_time(payload, payload.conditions[1]))
    [image] = _render_frames(payload, [frame_index], dpi=130)
    image.save(file, "png")


def write_gif(payload: ReplayPayload, file: IO[bytes]) -> None:
    last_frame_index = _get_frame_index(payload, _get_end_time(payload))
    stride = -(-last_frame_index // MAX_FRAME_COUNT)
    images = _render_frames(
        payload, [*range(0, last_frame_index, stride), last_frame_index], dpi=80
    )
    # With a shared palette, the file stores only the pixels that change between frames.
    palette_samples = [np.asarray(image) for image in images[:: len(images) // 6 + 1]]
    palette = Image.fromarray(np.concatenate(palette_samples)).quantize(255)
    first_image, *remaining_images = (
        image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images
    )
    frame_duration_ms = 1000 * stride * payload.interval / PLAYBACK_SPEED
    first_image.save(
        file,
        "gif",
        save_all=True,
        append_images=remaining_images,
        duration=frame_duration_ms,
        loop=0,
    )


def _get_event_time(payload: ReplayPayload, condition: ConditionPayload) -> float:
    duration = (condition.x.shape[1] - 1) * payload.interval
    return condition.event_time[payload.vehicle] or duration


def _get_end_time(payload: ReplayPayload) -> float:
    return (
        max(_get_event_time(payload, condition) for condition in payload.conditions)
        + POST_EVENT_DURATION
    )


def _get_frame_index(payload: ReplayPayload, frame_time: float) -> int:
    return min(int(np.ceil(frame_time / payload.interval)), payload.conditions[0].x.shape[1] - 1)


def _get_road_axes_height(payload: ReplayPayload) -> float:
    """Return the height of the road's axes in inches."""
    return 9.8 * payload.viewport[1] / payload.viewport[0]


def _render_frames(payload: ReplayPayload, frame_indices: list[int], dpi: int) -> list[Image.Image]:
    with matplotlib.rc_context(RC_PARAMS):
        panel_height = _get_road_axes_height(payload) + CHART_HEIGHT_INCHES + 0.9
        figure = Figure(figsize=(10, 2 * panel_height), dpi=dpi, layout="constrained")
        canvas = FigureCanvasAgg(figure)
        title = figure.suptitle(" ", fontweight="bold")
        subfigures = figure.subfigures(2, 1, squeeze=False).flat
        panels = [
            _Panel(subfigure, payload, condition)
            for subfigure, condition in zip(subfigures, payload.conditions, strict=True)
        ]
        animated_artists = [
            title,
            *(artist for panel in panels for artist in panel.animated_artists),
        ]
        for artist in animated_artists:
            artist.set_animated(True)
        canvas.draw()
        background = canvas.copy_from_bbox(figure.bbox)
        images = []
        for frame_index in frame_indices:
            canvas.restore_region(background)
            title.set_text(f"{payload.title[-80:]}, at {frame_index * payload.interval:.1f} s")
            for panel in panels:
                panel.update_artists(frame_index)
            for artist in animated_artists:
                figure.draw_artist(artist)
            images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    return images


class _Panel:
    """The top view of a condition, above its friction circle, acceleration and height charts."""

    def __init__(
        self, subfigure: SubFigure, payload: ReplayPayload, condition: ConditionPayload
    ) -> None:
        self.payload = payload
        self.condition = condition
        self.vehicle = payload.vehicle
        path_index = payload.camera_path_indices[self.vehicle]
        self.camera_path = payload.camera_paths[path_index]
        self.heights = condition.heights[path_index]
        self.paired_heights = np.concatenate(
            [entry.heights[path_index] for entry in payload.conditions]
        )
        height_ratios = [_get_road_axes_height(payload) / CHART_HEIGHT_INCHES, 1]
        axes = subfigure.subplot_mosaic(
            "RRR;WAH", width_ratios=[1, 3.4, 2.4], height_ratios=height_ratios
        )
        self.animated_artists = [
            *self._draw_road(axes["R"]),
            self._draw_wheels(axes["W"]),
            self._draw_accelerations(axes["A"]),
            self._draw_heights(axes["H"]),
        ]

    def update_artists(self, frame_index: int) -> None:
        payload, condition, vehicle = self.payload, self.condition, self.vehicle
        path = self.camera_path
        frame_time = frame_index * payload.interval
        station = condition.station[vehicle, frame_index]
        x, y, heading = (
            np.interp(station, path.station, values) for values in (path.x, path.y, path.heading)
        )
        self.camera.clear().translate(-x, -y).rotate(-heading)

        corner_offsets = (
            UNIT_BOX_CORNERS.real * payload.length[:, None]
            + 1j * UNIT_BOX_CORNERS.imag * payload.width[:, None]
        )
        centers = (condition.x + 1j * condition.y)[:, frame_index, None]
        corners = centers + corner_offsets * np.exp(1j * condition.heading[:, frame_index, None])
        corners[~condition.present[:, frame_index]] = np.nan
        styles = np.where(np.arange(len(corners)) == vehicle, "selected", "default")
        has_failed = [
            failure_time is not None and failure_time <= frame_time
            for failure_time in condition.failure_time
        ]
        polygons = self.vehicle_polygons
        polygons.set_verts(list(np.stack([corners.real, corners.imag], axis=-1)))
        polygons.set_facecolor(
            [payload.colors[key] for key in np.where(has_failed, "failed", styles)]
        )
        polygons.set_edgecolor([TEXT_COLOR if style == "selected" else "none" for style in styles])

        self.signals.set_facecolor(
            [SIGNAL_COLORS[signal.lights[frame_index]] for signal in payload.signals]
        )

        utilization = np.c_[
            -condition.lateral_utilization[vehicle, :, frame_index],
            condition.longitudinal_utilization[vehicle, :, frame_index],
        ]
        self.forces.set_segments(
            list(np.stack([WHEEL_POSITIONS, WHEEL_POSITIONS + utilization], axis=1))
        )
        is_sliding = np.hypot(*utilization.T) > 0.98
        self.forces.set_color(
            [payload.colors[key] for key in np.where(is_sliding, "failed", "selected")]
        )
        self.time_cursor.set_xdata([frame_time, frame_time])
        self.position_marker.set_data([station], [np.interp(station, path.station, self.heights)])

    def _draw_road(self, axes: Axes) -> list[Any]:
        polygons = self.condition.polygons
        viewport_length, viewport_width = self.payload.viewport
        self.camera = Affine2D()
        transform = self.camera + axes.transData
        road = PolyCollection(
            [polygon["points"] for polygon in polygons],
            facecolors=[polygon["color"] for polygon in polygons],
            transform=transform,
        )
        self.vehicle_polygons = PolyCollection([], transform=transform)
        stop_lines = [signal.points for signal in self.payload.signals]
        self.signals = PolyCollection(stop_lines, transform=transform)
        for layer in (road, self.signals, self.vehicle_polygons):
            axes.add_collection(layer, autolim=False)
        axes.set(
            xlim=(-viewport_length / 2, viewport_length / 2),
            ylim=(-viewport_width / 2, viewport_width / 2),
            aspect=1,
        )
        axes.set_axis_off()
        outcome = f"vehicle {self.vehicle}, {self.condition.outcomes[self.vehicle]}"
        axes.set_title(f"{truncate_label(self.condition.name)}: {outcome}", loc="left")
        return [road, self.signals, self.vehicle_polygons]

    def _draw_wheels(self, axes: Axes) -> LineCollection:
        for x, y in WHEEL_POSITIONS:
            axes.add_patch(Circle((x, y), 1, fill=False, color="#8793a0", linewidth=0.8))
        self.forces = LineCollection([], linewidths=2.2, capstyle="round", snap=False)
        axes.add_collection(self.forces, autolim=False)
        axes.set(xlim=(-2.3, 2.3), ylim=(-2.3, 2.3), aspect=1, xticks=[], yticks=[])
        axes.set(xlabel="Friction circles", frame_on=False)
        return self.forces

    def _draw_accelerations(self, axes: Axes) -> Any:
        payload, condition, colors = self.payload, self.condition, self.payload.colors
        frame_time = np.arange(condition.x.shape[1]) * payload.interval
        for name, style in (("requested", "default"), ("realized", "selected")):
            accelerations = getattr(condition, name)[self.vehicle]
            axes.plot(frame_time, accelerations, color=colors[style], label=name, lw=1.2)
        if failure_time := condition.failure_time[self.vehicle]:
            axes.axvline(failure_time, color=colors["failed"], linestyle=":")
        axes.set(
            xlim=(0, min(_get_end_time(payload), frame_time[-1])), ylim=payload.acceleration_range
        )
        axes.set(xlabel="Time, s", ylabel="m/s²")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.85), ncols=2, frameon=False)
        self.time_cursor = axes.axvline(0, color=TEXT_COLOR, linewidth=0.8)
        return self.time_cursor

    def _draw_heights(self, axes: Axes) -> Any:
        axes.plot(self.camera_path.station, self.heights, color="#8793a0")
        height_range = self.paired_heights.min() - 1, self.paired_heights.max() + 1
        axes.set(xlim=self.camera_path.profile, ylim=height_range)
        axes.set(xlabel="Station, m", ylabel="Height, m")
        [self.position_marker] = axes.plot([], [], "o", color=self.payload.colors["selected"])
        return self.position_marker
