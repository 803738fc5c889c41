"""Small synthetic maps and tracks."""

import numpy as np

from sf3d_jax.formats.source import Lane, Source, Track

UTM_OFFSET = np.array([512_000.0, 5_403_000.0, 310.0])


def build_lane(
    name,
    centerline,
    width=3.5,
    roll=0.0,
    friction=1.0,
    speed_limit=np.nan,
    translation=0.0,
    **fields,
):
    """Build a lane along `centerline`, `[point, 3]`.

    A positive `roll` (rad) raises the left border. `width` (m) is measured in the banked plane.
    """
    centerline = np.asarray(centerline, float) + translation
    dx, dy = np.gradient(centerline[:, :2], axis=0).T
    heading = np.arctan2(dy, dx)
    ones = np.ones(len(centerline))
    left_direction = np.c_[
        -np.sin(heading) * np.cos(roll), np.cos(heading) * np.cos(roll), np.sin(roll) * ones
    ]
    left_offset = left_direction * (width * ones)[:, None] / 2
    borders = centerline + left_offset, centerline - left_offset
    return Lane(name, *borders, friction * ones, speed_limit * ones, **fields)


def sample_line(start_point, end_point):
    return np.linspace(
        start_point, end_point, int(np.linalg.norm(np.subtract(end_point, start_point))) + 1
    )


def sample_arc(radius, start_angle, end_angle, center=(0, 0)):
    angle = np.linspace(start_angle, end_angle, int(abs(end_angle - start_angle) * radius * 2) + 2)
    return np.c_[center[0] + radius * np.cos(angle), center[1] + radius * np.sin(angle), 0 * angle]


def build_track(
    name, start_point, velocity, duration, kind="vehicle", start_time=0.0, translation=0.0, **fields
):
    times = np.arange(round(duration * 10) + 1) / 10
    size = (4.6, 1.85, 1.45) if kind == "vehicle" else (0.5, 0.5, 1.8)
    position = np.add(start_point, translation) + times[:, None] * np.array([*velocity, 0])
    heading = np.full(len(times), np.arctan2(*velocity[::-1]))
    speed = np.full(len(times), np.hypot(*velocity))
    return Track(name, kind, *size, start_time + times, position, heading, speed, **fields)


def build_source(lanes, tracks=(), name="map", **fields):
    return Source(name, "formula", tuple(lanes), tuple(tracks), **fields)


def build_overpass(translation=UTM_OFFSET, tracks=()):
    """Build a lane along x at z = 0, below a lane along y at z = 6 with friction 0.4."""
    lower_lane = build_lane("under", sample_line((-80, 0, 0), (80, 0, 0)), translation=translation)
    upper_lane = build_lane(
        "over", sample_line((0, -80, 6), (0, 80, 6)), friction=0.4, translation=translation
    )
    return build_source([lower_lane, upper_lane], tracks, "overpass")
