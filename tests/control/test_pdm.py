"""Tests of PDM-Closed against NumPy reference implementations and in constructed scenes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax import PDM, Actors, LaneClosure, Scene, Vec2, Vehicle
from sf3d_jax.control.pdm.comfort import is_comfortable
from sf3d_jax.control.pdm.forecast import TrafficForecast
from sf3d_jax.control.pdm.scorer import ProposalScores
from sf3d_jax.control.pdm.tracker import (
    PDMBicycleState,
    TrackerInput,
    compute_lqr_input,
    step_bicycle_state,
)
from sf3d_jax.core.geometry.boxes import NO_COLLISION_TIME
from sf3d_jax.sim.observation import observe_state
from sf3d_jax.sim.road.path import PathPoint
from sf3d_jax.sim.scene.state import initialize_state

CLOSURE = LaneClosure()
CENTERED_PROPOSALS = slice(0, 5)  # zero lateral offset
DISTANT_VEHICLE = {"x": -140.0}


@jax.jit
def compute_jitted_plan(cars, carriageway_left, signal):
    routes = CLOSURE.routes
    roadway = routes.roadway.replace(
        carriageway_left=routes.roadway.carriageway_left * 0 + carriageway_left
    )
    position = Vec2(cars["x"], cars["y"])
    lane = jnp.zeros(2, int)
    actors = Actors(lane, cars["x"] + 150, position, cars["heading"], cars["speed"], lane + 1.0)
    scene = Scene(routes.replace(roadway=roadway), actors, Vehicle(), jax.random.key(0))
    scene = scene.replace(signals=(signal,))
    observation = observe_state(scene, initialize_state(scene, CLOSURE.condition()))
    proposals = PDM().proposal_generator.generate_proposals(
        observation, TrafficForecast.from_observation(observation)
    )
    return jax.tree.map(lambda x: x[..., 0], (PDM().plan(observation, jnp.zeros(2)), proposals))


def compute_plan(ego, neighbor=DISTANT_VEHICLE, carriageway_left=1.8, stop_line=1e3, phase=0.0):
    """Return the ego's plan and proposals. The default position is the open lane's center."""
    defaults = {"x": 0.0, "y": 1.8, "heading": 0.0, "speed": 0.0}
    states = defaults | ego, defaults | neighbor
    cars = {name: np.array([state[name] for state in states], float) for name in defaults}
    return jax.device_get(
        compute_jitted_plan(cars, carriageway_left, sf3d.Signal(stop_line + 150.0, phase=phase))
    )


def create_bicycle_state(y=0.0, heading=0.0, speed=0.0, acceleration=0.0, angle=0.0):
    return PDMBicycleState(Vec2(0.0, y), Vec2.from_angle(heading), speed, acceleration, angle, 0.0)


@pytest.mark.parametrize("seed", range(5))
def test_tracker_matches_the_single_input_lqr_solution(seed):
    rng = np.random.default_rng(seed)
    state = rng.uniform(-1, 1, 3) * (1, 0.05, 0.1)
    speed, target_speed = rng.uniform(1, 17, 2)
    curvatures = rng.uniform(-0.01, 0.01, 10)
    acceleration = -10 * (speed - target_speed) / 11
    free_response, forced_response = state, np.zeros(3)
    for step_index, curvature in enumerate(curvatures):
        distance = (speed + acceleration * step_index * 0.1) * 0.1
        matrix = np.array([[1, distance, 0], [0, 1, distance / 2.7], [0, 0, 1]])
        free_response, forced_response = (
            matrix @ free_response - [0, distance * curvature, 0],
            matrix @ forced_response + [0, 0, 0.1],
        )
    weights = np.diag([1, 10, 0])
    steering_rate = -(forced_response @ weights @ free_response) / (
        forced_response @ weights @ forced_response + 1
    )

    bicycle_state = create_bicycle_state(state[0], state[1], speed, angle=state[2])
    tracker_input = compute_lqr_input(
        bicycle_state, PathPoint(Vec2(3.0, 0.0), Vec2(1.0, 0.0), 0.0), target_speed, curvatures, 2.7
    )
    np.testing.assert_allclose(
        [tracker_input.acceleration, tracker_input.steering_rate],
        [acceleration, steering_rate],
        atol=2e-4,
    )


def test_tracker_uses_the_stopping_gain_and_no_steering_near_standstill():
    reference = PathPoint(Vec2(0.0, 0.0), Vec2(1.0, 0.0), 0.0)
    tracker_input = compute_lqr_input(
        create_bicycle_state(y=1.0, speed=0.2), reference, 0.1, np.zeros(10), 2.7
    )
    np.testing.assert_allclose(
        [tracker_input.acceleration, tracker_input.steering_rate], [-0.05, 0], atol=1e-6
    )


def test_bicycle_step_uses_first_order_lags_and_explicit_euler():
    next_state = step_bicycle_state(
        create_bicycle_state(heading=0.5, speed=10.0, angle=0.2), TrackerInput(3.0, 0.6), 2.5
    )
    np.testing.assert_allclose(
        [
            next_state.position.x,
            next_state.heading.angle(),
            next_state.speed,
            next_state.steering_angle,
        ],
        [np.cos(0.5), 0.5 + np.tan(0.2) / 2.5, 10.1, 0.24],
        rtol=1e-5,
    )


def test_proposals_follow_idm_behind_the_forecast_leader_and_ignore_the_adjacent_lane():
    for neighbor, is_leader in (({"x": 30, "speed": 6}, True), ({"x": 30, "y": -1.8}, False)):
        proposals = compute_plan({"speed": 12}, neighbor)[1]
        for index, desired_speed in enumerate([3.4, 6.8, 10.2, 13.6, 17]):
            x = 1.2
            speeds = [12, 11.7]
            for step_index in range(2, 41):
                if step_index % 2 == 0:
                    gap = 25.4 + 0.6 * step_index - x if is_leader else np.inf
                speed = speeds[-1]
                desired_gap = 1 + 1.5 * speed + speed * (speed - 6) / (2 * np.sqrt(4.5))
                acceleration = np.clip(
                    1.5 * (1 - (speed / desired_speed) ** 10 - (desired_gap / gap) ** 2), -3, 1.5
                )
                x += speed * 0.1
                speeds.append(speed + acceleration * 0.1)
            np.testing.assert_allclose(proposals.speed[:, index], speeds, atol=2e-3)


@pytest.mark.parametrize(
    ("acceleration", "heading_change", "expected"),
    [
        (lambda t: 0 * t + 2.39, lambda t: 0.94 * t, True),
        (lambda t: 0 * t + 2.41, lambda t: 0 * t, False),
        (lambda t: 0 * t - 4.04, lambda t: 0 * t, True),
        (lambda t: 0 * t - 4.06, lambda t: 0 * t, False),
        (lambda t: 2.3 - 1.0 * (t - 2) ** 2, lambda t: 0 * t, True),
        (lambda t: 2.3 - 1.1 * (t - 2) ** 2, lambda t: 0 * t, False),  # a jerk of 4.4
        (lambda t: 0 * t, lambda t: 0.96 * t, False),
        (lambda t: 0 * t, lambda t: 0.18 * np.sin(3 * t), True),
        (lambda t: 0 * t, lambda t: 0.25 * np.sin(3 * t), False),  # a yaw acceleration of 2.25
    ],
)
def test_comfort_check_switches_at_each_bound(acceleration, heading_change, expected):
    sample_times = np.arange(41) / 10
    assert is_comfortable(acceleration(sample_times), heading_change(sample_times)) == expected


def test_score_weights_its_terms_and_normalizes_progress_by_the_best_valid_proposal():
    ones = np.ones(4)
    terms = ProposalScores(
        collision_time=np.array([NO_COLLISION_TIME, NO_COLLISION_TIME, NO_COLLISION_TIME, 1.0]),
        drivable=ones,
        direction=np.array([1, 1, 0.5, 1]),
        advance=np.array([40.0, 10.0, 40.0, 80.0]),
        ttc=np.array([0.0, 1, 1, 1]),
        comfort=np.array([1.0, 0, 1, 1]),
    )
    np.testing.assert_allclose(terms.score * 12, [7, 6.25, 4.75, 0], rtol=1e-6)
    np.testing.assert_array_equal(terms.replace(advance=ones * 0.05).progress, [1, 1, 1, 0])


def test_free_road_selects_the_centered_fastest_proposal_and_detects_road_edges():
    upstream_plan, closure_plan = (compute_plan({"x": x, "speed": 10})[0] for x in (0, 160))
    assert upstream_plan.best == closure_plan.best == 4 and upstream_plan.terms.score[4] == 1
    np.testing.assert_array_equal(upstream_plan.terms.drivable, [1] * 10 + [0] * 5)
    np.testing.assert_array_equal(closure_plan.terms.drivable, [1] * 5 + [0] * 10)
    assert (
        0.9 < upstream_plan.command.acceleration < 1 and abs(upstream_plan.command.steering) < 1e-4
    )


def test_wrong_way_driving_halves_the_score_at_2_m_and_zeroes_it_at_6_m():
    for x, (min_advance, max_advance), expected in (
        (6.5, (0, 2), 1),
        (11, (2, 6), 0.5),
        (45, (6, 99), 0),
    ):
        terms = compute_plan({"speed": 0.5}, {"x": x}, carriageway_left=-1.0)[0].terms
        assert min_advance < terms.advance[4] < max_advance and terms.direction[4] == expected


def test_planner_offsets_around_a_vehicle_that_partly_blocks_the_lane():
    plan = compute_plan({"speed": 10}, {"x": 35, "y": 3.3})[0]
    assert plan.best == 9 and plan.command.steering < 0


def test_unavoidable_collision_selects_proposal_0_with_emergency_braking_up_to_5_mps():
    fast_plan, slow_plan = (
        compute_plan({"speed": 15}, {"x": 20})[0],
        compute_plan({"speed": 4.5}, {"x": 6.5})[0],
    )
    assert not fast_plan.terms.score.any() and (fast_plan.best, fast_plan.emergency) == (0, False)
    assert 1.0 <= fast_plan.terms.collision_time[0] <= 1.2
    np.testing.assert_allclose(fast_plan.command.acceleration, -3 * 10 / 11, rtol=1e-4)
    assert slow_plan.emergency
    np.testing.assert_allclose(
        slow_plan.command.acceleration, (1.1 * 0.45 - 4.5) * 10 / 11, rtol=1e-3
    )


def test_rear_impact_stationary_ego_and_initial_overlap_are_not_at_fault():
    for ego, neighbor in (
        ({"speed": 5}, {"x": -10, "speed": 20}),
        ({"speed": 0}, {"x": 5.3, "heading": np.pi, "speed": 10}),
        ({"speed": 5}, {"x": 4}),
    ):
        assert (
            compute_plan(ego, neighbor)[0].terms.collision_time[CENTERED_PROPOSALS]
            == NO_COLLISION_TIME
        ).all()


def test_side_impact_is_at_fault_only_across_a_lane_line():
    def compute_collision_time(y):
        neighbor = {"x": -1.0, "y": y + 2.3, "heading": -0.1, "speed": 10}
        return compute_plan({"y": y, "speed": 10}, neighbor)[0].terms.collision_time[4]

    assert compute_collision_time(1.8) == NO_COLLISION_TIME and compute_collision_time(0.3) < 0.5


def test_near_miss_affects_only_the_ttc_term():
    near_terms, far_terms = (
        compute_plan({"speed": 10}, {"x": x, "speed": 5})[0].terms for x in (10.9, 30)
    )
    assert (
        near_terms.collision_time[CENTERED_PROPOSALS] == NO_COLLISION_TIME
    ).all() and not near_terms.ttc[CENTERED_PROPOSALS].any()
    assert far_terms.ttc.all()


def test_planner_stops_for_red_and_for_amber_if_feasible():
    def is_stop_line_crossed(stop_line, phase):
        plan, proposals = compute_plan({"speed": 10}, stop_line=stop_line, phase=phase)
        front_position = (
            proposals.arc_length[-1, plan.best] + Vehicle().rear_axle + Vehicle().length / 2
        )
        return front_position > stop_line

    green_phase, amber_phase, red_phase = 0.0, 30.0, 33.0
    # At 3 m/s² the stopping distance is 17 m.
    assert is_stop_line_crossed(25.0, green_phase) and is_stop_line_crossed(15.0, amber_phase)
    assert not is_stop_line_crossed(25.0, red_phase) and not is_stop_line_crossed(25.0, amber_phase)


@pytest.mark.slow
def test_planner_merges_light_traffic_and_a_null_intervention_is_bit_identical():
    settings = {"traffic": {"vehicles": 4}, "duration": 30, "seed": 0}
    results = sf3d.evaluate(controllers="pdm", conditions="mu1", **settings)
    assert results.cell("reference").passage >= 0.98
    np.testing.assert_array_equal(*results.vehicles["final_x"].to_numpy().reshape(2, -1))
