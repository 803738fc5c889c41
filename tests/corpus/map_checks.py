"""Comparisons of imported maps and logs with values that ElementTree reads from the same file."""

from collections import defaultdict
from xml.etree import ElementTree

import numpy as np
import pytest

import sf3d_jax as sf3d

# The WGS 84 ellipsoid.
SEMI_MAJOR_AXIS = 6_378_137.0  # m
ECCENTRICITY_SQUARED = 6.69437999014e-3


def import_source(path):
    """Read the file's only scene, and also preprocess it for simulation as `sf3d inspect` does."""
    [source] = sf3d.read_sources(path)
    assert sf3d.inspect_scene(path).actors == len(source.tracks)
    return source


def get_floats(element, *names):
    return [float(element.get(name)) for name in names]


def evaluate_cubic(records, station):
    """Evaluate OpenDRIVE's piecewise cubic `records` at `station` (m); 0 before the first."""
    records = [record for record in records if float(record.get("s")) <= station]
    if not records:
        return 0.0
    start_station, *coefficients = get_floats(records[-1], "s", "d", "c", "b", "a")
    return np.polyval(coefficients, station - start_station)


def compute_distance_to_polylines(point, polylines):
    start_points = np.concatenate([polyline[:-1] for polyline in polylines])
    segments = np.concatenate([np.diff(polyline, axis=0) for polyline in polylines])
    fractions = ((point - start_points) * segments).sum(1) / (segments**2).sum(1).clip(1e-12)
    return np.linalg.norm(
        start_points + fractions.clip(0, 1)[:, None] * segments - point, axis=1
    ).min()


def check_opendrive(path):
    source = import_source(path)
    root = ElementTree.parse(path).getroot()
    assert source.format == "OpenDRIVE {revMajor}.{revMinor}".format_map(root.find("header").attrib)
    lanes_by_road = defaultdict(list)
    for lane in source.lanes:
        lanes_by_road[lane.name.partition("/")[0]].append(lane)
    for road in root.iter("road"):
        lanes = lanes_by_road[road.get("id")]
        elements = {
            element: f"{road.get('id')}/{element.get('id')}"
            for element in road.iter("lane")
            if any(any(get_floats(width, *"abcd")) for width in element.iter("width"))
        }
        assert {lane.name for lane in lanes} == set(elements.values())
        driving_names = {
            name for element, name in elements.items() if element.get("type") == "driving"
        }
        assert driving_names <= {lane.name for lane in lanes if lane.use == "driving"}
        frictions = {float(material.get("friction")) for material in road.iter("material")}
        assert {value for lane in lanes for value in lane.friction} | {1} == frictions | {1}
        check_reference_line(road, lanes)


def check_reference_line(road, lanes):
    """Check that a lane border passes through each geometry's start point plus the lane offset."""
    borders = [border for lane in lanes for border in (lane.left, lane.right)]
    for geometry in road.iter("geometry"):
        station, x, y, heading = get_floats(geometry, "s", "x", "y", "hdg")
        offset, height, roll = (
            evaluate_cubic(road.iter(tag), station)
            for tag in ("laneOffset", "elevation", "superelevation")
        )
        lateral_axis = [
            -np.sin(heading) * np.cos(roll),
            np.cos(heading) * np.cos(roll),
            np.sin(roll),
        ]
        expected = np.array([x, y, height]) + offset * np.array(lateral_axis)
        assert compute_distance_to_polylines(expected, borders) < 0.01, (road.get("id"), station)


def read_points(element, pattern):
    points = element.iterfind(pattern)
    return np.array([[float(point.findtext(axis)) for axis in "xy"] for point in points])


def check_commonroad(path):
    source = import_source(path)
    root = ElementTree.parse(path).getroot()
    assert source.format == f"CommonRoad {root.get('commonRoadVersion')}"
    for lane, lanelet in zip(source.lanes, root.findall("lanelet"), strict=True):
        assert lane.name == lanelet.get("id")
        np.testing.assert_array_equal(lane.left[:, :2], read_points(lanelet, "leftBound/point"))
        np.testing.assert_array_equal(lane.right[:, :2], read_points(lanelet, "rightBound/point"))
        for point, height in zip(lanelet.iterfind("leftBound/point"), lane.left[:, 2], strict=True):
            assert height == float(point.findtext("z", height))
        successors = {source.lanes[index].name for index in lane.successors}
        assert successors >= {link.get("ref") for link in lanelet.iterfind("successor")}
    actors = root.findall("*[initialState]")
    assert len(source.tracks) == len(actors)
    tracks = {track.name: track for track in source.tracks}
    for actor in actors:
        track = tracks[actor.get("id")]
        assert (track.motion == "planned") == (actor.tag == "planningProblem")
        states = [actor.find("initialState"), *actor.iterfind("trajectory/state")]
        time_steps = np.array([float(state.findtext("time/exact")) for state in states])
        np.testing.assert_allclose(track.time, time_steps * float(root.get("timeStepSize")))
        # An uncertain position is a region with a center.
        positions = [read_points(state, "position//*[x]")[0] for state in states]
        np.testing.assert_allclose(track.position[:, :2], positions, atol=1e-6)
        if (rectangle := actor.find("shape/rectangle")) is not None:
            size = [float(rectangle.findtext(name)) for name in ("length", "width")]
            assert [track.length, track.width] == pytest.approx(size)


def read_tags(element):
    return {tag.get("k"): tag.get("v") for tag in element.iterfind("tag")}


def project_node(node, origin):
    """Return the meters east and north of `origin`, by the ellipsoid's radii at mid-latitude."""
    (latitude, longitude), (origin_latitude, origin_longitude) = (
        np.radians(get_floats(element, "lat", "lon")) for element in (node, origin)
    )
    mid_latitude = (latitude + origin_latitude) / 2
    scale = 1 - ECCENTRICITY_SQUARED * np.sin(mid_latitude) ** 2
    east_offset = (
        SEMI_MAJOR_AXIS / scale**0.5 * np.cos(mid_latitude) * (longitude - origin_longitude)
    )
    north_offset = (
        SEMI_MAJOR_AXIS * (1 - ECCENTRICITY_SQUARED) / scale**1.5 * (latitude - origin_latitude)
    )
    return np.array([east_offset, north_offset])


def read_lanelets(root):
    return {
        relation.get("id"): relation
        for relation in root.iter("relation")
        if read_tags(relation).get("type") == "lanelet" and relation.get("action") != "delete"
    }


def check_lanelet2(path):
    source = import_source(path)
    root = ElementTree.parse(path).getroot()
    nodes, ways = ({item.get("id"): item for item in root.iter(tag)} for tag in ("node", "way"))
    lanelets = read_lanelets(root)
    # A two-way lanelet gives a second lane with swapped borders; this keeps the first.
    lanes = {lane.name: lane for lane in reversed(source.lanes)}
    assert lanes.keys() == lanelets.keys()
    for name, lanelet in lanelets.items():
        for side in ("left", "right"):
            way = ways[lanelet.find(f"member[@role='{side}']").get("ref")]
            points = [
                project_node(nodes[ref.get("ref")], root.find("node")) for ref in way.iter("nd")
            ]
            expected_length = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
            border = getattr(lanes[name], side)[:, :2]
            length = np.linalg.norm(np.diff(border, axis=0), axis=1).sum()
            assert length == pytest.approx(expected_length, rel=0.01), (name, side)


def check_geoscenario(path):
    source = import_source(path)
    root = ElementTree.parse(path).getroot()
    nodes_by_role = defaultdict(list)
    for node in root.iter("node"):
        nodes_by_role[read_tags(node).get("gs")].append(node)
    [config] = nodes_by_role["globalconfig"]
    [origin] = nodes_by_role["origin"]
    map_name = read_tags(config)["lanelet"]
    [map_path] = (file for parent in path.parents for file in parent.glob(map_name))
    assert {lane.name for lane in source.lanes} == read_lanelets(ElementTree.parse(map_path)).keys()
    actors = nodes_by_role["egostart"] + nodes_by_role["vehicle"] + nodes_by_role["pedestrian"]
    start_points = sorted(track.position[0, :2].tolist() for track in source.tracks)
    expected_starts = sorted(project_node(actor, origin).tolist() for actor in actors)
    np.testing.assert_allclose(start_points, expected_starts, atol=0.01)
