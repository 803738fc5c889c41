"""Conversion of a scenario recording to the lanes, entities and properties of an export."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.openscenario_writer import ExportedEntity, PresenceInterval
from sf3d_jax.formats.properties import ActorProperties, SceneProperties
from sf3d_jax.formats.source import Lane
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.path import PATH_SAMPLE_SPACING, PathTable
from sf3d_jax.sim.scene.actor_kinds import ACTOR_KINDS
from sf3d_jax.sim.trajectory import Trajectory
from sf3d_jax.tasks.config.vehicle_serialization import serialize_parameters
from sf3d_jax.tasks.maps.surface_samples import find_true_runs
from sf3d_jax.tasks.scenarios.task import EGO_INDEX
from sf3d_jax.workflows.export.recording import ScenarioRecording

MAX_SECTION_SPACING = 2.5  # m between samples of a lane's height and friction
ROUTE_MARGIN_BEHIND = 20.0  # m of exported route behind the ego's start
ROUTE_MARGIN_AHEAD = 200.0  # m beyond the ego's maximum progress
TARGET_CHANGE_TOLERANCE = 0.05  # m and m/s
MIN_HEADING_CHANGE = 1e-7  # rad between consecutive route samples


def apply_surface_to_lanes(lanes: Sequence[Lane], condition: Condition) -> list[Lane]:
    """Return `lanes` with the border heights and centerline dry friction of `condition`."""
    lanes = [_subdivide_lane(lane) for lane in lanes]
    points = np.concatenate(
        [np.stack([lane.left, lane.right, lane.centerline], 1) for lane in lanes]
    )

    def sample_surface(road: Condition, x: Any, y: Any, level: Any) -> tuple[Any, Any]:
        height = road.sample_smooth_height(Vec2(x, y), level)[0]
        return height, road.sample_friction(Vec2(x, y), level=level)

    z, mu = jax.jit(sample_surface)(condition.replace(water=None), *points.T[..., None])
    points[..., 2] = np.asarray(z)[..., 0].T
    mu = np.asarray(mu, float)[2, :, 0].round(6)
    split_indices = np.cumsum([len(lane.left) for lane in lanes])[:-1]
    return [
        replace(lane, left=borders[:, 0], right=borders[:, 1], friction=friction)
        for lane, borders, friction in zip(
            lanes, np.split(points, split_indices), np.split(mu, split_indices), strict=True
        )
    ]


def build_entities(recording: ScenarioRecording, ego_trajectory: bool) -> list[ExportedEntity]:
    """Build the exported entities of `recording`.

    Actors that are never present are included only if there are perception errors, which depend
    on the actor indices.
    """
    actors = recording.scene.actors
    trajectory = recording.trajectory
    perception = _to_scalars(recording.scene.perception)
    has_perception_errors = perception is not None and bool(perception.noise or perception.dropout)
    scripted_ticks = np.flatnonzero(trajectory.is_script_controlled[1:, EGO_INDEX])
    last_scripted_tick = int(scripted_ticks[-1]) + 1 if len(scripted_ticks) else 0
    is_always_scripted = ego_trajectory or last_scripted_tick == len(trajectory.x) - 1
    handover_tick = None if is_always_scripted else last_scripted_tick
    entities = []
    for index in np.flatnonzero(trajectory.is_present.any(axis=0) | has_perception_errors).tolist():
        vehicle = _to_scalars(recording.scene.vehicle, index)
        is_ego = index == EGO_INDEX
        actor_kind = "car" if actors.kind is None else ACTOR_KINDS[_to_scalars(actors.kind, index)]
        entities.append(
            ExportedEntity(
                "Ego" if is_ego else f"{actor_kind.capitalize()}{index}",
                vehicle,
                ActorProperties.parse(
                    {"kind": actor_kind}
                    | (_build_ego_properties(recording, vehicle) if is_ego else {})
                ),
                _to_scalars(actors.speed, index),
                list(_iter_presence_intervals(trajectory, index)),
                handover_tick if is_ego else None,
            )
        )
    return entities


def build_scene_properties(recording: ScenarioRecording, **overrides: Any) -> SceneProperties:
    actors = recording.scene.actors
    water = recording.condition.water
    slope = _to_scalars(recording.condition.slope)
    signals = [
        {name: vars(signal)[name] for name in ("green", "amber", "red", "phase", "dark")}
        | {"ahead": round(signal.progress - _to_scalars(actors.progress), 6)}
        for signal in _to_scalars(recording.scene.signals)
        if signal.route == _to_scalars(actors.route)
    ]
    perception = _to_scalars(recording.scene.perception)
    properties = {
        "water": water and round(1000 * _to_scalars(water.film), 6),
        "grade": (slope.x, slope.y),
        "perception": perception,
        "signals": signals,
    }
    return SceneProperties.parse(properties | overrides)


def iter_omitted_features(recording: ScenarioRecording, ego_trajectory: bool) -> Iterator[str]:
    """Yield the features that affect the motion but that neither file format can represent."""
    road, water = recording.condition, recording.condition.water
    targets = (
        _get_ego_targets(recording.trajectory.target_speed),
        _get_ego_targets(recording.trajectory.target_lateral_offset),
    )
    if not ego_trajectory and max(map(np.ptp, targets)) > TARGET_CHANGE_TOLERANCE:
        yield "the ego's scripted speed and lane changes, which --ego-trajectory would export"
    if road.roughness is not None and np.any(road.roughness):
        yield "the road's roughness"
    if water and (road.water_depths is not None or np.any(water.pools.half_size.x)):
        yield "pools of water"
    if water and (np.any(water.surface) or np.any(water.fixed_speed)):
        yield "the wet road's surface type"
    if np.any(road.patches.half_size.x):
        yield "the outlines of friction patches, which are sampled along each lane's centerline"


def _to_scalars(tree: Any, actor_index: int = EGO_INDEX) -> Any:
    """Convert the leaves of `tree`, per-world or `[actor, 1]`, to scalars for `actor_index`."""

    def convert_to_scalar(field: Any) -> Any:
        field = np.asarray(field)
        value = field[min(actor_index, len(field) - 1), 0] if field.ndim == 2 else field.ravel()[0]
        # Converting via `str` prevents float32 4.6 from becoming 4.599999904.
        return float(str(value)) if field.dtype.kind == "f" else value.item()

    return jax.tree.map(convert_to_scalar, tree)


def _build_ego_properties(recording: ScenarioRecording, vehicle: Vehicle) -> dict[str, Any]:
    actors = recording.scene.actors
    defaults = serialize_parameters(Vehicle())
    parameters = serialize_parameters(vehicle)
    overrides = {key: value for key, value in parameters.items() if value != defaults[key]}
    target_speed = _get_ego_targets(recording.trajectory.target_speed)[0]
    return {
        "cruise": _to_scalars(target_speed or actors.desired_speed),
        "headway": _to_scalars(actors.headway),
        "route": _sample_ego_route(recording),
        "vehicle": overrides or None,
    }


def _get_ego_targets(targets: FloatArray) -> FloatArray:
    """Return the finite `targets` that the script sets for the ego, or `[0]` if there are none."""
    finite_targets = targets[np.isfinite(targets[:, EGO_INDEX]), EGO_INDEX]
    return finite_targets if len(finite_targets) else np.zeros(1)


def _sample_ego_route(recording: ScenarioRecording) -> FloatArray:
    """Return `[sample, (x, y, heading)]` of the route's curves, at the initial lateral target.

    The route extends beyond the ego's trajectory because controllers preview its curvature.
    """
    actors = recording.scene.actors
    progress = recording.trajectory.arc_length[:, EGO_INDEX]
    max_speed = max(_to_scalars(actors.desired_speed) or 0.0, _to_scalars(actors.speed))
    max_distance = max_speed * len(progress) * TICK_SECONDS
    end_station = max(progress.max(), progress[0] + max_distance) + ROUTE_MARGIN_AHEAD
    stations = np.arange(
        int(progress.min()) - ROUTE_MARGIN_BEHIND, end_station, PATH_SAMPLE_SPACING
    )
    sample_point = jax.jit(PathTable.sample_point)
    point = jax.device_get(
        sample_point(recording.scene.routes.paths, _to_scalars(actors.route), stations)
    )
    heading = np.unwrap(np.arctan2(point.tangent.y, point.tangent.x))
    is_curved = np.r_[True, np.abs(np.diff(heading)) > MIN_HEADING_CHANGE, True]
    lateral_offset = _get_ego_targets(recording.trajectory.target_lateral_offset)[0]
    offset_points = point.position + point.tangent.rotate_left() * lateral_offset
    rows = np.column_stack([offset_points.x, offset_points.y, heading]).astype(float).round(7)
    return rows[is_curved[:-1] | is_curved[1:]]


def _iter_presence_intervals(
    trajectory: Trajectory, actor_index: int
) -> Iterator[PresenceInterval]:
    columns = trajectory.x, trajectory.y, trajectory.ground_height, trajectory.heading
    poses = np.column_stack([column[:, actor_index] for column in columns]).astype(float)
    poses[:, 3] = np.unwrap(poses[:, 3])
    for first_tick, end_tick in find_true_runs(trajectory.is_present[:, actor_index]):
        teleport_ticks = (
            first_tick
            + 1
            + np.flatnonzero(trajectory.is_teleported[first_tick + 1 : end_tick, actor_index])
        )
        for start_tick, stop_tick in pairwise([first_tick, *teleport_ticks, end_tick]):
            yield PresenceInterval(int(start_tick), poses[start_tick:stop_tick])


def _subdivide_lane(lane: Lane) -> Lane:
    segment_counts = np.ceil(
        np.hypot(*np.diff(lane.centerline[:, :2], axis=0).T) / MAX_SECTION_SPACING - 1e-6
    ).astype(int)
    fractions = (
        index + np.arange(segment_count) / segment_count
        for index, segment_count in enumerate(segment_counts)
    )
    positions = np.concatenate([*fractions, [len(segment_counts)]])

    def interpolate_border(border: FloatArray) -> FloatArray:
        return np.column_stack(
            [np.interp(positions, range(len(border)), axis) for axis in border.T]
        )

    speed_limits = lane.speed_limit[np.asarray(positions, int)]
    left, right = interpolate_border(lane.left), interpolate_border(lane.right)
    return replace(lane, left=left, right=right, speed_limit=speed_limits)
