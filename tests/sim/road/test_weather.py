"""Tests of wet friction and roughness.

Reference values are from SceneFactory's corrected model and from Zhao, Zhao and Cai (2024).
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import sf3d_jax as sf3d
from helpers.vehicle_dynamics import (
    build_initial_motion,
    build_plane,
    compute_speed,
    simulate_isolated,
    tile_leaves,
)
from sf3d_jax import Condition, Pedals, Vec2, Water, disc
from sf3d_jax.sim.road.weather import TEXTURE_DEPTHS, TEXTURE_GAINS, WetTireParameters, wet_friction
from sf3d_jax.tasks.config.condition import resolve_condition
from sf3d_jax.tasks.lane_closure.conditions import build_closure_condition

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
# Keyed by depth in mm, at 13.89 m/s: AC, SMA and OGFC, each at slip ratios 0.15 and 0.8.
FRICTION_BY_DEPTH = {
    0: [1.1742, 1.2860, 1.2799, 1.4017, 1.4208, 1.5560],
    0.1: [1.1541, 1.1856, 1.2581, 1.2925, 1.3968, 1.4350],
    0.2: [1.1199, 1.0330, 1.2210, 1.1262, 1.3558, 1.2505],
    0.3: [1.0683, 0.8483, 1.1649, 0.9250, 1.2937, 1.0273],
    0.5: [0.9444, 0.5870, 1.0300, 0.6402, 1.1442, 0.7112],
    0.8: [0.8606, 0.5058, 0.9390, 0.5518, 1.0434, 0.6132],
    1: [0.7786, 0.4569, 0.8642, 0.5072, 0.9787, 0.5744],
    2: [0.6237, 0.3660, 0.7252, 0.4255, 0.8615, 0.5055],
    3: [0.5654, 0.3318, 0.6722, 0.3945, 0.8159, 0.4788],
    4: [0.5310, 0.3116, 0.6405, 0.3758, 0.7878, 0.4623],
    5: [0.5063, 0.2971, 0.6174, 0.3623, 0.7670, 0.4501],
    8: [0.4554, 0.2673, 0.5689, 0.3338, 0.7218, 0.4236],
    10: [0.4300, 0.2523, 0.5443, 0.3194, 0.6983, 0.4097],
    12: [0.4079, 0.2393, 0.5227, 0.3067, 0.6774, 0.3975],
    20: [0.3361, 0.1972, 0.4520, 0.2652, 0.6081, 0.3569],
}
SPEEDS = [5, 10, 17, 25, 30, 60 / 3.6, 100 / 3.6]
FRICTION_BY_SPEED = {  # keyed by pavement index and depth in mm
    (0, 0): [1.1859, 1.1792, 1.1704, 1.1609, 1.1552, 1.1708, 1.1577],
    (0, 0.3): [1.1428, 1.0998, 1.0441, 0.9846, 0.9491, 1.0466, 0.9648],
    (0, 0.5): [1.0865, 1.0022, 0.9020, 0.8055, 0.7528, 0.9064, 0.7756],
    (0, 1): [1.0088, 0.8696, 0.7142, 0.5750, 0.5028, 0.7208, 0.5337],
    (0, 2): [0.9443, 0.7513, 0.5325, 0.3312, 0.2234, 0.5419, 0.2700],
    (0, 5): [0.9024, 0.6671, 0.3884, 0.1170, 0.0000, 0.4006, 0.0308],
    (0, 10): [0.8826, 0.6182, 0.2878, 0.0000, 0.0000, 0.3027, 0.0000],
    (0, 20): [0.8640, 0.5625, 0.1587, 0.0000, 0.0000, 0.1776, 0.0000],
    (1, 0): [1.2926, 1.2853, 1.2757, 1.2654, 1.2591, 1.2762, 1.2619],
    (1, 0.5): [1.1844, 1.0927, 0.9841, 0.8798, 0.8230, 0.9888, 0.8475],
    (1, 2): [1.0485, 0.8538, 0.6334, 0.4312, 0.3232, 0.6428, 0.3698],
    (1, 10): [0.9923, 0.7306, 0.4034, 0.0649, 0.0000, 0.4182, 0.0000],
    (2, 0): [1.4349, 1.4268, 1.4162, 1.4047, 1.3978, 1.4167, 1.4008],
    (2, 0.5): [1.3149, 1.2134, 1.0935, 0.9788, 0.9165, 1.0988, 0.9434],
    (2, 2): [1.1877, 0.9912, 0.7690, 0.5659, 0.4581, 0.7785, 0.5045],
    (2, 10): [1.1393, 0.8818, 0.5595, 0.2260, 0.0291, 0.5741, 0.1159],
}
compute_friction = jax.jit(wet_friction)


def test_friction_matches_the_reference_tables():
    depths = np.array(list(FRICTION_BY_DEPTH))[:, None] / 1000
    slips = np.tile([0.15, 0.8], 3)
    actual = compute_friction(
        depths, 13.89, np.repeat(TEXTURE_GAINS, 2), np.repeat(TEXTURE_DEPTHS, 2), slips
    )
    np.testing.assert_allclose(actual, list(FRICTION_BY_DEPTH.values()), atol=1e-4)
    for (surface, depth_mm), row in FRICTION_BY_SPEED.items():
        texture = TEXTURE_GAINS[surface], TEXTURE_DEPTHS[surface]
        np.testing.assert_allclose(
            compute_friction(depth_mm / 1000, np.array(SPEEDS), *texture), row, atol=1e-4
        )


def test_rms_error_on_the_measured_speed_sweep_matches_the_source_model():
    test_rig_tire = WetTireParameters(210.0, 140_000.0, 0.031, 0.046, 0.127, 0.028)
    actual = compute_friction(
        0.25e-3, np.arange(10, 100, 10) / 3.6, 1.0, 0.64e-3, tire=test_rig_tire
    )
    measured_friction = np.array([0.81, 0.79, 0.79, 0.75, 0.73, 0.75, 0.67, 0.64, 0.61])
    assert np.sqrt(np.mean((actual - measured_friction) ** 2)) == pytest.approx(0.0405, abs=1e-4)


@pytest.mark.parametrize(("depth_mm", "speed"), [(5, 103.7), (10, 85.3), (20, 71.3)])
def test_hydroplaning_speeds_match_reference_values(depth_mm, speed):
    assert 3.6 * sf3d.probe_weather(10, depth_mm).hydroplaning_speed == pytest.approx(
        speed, abs=0.1
    )


def test_pools_are_local_never_increase_friction_and_support_fixed_speed():
    pools = [(disc(Vec2(0.0, 0.0), 5.0, 1.0), 5e-3), (disc(Vec2(4.0, 0.0), 1.0, 1.0), 0.0)]
    road = Condition.plane(0.5).replace(water=Water.on("ac", 1e-3, pools))
    x = jnp.array([0.0, 4, 20])
    sample_friction = jax.jit(Condition.sample_friction)
    expected = 0.5 * np.array([0.1170, 1.1609, 0.5750]) / 1.1609
    np.testing.assert_allclose(
        sample_friction(road, Vec2(x, 0 * x), None, 25.0), expected, atol=1e-4
    )
    assert (sample_friction(road, Vec2(x, 0 * x), None, 0.0) <= 0.5).all()
    fixed_speed_road = road.replace(water=road.water.replace(fixed_speed=np.True_))
    assert sample_friction(fixed_speed_road, Vec2(x, 0 * x), None, 25.0)[0] == pytest.approx(
        0.5 * 0.5063 / 1.1742, abs=1e-4
    )


def test_hydroplaning_vehicle_can_neither_steer_nor_brake():
    water = jax.tree.map(lambda field: np.asarray(field)[..., None], Water.on("ac", 0.01))
    road = build_plane().replace(water=water)
    pedals = Pedals(brake=np.array([1, 1, 0, 0]), steering=np.array([0, 0, 0.05, 0.05]))
    motion, _ = simulate_isolated(build_initial_motion([26, 17]), 1, pedals, condition=road)
    deceleration = (compute_speed(motion)[0] - compute_speed(motion)[10]) * 6
    assert deceleration[0] == pytest.approx(0.36 * 26**2 / 1500, rel=0.01)
    assert deceleration[1] == pytest.approx(1.05 * 9.81 * 0.2878 / 1.1704 + 0.07, rel=0.05)
    assert abs(motion.position.y[-1, 2]) < 1e-4 and motion.position.y[-1, 3] > 0.3


def test_roughness_has_the_spectrum_of_its_class_in_any_direction():
    road = Condition.plane().replace(roughness=4.0)
    distances = np.arange(-2000, 2000, 0.125)
    for heading in (0.1, 1.0):
        line_points = Vec2(distances * np.cos(heading), distances * np.sin(heading))
        height, gradient = jax.device_get(jax.jit(Condition.sample_height)(road, line_points))
        frequency, density = signal.welch(height, 8, nperseg=1024)
        for min_frequency in (0.04, 0.1, 0.25):
            band = (frequency > min_frequency) & (frequency < 2 * min_frequency)
            assert np.mean(density[band] * (frequency[band] / 0.1) ** 2) == pytest.approx(
                256e-6, rel=0.25
            )
        slope = gradient.x * np.cos(heading) + gradient.y * np.sin(heading)
        np.testing.assert_allclose(np.diff(height) * 8, (slope[1:] + slope[:-1]) / 2, atol=5e-3)


def test_condition_names_encode_water_rain_and_roughness():
    closure = sf3d.LaneClosure()
    lanes = Vec2(*tile_leaves([np.array([100, 100, 0]), np.array([-1.8, 1.8, -1.8])], (3,)))
    for name, depth_mm in (
        ("water5_SMA", [5, 0, 0]),
        ("film2_water9", [9, 2, 2]),
        ("rain40", [2] * 3),
    ):
        water = build_closure_condition(resolve_condition(name, {}), closure).water
        np.testing.assert_allclose(
            jax.jit(Water.sample_depth)(water, lanes, lanes * 0) * 1000, depth_mm, atol=1e-5
        )
    assert build_closure_condition(resolve_condition("roughC_mu0.5", {}), closure).roughness == 4
    for invalid_name in ("sma", "mu0.5_fixed", "roughZ", "water60", "film1_rain1", "water1_ac_sma"):
        with pytest.raises(sf3d.InputError):
            resolve_condition(invalid_name, {})
