"""Tests for the CommonRoad reader, with scenarios built as XML strings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sf3d_jax.errors import InputError
from sf3d_jax.formats.loader import read_sources


def build_tag(name, *content, **attributes):
    attribute_text = "".join(f' {key}="{value}"' for key, value in attributes.items())
    return f"<{name}{attribute_text}>{''.join(map(str, content))}</{name}>"


def build_point(*values, name="point"):
    return build_tag(name, *map(build_tag, "xyz", values, strict=False))


def build_lanelet(lanelet_id, *children, left=((0, 2), (10, 2)), right=((0, -2), (10, -2))):
    sides = {"leftBound": left, "rightBound": right}
    bounds = [
        build_tag(side, *(build_point(*xyz) for xyz in points)) for side, points in sides.items()
    ]
    return build_tag("lanelet", *bounds, *children, id=lanelet_id)


def build_value(name, value):
    """Build an interval if `value` is a tuple, otherwise an exact value."""
    if isinstance(value, tuple):
        return build_tag(
            name, *map(build_tag, ("intervalStart", "intervalEnd"), value, strict=True)
        )
    return build_tag(name, build_tag("exact", value))


def build_state(position, name="initialState", time=0, **values):
    children = [build_value(key, value) for key, value in {"time": time, **values}.items()]
    return build_tag(name, build_tag("position", position), *children)


def build_rectangle(length, width, *children):
    return build_tag("rectangle", build_tag("length", length), build_tag("width", width), *children)


def build_polygon(*corners):
    return build_tag("polygon", *(build_point(*corner) for corner in corners))


def build_obstacle(*elements, name="dynamicObstacle", kind="car", shape=build_rectangle(4, 2)):
    return build_tag(name, build_tag("type", kind), build_tag("shape", shape), *elements, id=7)


def build_problem(*regions):
    position = build_tag("position", *regions) if regions else ""
    goal = build_tag("goalState", position, build_value("time", (5, 9)))
    state = build_state(build_point(1, 0), orientation=0.1, velocity=8)
    return build_tag("planningProblem", state, goal, id=9)


def build_sign(sign_id, code, *values):
    children = [build_tag("additionalValue", value) for value in values]
    element = build_tag("trafficSignElement", build_tag("trafficSignID", code), *children)
    return build_tag("trafficSign", element, id=sign_id)


ORIGIN_STATE = build_state(build_point(0, 0))


@pytest.fixture(scope="module")
def read_scenario(tmp_path_factory):
    path = tmp_path_factory.mktemp("commonroad") / "my scène.xml"

    def write_and_read(*elements, version="2020a", time_step=0.2):
        text = build_tag("commonRoad", *elements, commonRoadVersion=version, timeStepSize=time_step)
        path.write_text(text)
        (source,) = read_sources(path)
        return source

    return write_and_read


def test_lanelet_borders_and_elevations_are_preserved(read_scenario):
    left_border, right_border = [(0, 2, 5), (10, 2, 6)], [(0, -2, 4), (10, -2, 5)]
    source = read_scenario(build_lanelet(1, left=left_border, right=right_border), build_lanelet(2))
    assert (source.name, source.format, source.ignored) == ("my scène", "CommonRoad 2020a", ())
    assert_allclose([source.lanes[0].left, source.lanes[0].right], [left_border, right_border])
    assert_allclose(source.lanes[1].centerline, [[0, 0, 0], [10, 0, 0]])


def test_unequal_borders_are_resampled_and_missing_z_is_interpolated(read_scenario):
    (lane,) = read_scenario(build_lanelet(1, left=[(0, 2, 0), (5, 3), (10, 2, 2)])).lanes
    assert_allclose(lane.left, [[0, 2, 0], [5, 3, 1], [10, 2, 2]])
    assert_allclose(lane.right[1], [5, -2, 0])


def test_successor_and_predecessor_links_are_merged_and_dangling_links_are_reported(read_scenario):
    links = build_tag("successor", ref=20), build_tag("successor", ref=99)
    last_lanelet = build_lanelet(10, build_tag("predecessor", ref=30))
    source = read_scenario(build_lanelet(30, *links), build_lanelet(20), last_lanelet)
    assert [lane.successors for lane in source.lanes] == [(1, 2), (), ()]
    assert source.ignored == ("1 link to a missing lanelet",)


def test_lanelet_type_and_users_determine_lane_use(read_scenario):
    children = [build_tag("laneletType", kind) for kind in ("highway", "shoulder", "sidewalk")]
    children += [build_tag("userOneWay", user) for user in ("vehicle", "bicycle", "pedestrian")]
    lanes = read_scenario(*map(build_lanelet, range(6), children, strict=True)).lanes
    assert [lane.use for lane in lanes] == ["driving", "paved", "other"] * 2


def test_speed_limit_is_the_minimum_over_elements_and_signs(read_scenario):
    references = [build_tag("trafficSignRef", ref=sign_id) for sign_id in (5, 6, 7)]
    lanelets = build_lanelet(1, build_tag("speedLimit", 27.5)), build_lanelet(2, *references)
    signs = build_sign(5, "274", 14), build_sign(6, "R2-1", 11), build_sign(7, "275", 3)
    source = read_scenario(*lanelets, build_lanelet(3), *signs)
    assert_allclose([lane.speed_limit[0] for lane in source.lanes], [27.5, 11, np.nan])
    assert source.ignored == ("1 traffic sign other than speed limits",)


@pytest.mark.parametrize(("version", "name"), [("2018b", "obstacle"), ("2020a", "dynamicObstacle")])
def test_steps_convert_to_seconds_and_intervals_to_midpoints(read_scenario, version, name):
    region = build_rectangle(1, 1, build_point(4, 1, name="center"))
    final_state = build_state(region, "state", 5, orientation=(0.1, 0.3), velocity=(9, 13))
    initial_state = build_state(build_point(0, 0, 3), time=3, orientation=0, velocity=10)
    elements = build_tag("role", "dynamic"), initial_state, build_tag("trajectory", final_state)
    (track,) = read_scenario(build_obstacle(*elements, name=name), version=version).tracks
    assert (track.kind, track.motion, track.length, track.width) == ("vehicle", "recorded", 4, 2)
    assert_allclose(track.position, [[0, 0, 3], [4, 1, np.nan]])
    assert_allclose([track.time, track.heading, track.speed], [[0.6, 1], [0, 0.2], [10, 11]])


def test_missing_heading_and_speed_are_estimated_from_positions(read_scenario):
    states = [build_state(build_point(0, y), "state", i) for i, y in enumerate([1, 2, 2, 2], 1)]
    circle = build_tag("circle", build_tag("radius", 0.3))
    trajectory = build_tag("trajectory", *states)
    pedestrian = build_obstacle(ORIGIN_STATE, trajectory, kind="pedestrian", shape=circle)
    (track,) = read_scenario(pedestrian).tracks
    assert (track.kind, track.length, track.width) == ("pedestrian", 0.6, 0.6)
    assert_allclose(track.heading, np.pi / 2)
    assert_allclose(track.speed, [5, 5, 2.5, 0, 0])


def test_point_mass_velocity_is_in_the_map_frame(read_scenario):
    state = build_state(build_point(0, 0), velocity=-3, velocityY=4)
    (track,) = read_scenario(build_obstacle(state)).tracks
    assert_allclose([track.speed[0], track.heading[0]], [5, np.arctan2(4, -3)])


def test_shape_offset_rotates_with_the_obstacle(read_scenario):
    shape = build_polygon((-1, -1), (4, -1), (4, 1), (-1, 1))
    state = build_state(build_point(10, 0), orientation=np.pi / 2)
    (track,) = read_scenario(build_obstacle(state, shape=shape)).tracks
    assert_allclose([track.length, track.width, *track.position[0, :2]], [5, 2, 10, 1.5])


@pytest.mark.parametrize(
    "shape",
    [
        build_polygon((0, 0), (8, 6), (5, 10), (-3, 4)),
        build_rectangle(
            10, 5, build_tag("orientation", np.arctan2(3, 4)), build_point(2.5, 5, name="center")
        ),
    ],
    ids=["polygon", "rectangle"],
)
@pytest.mark.parametrize("name", ["staticObstacle", "obstacle"])
def test_static_obstacle_uses_the_minimum_area_bounding_box(read_scenario, shape, name):
    role = build_tag("role", "static") if name == "obstacle" else ""
    state = build_state(build_point(100, 0), orientation=0)
    obstacle = build_obstacle(role, state, name=name, kind="constructionZone", shape=shape)
    (track,) = read_scenario(obstacle).tracks
    assert (track.motion, track.kind, track.speed[0]) == ("standing", "other", 0)
    assert_allclose([track.length, track.width, track.heading[0]], [10, 5, np.arctan2(3, 4)])
    assert_allclose(track.position[0, :2], [102.5, 5])


@pytest.mark.parametrize(
    ("regions", "expected_goal"),
    [
        ([build_rectangle(2, 2, build_point(7, 1, name="center"))], [7, 1]),
        ([build_tag("circle", build_tag("radius", 2), build_point(6, -1, name="center"))], [6, -1]),
        ([build_polygon((0, 0), (1, 0), (2, 0), (6, 0), (6, 2), (0, 2), (0, 0))], [3, 1]),
        ([build_tag("lanelet", ref=1), build_tag("lanelet", ref=1)], [5, 0]),
        ([], None),
    ],
)
def test_planning_problem_is_the_first_track_with_the_region_center_as_goal(
    read_scenario, regions, expected_goal
):
    road = build_lanelet(1, left=[(0, 2), (1, 2), (10, 2)], right=[(0, -2), (1, -2), (10, -2)])
    ego, obstacle = read_scenario(
        road, build_obstacle(ORIGIN_STATE), build_problem(*regions)
    ).tracks
    assert (ego.ego, ego.motion, ego.speed[0], obstacle.ego) == (True, "planned", 8, False)
    assert ego.goal is None if expected_goal is None else np.allclose(ego.goal, expected_goal)


def test_ignored_elements_are_counted(read_scenario):
    state = build_state(build_point(0, 0), acceleration=1)
    actor = build_obstacle(state, build_tag("occupancySet"))
    boundary = build_obstacle(ORIGIN_STATE, name="staticObstacle", kind="roadBoundary")
    unsupported_elements = build_tag("trafficLight") * 2, build_tag("unknownTag"), boundary
    lanelet = build_lanelet(1, build_tag("stopLine"))
    source = read_scenario(lanelet, actor, *unsupported_elements, build_problem())
    assert set(source.ignored) == {
        "1 <acceleration> value of states",
        "1 <occupancySet> element of obstacles",
        "1 <unknownTag> element",
        "1 goal condition on <time>",
        "1 road boundary obstacle",
        "1 stop line",
        "2 traffic lights",
    }


TRAJECTORY_STATES = [
    build_state(build_point(step, 0), "state", step, orientation=0, velocity=5)
    for step in (1, 2, 3)
]


@given(st.data())
def test_result_is_independent_of_element_order(read_scenario, data):
    def shuffle_elements(*elements):
        return data.draw(st.permutations(elements))

    initial_state = build_state(build_point(0, 0), orientation=0, velocity=5)
    trajectory = build_tag("trajectory", *shuffle_elements(*TRAJECTORY_STATES))
    car = build_obstacle(*shuffle_elements(initial_state, trajectory))
    links = shuffle_elements(build_tag("successor", ref=2), build_tag("trafficSignRef", ref=5))
    lanelets = build_lanelet(1, *links), build_lanelet(2)
    problem = build_problem(build_tag("lanelet", ref=2))
    source = read_scenario(*shuffle_elements(*lanelets, car, build_sign(5, "274", 14), problem))
    (lane,) = (lane for lane in source.lanes if lane.name == "1")
    assert [source.lanes[index].name for index in lane.successors] == ["2"]
    assert lane.speed_limit[0] == 14
    assert_allclose(source.tracks[0].goal, [5, 0])
    assert_allclose(source.tracks[1].position[:, 0], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_lanelet(1) * 2, "my scène.xml, line 1: <lanelet> requires a unique `id`"),
        (build_lanelet(1, left=[(0, 0)]), "<leftBound> requires at least 2 points"),
        (
            build_lanelet(1, left=[(0, 0), ("1,5", 0)]),
            "<x> requires a number as its text, got '1,5'",
        ),
        (build_lanelet(1, left=[(0, 0), ("nan", 0)]), "<x> requires a number"),
        (build_lanelet(1, left=[(0, 0), (1e308, 0)]), "from the origin"),
        (build_obstacle(), "requires a <initialState>"),
        (build_obstacle(build_state("")), "<position> requires a point"),
        (build_obstacle(ORIGIN_STATE, shape=""), "<shape> requires a <rectangle>"),
        (build_obstacle(ORIGIN_STATE, shape=build_rectangle(-4, 2)), "negative size"),
        (
            build_obstacle(
                build_state(build_point(0, 0), time=1), build_tag("trajectory", *TRAJECTORY_STATES)
            ),
            "non-increasing times after 0.2",
        ),
        (build_problem(build_tag("lanelet", ref=4)), "lanelet '4', which is not in the file"),
        ("", "contains no lane"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_scenario_error_includes_the_reason(read_scenario, content, message):
    with pytest.raises(InputError, match=message):
        read_scenario(content)


def test_unsupported_version_or_zero_time_step_is_rejected(read_scenario):
    with pytest.raises(InputError, match="has version '2017a'; expected 2018b or 2020a"):
        read_scenario(build_lanelet(1), version="2017a")
    with pytest.raises(InputError, match="positive `timeStepSize`, got 0"):
        read_scenario(build_lanelet(1), time_step=0)
