"""The replay data that both the HTML page and the image renderers consume."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.plotting.style import OUTCOME_COLORS, SIGNAL_COLORS, TEXT_COLOR
from sf3d_jax.workflows.replay.frames import PairedTrajectories, ReplayTrajectory
from sf3d_jax.workflows.replay.map_layer import CameraPath, MapLayer, build_map_layer
from sf3d_jax.workflows.replay.polygons import ColoredPolygon
from sf3d_jax.workflows.replay.signals import SignalPayload, build_signal_payload

VEHICLE_COLORS = {
    "default": "#8793a0",
    "selected": "#0072b2",
    "failed": OUTCOME_COLORS["collision"],
}
ACCELERATION_RANGE = (-8.5, 5.5)  # m/s², axis limits


@dataclass(frozen=True)
class ConditionPayload:
    """The data of a condition. By default, lists are `[vehicle]` and arrays `[vehicle, frame]`."""

    name: str
    polygons: list[ColoredPolygon]  # in drawing order
    heights: list[np.ndarray]  # m, at the points of each of the payload's `camera_paths`
    outcomes: list[str]  # descriptions
    failure_time: list[float | None]  # s
    passage_time: list[float | None]  # s
    event_time: list[float | None]  # s, the time that a still image shows
    present: np.ndarray
    x: np.ndarray  # m, world frame
    y: np.ndarray
    heading: np.ndarray  # rad
    station: np.ndarray  # m
    speed: np.ndarray  # m/s; this and the following fields are NaN where undefined
    requested: np.ndarray  # m/s², commanded acceleration
    longitudinal_utilization: np.ndarray  # [vehicle, wheel, frame], fraction of the tire friction
    lateral_utilization: np.ndarray  # [vehicle, wheel, frame], fraction of the tire friction
    realized: np.ndarray  # m/s², actual acceleration


@dataclass(frozen=True)
class ReplayPayload:
    """The field names, also of nested records, are the JSON keys that replay.js reads."""

    title: str
    legend: str
    vehicle: int  # index of the vehicle that the camera follows
    interval: float  # s between frames
    viewport: tuple[float, float]  # m, along and across the road
    acceleration_range: tuple[float, float]  # m/s², the axis limits
    colors: dict[str, Any]
    length: np.ndarray  # [vehicle] m
    width: np.ndarray
    camera_paths: list[CameraPath]
    camera_path_indices: list[int]  # each vehicle's index into `camera_paths`
    signals: list[SignalPayload]
    conditions: list[ConditionPayload]  # the reference, and the condition


def build_replay_payload(pair: PairedTrajectories, vehicle: int) -> ReplayPayload:
    map_layer = build_map_layer(pair)
    vehicle_count = len(map_layer.camera_path_indices)
    if vehicle >= vehicle_count:
        raise InputError(
            f"vehicle: this world has vehicles 0 to {vehicle_count - 1}, not {vehicle}"
        )
    slot_shape = (len(pair.trajectories[0].vehicles), 1)
    return ReplayPayload(
        title=f"{pair.controller_name} in {map_layer.title}",
        legend=map_layer.legend,
        vehicle=vehicle,
        interval=pair.frame_interval,
        viewport=map_layer.viewport,
        acceleration_range=ACCELERATION_RANGE,
        colors={**VEHICLE_COLORS, "text": TEXT_COLOR, "lights": SIGNAL_COLORS},
        length=np.broadcast_to(pair.scene.vehicle.length, slot_shape)[:vehicle_count, 0],
        width=np.broadcast_to(pair.scene.vehicle.width, slot_shape)[:vehicle_count, 0],
        camera_paths=map_layer.camera_paths,
        camera_path_indices=map_layer.camera_path_indices,
        signals=build_signal_payload(pair),
        conditions=[
            _build_condition_payload(replay, pair.frame_interval, map_layer)
            for replay in pair.trajectories
        ],
    )


def select_focus_vehicle(pair: PairedTrajectories) -> int:
    """Select the tested vehicle with the earliest treatment-only failure, else longest delay."""

    def compute_rank(index: int) -> tuple[bool, float, float]:
        reference_vehicle, treated_vehicle = (
            replay.vehicles[index] for replay in pair.trajectories
        )
        failure_time = (
            treated_vehicle.failure_time if reference_vehicle.failure_time is None else None
        )
        delay = (treated_vehicle.passage_time or 1e6) - (reference_vehicle.passage_time or 1e6)
        return (
            not treated_vehicle.is_tested,
            np.inf if failure_time is None else failure_time,
            -delay,
        )

    return min(range(len(pair.trajectories[0].vehicles)), key=compute_rank)


def _build_condition_payload(
    replay: ReplayTrajectory, frame_interval: float, map_layer: MapLayer
) -> ConditionPayload:
    vehicle_count = len(map_layer.camera_path_indices)
    vehicles = replay.vehicles[:vehicle_count]
    trajectory = jax.tree.map(lambda channel: channel[..., :vehicle_count], replay.trajectory)
    is_present = trajectory.is_present
    stays_present = is_present & np.concatenate([is_present[1:], is_present[-1:]])
    is_driven = stays_present & ~np.array([vehicle.is_replayed for vehicle in vehicles])
    acceleration = np.diff(trajectory.speed, axis=0) / frame_interval

    def mask_channel(channel: np.ndarray, is_defined: np.ndarray) -> np.ndarray:
        return np.where(is_defined & np.isfinite(channel), channel, np.nan).T

    x, y, level = (
        np.concatenate([getattr(path, name) for path in map_layer.camera_paths])[:, None]
        for name in ("x", "y", "level")
    )
    sample_heights = jax.jit(
        lambda road, x, y, level: road.sample_smooth_height(Vec2(x, y), level)[0]
    )
    heights = sample_heights(replay.condition, x, y, level)
    path_ends = np.cumsum([len(path.x) for path in map_layer.camera_paths])
    return ConditionPayload(
        name=replay.name,
        polygons=map_layer.build_polygons(replay.condition),
        heights=np.split(
            np.asarray(heights, float)[:, 0] + map_layer.elevation_offset, path_ends[:-1]
        ),
        outcomes=[vehicle.description for vehicle in vehicles],
        failure_time=[vehicle.failure_time for vehicle in vehicles],
        passage_time=[vehicle.passage_time for vehicle in vehicles],
        event_time=[
            vehicle.failure_time or vehicle.passage_time or vehicle.closest_approach_time
            for vehicle in vehicles
        ],
        present=is_present.T,
        x=trajectory.x.T,
        y=trajectory.y.T,
        heading=trajectory.heading.T,
        station=trajectory.arc_length.T,
        speed=mask_channel(trajectory.speed, stays_present),
        requested=mask_channel(trajectory.requested_acceleration, is_driven),
        longitudinal_utilization=mask_channel(
            trajectory.longitudinal_utilization, is_driven[:, None]
        ),
        lateral_utilization=mask_channel(trajectory.lateral_utilization, is_driven[:, None]),
        realized=mask_channel(np.concatenate([acceleration, acceleration[-1:]]), stays_present),
    )
