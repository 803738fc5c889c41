"""Adaptive sampling of a parametric lane section into lane cross-sections."""

from collections.abc import Iterator

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.opendrive.profile import STATION_TOLERANCE
from sf3d_jax.formats.opendrive.road import OpenDriveRoad
from sf3d_jax.formats.opendrive.sections import USE_BY_LANE_TYPE, OpenDriveLaneSection
from sf3d_jax.formats.source import Lane
from sf3d_jax.formats.validation import MAX_COORDINATE
from sf3d_jax.formats.xml import build_element_error

MAX_SPACING = 2.0  # m between cross-sections, along any border
MAX_CHORD_ERROR = 0.005  # m between a border and its polyline approximation
_MAX_PROBE_ERROR = 0.8 * MAX_CHORD_ERROR  # the maximum error may lie between the probes
_PROBE_FRACTIONS = np.linspace(0.0, 1.0, 5)  # of an interval, endpoints included
_DISCONTINUITY_LENGTH = 0.01  # m of s over which a discontinuity is interpolated
_INITIAL_SPACING = 16.0  # m
_BATCH_SIZE = 20_000  # intervals times lanes probed at once


def _compute_checked_borders(
    road: OpenDriveRoad, section: OpenDriveLaneSection, s: FloatArray
) -> FloatArray:
    borders = road.compute_lane_borders(section, s)
    if not (np.abs(borders) < MAX_COORDINATE).all():
        raise build_element_error(
            road.element,
            f"has a lane border more than {MAX_COORDINATE / 1e3:,.0f} km from the origin, "
            f"at {np.abs(borders).max():.3g} m",
        )
    return borders


def _get_required_stations(road: OpenDriveRoad, section: OpenDriveLaneSection) -> FloatArray:
    """Return the endpoints, the breakpoints and a station preceding each discontinuity."""
    breakpoints = np.unique(road.collect_breakpoints(section))
    breakpoints = breakpoints[breakpoints > section.start + STATION_TOLERANCE]
    breakpoints = breakpoints[np.diff(breakpoints, append=section.end) > STATION_TOLERANCE]
    stations = np.concatenate([[section.start], breakpoints, [section.end]])
    end_stations = stations[1:][np.diff(stations) > 2 * _DISCONTINUITY_LENGTH]
    border_limits = _compute_checked_borders(
        road, section, np.concatenate([end_stations - 1e-6, end_stations])
    )
    left_limits, right_limits = np.split(border_limits, 2, axis=2)
    jump_sizes = np.linalg.norm(right_limits - left_limits, axis=-1).max((0, 1))
    is_discontinuous = jump_sizes > MAX_CHORD_ERROR / 2
    return np.union1d(stations, end_stations[is_discontinuous] - _DISCONTINUITY_LENGTH)


def _compute_length_ratios(
    road: OpenDriveRoad,
    section: OpenDriveLaneSection,
    start_stations: FloatArray,
    lengths: FloatArray,
) -> FloatArray:
    """Return the ratio of each interval's length to the maximum that the tolerances allow."""
    s = start_stations + _PROBE_FRACTIONS[:, None] * lengths
    points = _compute_checked_borders(road, section, s.ravel()).reshape(-1, *s.shape, 3)
    chords = points[:, -1:] - points[:, :1]
    deviations = points - points[:, :1] - _PROBE_FRACTIONS[:, None, None] * chords
    error, spacing = (
        np.linalg.norm(vectors, axis=-1).max((0, 1)) for vectors in (deviations, chords)
    )
    # Chord error is proportional to the square of the chord length.
    return np.maximum(np.sqrt(error / _MAX_PROBE_ERROR), spacing / (MAX_SPACING - 1e-6))


def select_stations(
    road: OpenDriveRoad, section: OpenDriveLaneSection, max_count: int
) -> FloatArray | None:
    """Return sorted stations that meet both tolerances, or None if `max_count` is exceeded."""
    stations = _get_required_stations(road, section)
    start_stations, lengths = stations[:-1], np.diff(stations)
    split_counts = np.ceil(lengths / _INITIAL_SPACING)
    accepted_stations = [stations[-1:]]
    batch_size = _BATCH_SIZE // len(section.lanes)
    while len(start_stations):
        if sum(map(len, accepted_stations)) + split_counts.sum() > max_count:
            return None
        counts = split_counts.astype(int)
        first_indices = np.repeat(np.cumsum(counts) - counts, counts)
        subinterval_indices = np.arange(counts.sum()) - first_indices
        lengths = np.repeat(lengths / counts, counts)
        start_stations = np.repeat(start_stations, counts) + subinterval_indices * lengths
        batches = [slice(i, i + batch_size) for i in range(0, len(start_stations), batch_size)]
        ratios = np.concatenate(
            [
                _compute_length_ratios(road, section, start_stations[rows], lengths[rows])
                for rows in batches
            ]
        )
        # The margin avoids splitting slightly oversized subintervals in the next iteration.
        split_counts = np.minimum(
            np.ceil(1.03 * ratios), np.floor(lengths / (0.51 * _DISCONTINUITY_LENGTH))
        )
        needs_split = (ratios > 1) & (split_counts > 1)
        accepted_stations.append(start_stations[~needs_split])
        start_stations, lengths = start_stations[needs_split], lengths[needs_split]
        split_counts = split_counts[needs_split]
    return np.sort(np.concatenate(accepted_stations))


def sample_lanes(
    road: OpenDriveRoad, section: OpenDriveLaneSection, s: FloatArray
) -> Iterator[tuple[int, bool, Lane]]:
    """Yield (lane id, whether it follows increasing `s`, unlinked lane); widths may be zero."""
    midpoints = (s[1:] + s[:-1]) / 2
    road_limit = road.speed_limit(midpoints)
    for lane_record, borders in zip(
        section.lanes.values(), road.compute_lane_borders(section, s), strict=True
    ):
        lane_limit = lane_record.speed_limit(midpoints)
        values = np.stack(
            [lane_record.friction(midpoints), np.where(lane_limit < 0, road_limit, lane_limit)]
        )
        for is_forward in lane_record.directions:
            travel_order = slice(None, None, 1 if is_forward else -1)
            inner_border, outer_border = borders[:, travel_order].copy()
            left_border, right_border = (
                (outer_border, inner_border)
                if (lane_record.id > 0) == is_forward
                else (inner_border, outer_border)
            )
            ordered_values = values[:, travel_order]
            friction, speed_limit = np.concatenate([ordered_values, ordered_values[:, -1:]], axis=1)
            lane_use = USE_BY_LANE_TYPE.get(lane_record.lane_type, "other")
            lane = Lane(
                f"{road.id}/{lane_record.id}",
                left_border,
                right_border,
                friction,
                speed_limit,
                use=lane_use,
            )
            yield lane_record.id, is_forward, lane


def count_cambered_lanes(road: OpenDriveRoad, section: OpenDriveLaneSection, s: FloatArray) -> int:
    """Count the lanes whose camber deviates from their chord by over `MAX_CHORD_ERROR`."""
    if road.camber is None:
        return 0
    lane_spans = section.compute_lane_spans(s)
    fractions = _PROBE_FRACTIONS[:, None, None]
    heights = road.camber(s, lane_spans[:, 0] + fractions * (lane_spans[:, 1] - lane_spans[:, 0]))
    deviation = np.abs(heights - heights[0] - fractions * (heights[-1] - heights[0])).max((0, 2))
    is_banked = [not lane_record.is_level for lane_record in section.lanes.values()]
    return int((deviation[is_banked] > MAX_CHORD_ERROR).sum())
