"""OpenDRIVE 1.7 writer for lanes with elevation, banking, friction, speed limits and links."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.interpolate import CubicSpline

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.source import Lane
from sf3d_jax.formats.xml import Element
from sf3d_jax.formats.xml_writer import (
    build_element,
    build_nested_elements,
    select_breakpoints,
    serialize_xml,
)
from sf3d_jax.sim.road.path import compute_arc_lengths

LANE_TYPE_BY_USE = {"driving": "driving", "paved": "shoulder", "other": "sidewalk"}
GEOMETRY_TOLERANCE = 1e-3  # m for positions, rad for bank angles


@dataclass
class _Road:
    """Adjacent lanes, ordered outward from the reference line; `left` lanes are oncoming."""

    right: list[Lane]
    left: list[Lane] = field(default_factory=list)

    @property
    def reference_line(self) -> FloatArray:
        return self.right[0].left


def serialize_opendrive(lanes: Sequence[Lane], name: str) -> bytes:
    """Serialize `lanes` as an OpenDRIVE map called `name`.

    Cross-sections must be perpendicular to their lane, and at most a few meters apart on curves.
    Unlinked lanes that share a border and a bank angle form one road. Each linked lane becomes a
    separate road.
    """
    links, junctions = _build_links(lanes)
    roads = _group_lanes({index: lane for index, lane in enumerate(lanes) if index not in links})
    roads |= {index: _Road([lanes[index]]) for index in links}
    header = build_element("header", revMajor=1, revMinor=7, name=name, vendor="sf3d-jax")
    elements = (_build_road(index, roads[index], links.get(index, [])) for index in sorted(roads))
    return serialize_xml(build_element("OpenDRIVE", header, *elements, *junctions))


def _build_links(lanes: Sequence[Lane]) -> tuple[dict[int, list[Element]], list[Element]]:
    """Return link elements by lane index, and a junction wherever over two lane ends connect."""
    endpoints = [(index, side) for index in range(len(lanes)) for side in ("start", "end")]
    pairs = [(index, to_index) for index, lane in enumerate(lanes) for to_index in lane.successors]
    components = DisjointSet(endpoints)
    for from_index, to_index in pairs:
        components.merge((from_index, "end"), (to_index, "start"))
    links: dict[int, list[Element]] = {}
    junctions: dict[tuple[int, str], Element] = {}
    for endpoint in endpoints:
        if not (connected_endpoints := components.subset(endpoint) - {endpoint}):
            continue
        if len(connected_endpoints) == 1:
            [(index, side)] = connected_endpoints
            target = {"elementType": "road", "elementId": index, "contactPoint": side}
        else:
            new_junction = build_element("junction", id=len(lanes) + len(junctions), type="direct")
            junction = junctions.setdefault(components[endpoint], new_junction)
            target = {"elementType": "junction", "elementId": junction.get("id")}
        tag = "predecessor" if endpoint[1] == "start" else "successor"
        links.setdefault(endpoint[0], []).append(build_element(tag, **target))
    for from_index, to_index in pairs:
        if (parent := junctions.get(components[from_index, "end"])) is not None:
            roads = {"incomingRoad": from_index, "linkedRoad": to_index, "contactPoint": "start"}
            lane_link = build_element("laneLink", **{"from": -1, "to": -1})
            parent.append(build_element("connection", lane_link, id=len(parent), **roads))
    return links, list(junctions.values())


def _group_lanes(ungrouped_lanes: dict[int, Lane]) -> dict[int, _Road]:
    """Move `ungrouped_lanes` into roads, keyed by the index of the innermost right lane."""

    def is_adjacent(lane: Lane, border: FloatArray, bank: FloatArray) -> bool:
        if lane.left.shape != border.shape or np.abs(lane.left - border).max() > GEOMETRY_TOLERANCE:
            return False
        return bool(np.abs(_compute_bank_angles(lane) - bank).max() < GEOMETRY_TOLERANCE)

    def pop_outer_lanes(border: FloatArray, bank: FloatArray) -> list[Lane]:
        for index, lane in ungrouped_lanes.items():
            if is_adjacent(lane, border, bank):
                del ungrouped_lanes[index]
                return [lane, *pop_outer_lanes(lane.right, bank)]
        return []

    def has_inner_neighbor(lane: Lane) -> bool:
        return any(
            is_adjacent(lane, inner_lane.right, _compute_bank_angles(inner_lane))
            for inner_lane in ungrouped_lanes.values()
        )

    roads = {}
    for index in sorted(
        ungrouped_lanes, key=lambda index: has_inner_neighbor(ungrouped_lanes[index])
    ):
        if lane := ungrouped_lanes.pop(index, None):
            bank = _compute_bank_angles(lane)
            right_lanes = [lane, *pop_outer_lanes(lane.right, bank)]
            roads[index] = _Road(right_lanes, pop_outer_lanes(lane.left[::-1], -bank[::-1]))
    return roads


def _compute_bank_angles(lane: Lane) -> FloatArray:
    lateral_vectors = lane.left - lane.right
    return np.arctan2(lateral_vectors[:, 2], np.hypot(*lateral_vectors[:, :2].T))


def _build_road(index: int, road: _Road, links: list[Element]) -> Element:
    stations, geometries = _build_plan_view(road.reference_line[:, :2])
    left_lanes = [
        _build_lane(lane_number, lane, stations) for lane_number, lane in enumerate(road.left, 1)
    ]
    right_lanes = [
        _build_lane(-lane_number, lane, stations) for lane_number, lane in enumerate(road.right, 1)
    ]
    lane_links = [
        build_element(str(link.tag), id=-1) for link in links if link.get("elementType") == "road"
    ]
    right_lanes[0].insert(0, build_element("link", *lane_links))
    elevations = _iter_profile("elevation", "s", stations, road.reference_line[:, 2])
    bank = _compute_bank_angles(road.right[0])
    return build_element(
        "road",
        build_element("link", *links),
        build_element("planView", *geometries),
        build_element("elevationProfile", *elevations),
        build_element("lateralProfile", *_iter_profile("superelevation", "s", stations, bank)),
        build_nested_elements(
            "lanes/laneSection",
            build_element("left", *left_lanes[::-1]) if left_lanes else None,
            build_nested_elements("center/lane", id=0, type="none"),
            build_element("right", *right_lanes),
            s=0,
        ),
        name=road.right[0].name,
        length=stations[-1],
        id=index,
        junction=-1,
    )


def _build_plan_view(points: FloatArray) -> tuple[FloatArray, list[Element]]:
    """Return the stations (m) of `points` and <geometry> elements: one line, or cubic segments."""
    stations = compute_arc_lengths(points)
    breakpoints = select_breakpoints(stations, points, GEOMETRY_TOLERANCE)
    is_straight = len(breakpoints) == 2
    spline = CubicSpline(stations, points @ [1, 1j])  # points are complex numbers x + iy
    geometries = []
    for start_station, end_station in pairwise(stations[breakpoints]):
        start_point, end_point = spline([start_station, end_station])
        start_tangent, end_tangent = spline([start_station, end_station], 1)
        heading = np.angle(end_point - start_point if is_straight else start_tangent)
        length = end_station - start_station
        # Cubic Hermite coefficients for the end derivatives m0 and m1, in the local (u, v) frame.
        chord, m0, m1 = np.array(
            [end_point - start_point, start_tangent * length, end_tangent * length]
        )
        hermite_coefficients = np.array([0, m0, 3 * chord - 2 * m0 - m1, m0 + m1 - 2 * chord])
        coefficients = dict(zip("abcd", np.exp(-1j * heading) * hermite_coefficients, strict=True))
        u_attributes = {f"{name}U": value.real for name, value in coefficients.items()}
        v_attributes = {f"{name}V": value.imag for name, value in coefficients.items()}
        if is_straight:
            shape = build_element("line")
        else:
            shape = build_element("paramPoly3", **u_attributes, **v_attributes, pRange="normalized")
        pose = {"x": start_point.real, "y": start_point.imag, "hdg": heading}
        geometries.append(build_element("geometry", shape, s=start_station, **pose, length=length))
    return stations, geometries


def _build_lane(lane_id: int, lane: Lane, stations: FloatArray) -> Element:
    width = np.linalg.norm(lane.left - lane.right, axis=1)
    stride = -1 if lane_id > 0 else 1
    # Values apply up to the next section, so those of the last section are unused.
    friction, speed_limit = (values[:-1][::stride] for values in (lane.friction, lane.speed_limit))
    speed_limit = np.nan_to_num(speed_limit, nan=-1)
    widths = _iter_profile("width", "sOffset", stations, width[::stride])
    materials = (
        build_element("material", sOffset=stations[index], friction=friction[index])
        for index in _find_change_indices(friction)
    )
    speeds = (
        build_element("speed", sOffset=stations[index], max=speed_limit[index], unit="m/s")
        for index in _find_change_indices(speed_limit)
        if speed_limit[index] >= 0
    )
    lane_type = LANE_TYPE_BY_USE[lane.use]
    return build_element("lane", *widths, *materials, *speeds, id=lane_id, type=lane_type)


def _iter_profile(
    tag: str, station_attribute: str, stations: FloatArray, values: FloatArray
) -> Iterator[Element]:
    """Yield the `tag` elements of a piecewise linear approximation of `values` at `stations`."""
    for start_index, end_index in pairwise(
        select_breakpoints(stations, values, GEOMETRY_TOLERANCE)
    ):
        slope = (values[end_index] - values[start_index]) / (
            stations[end_index] - stations[start_index]
        )
        start_attributes = {station_attribute: stations[start_index]}
        yield build_element(tag, **start_attributes, a=values[start_index], b=slope, c=0, d=0)


def _find_change_indices(values: FloatArray) -> list[int]:
    """Return index 0 and every index at which `values` differs from the previous value."""
    return np.flatnonzero(np.diff(values, prepend=np.inf)).tolist()
