"""Sampling of clothoid and NURBS trajectories into dense polylines."""

from collections.abc import Sequence

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import BSpline

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.openscenario.nodes import ScopedElement

CURVE_POINT_COUNT = 513  # per curve; fixed so that all variants share a compiled program
# Points (m, x + iy), headings (rad) and optional times (s).
SampledCurve = tuple[np.ndarray, FloatArray, FloatArray | None]


def sample_clothoid(node: ScopedElement, start_point: complex, heading: float) -> SampledCurve:
    arc_length = np.linspace(0, node.get_number("length", minimum=1e-3), CURVE_POINT_COUNT)
    rate_attribute = "curvatureDot" if node.has_attribute("curvatureDot") else "curvaturePrime"
    curvature_rate = node.get_number(rate_attribute, 0.0)
    curvature = node.get_number("curvature")
    headings = heading + curvature * arc_length + curvature_rate * arc_length**2 / 2
    points = start_point + cumulative_trapezoid(np.exp(1j * headings), arc_length, initial=0)
    if not (node.has_attribute("startTime") and node.has_attribute("stopTime")):
        return points, headings, None
    times = np.linspace(
        node.get_number("startTime"), node.get_number("stopTime"), CURVE_POINT_COUNT
    )
    return points, headings, times


def sample_nurbs(
    node: ScopedElement, control_points: Sequence[ScopedElement], points: Sequence[complex]
) -> SampledCurve:
    knots = [knot.get_number("value") for knot in node.get_children("Knot")]
    degree = node.get_integer("order", minimum=2) - 1
    has_times = all(control_point.has_attribute("time") for control_point in control_points)
    if not degree < min(len(control_points), 20) or len(knots) != len(control_points) + degree + 1:
        raise node.build_error(
            f"has `order` = {degree + 1}, {len(points)} control points and {len(knots)} knots; "
            "expected `order` <= min(control points, 20) and knots = control points + `order`"
        )
    if knots != sorted(knots) or knots[degree] == knots[-degree - 1]:
        raise node.build_error(
            "requires non-decreasing knots that span a nonempty parameter range, "
            f"got {knots!r:.100}"
        )
    weights = np.array(
        [[point.get_number("weight", 1.0, minimum=1e-9)] for point in control_points]
    )
    times = [control_point.get_number("time", 0.0) for control_point in control_points]
    homogeneous_points = np.column_stack(
        [np.real(points), np.imag(points), times, np.ones(len(times))]
    )
    spline = BSpline(knots, homogeneous_points * weights, degree)
    rows = spline(np.linspace(knots[degree], knots[-degree - 1], CURVE_POINT_COUNT))
    x, y, sample_times = rows.T[:3] / rows.T[3]
    headings = np.unwrap(np.angle(np.gradient(x + 1j * y, edge_order=2)))
    return x + 1j * y, headings, sample_times if has_times else None
