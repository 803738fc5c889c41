"""Compare the OpenDRIVE reader's lanes with two references, for docs/benchmarks/validation.md.

Unbanked roads are compared in plan view with pyxodr (`pip install pyxodr`). pyxodr ignores banking,
so banked roads and all heights are compared with the format's formulas, evaluated here without the
reader's code. They cover elevation, superelevation, lane offsets and widths; other roads are
counted as skipped.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from numpy.polynomial import Polynomial
from pyxodr.road_objects.road import Road
from scipy.integrate import cumulative_trapezoid
from scipy.spatial import KDTree

from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.opendrive import read_opendrive
from sf3d_jax.formats.xml import Element, read_xml
from sf3d_jax.tasks.maps.builder import build_reference_condition
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap

SAMPLE_SPACING = 0.02  # m between reference points
UNSUPPORTED_XPATH = (
    ".//shape | .//crossfall | .//laneSection[@singleSide='true'] | .//lane/border"
    " | .//lane[@type='driving'][@level='true' or height[number(@inner) or number(@outer)]]"
)


def read_floats(element: Element, *keys: str) -> list[float]:
    return [float(element.get(key)) for key in keys]


def evaluate_piecewise(records: list[Element], key: str, s: FloatArray) -> FloatArray:
    result = np.zeros_like(s)
    for record in records:
        distance = s - float(record.get(key))
        result[distance >= 0] = Polynomial(read_floats(record, *"abcd"))(distance[distance >= 0])
    return result


def compute_reference_line(road: Element) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return dense stations, with the point (as x + iy) and the unit tangent at each."""
    pieces = []
    for geometry in road.iterfind("planView/geometry"):
        start_station, x, y, heading, length = read_floats(geometry, "s", "x", "y", "hdg", "length")
        shape = geometry[0]
        distance = np.linspace(0, length, int(length / SAMPLE_SPACING) + 3)
        if shape.tag in ("poly3", "paramPoly3"):
            if shape.tag == "poly3":
                p = distance
                u = Polynomial([0, 1])
                v = Polynomial(read_floats(shape, *"abcd"))
            else:
                p = distance if shape.get("pRange") == "arcLength" else distance / length
                u, v = (
                    Polynomial(read_floats(shape, *(key + axis for key in "abcd"))) for axis in "UV"
                )
            point, tangent = u(p) + 1j * v(p), u.deriv()(p) + 1j * v.deriv()(p)
            distance = cumulative_trapezoid(abs(tangent), p, initial=0)
            if shape.tag == "paramPoly3":
                distance *= length / distance[-1]
        else:
            end_curvatures = [
                float(shape.get(key, shape.get("curvature", 0))) for key in ("curvStart", "curvEnd")
            ]
            tangent = np.exp(
                1j
                * cumulative_trapezoid(
                    np.linspace(*end_curvatures, len(distance)), distance, initial=0
                )
            )
            point = cumulative_trapezoid(tangent, distance, initial=0)
        rotation = np.exp(1j * heading)
        is_inside = distance < length
        piece = (
            start_station + distance,
            x + 1j * y + rotation * point,
            rotation * tangent / abs(tangent),
        )
        pieces.append([column[is_inside] for column in piece])
    return tuple(map(np.concatenate, zip(*pieces, strict=True)))


def compute_formula_centers(road: Element) -> Iterator[tuple[int, FloatArray]]:
    s, reference_line, tangent = compute_reference_line(road)
    elevation = evaluate_piecewise(road.findall("elevationProfile/elevation"), "s", s)
    roll = evaluate_piecewise(road.findall("lateralProfile/superelevation"), "s", s)
    offset = evaluate_piecewise(road.findall("lanes/laneOffset"), "s", s)
    sections = road.findall("lanes/laneSection")
    bounds = [float(section.get("s")) for section in sections] + read_floats(road, "length")
    for section, start_station, end_station in zip(sections, bounds, bounds[1:], strict=False):
        for side, sign in (("left", 1), ("right", -1)):
            inner_offset = offset
            for lane in sorted(
                section.findall(f"{side}/lane"), key=lambda element: abs(int(element.get("id")))
            ):
                width = sign * evaluate_piecewise(
                    lane.findall("width"), "sOffset", s - start_station
                )
                t, inner_offset = inner_offset + width / 2, inner_offset + width
                if lane.get("type") == "driving":
                    plan_points = reference_line + 1j * tangent * t * np.cos(roll)
                    center = np.stack(
                        [plan_points.real, plan_points.imag, elevation + t * np.sin(roll)], -1
                    )
                    yield int(lane.get("id")), center[(s >= start_station) & (s < end_station)]


def compute_pyxodr_centers(road: Element) -> Iterator[tuple[int, FloatArray]]:
    for section in Road(road, resolution=SAMPLE_SPACING).lane_sections:
        yield from ((lane.id, lane.centre_line) for lane in section.lanes if lane.type == "driving")


def compute_max_errors(points: FloatArray, lines: list[FloatArray]) -> FloatArray:
    """Return the maximum plan-view and height distances from `points` to the nearest line."""
    start_points, chords = [], []
    for line in lines:
        arc_length = np.append(0, np.cumsum(np.linalg.norm(np.diff(line, axis=0), axis=1)))
        # Use short segments, so that the nearest one is among those with the nearest midpoints.
        stations = np.union1d(
            arc_length, np.linspace(0, arc_length[-1], 9 + int(arc_length[-1] / 0.1))
        )
        dense_points = np.stack([np.interp(stations, arc_length, column) for column in line.T], -1)
        start_points.append(dense_points[:-1])
        chords.append(np.diff(dense_points, axis=0))
    start_point = np.concatenate(start_points)
    chord = np.concatenate(chords)
    _, neighbors = KDTree((start_point + chord / 2)[:, :2]).query(points[:, :2], k=8)
    offset = points[:, None] - start_point[neighbors]
    chord = chord[neighbors]
    fraction = (offset * chord)[..., :2].sum(-1) / np.maximum((chord[..., :2] ** 2).sum(-1), 1e-30)
    error = offset - fraction.clip(0, 1)[..., None] * chord
    plan_distances = np.linalg.norm(error[..., :2], axis=-1)
    return np.array(
        [
            plan_distances.min(1).max(),
            abs(error[np.arange(len(error)), plan_distances.argmin(1), 2]).max(),
        ]
    )


def format_terrain_error(preprocessed_map: PreprocessedMap, points: FloatArray) -> str:
    """Format the height error of the simulator's terrain at the reference `points`."""
    x, y, z = (points - preprocessed_map.origin).T
    sample_height = jax.jit(lambda road, x, y, z: road.sample_height(Vec2(x, y), z)[0])
    error = abs(
        np.asarray(sample_height(build_reference_condition([preprocessed_map]), x, y, z)) - z
    )
    location = points[error.argmax(), :2].round()
    return f"{1e3 * error.max():.1f} ({location}), {np.mean(error > 0.02):.2%} over 2 cm"


def compare_map(path: Path) -> str:
    root = read_xml(path)
    centerlines = defaultdict(list)
    for lane in (source := read_opendrive(root, path.stem)).lanes:
        centerlines[lane.name].append(lane.centerline)

    def compute_lane_errors(
        road: Element, centers: Iterator[tuple[int, FloatArray]]
    ) -> Iterator[tuple[FloatArray, str]]:
        for lane_id, points in centers:
            if len(points):
                name = f"{road.get('id')}/{lane_id}"
                yield compute_max_errors(points, centerlines[name]), name

    unbanked_errors = []
    banked_errors = []
    height_errors = []
    skipped_count = 0
    surface_points = []
    for road in root.iterfind("road"):
        if road.xpath(UNSUPPORTED_XPATH):
            skipped_count += 1
            continue
        surface_points += [points[::25] for _, points in compute_formula_centers(road)]
        formula_errors = list(compute_lane_errors(road, compute_formula_centers(road)))
        height_errors += [(error[1], name) for error, name in formula_errors]
        if any(any(read_floats(record, *"abcd")) for record in road.iter("superelevation")):
            banked_errors += [(error[0], name) for error, name in formula_errors]
            continue
        try:
            unbanked_errors += [
                (error[0], name)
                for error, name in compute_lane_errors(road, compute_pyxodr_centers(road))
            ]
        except ValueError, IndexError, NotImplementedError:
            skipped_count += 1
    cells = [
        f"{1e3 * max(errors)[0]:.1f} ({max(errors)[1]})" if errors else ""
        for errors in (unbanked_errors, banked_errors, height_errors)
    ]
    cells.append(
        format_terrain_error(PreprocessedMap(source), np.concatenate(surface_points))
        if surface_points
        else ""
    )
    return f"| {path.stem} | {' | '.join(cells)} | {skipped_count} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="searched recursively for .xodr files")
    paths = sorted(parser.parse_args().directory.rglob("*.xodr"))
    print("Maximum error in mm (and its lane)\n")
    print("| Map | Plan, pyxodr | Plan, formula (banked) | Height | Terrain | Skipped |")
    print("|---|---|---|---|---|---|")
    for path in paths:
        print(compare_map(path), flush=True)
