"""Tests of the Magic Formula tire, slip control, drive layouts, presets and the bicycle model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import sf3d_jax as sf3d
from helpers.vehicle_dynamics import (
    GRAVITY,
    build_initial_motion,
    build_plane,
    compute_speed,
    compute_yaw,
    get_final_tick,
    simulate_isolated,
    tile_leaves,
)
from sf3d_jax import VEHICLES, MagicTire, Pedals, SlipControl, Vec2, Vehicle
from sf3d_jax.sim.physics.tire import ContactPatch
from sf3d_jax.sim.physics.validation import check_vehicle

NOMINAL_LOAD = 4000.0


def compute_tire_force(slip, tan_angle, load=NOMINAL_LOAD, mu=1.0, tire=MagicTire()):
    """Return the tire force at 20 m/s for slip ratio `slip` and tan(slip angle) `tan_angle`."""
    slip, tan_angle, load, mu = np.broadcast_arrays(*map(np.float32, (slip, tan_angle, load, mu)))
    patch = ContactPatch(
        Vec2(20 + 0 * slip, 20 * tan_angle), 20 * (1 + slip), load, NOMINAL_LOAD, mu
    )
    slip_damping, lateral_force = jax.jit(MagicTire.respond)(tire, patch)
    return np.asarray(slip_damping * 20 * slip), np.asarray(lateral_force)


@pytest.mark.parametrize("mu", [1.0, 0.1])
def test_pure_slip_matches_the_pacejka_formula(mu):
    slip = np.linspace(-1, 1, 401)
    peak_force = 1.05 * mu * NOMINAL_LOAD
    normalized_slip = 70_000 / (1.5 * peak_force) * slip
    expected = peak_force * np.sin(
        1.5 * np.arctan(normalized_slip - 0.4 * (normalized_slip - np.arctan(normalized_slip)))
    )
    np.testing.assert_allclose(
        compute_tire_force(slip, 0, mu=mu, tire=MagicTire(curvature=0.4))[0], expected, atol=1
    )
    normalized_slip = 55_000 / (1.5 * peak_force) * slip
    np.testing.assert_allclose(
        compute_tire_force(0, slip, mu=mu)[1],
        -peak_force * np.sin(1.5 * np.arctan(normalized_slip)),
        atol=1,
    )


def test_combined_slip_respects_the_friction_limit_and_opposes_sliding():
    rng = np.random.default_rng(0)
    slip, tan_angle = rng.normal(0, 0.2, (2, 5000))
    load, mu = rng.uniform(0, 3 * NOMINAL_LOAD, 5000), rng.uniform(0.02, 1.2, 5000)
    force_x, force_y = compute_tire_force(slip, tan_angle, load, mu)
    assert (np.hypot(force_x, force_y) <= 1.0001 * MagicTire().grip(load, NOMINAL_LOAD, mu)).all()
    assert (force_x * slip >= 0).all() and (force_y * tan_angle <= 0).all()
    force_x, force_y = compute_tire_force(-1, 0.3, mu=0.2)
    assert force_y / force_x == pytest.approx(0.3, rel=0.01)


def test_doubling_the_load_reduces_friction_by_ten_percent():
    peak_forces = compute_tire_force(
        np.linspace(0, 0.5, 501)[:, None], 0, [NOMINAL_LOAD, 2 * NOMINAL_LOAD, 0]
    )[0].max(0)
    assert peak_forces == pytest.approx(
        [1.05 * NOMINAL_LOAD, 0.9 * 1.05 * 2 * NOMINAL_LOAD, 0], rel=1e-3
    )


def simulate_with_slip_control(duration, speed, pedals, mu, anti_lock=0, traction=0, **fields):
    """Simulate with Magic Formula tires and both slip controllers, to share one compilation."""
    controllers = {
        "abs": SlipControl(np.array(anti_lock)),
        "traction_control": SlipControl(np.array(traction)),
    }
    vehicle = Vehicle(tire=MagicTire(), **controllers, **fields)
    return simulate_isolated(
        build_initial_motion(speed), duration, pedals, vehicle, build_plane(mu)
    )[0]


def test_abs_stops_near_the_peak_and_locked_wheels_at_the_sliding_friction():
    mu = np.array([0.6, 0.3, 0.15])
    motion = simulate_with_slip_control(11, 12.0, Pedals(brake=1.0), mu.repeat(2), anti_lock=[0, 1])
    locked_distance, abs_distance = get_final_tick(motion).position.x[:6].reshape(3, 2).T
    min_distance = 12**2 / (2 * 1.05 * mu * GRAVITY)
    assert (abs_distance < 0.85 * locked_distance).all()
    assert abs_distance == pytest.approx(min_distance, rel=0.03)
    assert (locked_distance < min_distance / np.sin(1.5 * np.pi / 2)).all()
    assert compute_speed(get_final_tick(motion)).max() < 1e-3 and motion.wheel_spin.min() > -0.1


def test_abs_preserves_steering_on_ice():
    final_motion = get_final_tick(
        simulate_with_slip_control(4, 15.0, Pedals(brake=1.0, steering=0.1), 0.15, anti_lock=[0, 1])
    )
    assert abs(final_motion.position.y[0]) < 0.05 and final_motion.position.y[1] > 3
    assert 0.1 < compute_yaw(final_motion)[1] < 0.6


def test_traction_control_holds_the_target_slip_and_reaches_the_driven_axle_limit():
    front_fractions = np.array([0, 0, 1, 0.5])
    motion = simulate_with_slip_control(
        3, 5.0, Pedals(throttle=1.0), 0.25, traction=[0, 1, 1, 1], front_drive_share=front_fractions
    )
    spinning_acceleration, rear_acceleration, front_acceleration, all_wheel_acceleration = (
        motion.velocity.x[-1] - motion.velocity.x[-61]
    )[:4]
    slip = get_final_tick(motion).wheel_spin[2] * 0.33 / get_final_tick(motion).velocity.x - 1
    assert slip[0] > 1 and slip[1] == pytest.approx(
        2.6 * 1.05 * 0.25 * 1500 * GRAVITY / 4 / 70_000, rel=0.05
    )
    assert spinning_acceleration < 0.8 * rear_acceleration
    peak_mu = 1.05 * 0.25
    resistance_deceleration = 0.012 * GRAVITY / 2 + 0.36 * 8**2 / 1500
    assert rear_acceleration == pytest.approx(
        peak_mu * GRAVITY * 1.25 / (2.7 - peak_mu * 0.55) - resistance_deceleration, rel=0.04
    )
    assert front_acceleration == pytest.approx(
        peak_mu * GRAVITY * 1.45 / (2.7 + peak_mu * 0.55) - resistance_deceleration, rel=0.04
    )
    assert all_wheel_acceleration == pytest.approx(peak_mu * GRAVITY, rel=0.03)


@pytest.mark.parametrize("name", VEHICLES)
def test_each_preset_is_stable_with_the_magic_formula_and_understeers(name):
    vehicle = VEHICLES[name]
    check_vehicle(vehicle, 1)
    assert vehicle.rear_axle > vehicle.front_axle
    magic_vehicle = vehicle.replace(
        tire=MagicTire(**vars(vehicle.tire)), abs=SlipControl(), traction_control=SlipControl()
    )
    motion, _ = simulate_isolated(
        build_initial_motion(8.0, vehicle=vehicle),
        5,
        Pedals(brake=0.6, steering=0.2),
        magic_vehicle,
    )
    assert (
        compute_speed(get_final_tick(motion)).max() < 2e-3
        and np.ptp(motion.wheel_spin[-30:]) < 0.01
    )


def test_bicycle_matches_its_ode_on_any_road_and_never_reverses():
    vehicle = Vehicle(bicycle=True, steering_rate=1e3)
    road = build_plane([1, 0.01, 1], [0, 0, 0.08])
    pedals = Pedals(throttle=np.array([0.2] * 3 + [0]), brake=np.array([0, 0, 0, 1]), steering=0.3)
    initial_motion = build_initial_motion(5.0, condition=road).replace(
        steering_angle=tile_leaves(0.3 * 0.55)
    )
    initial_motion = initial_motion.replace(
        velocity=initial_motion.velocity
        * (1 / np.cos(sideslip_angle := np.arctan(1.45 / 2.7 * np.tan(0.165))))
    )

    def compute_derivatives(_, state):
        *_, yaw, speed = state
        return [
            speed * np.cos(yaw + sideslip_angle),
            speed * np.sin(yaw + sideslip_angle),
            speed * np.sin(sideslip_angle) / 1.45,
            0.982,
        ]

    x, y, yaw, speed = solve_ivp(compute_derivatives, (0, 4), [0, 0, 0, 5], rtol=1e-9).y[:, -1]
    final_motion = get_final_tick(simulate_isolated(initial_motion, 4, pedals, vehicle, road)[0])
    for actual, expected in (
        (final_motion.position.x, x),
        (final_motion.position.y, y),
        (compute_yaw(final_motion), yaw),
        (compute_speed(final_motion), speed),
    ):
        np.testing.assert_allclose(actual[:3], expected, atol=5e-3)
    assert compute_speed(final_motion)[3] == 0
    assert jnp.hypot(final_motion.position.x, final_motion.position.y)[3] == pytest.approx(
        25 / 16, rel=0.01
    )


def test_bicycle_rejects_unsupported_components():
    with pytest.raises(sf3d.InputError, match="no tire model, ABS"):
        check_vehicle(Vehicle(bicycle=True, abs=SlipControl()), 1)


def test_abs_reaches_peak_friction_at_very_low_mu():
    result = sf3d.probe_brake(10, 0.05, 0, {"tire": "pacejka", "abs": True})
    assert result.stop_distance < 1.01 * 10**2 / (2 * 9.81 * 1.05 * 0.05)
