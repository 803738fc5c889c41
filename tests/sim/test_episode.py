"""Tests of task rules, kinematic and dynamic actors, and IDM in constructed scenes."""

import jax
import numpy as np
import pytest

from helpers.closure_scenes import ABSENT_VEHICLE, CLOSING_LANE, EPISODE_DURATION, simulate_vehicles
from sf3d_jax import Failure

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
CONSTANT_SPEED = {"dynamic": False, "acceleration": 0.0}  # exactly constant speed along its route
IDM = {"uses_idm": True}


def test_passage_occurs_when_the_front_bumper_crosses_the_finish():
    final_episode, _ = simulate_vehicles(
        CONSTANT_SPEED | {"x": 0.05}, CONSTANT_SPEED | {"x": -140.0}
    )
    outcome = final_episode.outcome
    assert outcome.passage_tick[0] == np.ceil((170 - 2.3 - 0.05) / 10 * 60)
    assert outcome.strict_success.tolist() == [True, False, False]
    assert outcome.censored.tolist() == [False, True, False]
    np.testing.assert_allclose(outcome.mean_speed, [10, 10, 0], rtol=1e-4)


def test_closed_lane_incursion_permanently_invalidates_the_vehicle():
    final_episode, states = simulate_vehicles({"lane": CLOSING_LANE})
    assert final_episode.outcome.failure[0] == Failure.INCURSION
    assert np.interp(
        final_episode.outcome.failure_tick[0], states.tick, states.motion.position.x[:, 0]
    ) == pytest.approx(150, abs=0.2)
    assert final_episode.state.motion.position.x[0] > 250
    assert not final_episode.outcome.passed[0]
    assert final_episode.outcome.valid_ticks[0] == final_episode.outcome.failure_tick[0]


def test_leaving_the_pavement_after_the_finish_keeps_passage_but_not_strict_success():
    final_episode, states = simulate_vehicles({"x": 150.0, "steering": 0.005})
    outcome = final_episode.outcome
    assert (outcome.failure[0], outcome.passed[0], outcome.strict_success[0]) == (
        Failure.OFF_ROAD,
        True,
        False,
    )
    assert np.interp(
        outcome.failure_tick[0], states.tick, states.motion.position.y[:, 0]
    ) == pytest.approx(3.6, abs=0.03)


def test_collision_fails_both_vehicles_at_the_predicted_ttc():
    final_episode, _ = simulate_vehicles(
        CONSTANT_SPEED, CONSTANT_SPEED | {"x": 24.63, "speed": 5.0}, CONSTANT_SPEED | {"x": -50.0}
    )
    outcome = final_episode.outcome
    assert outcome.failure.tolist() == [Failure.COLLISION, Failure.COLLISION, Failure.COLLISION]
    assert outcome.failure_tick[0] == np.ceil(20.03 / 5 * 60)
    assert outcome.low_ttc_ticks[0] == 90
    assert outcome.min_ttc[0] == 0


def test_ttc_uses_bounding_boxes_and_ignores_the_adjacent_lane():
    slow_leader = CONSTANT_SPEED | {"x": 169.6, "speed": 5.0}
    final_episode, _ = simulate_vehicles(
        CONSTANT_SPEED,
        slow_leader,
        {"lane": CLOSING_LANE, "x": 20.0, "speed": 0.0, "acceleration": 0.0},
    )
    assert final_episode.outcome.min_ttc.tolist() == pytest.approx(
        [165 / 5 - EPISODE_DURATION, 165 / 5 - EPISODE_DURATION, 10], abs=0.05
    )


def test_the_paper_protocol_ends_a_world_at_its_first_rollover():
    vehicles = (
        {"x": 20.0, "speed": 25.0, "steering": -0.5, "has_high_center_of_mass": True},
        CONSTANT_SPEED | {"x": -40.0},
        CONSTANT_SPEED | {"x": 165.0},
    )
    independent_outcome, paper_outcome = (
        simulate_vehicles(*vehicles, failure_ends_world=flag)[0].outcome for flag in (False, True)
    )
    assert independent_outcome.strict_success.tolist() == [False, True, True]
    assert paper_outcome.passed.tolist() == [False, False, True]
    assert paper_outcome.censored.tolist() == [False, True, False]
    assert not paper_outcome.strict_success.any()
    assert paper_outcome.valid_ticks[1] < 180


def test_overturning_on_the_pavement_is_a_rollover():
    final_episode, _ = simulate_vehicles(
        {"speed": 9.5, "steering": -1.0, "has_high_center_of_mass": True}
    )
    assert final_episode.outcome.failure[0] == Failure.ROLLOVER


def test_the_paper_protocol_ends_a_world_when_a_vehicle_leaves_the_terrain():
    final_episode, states = simulate_vehicles(
        {"steering": 0.05}, CONSTANT_SPEED | {"x": -40.0}, failure_ends_world=True
    )
    final_y = np.interp(
        final_episode.outcome.valid_ticks[1], states.tick, states.motion.position.y[:, 0]
    )
    assert final_y == pytest.approx(3.6 + 30, abs=0.2)


def test_nan_command_faults_the_vehicle_and_is_equivalent_to_removing_it():
    other_vehicles = IDM | {"x": -30.0}, IDM | {"lane": CLOSING_LANE, "x": -20.0}
    faulted_episode, _ = simulate_vehicles({"nan_start_time": 2.0}, *other_vehicles)
    removed_episode, _ = simulate_vehicles({"leaves": 121}, *other_vehicles)
    assert faulted_episode.outcome.failure.tolist() == [Failure.FAULT, 0, 0]
    assert faulted_episode.outcome.failure_tick[0] == 121
    assert faulted_episode.outcome.passed.tolist() == [False, True, True]
    for field, expected in zip(
        *(
            jax.tree.leaves(final_episode.state.motion)
            for final_episode in (faulted_episode, removed_episode)
        ),
        strict=True,
    ):
        assert np.isfinite(field).all()
        np.testing.assert_array_equal(field[..., 1:], expected[..., 1:])


def test_state_overflow_faults_only_the_affected_vehicle():
    final_episode, _ = simulate_vehicles({"speed": 1e25, "x": 100.0, "lane": CLOSING_LANE}, IDM)
    assert final_episode.outcome.failure.tolist() == [Failure.FAULT, 0, 0]
    assert final_episode.outcome.passed[1]


def test_actors_are_scored_only_while_present():
    final_episode, states = simulate_vehicles(
        CONSTANT_SPEED, CONSTANT_SPEED | {"x": 50.0, "enters": 600, "leaves": 900}, ABSENT_VEHICLE
    )
    assert final_episode.outcome.valid_ticks.tolist() == [1800, 300, 0]
    assert (
        final_episode.outcome.valid.all()
    )  # although vehicle 0 crossed the spawn position of vehicle 1
    assert states.motion.position.x[[99, 149, -1], 1] == pytest.approx([50, 100, 100], abs=0.02)


def test_a_kinematic_actor_follows_its_route_and_pushes_a_dynamic_one():
    parked_vehicle = {"x": 130.0, "speed": 0.0, "acceleration": -8.0}
    final_episode, states = simulate_vehicles(
        CONSTANT_SPEED | {"lane": CLOSING_LANE, "speed": 2.0, "acceleration": 0.2}, parked_vehicle
    )
    x, y = states.motion.position.x[:, 0], states.motion.position.y[:, 0]
    t = np.clip((x - 50) / 60, 0, 1)
    np.testing.assert_allclose(y, 3.6 * (10 * t**3 - 15 * t**4 + 6 * t**5) - 1.8, atol=0.005)
    assert final_episode.state.cursor.progress[0] - 150 == pytest.approx(
        2 * 30 + 0.1 * 30**2, abs=0.05
    )
    assert final_episode.outcome.failure[1] == Failure.COLLISION
    assert final_episode.state.motion.position.x[1] == pytest.approx(x[-1] + 4.6, abs=0.1)


def test_team_member_runs_at_its_configured_period():
    final_episode, _ = simulate_vehicles({}, IDM | {"x": -50.0})
    assert final_episode.controller_memory.members[0][1] == EPISODE_DURATION * 10


@pytest.mark.parametrize("headway", [1.0, 2.0])
def test_idm_converges_to_its_equilibrium_gap(headway):
    losses = 0.012 * 9.81 + 0.36 * 10**2 / 1500
    gap = (1 + 10 * headway) / np.sqrt(1 - (10 / 17) ** 4 - losses)
    final_episode, _ = simulate_vehicles(
        IDM | {"headway": headway}, CONSTANT_SPEED | {"x": 4.6 + gap + 5}
    )
    assert np.diff(final_episode.state.motion.position.x)[0] - 4.6 == pytest.approx(gap, rel=0.02)


def test_idm_stops_behind_a_stationary_vehicle_and_ignores_the_adjacent_lane():
    stationary_vehicle = CONSTANT_SPEED | {"speed": 0.0}
    final_episode, _ = simulate_vehicles(
        IDM | {"x": -140.0, "speed": 17.0},
        stationary_vehicle | {"x": 100.0},
        stationary_vehicle | {"lane": CLOSING_LANE, "x": -40.0},
    )
    assert final_episode.outcome.valid.all()
    assert 0.5 < 100 - 4.6 - final_episode.state.motion.position.x[0] < 1.5


@pytest.mark.parametrize("initial_offset", [-3.0, 0.0, 3.0])
def test_side_by_side_vehicles_merge_sequentially_without_hard_braking(initial_offset):
    final_episode, states = simulate_vehicles(
        IDM | {"x": 30.0}, IDM | {"lane": CLOSING_LANE, "x": 30.0 + initial_offset}
    )
    assert final_episode.outcome.strict_success[:2].all()
    assert final_episode.outcome.min_ttc[:2].min() > 2
    assert (final_episode.outcome.passage_tick[1] < final_episode.outcome.passage_tick[0]) == (
        initial_offset > 0
    )
    assert np.diff(states.motion.velocity.x[:, :2], axis=0).min() * 10 > -3.2
    assert np.abs(states.cursor.offset[:, :2]).max() < 0.15


def test_route_is_extrapolated_for_a_fast_vehicle():
    final_episode, _ = simulate_vehicles(CONSTANT_SPEED | {"speed": 55.0})
    assert final_episode.state.motion.position.x[0] > 1600
    assert final_episode.outcome.strict_success[0]
