"""Tests of longitudinal dynamics: braking, traction, load transfer and pedal conversion."""

import numpy as np
import pytest

from helpers.vehicle_dynamics import (
    GRAVITY,
    SEDAN,
    build_initial_motion,
    build_plane,
    compute_locked_stop_distance,
    compute_speed,
    get_final_tick,
    simulate_isolated,
)
from sf3d_jax import Command, Pedals, probe_brake
from sf3d_jax.sim.physics.drivetrain import convert_command_to_pedals

FULL_BRAKE = Pedals(brake=1.0)
EQUIVALENT_WHEEL_MASS = 4 * 1.2 / 0.33**2  # kg


@pytest.mark.parametrize("speed", [16.0, 30.0])
@pytest.mark.parametrize("grade", [-8.0, -4.5, 0.0, 4.0, 20.0])
@pytest.mark.parametrize("mu", [0.12, 0.18, 0.35, 0.5])
def test_locked_wheels_stop_within_two_percent_of_the_closed_form(speed, mu, grade):
    expected = compute_locked_stop_distance(speed, mu, grade / 100)
    assert probe_brake(speed, mu, grade).stop_distance == pytest.approx(expected, rel=0.02)


def test_dry_road_stop_distance_is_brake_limited():
    effective_mass = 1500 + EQUIVALENT_WHEEL_MASS
    deceleration = (8 + 0.012 * GRAVITY) * 1500 / effective_mass
    drag_per_mass = 0.36 / effective_mass
    expected = np.log1p(drag_per_mass * 16**2 / deceleration) / (2 * drag_per_mass)
    assert probe_brake(16, 1.0).stop_distance == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("mu", "grade"), [(0.05, -8.0), (0.0, 0.0)])
def test_a_vehicle_that_cannot_stop_has_no_stop_distance(mu, grade):
    assert probe_brake(16, mu, grade).stop_distance is None


def test_static_loads_follow_the_lever_rule_in_equilibrium():
    front_axle, mass = np.array([1.25, 1.0]), np.array([1500.0, 2200.0])
    vehicle = SEDAN.replace(front_axle=front_axle, mass=mass)
    motion, interaction = get_final_tick(
        simulate_isolated(build_initial_motion(vehicle=vehicle), 3, vehicle=vehicle)
    )
    front_load, rear_load = (
        mass * GRAVITY / 2 * np.array([[1.45, 1.45], front_axle]) / (front_axle + 1.45)
    )
    np.testing.assert_allclose(
        interaction.tire_forces.load[:, :2],
        [front_load, front_load, rear_load, rear_load],
        rtol=1e-4,
    )
    np.testing.assert_allclose(motion.position.z, 0.55, atol=1e-5)
    assert compute_speed(motion).max() < 1e-5


@pytest.mark.parametrize("pedals", [Pedals(brake=0.4), Pedals(throttle=0.7)])
def test_longitudinal_load_transfer_matches_the_closed_form(pedals):
    vehicle = SEDAN.replace(drag=0.0)
    motion, interaction = simulate_isolated(build_initial_motion(20.0), 3, pedals, vehicle)
    acceleration = (motion.velocity.x[-1, 0] - motion.velocity.x[-31, 0]) * 2
    front_load_change = interaction.tire_forces.load[-1, :2, 0].sum() - 1500 * GRAVITY * 1.45 / 2.7
    assert abs(acceleration) > 3
    # Body pitch shifts the center of mass in the same direction, which increases the transfer.
    pitch_stiffness = 35_000 * 2.7**2
    expected = -1500 * acceleration * 0.55 / 2.7 / (1 - 1500 * GRAVITY * 0.55 / pitch_stiffness)
    assert front_load_change == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("acceleration", [-6.0, -2.0, 0.0, 1.0, 4.0])
def test_actual_acceleration_equals_the_command_minus_losses(acceleration):
    motion, _ = simulate_isolated(
        build_initial_motion(20.0), 2, convert_command_to_pedals(Command(acceleration, 0.0), SEDAN)
    )
    speed = motion.velocity.x[60:, 0]
    expected = (1500 * (acceleration - 0.012 * GRAVITY) - 0.36 * (speed**2).mean()) / (
        1500 + EQUIVALENT_WHEEL_MASS
    )
    assert (speed[-1] - speed[0]) * 60 / 59 == pytest.approx(expected, rel=0.01)


def test_pedal_conversion_saturates():
    pedals = convert_command_to_pedals(
        Command(np.array([-20.0, 20.0]), np.array([-3.0, 3.0])), SEDAN
    )
    np.testing.assert_array_equal([pedals.throttle, pedals.brake], [[0, 1], [1, 0]])
    np.testing.assert_array_equal(pedals.steering, [-1, 1])


def test_ice_limits_acceleration_to_the_traction_of_the_driven_axle():
    vehicle = SEDAN.replace(
        drag=0.0, rolling_resistance=0.0, front_drive_share=np.array([0.0, 1.0])
    )
    motion, _ = simulate_isolated(
        build_initial_motion(5.0), 3, Pedals(throttle=1.0), vehicle, build_plane(0.1)
    )
    peak_mu = 0.105
    load_transfer_ratio = 0.105 * 0.55 / 2.7
    rear_acceleration = peak_mu * GRAVITY * 1.25 / 2.7 / (1 - load_transfer_ratio)
    front_acceleration = peak_mu * GRAVITY * 1.45 / 2.7 / (1 + load_transfer_ratio)
    actual = (motion.velocity.x[-1] - motion.velocity.x[-61])[:2]
    np.testing.assert_allclose(
        actual,
        np.array([rear_acceleration, front_acceleration]) / (1 + EQUIVALENT_WHEEL_MASS / 3000),
        rtol=0.01,
    )
    assert motion.wheel_spin.max() * 0.33 < SEDAN.top_speed


@pytest.mark.parametrize("heading", [0.0, np.pi, np.pi / 2])
def test_brakes_hold_on_a_hill_and_slide_only_past_the_friction_angle(heading):
    limit_fraction = np.array([0.3, 0.95, 1.05, 1.5])
    grade = limit_fraction * 1.05 * 0.2
    road = build_plane(0.2, grade, heading)
    motion, _ = simulate_isolated(
        build_initial_motion(condition=road), 4, FULL_BRAKE, condition=road
    )
    speed = compute_speed(motion)
    assert speed[-1, 0] < 0.01
    assert speed[-1, 1] < 0.05
    sliding_acceleration = GRAVITY * (grade - 1.05 * 0.2) / np.hypot(1, grade)
    np.testing.assert_allclose((speed[-1] - speed[-61])[2:4], sliding_acceleration[2:], rtol=0.03)


def test_a_brake_never_reverses_a_wheel():
    motion, _ = simulate_isolated(
        build_initial_motion(8.0), 3, FULL_BRAKE, condition=build_plane([1.0, 0.4])
    )
    assert motion.wheel_spin.min() >= 0
    assert np.all(motion.wheel_spin[-1] == 0)
    assert compute_speed(motion)[-1].max() < 0.01


def test_brake_probe_reports_whether_the_vehicle_remains_stationary():
    assert probe_brake(0, 0.01, -30).stop_distance is None
    uphill_result = probe_brake(16, 0.05, 20)
    assert uphill_result.stop_distance == pytest.approx(
        compute_locked_stop_distance(16, 0.05, 0.2), rel=0.02
    )
    assert not uphill_result.holds
    assert probe_brake(16, 0.2, 20).holds
