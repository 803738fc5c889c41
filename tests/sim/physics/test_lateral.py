"""Tests of lateral dynamics: cornering, steering, the friction circle and rollover."""

import jax
import numpy as np
import pytest

from helpers.vehicle_dynamics import (
    CASE_COUNT,
    GRAVITY,
    SEDAN,
    build_initial_motion,
    build_plane,
    compute_speed,
    compute_yaw,
    get_final_tick,
    simulate_isolated,
)
from sf3d_jax import Pedals, Vec2, rectangle
from sf3d_jax.sim.physics.drivetrain import compute_wheel_input

LOSSLESS_SEDAN = SEDAN.replace(drag=0.0, rolling_resistance=0.0)


def test_steady_yaw_rate_follows_the_linear_single_track_formula():
    speed = np.array([5.0, 10.0, 20.0, 30.0, 20.0])
    steering_angle = np.array([0.05, 0.03, 0.01, 0.005, -0.02])
    motion, _ = get_final_tick(
        simulate_isolated(
            build_initial_motion(speed), 4, Pedals(steering=steering_angle / 0.55), LOSSLESS_SEDAN
        )
    )
    understeer_gradient = 1500 / 2.7 * (1.45 - 1.25) / (2 * 55_000)
    final_speed = compute_speed(motion)[:5]
    expected = final_speed * steering_angle / (2.7 + understeer_gradient * final_speed**2)
    np.testing.assert_allclose(motion.angular_velocity.z[:5], expected, rtol=0.01)


def test_lateral_load_transfer_matches_the_closed_form():
    motion, interaction = get_final_tick(
        simulate_isolated(build_initial_motion(15.0), 4, Pedals(steering=0.06), LOSSLESS_SEDAN)
    )
    lateral_acceleration = compute_speed(motion)[0] * motion.angular_velocity.z[0]
    left_load, right_load = (
        interaction.tire_forces.load[::2, 0].sum(),
        interaction.tire_forces.load[1::2, 0].sum(),
    )
    # Body roll shifts the center of mass outward, which increases the load transfer.
    roll_stiffness = 35_000 * 1.6**2
    expected = (
        1500 * lateral_acceleration * 0.55 / 1.6 / (1 - 1500 * GRAVITY * 0.55 / roll_stiffness)
    )
    assert (right_load - left_load) / 2 == pytest.approx(expected, rel=0.01)


def test_ackermann_steering_gives_all_wheels_a_common_turn_center():
    steering_angle = np.array([0.5])
    heading = compute_wheel_input(Pedals(), steering_angle, np.zeros((4, 1)), SEDAN).heading
    turn_center_offset = Vec2(-1.45, 2.7 / np.tan(0.5)) - SEDAN.compute_wheel_mounts(steering_angle)
    np.testing.assert_allclose(heading.dot(turn_center_offset), 0, atol=1e-5)


def test_steering_is_rate_limited_and_saturates_at_the_lock():
    motion, _ = simulate_isolated(build_initial_motion(), 1, Pedals(steering=1.0))
    expected = np.minimum(1.5 * np.arange(1, 61) / 60, 0.55)
    np.testing.assert_allclose(motion.steering_angle[:, 0], expected, atol=1e-6)


def test_split_friction_braking_yaws_toward_the_high_friction_side():
    ice_patch = rectangle(Vec2(0.0, 0.0), 1000.0, 20.0, 0.1)
    road = build_plane(patches=[ice_patch])
    # Only the left wheels of vehicle 0 and the right wheels of vehicle 1 are on the dry road.
    motion, _ = simulate_isolated(
        build_initial_motion(16.0, y=[10.0, -10.0, 0.0]), 1, Pedals(brake=1.0), condition=road
    )
    yaw = compute_yaw(motion)[30]
    assert yaw[0] > 0.05
    assert yaw[1] == pytest.approx(-yaw[0], rel=1e-3)
    assert abs(yaw[2]) < 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_tire_forces_stay_within_the_friction_circle(seed):
    rng = np.random.default_rng(seed)

    def sample_uniform(low, high):
        return rng.uniform(low, high, CASE_COUNT)

    road = build_plane(sample_uniform(0, 1.2), sample_uniform(-0.3, 0.3), sample_uniform(0, 6))
    motion = build_initial_motion(sample_uniform(0, 40), condition=road)
    saturated_fraction = 0
    for _ in range(5):
        pedals = Pedals(
            sample_uniform(-1, 1).clip(0), sample_uniform(-2, 1).clip(0), sample_uniform(-1, 1)
        )
        trace, interaction = simulate_isolated(motion, 1, pedals, condition=road)
        motion, tire_forces = get_final_tick(trace), interaction.tire_forces
        force, max_force = (
            np.hypot(tire_forces.force.x, tire_forces.force.y),
            1.05 * road.mu * tire_forces.load,
        )
        assert tire_forces.load.min() >= 0
        assert np.all(force <= max_force * (1 + 1e-5) + 1e-6)
        saturated_fraction += np.mean(force > 0.999 * max_force) / 5
    assert saturated_fraction > 0.2
    assert all(np.isfinite(field).all() for field in jax.tree.leaves(motion))


def test_a_tall_vehicle_rolls_over_where_the_sedan_slides():
    # The rollover threshold, track / (2 * centre_height), is 1.45 g and 0.67 g, respectively.
    vehicles = SEDAN.replace(
        centre_height=np.array([0.55, 1.2]),
        height=np.array([1.45, 2.6]),
        roll_inertia=np.array([550.0, 1100.0]),
    )
    motion, interaction = simulate_isolated(
        build_initial_motion(22.0, vehicle=vehicles), 14, Pedals(steering=0.35), vehicles
    )
    assert interaction.tilt_cosine[:, 0].min() > 0.98
    assert interaction.tilt_cosine[:, 1].min() < 0.1

    final_motion = get_final_tick(motion)
    assert compute_speed(final_motion)[1] < 0.01
    assert abs(final_motion.attitude.to_frame().left.z[1]) > 0.999
    assert final_motion.position.z[1] == pytest.approx(1.85 / 2, abs=0.02)


def test_tall_vehicle_slides_without_rollover_at_low_friction():
    tall_vehicle = SEDAN.replace(centre_height=1.2, height=2.6, roll_inertia=1100.0)
    _, interaction = simulate_isolated(
        build_initial_motion(22.0, vehicle=tall_vehicle),
        6,
        Pedals(steering=0.35),
        tall_vehicle,
        build_plane(0.35),
    )
    assert interaction.tilt_cosine.min() > 0.97


def test_cornering_acceleration_is_bounded_by_friction():
    mu = np.array([0.1, 0.3, 0.6])
    motion, _ = simulate_isolated(
        build_initial_motion(25.0), 3, Pedals(steering=0.3), LOSSLESS_SEDAN, build_plane(mu)
    )
    velocity_change = np.hypot(
        *(
            component[-1, :3] - component[-61, :3]
            for component in (motion.velocity.x, motion.velocity.y)
        )
    )
    assert np.all(velocity_change <= 1.05 * mu * GRAVITY * 1.005)
    assert np.all(velocity_change >= 1.05 * mu * GRAVITY * 0.85)
