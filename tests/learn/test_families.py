"""Tests of the procedural training worlds: scene families, surfaces and road banks."""

import chex
import jax
import numpy as np
import pytest

from sf3d_jax import Road, load_recipe
from sf3d_jax.learn.procedural_worlds import (
    DEVELOPMENT_ROAD_SEED,
    FAMILY_NAMES,
    TRAINING_ROAD_SEED,
    ProceduralWorlds,
)
from sf3d_jax.learn.road_bank import (
    LANE_CHANGE_ROUTE,
    LEAD_IN_LENGTH,
    OTHER_LANE_ROUTE,
    ROUTES_PER_ROAD,
    RoadBank,
)
from sf3d_jax.learn.surfaces import Surfaces

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

KEYS = jax.random.split(jax.random.key(0), 2000)
STATIONS = np.arange(0, 400, 2.0)[:, None]


@jax.jit
def sample_worlds(generator):
    """Return the sample, the overlap mask, and friction and grade along each lane center."""
    sample = generator.draw(KEYS)
    world = generator.build(sample)
    lanes = generator.road_bank.routes.paths.sample_point(
        ROUTES_PER_ROAD * sample.road_index + np.arange(2)[:, None, None],
        STATIONS + LEAD_IN_LENGTH + 0.0 * sample.road_index,
    )
    grade = world.condition.sample_height(lanes.position)[1].dot(lanes.tangent)
    return sample, world.scene.overlapping(), world.condition.sample_friction(lanes.position), grade


@pytest.fixture(scope="module")
def randomized_worlds():
    surfaces = Surfaces(band=0.3, lane_patch=0.3, whole_road=0.2, hills=0.5)
    return jax.device_get(sample_worlds(ProceduralWorlds(surfaces=surfaces)))


def test_family_frequencies_match_their_weights_and_no_vehicles_overlap(randomized_worlds):
    sample, overlap_mask, *_ = randomized_worlds
    weights = np.array(load_recipe("l0").scenes.family_weights)
    np.testing.assert_allclose(
        np.bincount(sample.family_index) / 2000, weights / weights.sum(), atol=0.03
    )
    assert sample.actors.speed.shape == (6, 2000) and not overlap_mask.any()
    assert not sample.actors.driver[:-1].any()


def test_only_lane_change_and_merge_families_change_lanes_and_no_route_enters_a_closure(
    randomized_worlds,
):
    sample = randomized_worlds[0]
    route = sample.actors.route % ROUTES_PER_ROAD
    family = np.array(FAMILY_NAMES)[sample.family_index]
    assert set(family[(route == LANE_CHANGE_ROUTE).any(axis=0)]) == {"lane_change", "merge"}
    assert set(family[sample.closure_station < 1000]) == {"merge"}
    assert not (route[:, family == "merge"] == OTHER_LANE_ROUTE).any()


def test_surface_frequencies_and_ranges_match_the_settings(randomized_worlds):
    *_, mu, grade = randomized_worlds
    has_low_mu = (mu < 0.99).any(axis=1)
    is_uniform = (mu < 0.99).all(axis=(0, 1))
    masks = (has_low_mu.all(axis=0) & ~is_uniform), has_low_mu.sum(axis=0) == 1, is_uniform
    np.testing.assert_allclose([mask.mean() for mask in masks], [0.3, 0.3, 0.2], atol=0.035)
    assert (
        mu.min() >= 0.2 - 1e-6
        and mu[..., is_uniform].min() >= 0.35
        and mu[..., is_uniform].max() <= 0.8
    )
    has_hills = np.abs(grade).max(axis=(0, 1)) > 0
    assert 0.06 < np.abs(grade).max() <= 0.08 and abs(has_hills.mean() - 0.5) < 0.035
    assert (grade.min(axis=1) * grade.max(axis=1))[:, has_hills].max() < 0  # both signs


def test_scene_is_independent_of_surfaces_and_the_default_road_is_dry_and_level(randomized_worlds):
    sample, _, mu, grade = sample_worlds(ProceduralWorlds())
    assert (mu == 1).all() and not grade.any()
    chex.assert_trees_all_close(sample.actors, randomized_worlds[0].actors, rtol=1e-6)


def test_road_banks_are_disjoint_and_exclude_the_benchmark_merge_length():
    banks = [RoadBank.from_seed(seed) for seed in (TRAINING_ROAD_SEED, DEVELOPMENT_ROAD_SEED)]
    benchmark = Road()
    for roads in banks:
        merge_length = roads.lane_change_end - roads.lane_change_start
        assert np.abs(merge_length - (benchmark.merge_end - benchmark.merge_start)).min() >= 8
    assert not set(banks[0].lane_change_start.tolist()) & set(banks[1].lane_change_start.tolist())
