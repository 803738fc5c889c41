"""Tests of the height and friction rasters that are built from a map's lanes."""

import dataclasses

import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from helpers.synthetic_maps import (
    UTM_OFFSET,
    build_lane,
    build_overpass,
    build_source,
    build_track,
    sample_arc,
    sample_line,
)
from sf3d_jax.tasks.maps.builder import build_reference_condition
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")


@jax.jit
def _sample_surface(road, x, y, level):
    point = sf3d.Vec2(x, y)
    return *road.sample_height(point, level), road.sample_friction(point, level=level)


def sample_maps(sources, points, index=0):
    """Return height, slope and friction of map `index` at `points`, in file coordinates."""
    maps = [PreprocessedMap(source) for source in sources]
    road = build_reference_condition(maps).replace(raster_index=index)
    z, slope, mu = jax.device_get(
        _sample_surface(road, *(np.asarray(points) - maps[index].origin).T)
    )
    return z + maps[index].origin[2], np.c_[slope.x, slope.y], mu


def test_track_banked_at_60_degrees_matches_a_cone_far_from_the_origin():
    cone = build_source(
        [build_lane("a", sample_arc(100, 0, 2), width=9, roll=-np.pi / 3, translation=UTM_OFFSET)]
    )
    rng = np.random.default_rng(0)
    radius, angle = rng.uniform(97.75, 102.25, 500), rng.uniform(0.02, 1.98, 500)
    radial_direction = np.c_[np.cos(angle), np.sin(angle)]
    points = np.c_[radius[:, None] * radial_direction, (radius - 100) * np.sqrt(3)] + UTM_OFFSET
    z, slope, _ = sample_maps([cone], points)
    np.testing.assert_allclose(z, points[:, 2], atol=0.01, rtol=0)
    np.testing.assert_allclose(slope, radial_direction * np.sqrt(3), atol=0.01)


def test_overpass_layers_have_separate_heights_and_friction():
    stations = np.linspace(-30, 30, 241)
    for points, height, friction in (
        (np.c_[stations, 0 * stations + 0.8, 0 * stations + 1.3], 0, 1.0),
        (np.c_[0 * stations - 0.8, stations, 0 * stations + 6.5], 6, 0.4),
    ):
        z, _, mu = sample_maps([build_overpass()], points + UTM_OFFSET)
        np.testing.assert_allclose(z - UTM_OFFSET[2], height, atol=1e-4)
        np.testing.assert_allclose(mu, friction, atol=1e-6)


def test_heights_are_independent_of_other_maps_and_bounded_far_from_the_road():
    hill = build_source([build_lane("a", sample_line((0, 0, 0), (200, 50, 12)))])
    points = np.random.default_rng(1).uniform((-500, -500, 0), (700, 500, 12), (300, 3))
    points[:100] = np.linspace((0, 1, 0), (200, 51, 12), 100)
    single_map, two_maps = (
        sample_maps([hill], points),
        sample_maps([build_overpass(), hill], points, 1),
    )
    np.testing.assert_allclose(single_map[0], two_maps[0], atol=1e-5)
    assert single_map[0].min() > -1 and single_map[0].max() < 13


def test_height_is_continuous_from_the_road_into_the_terrain():
    hill = build_source([build_lane("a", sample_line((0, 0, 0), (200, 0, 12)), roll=0.1)])
    offsets = np.arange(-30, 30, 0.02)
    z, slope, _ = sample_maps([hill], np.c_[0 * offsets + 101, offsets, 0 * offsets + 7])
    assert abs(np.diff(z)).max() < 0.02
    np.testing.assert_allclose(np.gradient(z, offsets)[1400:1600], slope[1400:1600, 1], atol=2e-3)


def test_friction_varies_across_and_along_lanes_and_a_curb_does_not_tilt_them():
    right_lane = build_lane("right", sample_line((0, 0, 0), (100, 0, 0)))
    right_lane = dataclasses.replace(right_lane, friction=np.where(np.arange(101) < 50, 1.0, 0.2))
    left_lane = build_lane("left", sample_line((0, 3.5, 0), (100, 3.5, 0)), friction=0.7)
    curb = build_lane(
        "curb", sample_line((0, -2.75, 0.15), (100, -2.75, 0.15)), width=2, use="other"
    )
    points = [(49, 0, 0), (51, 0, 0), (70, 1.25, 0), (70, 2.25, 0), (20, -1.7, 0)]
    z, _, mu = sample_maps([build_source([right_lane, left_lane, curb])], points)
    np.testing.assert_allclose(mu, [1, 0.2, 0.2, 0.7, 1], atol=1e-6)
    np.testing.assert_allclose(z, 0, atol=1e-3)


def test_height_noise_of_measured_centerlines_is_smoothed():
    center = sample_line((0, 0, 0), (200, 0, 10))
    noisy_centerline = center + np.random.default_rng(2).normal(0, 0.02, (201, 1)) * [0, 0, 1]
    edges = (sample_line((0, 3, 0), (200, 3, 10)),)
    z, slope, _ = sample_maps(
        [build_source([build_lane("a", noisy_centerline)], edges=edges)], center[10:-10]
    )
    assert abs(z - center[10:-10, 2]).max() < 0.02 and abs(slope[:, 0] - 0.05).max() < 0.01


def test_cross_slope_follows_adjacent_lanes_but_not_a_ramp_beyond_an_edge():
    x = np.arange(10.0, 190)
    banked_lanes = [
        build_lane(str(y), sample_line((0, y, 0.06 * y), (200, y, 0.06 * y))) for y in (0, 3.6, 7.2)
    ]
    ramp = build_lane("ramp", sample_line((0, -4.5, 0), (200, -4.5, 8)))
    road = build_source([*banked_lanes, ramp], edges=(sample_line((0, -2.25, 0), (200, -2.25, 0)),))
    for y in (-0.8, 0.8, 1.8, 5):
        z, _, _ = sample_maps([road], np.c_[x, 0 * x + y, 0 * x + 0.5])
        np.testing.assert_allclose(z, 0.06 * y, atol=0.05)


def test_terrain_follows_a_track_recorded_outside_the_lanes():
    track = build_track("a", (50, 0, 0), (0, -5), 9)
    track = dataclasses.replace(
        track, position=track.position * [1, 1, 0] - 0.1 * track.position[:, [1]] * [0, 0, 1]
    )
    z, _, _ = sample_maps(
        [build_source([build_lane("a", sample_line((0, 0, 0), (100, 0, 0)))], [track])],
        track.position,
    )
    np.testing.assert_allclose(z[15:], track.position[15:, 2], atol=0.03)
