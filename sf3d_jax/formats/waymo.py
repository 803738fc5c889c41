"""An encoding-independent representation of a Waymo Open Motion log, and conversion to `Source`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import format_counts
from sf3d_jax.formats.source import Lane, Source, Track, TrackKind
from sf3d_jax.formats.validation import check_source

DEFAULT_TIME_STEP = 0.1  # s, for files without timestamps
KIND_BY_OBJECT_TYPE: dict[int, TrackKind] = {1: "vehicle", 2: "pedestrian", 3: "cyclist"}
BIKE_LANE_TYPE = 3  # the same type code in every encoding
LANE_WIDTH, BIKE_LANE_WIDTH = 3.6, 1.5  # m, assumed because the files contain only centerlines
MIN_POINT_SPACING = 1e-3  # m
MAX_LINK_DISTANCE = 1.1  # m, slightly more than the maximum sample spacing
# Maximum overlap of a successor with its lane, and maximum gap beyond the nearest successor's gap.
LINK_TOLERANCE = 0.25  # m
MAX_LINK_ANGLE = np.radians(45)
MAX_SUCCESSORS = 64


@dataclass(frozen=True)
class WaymoCenterline:
    id: int
    points: FloatArray  # [point, 3] m, in the direction of travel
    is_bike_lane: bool
    speed_limit: float = np.nan  # m/s


@dataclass(frozen=True)
class WaymoTrack:
    """The states of a road user at every step of the log, including unobserved steps."""

    name: str
    kind: TrackKind
    is_valid: NDArray[np.bool_]  # [step]
    center: FloatArray  # [step, 3] m, bounding box center; z is NaN if unknown
    size: FloatArray  # [step, 3] m, length, width and height; the height is NaN if unknown
    heading: FloatArray  # [step] rad
    velocity: FloatArray  # [step, 2] m/s, map frame
    goal: FloatArray | None = None  # [2] m


@dataclass(frozen=True)
class WaymoLog:
    name: str
    format: str
    centerlines: Sequence[WaymoCenterline]
    edges: Sequence[FloatArray]  # each [point, 3] m
    time: FloatArray  # [step] s
    tracks: Sequence[WaymoTrack]
    ego_index: int | None  # index into `tracks`
    ignored_counts: Counter[str]
    lane_links: Sequence[tuple[int, int]] = ()  # (lane ID, successor ID)


def build_source(log: WaymoLog) -> Source:
    """Convert `log` to a `Source`, inferring successors from geometry if `lane_links` is empty."""
    ignored_counts = log.ignored_counts.copy()
    centerlines = [
        replace(centerline, points=_drop_duplicates(centerline.points))
        for centerline in log.centerlines
    ]
    valid_centerlines = [centerline for centerline in centerlines if len(centerline.points) > 1]
    edges = tuple(edge for edge in map(_drop_duplicates, log.edges) if len(edge) > 1)
    ignored_counts["lane(s) of zero length"] += len(centerlines) - len(valid_centerlines)
    ignored_counts["road edge(s) of zero length"] += len(log.edges) - len(edges)
    lanes = tuple(map(_build_lane, valid_centerlines))
    source = Source(log.name, log.format, lanes, _build_tracks(log, ignored_counts), edges)
    if log.lane_links:
        successors = _resolve_successors(centerlines, log.lane_links, ignored_counts)
    else:
        check_source(source)  # the k-d tree requires finite points
        successors = _infer_successors([centerline.points for centerline in valid_centerlines])
    lanes = tuple(
        replace(lane, successors=tuple(sorted(indices)))
        for lane, indices in zip(lanes, successors, strict=True)
    )
    return replace(source, lanes=lanes, ignored=format_counts(ignored_counts))


def _drop_duplicates(points: FloatArray) -> FloatArray:
    """Remove the `points` that are within `MIN_POINT_SPACING` of the previous point."""
    is_duplicate = np.hypot(*np.diff(points[:, :2], axis=0).T) < MIN_POINT_SPACING
    return points[np.append(True, ~is_duplicate)] if len(points) else points


def _compute_segment_headings(points: FloatArray) -> FloatArray:
    segments = np.diff(points, axis=0)
    return np.arctan2(segments[:, 1], segments[:, 0])


def _build_lane(centerline: WaymoCenterline) -> Lane:
    angles = np.unwrap(_compute_segment_headings(centerline.points))
    heading = (np.append(angles[0], angles) + np.append(angles, angles[-1])) / 2
    left_normal = np.stack([-np.sin(heading), np.cos(heading), np.zeros_like(heading)], axis=-1)
    offset = left_normal * (BIKE_LANE_WIDTH if centerline.is_bike_lane else LANE_WIDTH) / 2
    return Lane(
        name=str(centerline.id),
        left=centerline.points + offset,
        right=centerline.points - offset,
        friction=np.ones(len(offset)),
        speed_limit=np.full(len(offset), centerline.speed_limit),
        use="paved" if centerline.is_bike_lane else "driving",
    )


def _resolve_successors(
    centerlines: Sequence[WaymoCenterline],
    links: Iterable[tuple[int, int]],
    ignored_counts: Counter[str],
) -> list[set[int]]:
    """Convert `links` between lane IDs to successor indices among the lanes of nonzero length.

    Links through zero-length lanes are followed transitively.
    """
    successor_ids: dict[int, set[int]] = {centerline.id: set() for centerline in centerlines}
    if len(successor_ids) < len(centerlines):
        [(duplicate_id, _)] = Counter(centerline.id for centerline in centerlines).most_common(1)
        raise InputError(f"has a duplicate lane ID, {duplicate_id}")
    for from_id, to_id in set(links):
        if from_id in successor_ids and to_id in successor_ids:
            successor_ids[from_id].add(to_id)
        else:
            ignored_counts["link(s) to a missing lane"] += 1
    valid_ids = (centerline.id for centerline in centerlines if len(centerline.points) > 1)
    index_by_id = {lane_id: index for index, lane_id in enumerate(valid_ids)}
    successors = []
    for lane_id in index_by_id:
        visited_ids: set[int] = set()
        frontier = successor_ids[lane_id]
        while frontier:
            visited_ids |= frontier
            if len(visited_ids) > MAX_SUCCESSORS:
                raise InputError(f"lane {lane_id} has more than {MAX_SUCCESSORS} successors")
            zero_length_ids = frontier - index_by_id.keys()
            frontier = {to_id for from_id in zero_length_ids for to_id in successor_ids[from_id]}
            frontier -= visited_ids
        successors.append({index_by_id[to_id] for to_id in visited_ids if to_id in index_by_id})
    return successors


def _infer_successors(polylines: Sequence[FloatArray]) -> list[set[int]]:
    """Return the successor indices of each of `polylines`, by 3D position and heading."""
    if not polylines:
        return []
    start_points = np.array([polyline[0] for polyline in polylines])
    start_headings = np.array(
        [_compute_segment_headings(polyline[:2])[0] for polyline in polylines]
    )
    tree = KDTree(start_points)
    successors = []
    for polyline in polylines:
        candidates = np.array(tree.query_ball_point(polyline[-1], MAX_LINK_DISTANCE), int)
        if len(candidates) > MAX_SUCCESSORS:
            raise InputError(
                f"has more than {MAX_SUCCESSORS} lanes that start at one position, {polyline[-1]}"
            )
        heading = _compute_segment_headings(polyline[-2:])[0]
        gaps = start_points[candidates] - polyline[-1]
        longitudinal_gaps = gaps[:, 0] * np.cos(heading) + gaps[:, 1] * np.sin(heading)
        is_aligned = np.cos(start_headings[candidates] - heading) > np.cos(MAX_LINK_ANGLE)
        is_valid = is_aligned & (longitudinal_gaps > -LINK_TOLERANCE)
        # A polyline requires more than 3 points to form a closed loop.
        is_valid &= np.array(
            [polylines[i] is not polyline or len(polyline) > 3 for i in candidates], bool
        )
        distances = np.linalg.norm(gaps, axis=1)
        max_distance = distances[is_valid].min(initial=np.inf) + LINK_TOLERANCE
        successors.append(set(candidates[is_valid & (distances <= max_distance)].tolist()))
    return successors


def _build_tracks(log: WaymoLog, ignored_counts: Counter[str]) -> tuple[Track, ...]:
    if log.ego_index is not None and not 0 <= log.ego_index < len(log.tracks):
        raise InputError(
            f"has the self-driving car index {log.ego_index}, but {len(log.tracks)} tracks"
        )
    tracks = []
    for index in sorted(range(len(log.tracks)), key=lambda index: index != log.ego_index):
        raw_track = log.tracks[index]
        name = raw_track.name
        if (state_count := len(raw_track.is_valid)) != len(log.time):
            raise InputError(f"track {name} has {state_count} states for {len(log.time)} steps")
        is_ego = index == log.ego_index
        if not raw_track.is_valid.any():
            if is_ego:
                raise InputError(f"the self-driving car, track {name}, has no valid step")
            ignored_counts["track(s) with no valid step"] += 1
            continue
        track = _build_track(raw_track, log.time, is_ego)
        if not is_ego and (track.length <= 0 or track.width <= 0):
            ignored_counts["track(s) of zero size"] += 1
        else:
            tracks.append(track)
    return tuple(tracks)


def _build_track(track: WaymoTrack, step_times: FloatArray, is_ego: bool) -> Track:
    is_valid = track.is_valid
    size, position, heading = track.size[is_valid], track.center[is_valid], track.heading[is_valid]
    position[:, 2] -= size[:, 2] / 2
    length, width, height = np.median(size, axis=0).tolist()  # measured sizes vary between steps
    velocity = track.velocity[is_valid]
    speed = velocity[:, 0] * np.cos(heading) + velocity[:, 1] * np.sin(heading)
    states = step_times[is_valid], position, heading, speed
    dimensions = length, width, height or np.nan
    return Track(track.name, track.kind, *dimensions, *states, goal=track.goal, ego=is_ego)
