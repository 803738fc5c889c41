"""Seeded generation of small flat maps: roads and junctions with right-hand traffic.

Positions and directions are complex numbers, so that a rotation is a multiplication.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from sf3d_jax.errors import InputError
from sf3d_jax.formats.source import Lane, Source

LAYOUT_NAMES = ("straight", "bends", "multi_lane", "tee", "crossroads")  # selected by seed modulo 5
FIRST_SEED_BY_SPLIT = {"training": 0, "development": 1_000_000, "test": 2_000_000}
PROCEDURAL_FORMAT_PREFIX = "procedural "  # `Source.format` is this prefix plus the layout name
POINT_SPACING = 1.0  # m between cross-sections
LANE_WIDTH_RANGE = (3.2, 4.2)  # m
ROAD_LENGTH_RANGE = (200.0, 260.0)  # m
ARM_LENGTH_RANGE = (55.0, 75.0)  # m
CURVATURE_KNOT_SPACING = 35.0  # m between the knots at which curvature is sampled
MAX_WINDING_CURVATURE = 1 / 20  # 1/m, for the `bends` layout
MAX_DEFAULT_CURVATURE = 1 / 90  # 1/m, for multi-lane roads and junction arms
CURB_RADIUS_RANGE = (4.0, 7.0)  # m, at a junction's sharpest corner
MAX_ARM_SKEW = 0.2  # rad, maximum deviation of a junction arm from a multiple of 90 degrees

ComplexPolyline = NDArray[np.complex128]


def procedural_maps(split: str, count: int) -> list[Source]:
    """Generate the first `count` maps of a dataset split. The splits use disjoint seeds.

    Args:
        split: `training`, `development` or `test`.
        count: Number of maps, from 1 to 1,000,000.

    Returns:
        Flat maps that cycle through straight, winding, multi-lane, T-junction and crossroads
        layouts.

    Raises:
        InputError: If `split` is unknown or `count` is out of range.
    """
    if split not in FIRST_SEED_BY_SPLIT:
        raise InputError(f"split: must be one of {', '.join(FIRST_SEED_BY_SPLIT)}, not {split!r}")
    max_count = FIRST_SEED_BY_SPLIT["development"]
    if not 0 < count <= max_count:
        raise InputError(f"count: must be from 1 to {max_count:,}, not {count}")
    return [generate_map(FIRST_SEED_BY_SPLIT[split] + index) for index in range(count)]


def generate_map(seed: int) -> Source:
    """Generate the map of `seed`, which also selects the layout."""
    rng = np.random.default_rng(seed)
    layout = LAYOUT_NAMES[seed % len(LAYOUT_NAMES)]
    width = rng.uniform(*LANE_WIDTH_RANGE)
    if layout in ("tee", "crossroads"):
        lanes = _generate_junction(3 if layout == "tee" else 4, width, rng)
    else:
        curvatures = {"bends": MAX_WINDING_CURVATURE, "multi_lane": MAX_DEFAULT_CURVATURE}
        length = rng.uniform(*ROAD_LENGTH_RANGE)
        centerline, tangent = _sample_centerline(
            0j, 1 + 0j, length, curvatures.get(layout, 0.0), rng
        )
        lane_count = int(rng.integers(2, 4)) if layout == "multi_lane" else 1
        lanes = _build_carriageway(centerline, tangent, lane_count, width)
        if lane_count == 1 or rng.random() < 0.5:
            lanes += _build_carriageway(centerline[::-1], -tangent[::-1], lane_count, width)
    named_lanes = (replace(lane, name=str(index)) for index, lane in enumerate(lanes))
    return Source(f"{layout}-{seed}", PROCEDURAL_FORMAT_PREFIX + layout, tuple(named_lanes))


def _sample_centerline(
    start_point: complex,
    heading: complex,
    length: float,
    max_curvature: float,
    rng: np.random.Generator,
) -> tuple[ComplexPolyline, ComplexPolyline]:
    """Return points and tangents. Turns are limited to 80 degrees to prevent self-intersection."""
    arc_lengths = np.arange(0, length, POINT_SPACING)
    knots = np.arange(0, length + CURVATURE_KNOT_SPACING, CURVATURE_KNOT_SPACING)
    relative_curvature = np.interp(arc_lengths, knots, rng.uniform(-1, 1, len(knots)))
    angle = np.cumsum(relative_curvature) * max_curvature * POINT_SPACING
    tangent = heading * np.exp(1.4j * np.sin((angle - angle[0]) / 1.4))
    return start_point + np.r_[0, np.cumsum(tangent[1:] + tangent[:-1])] * (
        POINT_SPACING / 2
    ), tangent


def _build_carriageway(
    centerline: ComplexPolyline, tangent: ComplexPolyline, lane_count: int, width: float
) -> list[Lane]:
    """Return `lane_count` lanes to the right of `centerline`, innermost first."""
    centers = (centerline - 1j * tangent * width * (index + 0.5) for index in range(lane_count))
    return [_build_lane(center, tangent, width) for center in centers]


def _build_lane(
    center: ComplexPolyline, tangent: ComplexPolyline, width: float, successors: Sequence[int] = ()
) -> Lane:
    borders = (center + side * tangent * width for side in (0.5j, -0.5j))
    left_border, right_border = (
        np.stack([border.real, border.imag, 0 * border.real], axis=1) for border in borders
    )
    ones = np.ones(len(center))
    return Lane("", left_border, right_border, ones, ones * np.nan, tuple(successors))


def _generate_junction(arm_count: int, width: float, rng: np.random.Generator) -> list[Lane]:
    """Return an uncontrolled junction. Outer lanes may turn right, and inner lanes left."""
    lane_count = 1 + int(rng.random() < 0.3)
    lanes: list[Lane] = []
    angles = np.arange(arm_count) * np.pi / 2 + rng.uniform(-MAX_ARM_SKEW, MAX_ARM_SKEW, arm_count)
    min_angle = np.diff(angles, append=angles[0] + 2 * np.pi).min()
    setback = (lane_count * width + rng.uniform(*CURB_RADIUS_RANGE)) / np.tan(min_angle / 2)
    headings = np.exp(1j * angles)
    for heading in headings:
        centerline, tangent = _sample_centerline(
            setback * heading, heading, rng.uniform(*ARM_LENGTH_RANGE), MAX_DEFAULT_CURVATURE, rng
        )
        lanes += _build_carriageway(centerline[::-1], -tangent[::-1], lane_count, width)
        lanes += _build_carriageway(centerline, tangent, lane_count, width)
    for entry_arm, exit_arm in permutations(range(arm_count), 2):
        is_right_turn, is_straight = ((exit_arm - entry_arm) % 4 == turn for turn in (1, 2))
        for index in range(lane_count) if is_straight else [lane_count - 1 if is_right_turn else 0]:
            entry_lane = 2 * lane_count * entry_arm + index
            exit_lane = 2 * lane_count * exit_arm + lane_count + index
            start_point = complex(*lanes[entry_lane].centerline[-1][:2])
            end_point = complex(*lanes[exit_lane].centerline[0][:2])
            successors = (*lanes[entry_lane].successors, len(lanes))
            lanes[entry_lane] = replace(lanes[entry_lane], successors=successors)
            curve = _build_bezier_curve(
                start_point, -headings[entry_arm], end_point, headings[exit_arm]
            )
            lanes.append(_build_lane(*curve, width, [exit_lane]))
    return lanes


def _build_bezier_curve(
    start_point: complex, start_tangent: complex, end_point: complex, end_tangent: complex
) -> tuple[ComplexPolyline, ComplexPolyline]:
    """Return points and tangents of a cubic Bezier curve, nearly circular where an arc fits."""
    chord = abs(end_point - start_point)
    handle_length = chord / (3 * np.cos(np.angle(end_tangent / start_tangent) / 4) ** 2)
    p1, p2 = start_point + start_tangent * handle_length, end_point - end_tangent * handle_length
    t = np.linspace(0, 1, int(2 * chord / POINT_SPACING) + 2)
    s = 1 - t
    derivative = s**2 * (p1 - start_point) + 2 * s * t * (p2 - p1) + t**2 * (end_point - p2)
    points = s**3 * start_point + 3 * s * t * (s * p1 + t * p2) + t**3 * end_point
    return points, derivative / abs(derivative)
