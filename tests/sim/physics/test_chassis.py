"""Tests of the rigid chassis, the suspension and ground contact against closed forms."""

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
    get_final_tick,
    simulate_isolated,
    tile_leaves,
)
from sf3d_jax import Pedals, Vec3
from sf3d_jax.core.geometry.rotation import Quaternion

DRAGLESS_SEDAN = SEDAN.replace(drag=0.0)


def set_height(motion, height):
    return motion.replace(position=motion.position.replace(z=tile_leaves(np.array(height))))


def test_free_flight_is_parabolic_and_conserves_angular_momentum():
    initial_motion = set_height(build_initial_motion(10.0), 100.0).replace(
        angular_velocity=tile_leaves(Vec3(1.0, 0.5, -1.5))
    )
    final_motion, interaction = get_final_tick(
        simulate_isolated(initial_motion, 2, vehicle=DRAGLESS_SEDAN)
    )

    def compute_angular_momentum(motion):
        body_momentum = motion.angular_velocity.multiply_elementwise(SEDAN.inertia)
        return np.array(jax.tree.leaves(motion.attitude.to_frame().to_world(body_momentum)))

    assert final_motion.position.x[0] == pytest.approx(20, abs=1e-3)
    assert final_motion.position.z[0] == pytest.approx(100 - GRAVITY * 2**2 / 2, abs=0.05)
    assert interaction.tire_forces.load.max() == 0
    np.testing.assert_allclose(
        compute_angular_momentum(final_motion),
        compute_angular_momentum(initial_motion),
        atol=0.01 * 4000,
    )


def test_body_oscillates_at_the_natural_frequency_of_the_springs():
    symmetric_vehicle = SEDAN.replace(damper_rate=0.0, front_axle=1.35, rear_axle=1.35)
    motion, _ = simulate_isolated(
        set_height(build_initial_motion(vehicle=symmetric_vehicle), 0.57),
        1,
        vehicle=symmetric_vehicle,
    )
    sample_times = (np.arange(1, 61) + 1 / 8) / 60  # a semi-implicit step leads by half a substep
    expected = 0.55 + 0.02 * np.cos(np.sqrt(4 * 35_000 / 1500) * sample_times)
    np.testing.assert_allclose(motion.position.z[:, 0], expected, atol=1e-4)


def test_drop_energy_is_stored_in_springs_and_bump_stops():
    symmetric_vehicle = DRAGLESS_SEDAN.replace(damper_rate=0.0, front_axle=1.35, rear_axle=1.35)
    drop_heights = np.linspace(0.2, 0.24, CASE_COUNT)  # so that a tick samples the lowest point
    motion, _ = simulate_isolated(
        set_height(build_initial_motion(vehicle=symmetric_vehicle), 0.55 + drop_heights),
        1,
        vehicle=symmetric_vehicle,
    )
    compression = 0.55 - motion.position.z.min(axis=0)
    wheel_load = 1500 * GRAVITY / 4
    spring_energy = (wheel_load + 35_000 * compression) ** 2 / (2 * 35_000) + 350_000 * (
        compression - 0.1
    ) ** 2 / 2
    assert compression.min() > 0.12
    assert (spring_energy / (wheel_load * (drop_heights + compression))).max() == pytest.approx(
        1, abs=0.01
    )


def test_overturned_vehicle_rests_on_its_roof_or_side():
    roll = tile_leaves(np.array([np.pi, 3.0, np.pi / 2, -1.5]))
    initial_motion = set_height(build_initial_motion(3.0), 1.3).replace(
        attitude=Quaternion.from_euler_angles(0 * roll, 0.0, roll)
    )
    final_motion, _ = get_final_tick(simulate_isolated(initial_motion, 6))
    np.testing.assert_allclose(final_motion.position.z[:4], [0.9, 0.9, 0.925, 0.925], atol=0.01)
    assert compute_speed(final_motion).max() < 1e-3


def test_inverted_vehicle_slides_with_the_body_friction_coefficient():
    zeros = np.zeros(CASE_COUNT, np.float32)
    initial_motion = set_height(build_initial_motion(15.0), 0.9).replace(
        attitude=Quaternion.from_euler_angles(zeros, 0.0, np.pi)
    )
    motion, _ = simulate_isolated(
        initial_motion, 2, vehicle=DRAGLESS_SEDAN, condition=build_plane([1.0, 0.2])
    )
    deceleration = motion.velocity.x[59, :2] - motion.velocity.x[119, :2]
    np.testing.assert_allclose(deceleration, 0.4 * np.array([1.0, 0.2]) * GRAVITY, rtol=0.01)


def test_vehicle_with_random_attitude_comes_to_rest_above_the_ground():
    rng = np.random.default_rng(0)
    angles = np.float32(rng.uniform(-3, 3, (6, CASE_COUNT)))
    initial_motion = set_height(build_initial_motion(5.0), 3.0).replace(
        attitude=Quaternion.from_euler_angles(*angles[:3]), angular_velocity=Vec3(*angles[3:])
    )
    motion, _ = simulate_isolated(initial_motion, 15, Pedals(brake=1.0))
    assert motion.position.z.min() > 0.25
    assert motion.position.z.max() < 3.01
    assert compute_speed(motion)[-1].max() < 0.01


def test_settled_vehicle_is_in_equilibrium_on_a_slope():
    road = build_plane(1.0, [0.08, -0.3, 0.15], [0.0, 0.0, 0.5])
    initial_motion = build_initial_motion(condition=road, heading=[0.0, 0.0, 0.5])
    _, interaction = simulate_isolated(initial_motion, 1, condition=road)
    expected_load = 1500 * GRAVITY / np.hypot(1, [0.08, -0.3, 0.15])
    np.testing.assert_allclose(
        interaction.tire_forces.load.sum(axis=1)[:, :3] / expected_load, 1, atol=0.003
    )
