"""Conversion of a source's tracks to routes and trajectory logs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from sf3d_jax.core.arrays import round_up_to_power_of_two
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.source import Track
from sf3d_jax.sim.road.path import compute_arc_lengths
from sf3d_jax.sim.scene.trajectory_log import LOG_SAMPLE_RATE, TrajectoryLog
from sf3d_jax.tasks.maps.centerline import Centerline
from sf3d_jax.tasks.maps.drivable_area import DrivableArea
from sf3d_jax.tasks.maps.lane_graph import DEFAULT_SPEED_LIMIT, LaneGraph, get_waypoints
from sf3d_jax.tasks.maps.surface_samples import SurfaceSamples, resample_polyline, smooth_rows

ROUTE_EXTENSION_LENGTH = 10.0  # m of straight route before and after a track
MIN_POINT_SPACING = 1.0  # m of forward motion between route points, which filters out jitter
DEFAULT_LANE_HALF_WIDTH = 1.75  # m on each side of a track that is drivable even if unmapped
SPEED_SMOOTHING_TIME = 0.3  # s, standard deviation of the Gaussian filter on logged progress
MIN_TRAVEL_DISTANCE = 3.0  # m of forward travel above which a vehicle is controllable
MAX_GOAL_DISTANCE = 5.0  # m, within which a planned route must pass its goal


@dataclass(frozen=True, eq=False)
class Recording:
    """A track and the route that it follows."""

    track: Track
    centerline: Centerline
    arc_lengths: FloatArray  # [step] m along `centerline`
    goal_arc_length: float  # m along `centerline`
    is_goal_unreachable: bool = False  # no route reaches the file's goal, so it was replaced

    @property
    def is_controllable(self) -> bool:
        """Whether the track is a moving vehicle or ego, which a controller can drive."""
        distance = self.goal_arc_length - self.arc_lengths[0]
        is_moving = self.track.motion == "planned" or distance > MIN_TRAVEL_DISTANCE
        return is_moving and (self.track.kind == "vehicle" or self.track.ego)


def build_recording(
    track: Track,
    samples: SurfaceSamples,
    drivable_area: DrivableArea,
    lane_graph: LaneGraph,
    trip_length: float,
) -> Recording:
    """Build the route of `track`. A planned track follows the lanes, or a line if it is on none."""
    start_point = track.position[0]
    if track.motion != "planned":
        speed_limit = max(track.speed.max(), 0.0)
        steps = select_forward_steps(track)
        centerline = build_centerline(
            track.position[steps], track.heading[[0, -1]], speed_limit, samples, drivable_area
        )
        progress = _project_track(centerline, track.position[:, :2], steps)
        return Recording(track, centerline, progress, progress[-1])

    route = lane_graph.plan_route(track, trip_length)
    if route is None:
        direction = np.array([np.cos(track.heading[0]), np.sin(track.heading[0])])
        end_point = start_point[:2] + trip_length * direction if track.goal is None else track.goal
        polyline = np.array([start_point, [*end_point, start_point[2]]])
        headings = track.heading[[0, 0]]
        route = build_centerline(polyline, headings, DEFAULT_SPEED_LIMIT, samples, drivable_area)
    start_progress = route.project_point(start_point[:2])[0]
    goal_progress = start_progress + trip_length
    if track.goal is not None:
        goal_progress, error = route.project_point(track.goal)
        error = max([error, *(route.project_point(point)[1] for point in get_waypoints(track))])
        if error > MAX_GOAL_DISTANCE or goal_progress - start_progress <= MIN_TRAVEL_DISTANCE:
            track = replace(track, goal=None)
            recording = build_recording(track, samples, drivable_area, lane_graph, trip_length)
            return replace(recording, is_goal_unreachable=True)
    return Recording(track, route, np.array([start_progress]), min(goal_progress, route.length - 1))


def build_log(recordings: Sequence[Recording]) -> TrajectoryLog:
    """Return the log of `recordings`, padded to powers of two. Gaps are linearly interpolated."""
    end_time = max(recording.track.time[-1] for recording in recordings)
    sample_count = round_up_to_power_of_two(int(end_time * LOG_SAMPLE_RATE) + 3)
    sample_times = np.arange(sample_count) / LOG_SAMPLE_RATE

    def resample_track(recording: Recording) -> TrajectoryLog:
        track = recording.track
        columns = (*track.position[:, :2].T, np.unwrap(track.heading), track.speed)
        x, y, heading, speed = (np.interp(sample_times, track.time, column) for column in columns)
        progress = np.interp(sample_times, track.time, recording.arc_lengths)
        is_valid = (sample_times > track.time[0] - 1e-6) & (sample_times < track.time[-1] + 1e-6)
        is_valid &= track.motion == "recorded"
        route_speed, acceleration = np.zeros((2, len(sample_times)))
        if is_valid.sum() > 1:
            smoothed_progress = smooth_rows(
                progress[is_valid], SPEED_SMOOTHING_TIME * LOG_SAMPLE_RATE
            )
            route_speed[is_valid] = np.gradient(smoothed_progress, 1 / LOG_SAMPLE_RATE)
            acceleration[is_valid] = np.gradient(route_speed[is_valid], 1 / LOG_SAMPLE_RATE)
        fields = (heading, speed, progress, route_speed, acceleration, is_valid * 1.0)
        return TrajectoryLog(Vec2(x, y), *fields)  # type: ignore[arg-type]

    rows = [resample_track(recording) for recording in recordings]
    rows += rows[-1:] * (round_up_to_power_of_two(len(rows)) - len(rows))
    return jax.device_put(jax.tree.map(lambda *fields: np.stack(fields), *rows))


def select_forward_steps(track: Track) -> list[int]:
    """Return the steps at which `track` has advanced by `MIN_POINT_SPACING` along its heading."""
    points = (track.position[:, 0] + 1j * track.position[:, 1]).tolist()
    steps = [0]
    for step, rotation in enumerate(np.exp(-1j * track.heading).tolist()):
        if ((points[step] - points[steps[-1]]) * rotation).real >= MIN_POINT_SPACING:
            steps.append(step)
    return steps


def build_centerline(
    polyline: FloatArray,
    headings: FloatArray,
    speed_limit: float,
    samples: SurfaceSamples,
    drivable_area: DrivableArea,
) -> Centerline:
    """Return a route on the surface along `polyline`, extended at its two ends along `headings`."""
    directions = np.stack([np.cos(headings), np.sin(headings), [0, 0]], axis=1)
    start_extension, end_extension = ROUTE_EXTENSION_LENGTH * directions
    extended_line = np.array(
        [polyline[0] - start_extension, *polyline, polyline[-1] + end_extension]
    )
    center = resample_polyline(extended_line, MIN_POINT_SPACING)
    if np.isnan(center[:, 2]).any():
        _, nearest_indices = samples.planar_kd_tree.query(center[:, :2])
    else:
        _, nearest_indices = samples.kd_tree.query(center)
    center[:, 2] = samples.position[nearest_indices, 2]
    tangent = np.gradient(center[:, :2], axis=0)
    left_direction = np.column_stack([-tangent[:, 1], tangent[:, 0] + 1e-9])
    left_direction = np.column_stack(
        [left_direction, (left_direction * samples.slope[nearest_indices]).sum(axis=1)]
    )
    half_width = np.full(len(center), DEFAULT_LANE_HALF_WIDTH)
    bounds = drivable_area.compute_roadway_bounds(center, left_direction, half_width)
    speed_limits = np.full(len(center), speed_limit)
    return Centerline.from_rows(np.column_stack([center, speed_limits, bounds]))


def _project_track(centerline: Centerline, points: FloatArray, steps: list[int]) -> FloatArray:
    """Return the arc length of each of `points` on `centerline`.

    A route may cross itself, so each point is refined locally from the latest of `steps`.
    """
    arc_lengths = compute_arc_lengths(points[steps])
    latest_step = np.searchsorted(steps, np.arange(len(points)), "right") - 1
    scale = centerline.length / (arc_lengths[-1] + 2 * ROUTE_EXTENSION_LENGTH)
    progress = (ROUTE_EXTENSION_LENGTH + arc_lengths[latest_step]) * scale
    for _ in range(4):
        x, y, _, heading = centerline.interpolate_pose(progress).T
        correction = (points[:, 0] - x) * np.cos(heading) + (points[:, 1] - y) * np.sin(heading)
        progress = np.clip(progress + correction, 0, centerline.length)
    return progress
