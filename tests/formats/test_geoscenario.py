"""Tests for the Lanelet2 and GeoScenario readers."""

import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.formats.loader import read_source
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap

# Tabulated WGS 84 values at 45° north.
METERS_PER_DEGREE_LATITUDE = 111_131.78
METERS_PER_DEGREE_LONGITUDE = 78_846.84


class OsmBuilder:
    """Builds an OSM file from points in meters. Untagged nodes at one position are shared."""

    def __init__(self):
        self.elements = []
        self.node_ids = {}

    def add_element(self, kind, attributes, children, tags):
        children += "".join(f'<tag k="{key}" v="{value}"/>' for key, value in tags.items())
        self.elements.append(f'<{kind} id="{len(self.elements)}" {attributes}>{children}</{kind}>')
        return len(self.elements) - 1

    def add_node(self, x, y, **tags):
        if tags or (x, y) not in self.node_ids:
            latitude = 45 + y / METERS_PER_DEGREE_LATITUDE
            longitude = 7 + x / METERS_PER_DEGREE_LONGITUDE
            attributes = f'lat="{latitude:.11f}" lon="{longitude:.11f}"'
            self.node_ids[x, y] = self.add_element("node", attributes, "", tags)
        return self.node_ids[x, y]

    def add_way(self, *points, **tags):
        """Add a way through `points`, each (x, y) or (x, y, node tags)."""
        node_ids = (
            self.add_node(*point[:2], **(point[2] if point[2:] else {})) for point in points
        )
        references = "".join(f'<nd ref="{node_id}"/>' for node_id in node_ids)
        return self.add_element("way", "", references, tags)

    def add_lanelet(self, left, right, attributes="", **tags):
        sides = {"left": self.add_way(*left), "right": self.add_way(*right)}
        members = "".join(
            f'<member type="way" ref="{way_id}" role="{side}"/>' for side, way_id in sides.items()
        )
        return self.add_element("relation", attributes, members, {"type": "lanelet"} | tags)

    def write(self, path):
        path.parent.mkdir(exist_ok=True)
        path.write_text("<osm>\n" + "\n".join(self.elements) + "</osm>")
        return path


def build_fork_map():
    """Build an eastbound road that splits into a straight lane and a detour through y = 30 m."""
    road = OsmBuilder()
    road.add_node(0, 0)
    road.add_lanelet([(50, 2), (0, 2)], [(0, -2), (20, -2), (50, -2)], speed_limit="20 mph")
    road.add_lanelet([(150, 2), (50, 2)], [(150, -2), (50, -2)], speed_limit="36")
    road.add_lanelet([(50, 2), (100, 32), (150, 2)], [(50, -2), (100, 28), (150, -2)])
    road.add_lanelet([(150, 2), (200, 2)], [(150, -2), (200, -2)])
    return road


@pytest.fixture
def scenario(tmp_path):
    build_fork_map().write(tmp_path / "maps/fork.osm")
    builder = OsmBuilder()
    builder.add_node(5, 9, gs="globalconfig", lanelet="maps/fork.osm", timeout=40, version="2.0")
    builder.add_node(0, 0, gs="origin")
    builder.read = lambda: read_source(builder.write(tmp_path / "cases/case.gs.osm"))
    return builder


def test_border_roles_determine_direction_and_shared_nodes_determine_successors(tmp_path):
    road = build_fork_map()
    road.add_lanelet([(0, 9), (50, 9)], [(0, 12), (50, 12)], one_way="no")
    road.add_lanelet([(0, -3), (50, -3)], [(0, -5), (50, -5)], subtype="walkway")
    road.add_lanelet([(0, 0), (9, 0)], [(0, 1), (9, 1)], 'action="delete"')
    lanes = read_source(road.write(tmp_path / "map.osm")).lanes
    expected_x = [(0, 50), (50, 150), (50, 150), (150, 200), (50, 0), (0, 50), (0, 50)]
    endpoint_x = [lane.centerline[[0, -1], 0] for lane in lanes]
    np.testing.assert_allclose(endpoint_x, expected_x, atol=0.01)
    np.testing.assert_allclose(lanes[0].left[:, 1], 2, atol=0.01)
    assert [lane.successors for lane in lanes[:4]] == [(1, 2), (3,), (3,), ()]
    assert [lane.use for lane in lanes] == ["driving"] * 6 + ["other"]
    np.testing.assert_allclose([lane.speed_limit[0] for lane in lanes[:3]], [8.9408, 10, np.nan])


@pytest.mark.parametrize(("via", "expected_max_y"), [((80, 0), 0), ((100, 30), 30)])
def test_route_passes_through_every_waypoint(scenario, via, expected_max_y):
    scenario.add_node(10, 0, gs="vehicle", btype="SDV", route="r", yaw=350)
    scenario.add_way(via, (190, 0), gs="route", name="r")
    source = scenario.read()
    preprocessed_map = PreprocessedMap(source)
    [recording] = preprocessed_map.recordings
    origin = preprocessed_map.origin
    assert recording.track.ego and not recording.is_goal_unreachable
    assert recording.track.heading[0] % (2 * np.pi) == pytest.approx(np.radians(10))
    max_y = recording.centerline.table[:, 1].max() + origin[1]
    assert max_y == pytest.approx(expected_max_y, abs=1)
    goal_pose = recording.centerline.interpolate_pose(recording.goal_arc_length)
    np.testing.assert_allclose(goal_pose[:2] + origin[:2], [190, 0], atol=0.5)
    assert "1 behavior tree of vehicles, replaced by the controller" in source.ignored


def test_off_lane_waypoint_is_reported_after_an_archive_round_trip(scenario, tmp_path):
    scenario.add_node(10, 0, gs="vehicle", btype="SDV", route="r")
    scenario.add_way((100, -40), (190, 0), gs="route", name="r")
    sf3d.save_source(scenario.read(), path := tmp_path / "saved.npz")
    ignored_features = PreprocessedMap(read_source(path)).ignored_features
    assert "1 unreachable goal" in ignored_features


def test_paths_trajectories_and_objects_match_closed_form_solutions(scenario):
    scenario.add_node(0, 0, gs="vehicle", name="car", btype="PV", path="p")
    scenario.add_way(
        (0, 0, {"agentspeed": 0}), (50, 0, {"agentspeed": 36}), (90, 0), gs="path", name="p"
    )
    scenario.add_node(0, 0, gs="pedestrian", name="pedestrian", btype="TP", trajectory="t")
    scenario.add_way((60, -5, {"time": 2}), (60, 5, {"time": 7}), gs="trajectory", name="t")
    scenario.add_way((70, 3), (76, 3), (76, 5), (70, 5), gs="staticobject", name="container")
    scenario.add_node(75, 15, gs="egostart", name="ego")
    for order, x in ((2, 190), (1, 160)):
        scenario.add_node(x, 0, gs="egogoal", order=order)
    ego, car, pedestrian, container = scenario.read().tracks

    expected_x = np.where(car.time < 10, car.time**2 / 2, 10 * car.time - 50)
    np.testing.assert_allclose(car.position[:, 0], expected_x, atol=0.01)
    assert car.time[-1] == pytest.approx(14, abs=0.01)
    np.testing.assert_allclose([pedestrian.time, pedestrian.speed], [[2, 7], [2, 2]], atol=0.01)
    assert pedestrian.heading == pytest.approx(np.pi / 2, abs=1e-3)
    np.testing.assert_allclose(
        [*container.position[0, :2], container.length, container.width], [73, 4, 6, 2], 1e-3
    )
    assert ego.ego and ego.heading == pytest.approx(np.arctan2(30, 50), abs=0.01)
    np.testing.assert_allclose([ego.via[0], ego.goal], [[160, 0], [190, 0]], atol=0.01)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"gs": "trigger", "apath": "p"}, "trigger with `apath`"),
        ({"gs": "vehicle", "btype": "SDV", "route": "q"}, "refers to the route 'q'"),
        ({"gs": "vehicle", "path": "p"}, "requires the tag `speed`"),
        ({"gs": "vehicle", "path": "p", "speed": 9, "cycles": 2}, "`cycles`"),
        ({"gs": "pedestrian", "path": "p", "collision_vehicle_vid": 1}, "collision_vehicle_vid"),
        ({"gs": "vehicle", "path": "p", "speed": "[20:30]"}, "requires a number"),
    ],
)
def test_unsupported_motion_error_includes_the_line_number(scenario, tags, message):
    scenario.add_node(1, 1, **tags)
    scenario.add_way((0, 0), (9, 0), gs="path", name="p")
    with pytest.raises(sf3d.InputError, match=f"case.gs.osm, line 4: .*{message}"):
        scenario.read()
