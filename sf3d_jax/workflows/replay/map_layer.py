"""The road layer of a replay: filled polygons and the paths that the camera follows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.tasks.lane_closure.road import Road
from sf3d_jax.tasks.maps.spawning import ActorSpec
from sf3d_jax.tasks.maps.surface_samples import resample_polyline, smooth_rows
from sf3d_jax.workflows.plotting.style import ASPHALT_COLOR
from sf3d_jax.workflows.replay.frames import PairedTrajectories
from sf3d_jax.workflows.replay.polygons import (
    POINT_SPACING,
    ColoredPolygon,
    iter_lane_polygons,
    iter_patch_polygons,
    select_nearby_lanes,
)

CLOSED_LANE_COLOR, FINISH_COLOR = "#a9afb6", "#009e73"
# m along and across the road
CLOSURE_VIEWPORT, MAP_VIEWPORT, SCENARIO_VIEWPORT = (130.0, 18.0), (130.0, 40.0), (110.0, 28.0)
HEADING_SMOOTHING_STEPS = 3.0  # path points over which the camera's heading is smoothed


@dataclass(frozen=True)
class CameraPath:
    station: np.ndarray  # [point] m
    x: np.ndarray  # [point] m, world frame
    y: np.ndarray
    level: np.ndarray  # [point] m, the height that selects among overlapping roads
    heading: np.ndarray  # [point] rad
    profile: tuple[float, float]  # m, the station range of the height chart


@dataclass(frozen=True)
class MapLayer:
    title: str  # name of the world or scenario
    legend: str  # continues the page's sentence about the road's colors
    viewport: tuple[float, float]  # m, along and across the road
    camera_paths: list[CameraPath]
    camera_path_indices: list[int]  # for each active vehicle
    build_polygons: Callable[[Condition], list[ColoredPolygon]]  # in drawing order
    elevation_offset: float = 0.0  # m, the height of level 0 in the file's coordinates


def build_map_layer(pair: PairedTrajectories) -> MapLayer:
    geometry = pair.geometry
    if geometry.closure_road:
        return _build_closure_layer(pair, geometry.closure_road)
    layer = _build_recorded_map_layer(pair) if geometry.actors else _build_scenario_layer(pair)
    return replace(layer, elevation_offset=geometry.origin[2])


def _build_closure_layer(pair: PairedTrajectories, road: Road) -> MapLayer:
    margin = CLOSURE_VIEWPORT[0]
    arc_lengths = np.concatenate([replay.trajectory.arc_length for replay in pair.trajectories])
    start_station, end_station = road.station_range
    # The road is straight and level outside `station_range`, so one point per side is sufficient.
    stations = np.r_[
        min(arc_lengths.min(), start_station) - margin,
        np.arange(start_station, end_station),
        max(arc_lengths.max(), end_station) + margin,
    ]
    center, heading = road.compute_pose(stations, 0.0)
    station_range = road.treatment_start - 60, road.treatment_end + 60
    camera_path = CameraPath(
        stations, center[:, 0], center[:, 1], 0 * stations, heading, station_range
    )
    legend = "dark gray marks the closed lane, and the green line is the finish"
    build_polygons = partial(_build_closure_polygons, road, stations)
    return MapLayer(
        pair.title,
        legend,
        CLOSURE_VIEWPORT,
        [camera_path],
        [0] * arc_lengths.shape[1],
        build_polygons,
    )


def _build_closure_polygons(
    road: Road, stations: np.ndarray, condition: Condition
) -> list[ColoredPolygon]:
    def build_strip(
        strip_stations: np.ndarray, right: float, left: float, color: str
    ) -> ColoredPolygon:
        sides = (
            road.compute_pose(strip_stations, right)[0],
            road.compute_pose(strip_stations[::-1], left)[0],
        )
        return {"points": np.concatenate(sides), "color": color}

    lane_width = road.lane_width
    closed_stations = np.r_[road.closure, stations[stations > road.closure]]
    return [
        build_strip(stations, -lane_width, lane_width, ASPHALT_COLOR),
        *iter_patch_polygons(condition),
        build_strip(closed_stations, -lane_width, 0.0, CLOSED_LANE_COLOR),
        build_strip(stations, -0.08, 0.08, "#ffffff"),
        build_strip(np.array([road.finish, road.finish + 0.4]), 0.0, lane_width, FINISH_COLOR),
    ]


def _build_recorded_map_layer(pair: PairedTrajectories) -> MapLayer:
    actors = pair.geometry.actors
    camera_paths = [_build_camera_path(actor) for actor in actors]
    lanes = select_nearby_lanes(
        pair.geometry.lanes, _concatenate_points(camera_paths), MAP_VIEWPORT[0] / 2 + 10
    )
    edges = [_build_edge_polygon(edge[:, :2]) for edge in pair.geometry.edges if len(edge) > 1]
    goals = [_build_goal_marker(actor) for actor in actors if actor.is_dynamic]

    def build_polygons(condition: Condition) -> list[ColoredPolygon]:
        lane_polygons = iter_lane_polygons(lanes, condition)
        return [*lane_polygons, *iter_patch_polygons(condition), *edges, *goals]

    legend = "and green markers are goals. A vehicle is removed at its goal or far off the road"
    return MapLayer(
        pair.title, legend, MAP_VIEWPORT, camera_paths, [*range(len(actors))], build_polygons
    )


def _build_scenario_layer(pair: PairedTrajectories) -> MapLayer:
    arc_lengths = np.concatenate([replay.trajectory.arc_length for replay in pair.trajectories])
    route_indices = np.asarray(pair.scene.actors.route)[:, 0]

    @jax.jit
    def sample_route(routes: Any, route_index: Any, stations: Any) -> tuple[Any, Any]:
        point = routes.paths.sample_point(route_index, stations)
        return point, routes.sample_level(route_index, stations)

    # All paths have the same point count, so that `sample_route` compiles once.
    point_count = int(np.ptp(arc_lengths, axis=0).max() / POINT_SPACING) + 10
    camera_paths = []
    for route_index, actor_arc_lengths in zip(route_indices, arc_lengths.T, strict=True):
        station_range = float(actor_arc_lengths.min()) - 10, float(actor_arc_lengths.max()) + 10
        stations = np.linspace(*station_range, point_count)
        point, level = jax.device_get(sample_route(pair.scene.routes, route_index, stations))
        heading = np.unwrap(np.arctan2(point.tangent.y, point.tangent.x))
        heading = smooth_rows(heading, HEADING_SMOOTHING_STEPS)
        x, y = point.position.x, point.position.y
        camera_paths.append(
            CameraPath(stations, x, y, level + 0 * stations, heading, station_range)
        )
    lanes = select_nearby_lanes(
        pair.geometry.lanes, _concatenate_points(camera_paths), SCENARIO_VIEWPORT[0]
    )

    def build_polygons(condition: Condition) -> list[ColoredPolygon]:
        return [
            *iter_lane_polygons(lanes, condition, is_dashed=True),
            *iter_patch_polygons(condition),
        ]

    legend = "which does not affect a kinematic actor"
    return MapLayer(
        pair.title,
        legend,
        SCENARIO_VIEWPORT,
        camera_paths,
        [*range(len(camera_paths))],
        build_polygons,
    )


def _concatenate_points(camera_paths: list[CameraPath]) -> np.ndarray:
    return np.concatenate([np.c_[camera_path.x, camera_path.y] for camera_path in camera_paths])


def _build_camera_path(actor: ActorSpec) -> CameraPath:
    length = actor.centerline.length
    stations = np.append(np.arange(0, length, POINT_SPACING), length)
    x, y, level, heading = actor.centerline.interpolate_pose(stations).T
    heading = smooth_rows(heading, HEADING_SMOOTHING_STEPS)
    return CameraPath(stations, x, y, level, heading, (0.0, float(stations[-1])))


def _build_edge_polygon(polyline: np.ndarray) -> ColoredPolygon:
    x, y = np.gradient(polyline := resample_polyline(polyline, POINT_SPACING), axis=0).T
    normal_offset = np.c_[-y, x] * 0.1 / np.maximum(np.hypot(x, y), 1e-9)[:, None]
    points = np.concatenate([polyline + normal_offset, (polyline - normal_offset)[::-1]])
    return {"points": points, "color": CLOSED_LANE_COLOR}


def _build_goal_marker(actor: ActorSpec) -> ColoredPolygon:
    x, y, _, heading = actor.centerline.interpolate_pose(actor.goal_arc_length)
    points = complex(x, y) + np.exp(1j * heading) * np.array([0.6, -0.4 + 0.6j, -0.4 - 0.6j])
    return {"points": np.c_[points.real, points.imag], "color": FINISH_COLOR}
