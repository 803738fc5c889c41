"""Format-independent validation and size limits of a `Source`."""

from typing import get_args

import numpy as np

from sf3d_jax.errors import InputError
from sf3d_jax.formats.source import Lane, LaneUse, Source, Track, TrackKind, TrackMotion

MAX_COUNTS = {
    "lanes": 100_000,
    "road edges": 100_000,
    "lane and edge points": 5_000_000,
    "tracks": 10_000,
    "track steps": 5_000_000,
}
MAX_EXTENT = 20_000.0  # m, along each axis
MAX_COORDINATE = 1e8  # m, ten times the maximum UTM coordinate
MAX_TIME = 86_400.0  # s
MAX_SPEED = 1_000.0  # m/s


def check_count(quantity: str, count: int) -> None:
    """Raise `InputError` if `count` exceeds `MAX_COUNTS[quantity]`; usable before allocation."""
    if count > MAX_COUNTS[quantity]:
        raise InputError(f"has {count:,} {quantity}, over the limit of {MAX_COUNTS[quantity]:,}")


def check_source(source: Source) -> Source:
    """Return `source`, or raise an `InputError` that names its invalid lane, edge or track."""
    lanes, tracks, edges = source.lanes, source.tracks, source.edges
    if not (lanes or tracks or edges):
        raise InputError("contains no lane, road edge or track")
    check_count("lanes", len(lanes))
    check_count("road edges", len(edges))
    check_count("tracks", len(tracks))
    check_count("lane and edge points", sum(map(len, [*(lane.left for lane in lanes), *edges])))
    check_count("track steps", sum(len(track.time) for track in tracks))
    for lane in lanes:
        if error := _get_lane_error(lane, len(lanes)):
            raise InputError(f"lane {lane.name} {error}")
    for index, edge in enumerate(edges):
        if edge.shape[1:] != (3,) or len(edge) < 2 or not np.isfinite(edge).all():
            raise InputError(
                f"road edge {index} requires at least 2 points, all finite; "
                f"got shape {edge.shape} with {(~np.isfinite(edge)).sum()} non-finite values"
            )
    for track in tracks:
        if error := _get_track_error(track):
            raise InputError(f"track {track.name} {error}")
    if (ego_flags := [track.ego for track in tracks]) != sorted(ego_flags, reverse=True):
        ego_track = tracks[ego_flags.index(True, ego_flags.index(False))]
        raise InputError(
            f"ego tracks must precede all other tracks; track {ego_track.name} does not"
        )
    _check_extent(source)
    return source


def _get_lane_error(lane: Lane, lane_count: int) -> str:
    section_count = len(lane.left)
    if section_count < 2 or not lane.left.shape == lane.right.shape == (section_count, 3):
        return (
            "requires `left` and `right` of equal shape [section, 3], with at least 2 points, "
            f"got {lane.left.shape} and {lane.right.shape}"
        )
    if not lane.friction.shape == lane.speed_limit.shape == (section_count,):
        return (
            f"requires one `friction` and one `speed_limit` value per section ({section_count}), "
            f"got shapes {lane.friction.shape} and {lane.speed_limit.shape}"
        )
    if not (np.isfinite(lane.left).all() and np.isfinite(lane.right).all()):
        return "has a point that is not finite"
    if not (is_valid := np.isfinite(lane.friction) & (lane.friction >= 0)).all():
        return f"requires a finite friction coefficient >= 0, got {lane.friction[~is_valid][0]:g}"
    if (is_invalid := np.isinf(lane.speed_limit) | (lane.speed_limit < 0)).any():
        return f"requires a finite speed limit >= 0, got {lane.speed_limit[is_invalid][0]:g}"
    if not all(0 <= index < lane_count for index in lane.successors):
        return f"has a successor index outside 0 to {lane_count - 1} in {lane.successors!r:.100}"
    return "" if lane.use in get_args(LaneUse) else f"has the unknown `use` {lane.use!r}"


def _get_track_error(track: Track) -> str:
    step_count = len(track.time)
    shapes = {track.time.shape, track.heading.shape, track.speed.shape}
    if not step_count or shapes != {(step_count,)} or track.position.shape != (step_count, 3):
        return (
            "requires at least 1 step, with a `time`, `position`, `heading` and `speed` per step, "
            f"got shapes {track.time.shape}, {track.position.shape}, {track.heading.shape} "
            f"and {track.speed.shape}"
        )
    if track.kind not in get_args(TrackKind):
        return f"has the unknown `kind` {track.kind!r}"
    if track.motion not in get_args(TrackMotion):
        return f"has the unknown `motion` {track.motion!r}"
    if track.motion != "recorded" and step_count > 1:
        return f"has {step_count} steps, but the motion {track.motion!r} requires exactly 1"
    sizes = [track.length, track.width, *([] if np.isnan(track.height) else [track.height])]
    if not all(0 < size <= MAX_EXTENT for size in sizes):
        size_text = " x ".join(f"{size:g}" for size in sizes)
        return (
            f"requires dimensions greater than 0 and at most {MAX_EXTENT:,.0f} m, got {size_text}"
        )
    if not np.isfinite(track.position[:, :2]).all() or np.isinf(track.position).any():
        return "has a position that is not finite"
    if not np.isfinite(track.heading).all():
        return "has a heading that is not finite"
    if not (is_valid := (track.time >= 0) & (track.time <= MAX_TIME)).all():
        return f"has a time outside 0 to {MAX_TIME:,.0f} s, {track.time[~is_valid][0]:g} s"
    if (is_non_increasing := np.diff(track.time) <= 0).any():
        return f"has non-increasing times after {track.time[is_non_increasing.argmax()]:g} s"
    if not (is_valid := np.abs(track.speed) <= MAX_SPEED).all():
        return f"requires a speed within ±{MAX_SPEED:,.0f} m/s, got {track.speed[~is_valid][0]:g}"
    if track.goal is not None and not (track.goal.shape == (2,) and np.isfinite(track.goal).all()):
        return f"has a goal that is not a finite point, {track.goal.tolist()!r:.100}"
    if track.via is not None and not (track.via.shape[1:] == (2,) and np.isfinite(track.via).all()):
        return f"requires `via` of finite 2D points, got {track.via.tolist()!r:.100}"
    return ""


def _check_extent(source: Source) -> None:
    point_arrays = [border for lane in source.lanes for border in (lane.left, lane.right)]
    point_arrays += [*source.edges, *(track.position for track in source.tracks)]
    goals = [track.goal for track in source.tracks if track.goal is not None]
    points = np.concatenate(point_arrays + [np.append(goal, np.nan)[None] for goal in goals])
    # fmin and fmax ignore NaN (unknown) heights.
    for axis, minimum, maximum in zip(
        "xyz", np.fmin.reduce(points), np.fmax.reduce(points), strict=True
    ):
        if (max_distance := max(-minimum, maximum)) > MAX_COORDINATE:
            raise InputError(
                f"has a point {max_distance:.3g} m from the origin along {axis}, "
                f"over the limit of {MAX_COORDINATE:.0e} m"
            )
        if maximum - minimum > MAX_EXTENT:
            raise InputError(
                f"spans {(maximum - minimum) / 1e3:,.3f} km along {axis}, "
                f"over the limit of {MAX_EXTENT / 1e3:.0f} km per axis"
            )
