"""Tests of OpenSCENARIO actions and conditions against closed-form trajectories.

All tests share one file, in which each entity exercises a few features, so it compiles only once.
"""

import math

import jax
import numpy as np
import pytest
from scipy.integrate import cumulative_trapezoid

from helpers import openscenario_builders as xosc
from helpers.openscenario_builders import (
    TURN_RADIUS,
    build_act,
    build_entity_condition,
    build_event,
    build_lane_position,
    build_nested_elements,
    build_position,
    build_speed_action,
    build_state_condition,
    build_teleport_action,
    build_time_condition,
)
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator

TIMES = np.arange(0, 14, 0.1)  # s
STOP_TIME = 13.0  # s
TICK_TOLERANCE = 1 / 60 + 1e-6  # s
GAP_LESS_THAN = {"rule": "lessThan", "freespace": True, "relativeDistanceType": "longitudinal"}


def build_lane_teleport(*arguments):
    return build_teleport_action(build_lane_position(*arguments))


def build_init_actions():
    truck_position = build_position("RelativeLane", entityRef="Ego", dLane=-1, ds="${$gap + 40}")
    points = (0, -50), (6, -50), (6, -44)
    vertices = [(None, build_position("World", x=x, y=y)) for x, y in points]
    constraints = build_nested_elements(
        "DynamicConstraints", maxAcceleration=2, maxDeceleration=2, maxSpeed=30
    )
    orientation = build_nested_elements("Orientation", h=math.pi / 2)
    return {
        "Ego": [build_lane_teleport(-1, 10), build_speed_action(15)],
        "truck": [build_teleport_action(truck_position), build_speed_action(-5, relative_to="Ego")],
        "lead": [
            build_lane_teleport(-3, 20),
            build_speed_action(20),
            xosc.build_distance_action("Ego", timeGap=2),
        ],
        "pedestrian": [build_lane_teleport(-3, 80, 3, orientation)],
        "turning": [
            build_lane_teleport(-1, 490),
            build_speed_action(20),
            xosc.build_route_action(build_lane_position(-1, 490), build_lane_position(-1, 9, 4)),
        ],
        "multi_event": [build_lane_teleport(-2, 495), build_speed_action(10)],
        "follower": [
            build_lane_teleport(-2, 400),
            build_speed_action(10),
            xosc.build_distance_action("multi_event", constraints, distance=70, continuous=True),
        ],
        "spawned": [],
        "teleported": [
            build_speed_action(2),
            xosc.build_follow_action(xosc.build_trajectory(*vertices), is_timed=False),
        ],
        "gap_keeper": [
            build_lane_teleport(-3, 90),
            xosc.build_distance_action("lead", distance=10, continuous=True),
        ],
    }


def build_probe_conditions():
    """Return conditions by name, each of which triggers an empty event that records its time."""
    target_position = build_position("World", x=200, y=-1.75)
    target = build_nested_elements("TimeToCollisionConditionTarget", target_position)
    euclidean_attributes = GAP_LESS_THAN | {"relativeDistanceType": "euclidianDistance"}
    return {
        "reach_position": build_entity_condition(
            "turning", "ReachPosition", build_lane_position(-1, 5, 4), tolerance=1
        ),
        "traveled_distance": build_entity_condition("turning", "TraveledDistance", value=100),
        "ttc": build_entity_condition("truck", "TimeToCollision", target, value=4, **GAP_LESS_THAN),
        "speed": build_entity_condition("lead", "Speed", value=10, rule="lessThan"),
        "relative_speed": build_entity_condition(
            "lead", "RelativeSpeed", entityRef="truck", value=-5, rule="lessOrEqual"
        ),
        "acceleration": build_entity_condition(
            "lead", "Acceleration", value=-1, rule="lessThan", edge="falling"
        ),
        "standstill": build_entity_condition("lead", "StandStill", duration=1),
        "end_of_road": build_entity_condition("multi_event", "EndOfRoad", duration=0.5),
        "collision": build_entity_condition(
            "teleported", "Collision", build_nested_elements("EntityRef", entityRef="gap_keeper")
        ),
        "euclidean_distance": build_entity_condition(
            "Ego", "RelativeDistance", entityRef="gap_keeper", value=20, **euclidean_attributes
        ),
        "off_road": build_entity_condition("pedestrian", "Offroad", duration=0),
        "stop_transition": build_state_condition("event", "accelerate", "stopTransition"),
    }


def build_acts():
    gap_condition = build_entity_condition(
        "Ego", "RelativeDistance", entityRef="truck", value="$gap", edge="rising", **GAP_LESS_THAN
    )
    cut_in = xosc.build_lane_change_action(0, "sinusoidal", "Ego", rate=2)
    cut_in_end = build_state_condition("action", "cut_in0", "endTransition", 1)
    braking_action = build_speed_action(0, "linear", rate=5)
    headway_attributes = {"entityRef": "pedestrian", "value": 3, "coordinateSystem": "road"}
    headway_condition = build_entity_condition(
        "turning", "TimeHeadway", **headway_attributes, **GAP_LESS_THAN
    )
    vertices = (0, build_lane_position(-3, 80, 3)), (2, build_lane_position(-3, 80, 3, offset=3))
    crossing_action = xosc.build_follow_action(xosc.build_trajectory(*vertices))
    teleport_target = build_position("RelativeLane", entityRef="lead", dLane=1, ds=7, offset=-3.5)
    teleport_action = build_teleport_action(teleport_target)
    spawn_position = build_position("RelativeObject", entityRef="lead", dx=-10, dy=-4)
    add_entity_action = build_nested_elements("AddEntityAction", spawn_position)
    spawn_action = build_nested_elements(
        "GlobalAction/EntityAction", add_entity_action, entityRef="spawned"
    )
    return [
        build_act(
            "truck",
            build_event("cut_in", gap_condition, cut_in),
            build_event("offset", cut_in_end, xosc.build_lane_offset_action(0.5, 1)),
        ),
        build_act("lead", build_event("brake", build_time_condition(2), braking_action)),
        build_act("pedestrian", build_event("cross", headway_condition, crossing_action)),
        build_act(
            "multi_event",
            build_event(
                "accelerate",
                None,
                build_speed_action(20, "cubic", time=4),
                xosc.build_lane_change_action(-3, "cubic", distance=16),
            ),
            build_event("overwriting event", build_time_condition(2), priority="overwrite"),
            build_event(
                "skipping event",
                build_time_condition(1),
                build_speed_action(1.1, "linear", "multi_event", "factor", time=1),
                priority="skip",
                max_execution_count=2,
            ),
            build_event(
                "unfinished", build_time_condition(6), build_speed_action(0, "linear", distance=100)
            ),
            stop=build_time_condition(7),
        ),
        build_act("teleported", build_event("teleport", build_time_condition(8), teleport_action)),
        build_act(
            "spawned", build_event("spawn", None, spawn_action), start=build_time_condition(3)
        ),
        build_act(
            "Ego",
            build_event(
                "change_lane",
                build_time_condition(8),
                build_speed_action(5),
                xosc.build_lane_change_action(1, "linear", "Ego", time=2),
            ),
        ),
    ]


def write_variation_file(directory, probe_conditions):
    xosc.write_scenario(
        directory,
        build_init_actions(),
        *build_acts(),
        build_act("turning", *(build_event(*item) for item in probe_conditions.items())),
        stop=build_state_condition("event", "brake", "completeState", STOP_TIME - 6),
        declarations=xosc.build_parameter_declarations(gap=20, mu=1),
        entity_objects={"truck": xosc.build_vehicle("truck", 18, 7)},
        global_actions=[xosc.build_friction_action("$mu")],
    )
    distribution = xosc.build_joint_distribution({"gap": 20}, {"gap": 2, "mu": 0.1})
    return xosc.write_variation(directory, distribution)


class SimulationResult:
    """The result rows of all variants, and the first variant's trajectories at `TIMES`.

    `positions` (of each entity's reference point) and `directions` are complex, `x + iy`.
    """

    def __init__(self, directory):
        entity_names = list(build_init_actions())
        probes = build_probe_conditions()
        path = write_variation_file(directory, probes)
        config = load_config(scene=path, conditions=["mu0.5"], duration=14, seed=0)
        evaluator = PairedEvaluator(config)
        self.rows = next(evaluator.run_jobs(range(4))).to_pylist()
        executor = evaluator.executor
        seeds = np.arange(2)
        worlds = evaluator.build_worlds(0 * seeds, seeds)
        controller = executor.replicate_inputs(evaluator.controllers["idm"])
        episode = evaluator.runner.start_episodes(worlds, controller)
        frames = []
        for _ in TIMES:
            frames.append(executor.gather_to_host((episode.state.motion, episode.state.present), 1))
            episode = evaluator.runner.advance_episodes(worlds, controller, episode, 1)
        motion, presence_masks = jax.tree.map(lambda *leaves: np.stack(leaves)[..., 0].T, *frames)
        self.present = dict(zip(entity_names, presence_masks, strict=True))
        forward = motion.attitude.to_frame().forward
        self.directions = dict(zip(entity_names, forward.x + 1j * forward.y, strict=True))
        origin = evaluator.definition.maps.maps[0].origin
        centers = motion.position.x + 1j * motion.position.y + complex(*origin[:2])
        self.positions = {
            name: center - self.directions[name] * (7 if name == "truck" else 1.4)
            for name, center in zip(entity_names, centers, strict=True)
        }
        speeds = np.hypot(motion.velocity.x, motion.velocity.y)
        self.speeds = dict(zip(entity_names, speeds, strict=True))
        event_states = executor.gather_to_host(episode.state.script_state.event_states, 1)
        self.event_start_times = [state.start_tick[0] / 60 for state in event_states]
        self.trigger_times = dict(zip(probes, self.event_start_times[-len(probes) :], strict=True))


@pytest.fixture(scope="module")
def result(tmp_path_factory, disable_xla_optimizations):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sf3d_jax.execution.backend.CPU_TILE", 4)  # padded worlds are slow here
        return SimulationResult(tmp_path_factory.mktemp("storyboard"))


def truncate_at_stop(values):
    return values[TIMES < STOP_TIME]


def assert_close_until_stop(actual, expected, tolerance):
    expected = truncate_at_stop(expected + 0 * TIMES)
    np.testing.assert_allclose(truncate_at_stop(actual), expected, atol=tolerance)


def compute_sinusoidal_ramp(start_time, duration):
    return (1 - np.cos(np.pi * np.clip((TIMES - start_time) / duration, 0, 1))) / 2


def test_cut_in_triggers_at_the_bumper_gap_and_the_rear_axle_follows_the_curve(result):
    truck = result.positions["truck"]
    start_time = result.event_start_times[2]
    gap = (truck.real - 2) - (result.positions["Ego"].real + 3.9)
    assert gap[0] == pytest.approx(60 - 5.9, abs=1e-3)
    assert start_time == pytest.approx(np.interp(-20, -gap[:75], TIMES[:75]), abs=TICK_TOLERANCE)
    duration = math.pi / 2 * 3.5 / 2
    offset_start_time = start_time + math.ceil(duration * 60) / 60 + 1
    offset_ramp = compute_sinusoidal_ramp(offset_start_time, math.pi * math.sqrt(0.5 / 2))
    expected_y = -5.25 + 3.5 * compute_sinusoidal_ramp(start_time, duration) + 0.5 * offset_ramp
    assert_close_until_stop(truck.imag, expected_y, 0.01)
    np.testing.assert_allclose(np.abs(np.diff(truncate_at_stop(truck))), 1.0, atol=0.01)
    assert np.angle(result.directions["truck"]).max() == pytest.approx(math.asin(2 / 10), abs=0.002)


def test_leader_starts_at_its_time_gap_and_brakes_at_the_specified_rate(result):
    braking_time = np.clip(TIMES - 2, 0, 4)
    distance = 20 * np.minimum(TIMES, 2) + 20 * braking_time - 2.5 * braking_time**2
    expected = 10 + 3.9 + 2 * 15 + 1.1 + distance - 8.75j
    assert_close_until_stop(result.positions["lead"], expected, 0.01)


def test_assigned_route_turns_and_measures_distance_along_the_lane_center(result):
    radius = TURN_RADIUS + 1.75
    angle = np.clip((20 * TIMES - 10) / radius, 0, np.pi / 2)
    straight_distance = 20 * TIMES - 10 - radius * angle
    expected = 500 + 1j * TURN_RADIUS + (straight_distance - 1j * radius) * np.exp(1j * angle)
    assert_close_until_stop(result.positions["turning"], expected, 0.04)


def test_pedestrian_starts_at_a_road_coordinate_headway_and_continues_after_its_trajectory(result):
    lane_length_ratio = 1 + 1.75 / TURN_RADIUS
    front_offset = 3.9 / lane_length_ratio
    half_width = 1 / (1 + 8.75 / TURN_RADIUS)
    start_time = (10 + (80 - 3 * 20 - front_offset - half_width) * lane_length_ratio) / 20
    radius = TURN_RADIUS + 8.75 - 1.5 * np.maximum(TIMES - start_time, 0)
    assert result.trigger_times["off_road"] == pytest.approx(start_time + 12.25 / 1.5, abs=0.1)
    expected = 500 + 1j * TURN_RADIUS - 1j * radius * np.exp(0.8j)
    assert_close_until_stop(result.positions["pedestrian"], expected, 0.06)


def test_event_priorities_execution_counts_and_act_stop_determine_the_speed_profile(result):
    phase = np.minimum(TIMES, 2) / 4
    overwritten_ramp = 10 * phase**2 * (3 - 2 * phase) + 10
    repeated_increase = np.interp(TIMES, [2, 3, 4], [0, 1.5, 3.15])
    stopped_decrease = np.clip(TIMES - 6, 0, 1) * 18.15**2 / 200
    expected = overwritten_ramp + repeated_increase - stopped_decrease
    assert_close_until_stop(result.speeds["multi_event"], expected, 0.15)
    assert result.trigger_times["stop_transition"] == pytest.approx(2, abs=TICK_TOLERANCE)


def test_distance_based_lane_change_tracks_distance_while_the_speed_changes(result):
    phase = np.minimum(cumulative_trapezoid(result.speeds["multi_event"], TIMES, initial=0) / 16, 1)
    expected_y = -5.25 - 3.5 * phase**2 * (3 - 2 * phase)
    assert_close_until_stop(result.positions["multi_event"].imag, expected_y, 0.01)


def test_distance_action_converges_to_its_gap_within_the_dynamic_constraints(result):
    assert np.abs(np.diff(truncate_at_stop(result.speeds["follower"]))).max() <= 0.2 + 1e-4
    gap = (result.positions["multi_event"] - result.positions["follower"]).real - 5
    assert gap[0] == pytest.approx(90, abs=1e-3)
    assert truncate_at_stop(gap)[-1] == pytest.approx(70, abs=1)


def test_unconstrained_kinematic_actor_maintains_its_gap_exactly(result):
    assert_close_until_stop(result.positions["gap_keeper"], result.positions["lead"] + 15, 0.01)


def test_untimed_trajectory_uses_the_entity_speed_until_a_teleport(result):
    trajectory = 2 * np.minimum(TIMES, 3) + 1j * (2 * np.maximum(TIMES - 3, 0) - 50)
    expected = np.where(TIMES > 8.05, result.positions["lead"] + 7 + 2 * (TIMES - 8), trajectory)
    assert_close_until_stop(result.positions["teleported"], expected, 0.04)


def test_add_entity_action_spawns_at_a_relative_position(result):
    assert TIMES[result.present["spawned"].argmax()] == pytest.approx(3.1)
    expected = result.positions["lead"][30] - 10 - 4j
    assert result.positions["spawned"][40] == pytest.approx(expected, abs=0.01)


def test_each_condition_fires_at_its_closed_form_time(result):
    positions = result.positions
    truck_front = positions["truck"].real + 16 * result.directions["truck"].real
    gap = (positions["gap_keeper"] - positions["Ego"]).real - 5
    exit_time = np.interp(
        550, truncate_at_stop(positions["multi_event"].real), truncate_at_stop(TIMES)
    )
    expected = {
        "reach_position": (10 + (TURN_RADIUS + 1.75) * math.pi / 2 + 4) / 20,
        "traveled_distance": 5,
        "speed": 4,
        "relative_speed": 5,
        "acceleration": 6,
        "standstill": 7,
        "collision": 8 + (15 - 7 - 5) / 2,
        "euclidean_distance": np.interp(-math.sqrt(20**2 - 5**2), -gap[50:85], TIMES[50:85]),
        "end_of_road": exit_time + 0.5,
    }
    actual = {name: result.trigger_times[name] for name in expected}
    assert actual == pytest.approx(expected, abs=TICK_TOLERANCE)
    target_distance = 200 - np.interp(result.trigger_times["ttc"], TIMES, truck_front)
    assert target_distance == pytest.approx(40, abs=1.5)


def test_story_actions_set_the_target_speed_and_lane_of_the_ego_controller(result):
    assert result.speeds["Ego"][:60] == pytest.approx(15, abs=0.8)
    assert result.positions["Ego"][:80].imag == pytest.approx(-1.75, abs=0.01)
    assert result.speeds["Ego"][129] == pytest.approx(5, abs=0.3)
    assert result.positions["Ego"][129].imag == pytest.approx(1.75, abs=0.05)


def test_ego_passes_at_the_stop_trigger_and_rows_identify_each_variant(result):
    rows = {(row["condition"], row["parameter_gap"]): row for row in result.rows if row["tested"]}
    assert len(rows) == 4 and {row["actor"] for row in rows.values()} == {"Ego"}
    assert rows["reference", 20]["passage_time"] == pytest.approx(STOP_TIME, abs=2 * TICK_TOLERANCE)
    assert rows["reference", 20]["strict_success"]
    assert {key: row["min_mu"] for key, row in rows.items()} == {
        ("reference", 20): 1,
        ("reference", 2): 0.1,
        ("mu0.5", 20): 0.5,
        ("mu0.5", 2): 0.05,
    }
