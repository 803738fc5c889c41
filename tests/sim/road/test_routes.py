"""Tests of path projection, extrapolation and route validation."""

import jax.numpy as jnp
import numpy as np
import pytest

from sf3d_jax import InputError, Vec2
from sf3d_jax.sim.road.path import PathTable
from sf3d_jax.sim.road.routes import RoutePlan, compute_lane_change_blend

RADIUS = 50.0
ANGLES = np.linspace(0, 5, 2001)
CIRCLE = RADIUS * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)


def test_projection_onto_a_circle_gives_arc_length_offset_and_curvature():
    rng = np.random.default_rng(0)
    arc_length, offset = rng.uniform(5, 240, 200), rng.uniform(-3, 3, 200)
    point = Vec2.from_angle(arc_length / RADIUS) * (RADIUS - offset)
    cursor = PathTable.from_polylines([CIRCLE]).project_point(
        0, point, jnp.asarray(arc_length - 0.3)
    )
    np.testing.assert_allclose(cursor.progress, arc_length, atol=0.02)
    np.testing.assert_allclose(cursor.offset, offset, atol=0.001)
    np.testing.assert_allclose(cursor.nearest.curvature, 1 / RADIUS, rtol=1e-3)
    np.testing.assert_allclose(cursor.nearest.tangent.dot(point.normalize()), 0, atol=1e-3)


def test_paths_of_different_lengths_are_extrapolated_linearly():
    paths = PathTable.from_polylines([CIRCLE, np.array([[0.0, 0.0], [3.0, 4.0]])])
    point = paths.sample_point(1, jnp.array([-10.0, 100.0, 1000.0])).position
    np.testing.assert_allclose([point.x, point.y], [[-6, 60, 600], [-8, 80, 800]], rtol=1e-5)


def test_lane_change_peak_curvature_matches_the_quintic():
    station = np.arange(0, 160, 0.25)
    offset = 3.6 * compute_lane_change_blend(station, 50, 110)
    curvature = PathTable.from_polylines([np.stack([station, offset], axis=1)]).samples.curvature
    assert np.abs(curvature).max() == pytest.approx(10 / np.sqrt(3) * 3.6 / 60**2, rel=0.01)


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (lambda station: 2.0 * (station > 50), "at 50 m .* is not continuous"),
        (lambda station: station / 20, "at 60 m .* off the pavement"),
        (
            lambda station: 2 * compute_lane_change_blend(station, 40, 50),
            "has a curvature of up to",
        ),
    ],
)
def test_invalid_route_is_rejected_with_its_station(offset, message):
    station = np.arange(0, 100, 0.25)
    plan = RoutePlan("test", station, offset(station), np.stack([station, offset(station)], axis=1))
    with pytest.raises(InputError, match=message):
        plan.check_geometry(3.0, 0.0139)
