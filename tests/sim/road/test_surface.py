"""Tests of grid interpolation, road height and friction patches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from sf3d_jax import Condition, Grid, Vec2, disc, rectangle


def build_points(*pairs):
    return Vec2(*jnp.array(pairs, float).T)


def test_a_rotated_grid_agrees_with_scipy_and_its_gradient_with_autodiff():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(7, 5))
    u, v = rng.uniform(-3, 15, (2, 300))
    axis, origin = Vec2.from_angle(0.7), Vec2(3.0, -8.0)
    grid = Grid(jnp.asarray(values), origin, axis, 2.0)
    world_points = origin + Vec2(u, v).rotate_by(axis)
    value, gradient = grid.sample_value(world_points)
    padded_values = np.pad(values, 2, "reflect", reflect_type="odd")
    coordinates = np.array([u.clip(0, 12), v.clip(0, 8)]) / 2 + 2
    np.testing.assert_allclose(
        value, map_coordinates(padded_values, coordinates, order=2, prefilter=False), atol=1e-5
    )
    autodiff_gradient = jax.grad(lambda point: grid.sample_value(point)[0].sum())(world_points)
    np.testing.assert_allclose(
        [gradient.x, gradient.y], [autodiff_gradient.x, autodiff_gradient.y], atol=1e-5
    )


def test_height_is_the_scaled_grid_plus_the_plane():
    ramp = Grid(jnp.array([[0.0], [10.0]]), Vec2(0.0, 0.0), Vec2(1.0, 0.0), 100.0)
    road = Condition.plane(grade=0.02, heading=np.pi / 2).replace(heights=ramp, height_scale=-0.5)
    height, gradient = road.sample_height(build_points((40, 10), (500, 0)))
    np.testing.assert_allclose(height, [-2 + 0.2, -5], atol=1e-5)
    np.testing.assert_allclose([gradient.x, gradient.y], [[-0.05, 0], [0.02, 0.02]], atol=1e-6)


def test_later_patch_overrides_earlier_and_multiplies_the_base_friction():
    diagonal_patch = rectangle(Vec2(0.0, 0.0), 20.0, 2.0, 0.5, np.pi / 4)
    disc_patch = disc(Vec2(5.0, 5.0), 2.0, 0.1)
    probes = build_points((0, 0), (5, 5), (6.9, 5), (6.6, 6.6), (5, -5), (7.2, 7.2))
    np.testing.assert_allclose(
        Condition.plane(0.8, patches=[diagonal_patch, disc_patch]).sample_friction(probes),
        0.8 * np.array([0.5, 0.1, 0.1, 0.5, 1, 1]),
        rtol=1e-6,
    )
    assert Condition.plane(patches=[disc_patch, diagonal_patch]).sample_friction(probes)[1] == 0.5


def test_patches_multiply_the_friction_raster():
    raster = Grid(jnp.array([[0.2, 0.2], [1.0, 1.0]]), Vec2(0.0, 0.0), Vec2(1.0, 0.0), 10.0)
    road = Condition.plane(patches=[disc(Vec2(5.0, 9.0), 1.0, 0.5)]).replace(friction=raster)
    np.testing.assert_allclose(
        road.sample_friction(build_points((5, 1), (5, 9))), [0.6, 0.3], rtol=1e-6
    )


@pytest.mark.parametrize("length", [6.0, 0.1])
def test_swept_friction_is_the_mean_along_the_displacement(length):
    road = Condition.plane(patches=[rectangle(Vec2(0.0, 0.0), length, 4.0, 0.1)])
    x = jnp.linspace(-4, 4, 161)
    dense_x = x + jnp.linspace(-0.15, 0.15, 601)[:, None]
    swept_friction = road.sample_friction(Vec2(x, 0 * x), Vec2(0.3 + 0 * x, 0 * x))
    np.testing.assert_allclose(
        swept_friction, road.sample_friction(Vec2(dense_x, 0 * dense_x)).mean(0), atol=0.005
    )


def test_adjacent_patches_have_no_gap():
    road = Condition.plane(patches=[rectangle(Vec2(x, 0.0), 10.0, 4.0, 0.05) for x in (-5.0, 5.0)])
    x = jnp.linspace(-0.3, 0.3, 13)
    np.testing.assert_allclose(
        road.sample_friction(Vec2(x, 0 * x), Vec2(0.3 + 0 * x, 0 * x)), 0.05, atol=1e-5
    )
