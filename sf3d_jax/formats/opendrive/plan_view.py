"""Plan-view geometry of a road's reference line. Points are complex numbers, x + iy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.polynomial.legendre import leggauss

from sf3d_jax.core.types import ComplexArray, FloatArray
from sf3d_jax.formats.opendrive.attributes import parse_enum, parse_nonnegative
from sf3d_jax.formats.xml import Element, build_element_error, parse_number

# Maps arc lengths to points and headings in the local frame of a <geometry>.
CurveFunction = Callable[[FloatArray], tuple[ComplexArray, FloatArray]]

MAX_SPIRAL_ANGLE = 100.0  # rad, length times maximum curvature; bounds the quadrature order
MAX_GEOMETRY_GAP = 1.0  # m of road without a <geometry>, filled by linear extrapolation
_PARAMETER_GRID = np.linspace(0.0, 1.0, 513)  # normalized nodes of a cubic's arc length table
_get_quadrature_rule = cache(leggauss)


def _evaluate_arc(curvature: float, arc_length: FloatArray) -> tuple[ComplexArray, FloatArray]:
    heading = curvature * arc_length
    return arc_length * np.sinc(heading / (2 * np.pi)) * np.exp(0.5j * heading), heading


def _evaluate_spiral(
    curvature: float, curvature_rate: float, order: int, arc_length: FloatArray
) -> tuple[ComplexArray, FloatArray]:
    """Integrate the tangent by Gauss-Legendre quadrature with `order` nodes.

    Fresnel integrals would lose precision as `curvature_rate` approaches zero.
    """

    def compute_heading(distance: FloatArray) -> FloatArray:
        return distance * (curvature + curvature_rate * distance / 2)

    mean_tangent = np.zeros(len(arc_length), np.complex128)
    for node, weight in zip(*_get_quadrature_rule(order), strict=True):
        mean_tangent += weight / 2 * np.exp(1j * compute_heading(arc_length * (node + 1) / 2))
    return arc_length * mean_tangent, compute_heading(arc_length)


def _compute_cubic_tangent(cubic: ComplexArray, p: FloatArray) -> ComplexArray:
    return cubic[1] + p * (2 * cubic[2] + p * 3 * cubic[3])


def _tabulate_arc_length(cubic: ComplexArray, p_max: float) -> FloatArray:
    midpoints = p_max * (_PARAMETER_GRID[1:] + _PARAMETER_GRID[:-1]) / 2
    speed = np.abs(_compute_cubic_tangent(cubic, midpoints))
    return np.concatenate([[0.0], np.cumsum(speed) * p_max * _PARAMETER_GRID[1]])


def _evaluate_cubic(
    cubic: ComplexArray, p_max: float, length: float, arc_length: FloatArray
) -> tuple[ComplexArray, FloatArray]:
    """Evaluate `cubic` by arc length, mapping [0, `length`] to the parameter p in [0, `p_max`]."""
    arc_lengths = _tabulate_arc_length(cubic, p_max)
    p = np.interp(arc_length / length * arc_lengths[-1], arc_lengths, p_max * _PARAMETER_GRID)
    point = cubic[0] + p * (cubic[1] + p * (cubic[2] + p * cubic[3]))
    # The tangent may be zero at an endpoint, so the heading there is the one-sided limit.
    interior_p = np.clip(p, 1e-9 * p_max, (1 - 1e-9) * p_max)
    return point, np.angle(_compute_cubic_tangent(cubic, interior_p))


def _read_curve(geometry: Element, length: float) -> CurveFunction:
    for curve in geometry:
        if curve.tag == "line":
            return partial(_evaluate_arc, 0.0)
        if curve.tag == "arc":
            return partial(_evaluate_arc, parse_number(curve, "curvature"))
        if curve.tag == "spiral":
            start_curvature = parse_number(curve, "curvStart")
            end_curvature = parse_number(curve, "curvEnd")
            if (angle := max(abs(start_curvature), abs(end_curvature)) * length) > MAX_SPIRAL_ANGLE:
                reason = f"has length times curvature of {angle:.3g} rad"
                raise build_element_error(
                    curve, f"{reason}, over the limit of {MAX_SPIRAL_ANGLE:g}"
                )
            curvature_rate = (end_curvature - start_curvature) / length
            return partial(_evaluate_spiral, start_curvature, curvature_rate, 8 + int(angle))
        if curve.tag == "poly3":
            cubic = 1j * np.array([parse_number(curve, key) for key in "abcd"]) + [0, 1, 0, 0]
            p_max = length
            # A steep curve covers few nodes of the first table, so a second pass refines `p_max`.
            for _ in range(2):
                arc_lengths = _tabulate_arc_length(cubic, p_max)
                p_max = float(np.interp(length, arc_lengths, p_max * _PARAMETER_GRID))
            return partial(_evaluate_cubic, cubic, p_max, length)
        if curve.tag == "paramPoly3":
            coefficients = [
                complex(parse_number(curve, f"{key}U"), parse_number(curve, f"{key}V"))
                for key in "abcd"
            ]
            p_max = parse_enum(curve, "pRange", {"normalized": 1.0, "arcLength": length}, 1.0)
            return partial(_evaluate_cubic, np.array(coefficients), p_max, length)
    raise build_element_error(
        geometry, "requires a <line>, <arc>, <spiral>, <poly3> or <paramPoly3>"
    )


@dataclass(frozen=True)
class GeometrySegment:
    start: float  # m, in s
    length: float  # m
    origin: complex  # m, world frame
    heading: float  # rad, world frame
    curve: CurveFunction

    def __call__(self, s: FloatArray) -> tuple[ComplexArray, FloatArray]:
        """Return world points and headings at `s`, extrapolating linearly outside the segment."""
        arc_length = np.clip(s - self.start, 0.0, self.length)
        point, local_heading = self.curve(arc_length)
        point = point + (s - self.start - arc_length) * np.exp(1j * local_heading)
        return self.origin + point * np.exp(1j * self.heading), self.heading + local_heading


@dataclass(frozen=True)
class PlanView:
    geometries: tuple[GeometrySegment, ...]  # sorted by s
    breakpoints: FloatArray  # [geometry - 1] m, start stations of all segments except the first

    def __call__(self, s: FloatArray) -> tuple[ComplexArray, FloatArray]:
        """Return the points (m) and headings (rad) of the reference line at `s` [station]."""
        points, headings = np.empty(len(s), np.complex128), np.empty(len(s))
        segment_indices = np.searchsorted(self.breakpoints, s, side="right")
        sort_order = np.argsort(segment_indices, kind="stable")
        unique_indices, group_starts = np.unique(segment_indices[sort_order], return_index=True)
        for index, row_indices in zip(
            unique_indices, np.split(sort_order, group_starts)[1:], strict=True
        ):
            points[row_indices], headings[row_indices] = self.geometries[index](s[row_indices])
        return points, headings

    @property
    def end(self) -> float:
        return self.geometries[-1].start + self.geometries[-1].length


def read_plan_view(road: Element) -> PlanView:
    geometries = []
    for element in road.iterfind("planView/geometry"):
        length = max(parse_nonnegative(element, "length"), 1e-12)
        origin = complex(parse_number(element, "x"), parse_number(element, "y"))
        curve = _read_curve(element, length)
        start_station = parse_number(element, "s")
        heading = parse_number(element, "hdg")
        geometries.append(GeometrySegment(start_station, length, origin, heading, curve))
    if not geometries:
        raise build_element_error(road, "requires a <planView> with a <geometry>")
    geometries.sort(key=lambda geometry: (geometry.start, geometry.length))
    start_stations = [geometry.start for geometry in geometries]
    end_stations = [geometry.start + geometry.length for geometry in geometries]
    for gap_start, gap_end in zip([0.0, *end_stations[:-1]], start_stations, strict=True):
        if gap_end - gap_start > MAX_GEOMETRY_GAP:
            raise build_element_error(
                road, f"has no <geometry> from s = {gap_start:g} to {gap_end:g}"
            )
    return PlanView(tuple(geometries), np.array(start_stations[1:]))
