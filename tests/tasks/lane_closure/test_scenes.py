"""Tests of the lane closure's traffic sampling, road conditions and validation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import kstest, uniform

from sf3d_jax import Curve, InputError, LaneClosure, Road, Traffic, Vec2, Vehicle
from sf3d_jax.tasks.config.condition import STANDARD_CONDITIONS, ConditionConfig, resolve_condition
from sf3d_jax.tasks.lane_closure.conditions import build_closure_condition

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

ROADS = [
    Road(),
    Road(curve=Curve(radius=200), heading=1.0, origin=(50, -20)),
    Road(curve=Curve(radius=-150, start=60, end=140)),
]


def sample_actors(closure, seeds):
    return jax.device_get(jax.jit(lambda seeds: closure.scene(seeds).actors)(np.array(seeds)))


def to_world_position(closure, station, offset):
    return Vec2(*jnp.asarray(closure.road.compute_pose(np.asarray(station, float), offset)[0].T))


def test_initial_states_are_independent_and_uniform_in_the_configured_ranges():
    actors = sample_actors(LaneClosure(), range(2000))
    x, lane = actors.position.x, actors.route[:, 0]
    assert lane.tolist() == [0] * 7 + [1] * 5
    np.testing.assert_allclose(actors.position.y[:, 0], np.where(lane, -1.8, 1.8), atol=1e-5)
    gaps = np.concatenate([-np.diff(x[:7], axis=0), -np.diff(x[7:], axis=0)]) - 4.6
    samples = [
        (x[0], 20, 35),
        (x[7], 20, 35),
        (actors.speed[0], 2, 8),
        (actors.speed[7], 4, 10),
        *((gap, 8, 20) for gap in gaps),
    ]
    for values, low, high in samples:
        assert kstest(values, uniform(low, high - low).cdf).pvalue > 1e-3
    correlation = np.corrcoef([values for values, _, _ in samples] + [actors.headway[0]])
    assert np.abs(correlation - np.eye(len(correlation))).max() < 0.1
    presets, counts = np.unique(actors.headway[0], return_counts=True)
    assert presets.tolist() == [1.0, 1.5, 2.0]
    assert counts.min() > 600


def test_first_benchmark_world_matches_its_pinned_positions():
    """Results are comparable across versions only if the sampled worlds stay the same."""
    actors = sample_actors(LaneClosure(), 100_000)
    key = jax.random.fold_in(jax.random.key(100_000), 0)
    uniform_samples = np.array(jax.random.uniform(key, (4, 2)))
    np.testing.assert_allclose(actors.position.x[[0, 7]], 20 + 15 * uniform_samples[2], atol=1e-4)
    np.testing.assert_allclose(actors.position.x[[0, 7]], [31.0029, 22.3653], atol=1e-3)


def test_additional_vehicles_are_appended_to_the_back_of_each_queue():
    large_closure = LaneClosure(traffic=Traffic(vehicles=120))
    default_actors = sample_actors(LaneClosure(), range(20))
    extended_actors = sample_actors(large_closure, range(20))
    np.testing.assert_allclose(
        extended_actors.position.x[np.r_[:7, 70:75]], default_actors.position.x, atol=1e-3
    )
    np.testing.assert_allclose(np.abs(extended_actors.position.y), 1.8, atol=1e-4)


def test_gaps_are_bumper_to_bumper_for_any_vehicle_lengths():
    lengths = np.array([4.6, 12.0, 3.0])
    closure = LaneClosure(
        traffic=Traffic(vehicles=3, closing=0, gap=5), vehicle=Vehicle(length=lengths)
    )
    np.testing.assert_allclose(
        -np.diff(sample_actors(closure, 0).position.x), [13.3, 12.5], atol=1e-4
    )


@pytest.mark.parametrize("road", ROADS)
def test_mu_applies_only_to_the_closing_lane_in_the_treatment_zone(road):
    closure = LaneClosure(road)
    condition = closure.condition(mu=0.2)
    station = np.arange(-20.3, 260, 0.5)
    lane_mu = np.where((station > 40) & (station < 180), 0.2, 1.0)
    for offset, expected in {-3.5: lane_mu, -1.8: lane_mu, -0.1: lane_mu, 0.1: 1, -3.7: 1}.items():
        points = to_world_position(closure, station, offset)
        np.testing.assert_allclose(condition.sample_friction(points), expected, rtol=1e-6)
        end_points = to_world_position(closure, station + 0.15, offset)
        displacement = end_points - to_world_position(closure, station - 0.15, offset)
        is_inside = (station > 41) & (station < 179)
        swept_friction = condition.sample_friction(points, displacement)
        np.testing.assert_allclose(
            swept_friction[is_inside],
            np.broadcast_to(expected, station.shape)[is_inside],
            rtol=1e-6,
        )


@pytest.mark.parametrize("road", ROADS)
def test_grade_is_zero_outside_the_treatment_zone_and_constant_between_transitions(road):
    closure = LaneClosure(road)
    condition = closure.condition(grade=-0.08)
    station = np.arange(-150.0, 1300)
    for offset in (-3.6, 0.0, 3.6):
        height = np.array(condition.sample_height(to_world_position(closure, station, offset))[0])
        np.testing.assert_allclose(height[station < 38], 0, atol=1e-6)
        np.testing.assert_allclose(height[station > 182], -0.08 * 120, atol=1e-4)
        np.testing.assert_allclose(
            np.diff(height[(station >= 60) & (station <= 160)]), -0.08, atol=1e-3
        )
        # The bound allows 1 mm of grid interpolation error.
        assert np.abs(np.diff(height, 2)).max() < 0.08 * 1.5 / 20 + 1e-3


def test_standard_conditions_match_the_21_published_conditions():
    configs = (resolve_condition(name, {}) for name in STANDARD_CONDITIONS)
    actual = {(config.mu, config.grade) for config in configs}
    assert len(STANDARD_CONDITIONS) == 21
    assert actual == (
        {(mu, 0) for mu in (1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.08, 0.05)}
        | {(1, grade) for grade in (4, 3, 1.5, -1.5, -3, -4.5, -6, -8)}
        | {(mu, grade) for mu in (0.35, 0.18) for grade in (-4.5, 3)}
    )


@pytest.mark.parametrize(
    "name", ["grade+3_mu0.35", "mu.35_grade3", "Grade+3.0%_MU3.5e-1", "grade3_mu35e\N{MINUS SIGN}2"]
)
def test_equivalent_condition_names_resolve_to_the_same_config(name):
    assert resolve_condition(name, {}) == ConditionConfig(mu=0.35, grade=3)


@pytest.mark.parametrize(
    "name", ["mu", "mu0.3_mu0.5", "mu0.3_", "mu-0.1", "munan", "muinf", "grade500", "mu30%", "ice"]
)
def test_invalid_condition_name_is_rejected(name):
    with pytest.raises(InputError, match=name):
        resolve_condition(name, {})


def test_custom_patches_use_road_coordinates():
    closure = LaneClosure(ROADS[1])
    patches = [
        {"shape": "band", "start": 200, "end": 220, "lane": "open", "mu": 0.5},
        {"shape": "disc", "station": 210, "offset": 1.8, "radius": 1, "mu": 0.3},
        {
            "shape": "rectangle",
            "station": 0,
            "length": 10,
            "width": 1,
            "angle": np.pi / 2,
            "mu": 0.1,
        },
    ]
    road = build_closure_condition(ConditionConfig(patches=patches), closure)
    points = to_world_position(closure, [205, 205, 210, 0, 2], np.array([1.8, -1.8, 1.8, 4, 0]))
    np.testing.assert_allclose(road.sample_friction(points), [0.5, 1, 0.3, 0.1, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"road": Road(merge_end=70)}, "has a curvature of up to"),
        ({"road": Road(closure=85)}, "within 1.2 m of the closure"),
        ({"vehicle": Vehicle(width=3.7)}, "off the pavement"),
        ({"traffic": Traffic(first=(60, 70))}, "before road.merge_start"),
    ],
)
def test_undrivable_road_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        LaneClosure(**settings)


def test_a_seed_gives_the_same_world_in_float64():
    with jax.enable_x64():
        float64_actors = sample_actors(LaneClosure(), range(5))
    assert float64_actors.speed.dtype == np.float64
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-4),
        float64_actors,
        sample_actors(LaneClosure(), range(5)),
    )
