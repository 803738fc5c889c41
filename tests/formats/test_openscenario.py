"""Tests of OpenSCENARIO parsing: positions, parameters, variants and invalid input."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from helpers.openscenario_builders import (
    build_act,
    build_catalog_reference,
    build_entity_condition,
    build_event,
    build_friction_action,
    build_joint_distribution,
    build_lane_position,
    build_nested_elements,
    build_parameter_declarations,
    build_position,
    build_private_action,
    build_range,
    build_range_distribution,
    build_route_action,
    build_set_distribution,
    build_speed_action,
    build_state_condition,
    build_teleport_action,
    build_time_condition,
    build_trajectory,
    build_vehicle,
    write_catalog,
    write_map,
    write_scenario,
    write_variation,
)
from sf3d_jax.errors import InputError
from sf3d_jax.formats.openscenario.reader import OpenScenarioFile
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.openscenario.variants import VariantSpace
from sf3d_jax.tasks.registry import create_task
from sf3d_jax.tasks.scenarios.registry import resolve_family
from sf3d_jax.workflows.inspect import inspect_scene


def build_ego_init(s=10, speed=10):
    return {"Ego": [build_teleport_action(build_lane_position(-1, s)), build_speed_action(speed)]}


def parse_variant(path, **assignments):
    return OpenScenarioFile(path).parse_variant(assignments)


def get_error_message(path):
    with pytest.raises(InputError) as error_info:
        inspect_scene(path)
    message = str(error_info.value)
    assert "\n" not in message and len(message) < 600
    return message


def compute_turn_point(s, t):
    """Return the world point at (`s`, `t`) on road 3, a left turn with a radius of 100 m."""
    return 500 + 100j - 1j * (100 - t) * np.exp(1j * s / 100)


def build_route_position(s):
    action = build_route_action(build_lane_position(-1, 490), build_lane_position(-1, 9, 4))
    reference = build_nested_elements("RouteRef", action.find(".//Route"))
    coordinates = build_nested_elements("InRoutePosition/FromLaneCoordinates", pathS=s, laneId=-2)
    return build_position("Route", reference, coordinates)


def build_trajectory_position(curve, s):
    shape = build_nested_elements("Shape", curve)
    reference = build_nested_elements("TrajectoryRef/Trajectory", shape, name="curve", closed=False)
    return build_position("Trajectory", reference, s=s)


def build_circular_clothoid():
    start_position = build_position("World", x=0, y=0)
    return build_nested_elements("Clothoid", start_position, curvature=0.1, length=20)


def build_quarter_circle_nurbs():
    control_points = [
        build_nested_elements("ControlPoint", build_position("World", x=x, y=y), weight=weight)
        for x, y, weight in [(10, 0, 1), (10, 10, 0.5**0.5), (0, 10, 1)]
    ]
    knots = (build_nested_elements("Knot", value=index // 3) for index in range(6))
    return build_nested_elements("Nurbs", *control_points, *knots, order=3)


# Maps an entity name to its <Position>, expected point and expected heading.
POSITION_CASES = {
    "world": (build_position("World", x=3, y=4, h=1), 3 + 4j, 1),
    "road": (build_position("Road", roadId=3, s=50, t=-2), compute_turn_point(50, -2), 0.5),
    "lane": (build_lane_position(-2, 50, 3, offset=1), compute_turn_point(50, -4.25), 0.5),
    "oncoming lane": (build_lane_position(1, 50), 50 + 1.75j, math.pi),
    "relative heading": (
        build_lane_position(1, 50, 3, build_nested_elements("Orientation", h=1)),
        compute_turn_point(50, 1.75),
        1.5,
    ),
    "absolute heading": (
        build_lane_position(1, 0, 3, build_nested_elements("Orientation", h=1, type="absolute")),
        500 + 1.75j,
        1,
    ),
    "relative world": (
        build_position("RelativeWorld", entityRef="Ego", dx=1, dy=2),
        compute_turn_point(100, -1.75) + 1 + 2j,
        1,
    ),
    "relative object": (
        build_position("RelativeObject", entityRef="Ego", dx=1, dy=2),
        compute_turn_point(100, -1.75) + (1 + 2j) * np.exp(1j),
        1,
    ),
    "relative road": (
        build_position("RelativeRoad", entityRef="Ego", ds=-20, dt=-2),
        compute_turn_point(80, -3.75),
        0.8,
    ),
    "across the center lane": (
        build_position("RelativeLane", entityRef="Ego", dLane=1, ds=0),
        compute_turn_point(100, 1.75),
        1 + math.pi,
    ),
    "predecessor road": (
        build_position("RelativeLane", entityRef="Ego", dLane=-1, ds=-130),
        470 - 5.25j,
        0,
    ),
    "lane arc length": (
        build_position("RelativeLane", entityRef="Ego", dLane=0, dsLane=20.35),
        compute_turn_point(120, -1.75),
        1.2,
    ),
    "route": (build_route_position(60), compute_turn_point(50, -5.25), 0.5),
    "clothoid": (
        build_trajectory_position(build_circular_clothoid(), 10),
        10j - 10j * np.exp(1j),
        1,
    ),
    "nurbs": (
        build_trajectory_position(build_quarter_circle_nurbs(), 5),
        10 * np.exp(0.5j),
        0.5 + math.pi / 2,
    ),
}


def test_each_position_type_resolves_to_its_analytic_pose(tmp_path):
    init_actions = {name: [build_teleport_action(case[0])] for name, case in POSITION_CASES.items()}
    init_actions["Ego"] = [build_teleport_action(build_lane_position(-1, 100, 3))]
    states = parse_variant(write_scenario(tmp_path, init_actions)).initial_states
    assert states[0].entity.name == "Ego"
    for state, (name, (_, point, heading)) in zip(states[1:], POSITION_CASES.items(), strict=True):
        actual = state.pose.point, state.pose.heading
        assert actual == pytest.approx((point, heading), abs=3e-3), name


def test_world_position_is_matched_to_a_lane_and_the_ego_does_not_face_a_dead_end(tmp_path):
    point = compute_turn_point(30, -5)
    init_actions = {
        "Ego": [build_teleport_action(build_lane_position(1, 5))],
        "target": [
            build_teleport_action(build_position("World", x=point.real, y=point.imag, h=0.3))
        ],
    }
    variant = parse_variant(write_scenario(tmp_path, init_actions))
    ego, target = variant.initial_states
    lanes = [(entry.road_id, entry.lane_id) for entry in target.lane_sequence]
    assert lanes == [("1", -2), ("3", -2), ("4", -2)]
    assert target.arc_length == pytest.approx(530, abs=1e-3)
    assert ego.pose.heading == 0 and "face along s" in variant.notes[0]


def test_route_skips_passed_waypoints_and_sets_the_default_heading(tmp_path):
    init_actions = {
        "Ego": [
            build_teleport_action(build_lane_position(-1, 300)),
            build_route_action(build_lane_position(-1, 0), build_lane_position(-1, 9, 4)),
        ],
        "against traffic": [
            build_teleport_action(build_lane_position(-2, 50, 3)),
            build_route_action(build_lane_position(-2, 10)),
        ],
        "unplaced": [],
    }
    variant = parse_variant(write_scenario(tmp_path, init_actions))
    states = variant.initial_states
    road_ids = [[entry.road_id for entry in state.lane_sequence] for state in states[:2]]
    assert road_ids == [list("134"), list("431")]
    assert states[1].pose.heading == pytest.approx(0.5 + math.pi)
    assert "Not simulated, because no action sets a position: unplaced." in variant.notes


def test_expressions_catalog_references_and_assignments_are_evaluated(tmp_path):
    vehicle = build_vehicle("long", "${$size * 2}", 1, build_parameter_declarations(size=1))
    write_catalog(tmp_path, vehicle)
    declarations = build_parameter_declarations(
        kph=72, speed="${$kph / 3.6}", model="long", id="-1"
    )
    expression = "${pow(2, 3) + floor($speed % 7) - -$id * sqrt(4) + round(0.6)}"
    objects = {"Ego": build_catalog_reference("$model", size="${$kph / 24}")}
    init_actions = build_ego_init(expression, "$speed")
    path = write_scenario(tmp_path, init_actions, declarations=declarations, entity_objects=objects)
    [state] = parse_variant(path).initial_states
    assert (state.speed, state.pose.point.real, state.entity.size[0]) == (20, 8 + 6 - 2 + 1, 6)
    assert parse_variant(path, kph=36).initial_states[0].speed == 10


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("${__import__('os').mkdir('created')}", "may contain only"),
        ("${().__class__}", "may contain only"),
        ("${9 ** 9 ** 9 ** 9}", "'inf'"),
        ("${1 / 0}", "'inf'"),
        ("${'a' * 1000000000}", "mixes strings"),
        ("${" + "(" * 500 + "1" + ")" * 500 + "}", "is not a valid expression"),
        ("${" + "1+" * 5000 + "1}", "longer than"),
        ("${$sped}", "did you mean 'speed'"),
        ("$speed + 1", "not declared"),
        ("1,5", "requires a number"),
    ],
    ids=range(10),
)
def test_unsafe_or_invalid_expression_is_rejected_with_its_line_number(
    tmp_path, monkeypatch, expression, expected
):
    monkeypatch.chdir(tmp_path)
    declarations = build_parameter_declarations(speed=1)
    path = write_scenario(tmp_path, build_ego_init(speed=expression), declarations=declarations)
    lines = path.read_text().splitlines()
    line_number = next(number for number, line in enumerate(lines, 1) if "AbsoluteT" in line)
    message = get_error_message(path)
    assert f"line {line_number}: <AbsoluteTargetSpeed>" in message and expected in message
    assert not Path("created").exists()


@pytest.mark.parametrize("name", ["scenario.xosc", "catalogs/all.xosc", "map.xodr"])
def test_xml_entity_expansion_is_rejected_in_every_file(tmp_path, name):
    write_catalog(tmp_path, build_vehicle("car"))
    objects = {"Ego": build_catalog_reference("car")}
    path = write_scenario(tmp_path, build_ego_init(), entity_objects=objects)
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(12))
    body = '<OpenSCENARIO><a b="&e12;"/></OpenSCENARIO>'
    (tmp_path / name).write_text(f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]>{body}')
    assert f"{name}: declares XML entities" in get_error_message(path)


@pytest.mark.parametrize(("depth", "expected"), [(1, "cyclically"), (15, "catalog references")])
def test_cyclic_and_exponential_catalog_references_are_rejected(
    tmp_path, monkeypatch, depth, expected
):
    monkeypatch.setattr("sf3d_jax.formats.openscenario.nodes.MAX_CATALOG_REFERENCES", 100)

    def build_reference(name):
        reference = build_nested_elements("TrajectoryRef", build_catalog_reference(name))
        return build_position("Trajectory", reference, s=0)

    leaf_trajectory = build_trajectory(
        (0, build_lane_position(-1, 0)), (1, build_lane_position(-1, 9)), name=str(depth)
    )
    target_names = [str(level + 1) for level in range(depth)] if depth > 1 else ["0"]
    trajectories = [
        build_trajectory(
            (0, build_reference(target_name)),
            (1, build_lane_position(-1, 9)),
            (2, build_reference(target_name)),
            name=str(level),
        )
        for level, target_name in enumerate(target_names)
    ]
    write_catalog(tmp_path, *trajectories, leaf_trajectory)
    path = write_scenario(tmp_path, {"Ego": [build_teleport_action(build_reference("0"))]})
    assert expected in get_error_message(path)


@pytest.mark.parametrize(
    ("action", "condition", "expected"),
    [
        (
            build_private_action("SynchronizeAction"),
            build_time_condition(1),
            "<SynchronizeAction> is not supported",
        ),
        (
            build_nested_elements("GlobalAction/TrafficAction"),
            build_time_condition(1),
            "<TrafficAction> is not supported",
        ),
        (
            build_private_action(
                "TeleportAction", build_lane_position(-1, 5), build_nested_elements("New")
            ),
            build_time_condition(1),
            "<New> is not supported",
        ),
        (
            build_teleport_action(build_position("Geo")),
            build_time_condition(1),
            "<GeoPosition> is not supported",
        ),
        (
            build_speed_action(1),
            build_entity_condition("Ego", "Angle"),
            "<AngleCondition> is not supported",
        ),
        (
            build_friction_action(0.3),
            build_time_condition(5),
            "changes the friction during the run",
        ),
        (
            build_speed_action(1),
            build_state_condition("event", "e", "endTransition"),
            "references the unknown event",
        ),
        (build_speed_action(1, relative_to="ego"), build_time_condition(1), "did you mean 'Ego'"),
        (
            build_teleport_action(build_lane_position(-4, 5)),
            build_time_condition(1),
            "which has lanes -3, -2, -1, 1",
        ),
        (
            build_teleport_action(build_lane_position(-1, 5, 4)),
            build_time_condition(1),
            "not on the entity's route",
        ),
        (
            build_route_action(build_lane_position(-1, 5, 2), build_lane_position(-1, 5, 4)),
            build_time_condition(1),
            "unreachable from the entity's lane",
        ),
    ],
    ids=range(11),
)
def test_unsupported_or_invalid_event_is_rejected_with_its_line_number(
    tmp_path, action, condition, expected
):
    act = build_act("Ego", build_event("first", condition, action))
    message = get_error_message(write_scenario(tmp_path, build_ego_init(), act))
    assert expected in message and "scenario.xosc, line " in message


def test_ignored_elements_are_reported_and_cyclic_initial_positions_are_rejected(tmp_path):
    light_action = build_private_action("AppearanceAction/LightStateAction")
    event = build_event("blink", build_time_condition(0), light_action, build_friction_action(0.3))
    path = write_scenario(tmp_path, build_ego_init(), build_act("Ego", event), road_path="map")
    inspection = inspect_scene(path)
    assert inspection.ignored == ["1 light or animation action", "1 weather description"]
    assert (inspection.lanes, inspection.actors, inspection.variants) == (16, 1, 1)
    assert parse_variant(path).friction_scale == 0.3
    init_actions = {
        name: [build_teleport_action(build_position("RelativeWorld", entityRef=anchor, dx=1, dy=1))]
        for name, anchor in ("ab", "ba")
    }
    assert "depends on itself" in get_error_message(write_scenario(tmp_path, init_actions))


@pytest.mark.parametrize(
    ("stop_condition", "expected"),
    [
        (build_time_condition("${100 / 8}", "rising", 2), 15),
        (build_state_condition("act", "Ego", "completeState", 5), 69),
        (None, 64),
        (build_entity_condition("Ego", "TraveledDistance", value=2000), 2000 / 4 + 61),
        (
            build_entity_condition(
                "Ego", "ReachPosition", build_position("World", x=307, y=400), tolerance=1
            ),
            125 + 61,
        ),
    ],
)
def test_default_duration_is_derived_from_the_stop_trigger(tmp_path, stop_condition, expected):
    ego_actions = [build_teleport_action(build_position("World", x=7, y=0)), build_speed_action(4)]
    act = build_act("Ego", build_event("e", build_time_condition(3)))
    path = write_scenario(tmp_path, {"Ego": ego_actions}, act, stop=stop_condition, road_path=None)
    config = create_task(load_config(scene=path, conditions=["mu0.5"])).config
    assert (config.duration, config.worlds) == (expected, 1)


def write_variation_files(directory, *axes, **options):
    """Write a parameterized scenario, a second map and a variation; return the variation's path."""
    constraints = {"greaterThan": 0, "lessThan": "${$speed * 2}"}, {"equalTo": 100}
    declarations = build_parameter_declarations(
        speed=10, s=(5, *constraints), road="map.xodr", friction=1
    )
    write_scenario(
        directory,
        build_ego_init("$s", "$speed"),
        stop=build_time_condition("${60 / $speed}"),
        declarations=declarations,
        road_path="$road",
    )
    write_map(directory / "far.xodr", 500_000)
    return write_variation(directory, *axes, **options)


def test_variants_are_the_combinations_that_satisfy_the_constraints_and_share_roads(tmp_path):
    path = write_variation_files(
        tmp_path,
        build_range_distribution("speed", 0.1, 0.3, 0.1),
        build_set_distribution("s", 0, 0.3, 0.5, 100),
        build_joint_distribution({"road": "far.xodr", "friction": 2}, {"road": "map.xodr"}),
    )
    task = create_task(load_config(scene=path, conditions=["mu0.5"], seed=0))
    valid_pairs = [(0.1, 100), (0.2, 0.3), (0.2, 100), (0.3, 0.3), (0.3, 0.5), (0.3, 100)]
    assert (task.config.worlds, task.config.duration, len(task.maps.maps)) == (12, 601, 2)
    assert "Excluded: 12 of the 24 variants, which violate a constraint." in task.notes
    actors = task.build_mixed_scene(np.arange(12)).actors
    origins = [task.maps.get_map(seed).origin[0] for seed in range(12)]
    expected_speed, expected_s = np.repeat(valid_pairs, 2, axis=0).T
    np.testing.assert_allclose(actors.speed[0], expected_speed, rtol=1e-6)
    actual_x = np.asarray(actors.position.x[0], float) + origins
    np.testing.assert_allclose(actual_x, expected_s + 1.4 + [500_000, 0] * 6, atol=1e-4)


def test_file_resolves_to_a_family_whose_version_depends_on_its_content(tmp_path):
    path = write_variation_files(
        tmp_path,
        build_set_distribution("speed", 3, 10),
        build_set_distribution("road", "map.xodr", "far.xodr"),
    )
    family = resolve_family(str(path))
    assert family.space.free_names == ("speed", "road", "friction", "grade", "water")
    assert "file_friction" in family.space.parameters and family.duration == 21
    values = family.space.read({"speed": [2, 10], "friction": 0.3, "grade": 5, "s": 6})
    assert family.space.compute_violation(values).tolist() == [1, 0]
    values = family.space.read({"speed": [4, 10], "friction": 0.3, "grade": 5})
    assert family.build_scene(values, np.zeros(2, int)).actors.speed.tolist() == [[4, 10]]
    durations = family.compute_durations(family.space.read({"speed": [0.5, 10], "s": 100}))
    assert durations.tolist() == [121, 7]
    with pytest.raises(InputError, match="stops at 60,000 s"):
        family.compute_durations(family.space.read({"speed": 0.001, "s": 100}))
    condition = family.build_condition(values)
    np.testing.assert_allclose([condition.mu, condition.slope.x], [[0.3] * 2, [0.05] * 2])
    assert resolve_family(str(path)).version == family.version
    write_map(tmp_path / "far.xodr", 9)
    assert resolve_family(str(path)).version != family.version


@pytest.mark.parametrize(
    ("distribution", "cdf"),
    [
        (build_nested_elements("UniformDistribution", build_range(1, 3)), stats.uniform(1, 2).cdf),
        (
            build_nested_elements(
                "NormalDistribution", build_range(1, 7), expectedValue=3, variance=4
            ),
            stats.truncnorm(-1, 2, 3, 2).cdf,
        ),
        (
            build_nested_elements(
                "LogNormalDistribution", expectedValue=math.exp(0.5), variance=(math.e - 1) * math.e
            ),
            stats.lognorm(1).cdf,
        ),
        (
            build_nested_elements(
                "Histogram",
                build_nested_elements("Bin", build_range(0, 1), weight=1),
                build_nested_elements("Bin", build_range(2, 4), weight=3),
            ),
            lambda x: np.interp(x, [0, 1, 2, 4], [0, 0.25, 0.25, 1]),
        ),
        (build_nested_elements("PoissonDistribution", expectedValue=4000), stats.poisson(4000).cdf),
    ],
    ids=range(5),
)
def test_stochastic_variants_follow_the_declared_distribution(tmp_path, distribution, cdf):
    axis = build_nested_elements("StochasticDistribution", distribution, parameterName="friction")
    variants = VariantSpace(write_variation_files(tmp_path, axis, run_count=2000))
    samples = variants.to_file_parameters(variants.enumerated_values)["friction"]
    assert len(samples) == 2000 and stats.kstest(samples, cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("axes", "run_count", "expected"),
    [
        ([build_range_distribution("speed", 0, 1e9, 1e-9)], None, "limit of 10,000 steps"),
        ([build_range_distribution("speed", 0, 1, 0)], None, "limit of 10,000 steps"),
        (
            [build_range_distribution(name, 1, 2000, 1) for name in ("speed", "s", "friction")],
            None,
            "8,000,000,000",
        ),
        ([], 10**9, "1,000,000,000 variants"),
        ([build_set_distribution("sped", 1)], None, "did you mean 'speed'"),
        ([build_set_distribution("speed", "fast")], None, "requires a finite number"),
        ([build_set_distribution("s", -1, -2)], None, "none of its 2 variants"),
        ([build_set_distribution("road", "none.xodr")], None, "not a file (with road = none.xodr)"),
    ],
    ids=range(8),
)
def test_oversized_or_invalid_variation_is_rejected(tmp_path, axes, run_count, expected):
    path = write_variation_files(tmp_path, *axes, run_count=run_count)
    assert expected in get_error_message(path)
