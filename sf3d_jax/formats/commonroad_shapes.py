"""Parsing of CommonRoad points, shapes and intervals, and polygon and polyline geometry."""

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.xml import Element, build_element_error, get_required_child, parse_number

SHAPE_TAGS = ("rectangle", "circle", "polygon")
UNIT_SQUARE_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
MAX_CANDIDATE_EDGES = 32  # number of longest polygon edges that `find_min_area_angle` tests


def get_text(element: Element) -> str:
    return (element.text or "").strip()


def _parse_child_number(element: Element, tag: str) -> float:
    return parse_number(get_required_child(element, tag))


def parse_point(element: Element) -> FloatArray:
    """Return the coordinates `[3]` (m) of `element`; z is NaN if absent."""
    z = np.nan if (z_element := element.find("z")) is None else parse_number(z_element)
    return np.array([_parse_child_number(element, "x"), _parse_child_number(element, "y"), z])


def parse_state_value(state: Element, tag: str) -> float:
    """Return the exact value or interval midpoint of `tag` in `state`, or NaN if it is absent."""
    if (element := state.find(tag)) is None:
        return np.nan
    if (exact := element.find("exact")) is not None:
        return parse_number(exact)
    if element.find("intervalStart") is None:
        raise build_element_error(element, "requires <exact>, or <intervalStart> and <intervalEnd>")
    lower_bound = _parse_child_number(element, "intervalStart")
    return (lower_bound + _parse_child_number(element, "intervalEnd")) / 2


def rotate_points(points: FloatArray, angle: FloatArray | float) -> FloatArray:
    """Rotate `points` `[..., 2]` counterclockwise about the origin by `angle` (rad)."""
    x, y = points[..., 0], points[..., 1]
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def parse_outline(shape: Element) -> FloatArray:
    """Return the corners `[corner, 2]` (m) of `shape`, or of its bounding square for a circle."""
    if shape.tag == "polygon":
        if len(points := shape.findall("point")) < 3:
            raise build_element_error(shape, f"requires at least 3 points, got {len(points)}")
        return np.array([parse_point(point)[:2] for point in points])
    if shape.tag == "circle":
        size = np.full(2, 2 * _parse_child_number(shape, "radius"))
    else:
        size = np.array([_parse_child_number(shape, tag) for tag in ("length", "width")])
    if (size < 0).any():
        raise build_element_error(shape, f"has a negative size, {size[0]:g} x {size[1]:g} m")
    center = compute_centroid(shape)[:2]
    angle = 0.0 if (orientation := shape.find("orientation")) is None else parse_number(orientation)
    return center + rotate_points(UNIT_SQUARE_CORNERS * size, angle)


def compute_centroid(shape: Element) -> FloatArray:
    """Return the area centroid `[3]` (m) of `shape`, which may be a point; z is NaN if unknown."""
    if shape.tag == "point":
        return parse_point(shape)
    if shape.tag != "polygon":
        center = shape.find("center")
        return np.array([0.0, 0.0, np.nan]) if center is None else parse_point(center)
    corners = parse_outline(shape)
    mean_point = corners.mean(axis=0)
    edge_starts, edge_ends = corners - mean_point, np.roll(corners, -1, axis=0) - mean_point
    areas = edge_starts[:, 0] * edge_ends[:, 1] - edge_starts[:, 1] * edge_ends[:, 0]
    offset = (
        areas @ (edge_starts + edge_ends) / (3 * areas.sum()) if abs(areas.sum()) > 1e-9 else 0.0
    )
    return np.append(mean_point + offset, np.nan)


def compute_bounding_box(corners: FloatArray, angle: float) -> tuple[FloatArray, FloatArray]:
    """Return the center and (length, width) of the bounding box of `corners` at `angle` (rad)."""
    aligned_corners = rotate_points(corners, -angle)
    min_corner, max_corner = aligned_corners.min(axis=0), aligned_corners.max(axis=0)
    return rotate_points((min_corner + max_corner) / 2, angle), max_corner - min_corner


def find_min_area_angle(corners: FloatArray) -> float:
    """Return the angle (rad) of the first edge of `corners` with the minimum bounding box area."""
    edges = np.roll(corners, -1, axis=0) - corners
    edges = edges[np.sort(np.argsort(-np.hypot(*edges.T), kind="stable")[:MAX_CANDIDATE_EDGES])]
    angles = np.arctan2(edges[:, 1], edges[:, 0])
    areas = np.array([compute_bounding_box(corners, angle)[1].prod() for angle in angles])
    return float(angles[np.argmax(areas <= areas.min() * (1 + 1e-6))])


def compute_midpoint(polyline: FloatArray) -> FloatArray:
    """Return the point at half the arc length of `polyline`."""
    return resample_polyline(polyline, np.array([0.5]))[0]


def align_borders(
    left_border: FloatArray, right_border: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Resample `left_border` and `right_border` at the union of their arc length fractions."""
    left_fractions, right_fractions = (
        compute_arc_fractions(left_border),
        compute_arc_fractions(right_border),
    )
    fractions = np.union1d(left_fractions.round(9), right_fractions.round(9))
    return resample_polyline(left_border, fractions), resample_polyline(right_border, fractions)


def compute_arc_fractions(polyline: FloatArray) -> FloatArray:
    """Return the horizontal arc length at each point of `polyline`, normalized to [0, 1]."""
    lengths = np.append(0.0, np.cumsum(np.hypot(*np.diff(polyline[:, :2], axis=0).T)))
    return lengths / lengths[-1] if lengths[-1] > 0 else np.linspace(0, 1, len(polyline))


def resample_polyline(polyline: FloatArray, fractions: FloatArray) -> FloatArray:
    """Linearly interpolate `polyline` at the arc length `fractions` in [0, 1]."""
    knots = compute_arc_fractions(polyline)
    return np.stack([np.interp(fractions, knots, column) for column in polyline.T], axis=-1)
