"""Tests of the convergence of the vehicle dynamics in step size and road sampling rate."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sf3d_jax import Condition, Grid, Pedals, Vec2, Vehicle, disc, rectangle, settle
from sf3d_jax.sim.physics.step import step_vehicle_dynamics

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

SEDAN = Vehicle()


@partial(jax.jit, static_argnames="substep_count")
def simulate_maneuver(road, pedals, x, tick_rate, substep_count):
    """Return position, velocity and height after 3 s, starting at 16 m/s."""
    initial_motion = settle(Vec2(x, 0 * x), 0 * x, 16 + 0 * x, SEDAN, road)
    initial_motion = initial_motion.replace(
        steering_angle=0 * x + pedals.steering * SEDAN.steering_lock
    )

    def run_tick(index, previous_motion):
        motion, _ = step_vehicle_dynamics(
            previous_motion, pedals, SEDAN, road, dt=1 / tick_rate, substep_count=substep_count
        )
        return motion

    final_motion = jax.lax.fori_loop(0, 3 * tick_rate, run_tick, initial_motion)
    return jnp.stack(
        [
            final_motion.position.x,
            final_motion.position.y,
            final_motion.velocity.x,
            final_motion.velocity.y,
            final_motion.position.z,
        ]
    )


def test_integration_converges_at_first_order():
    pedals = Pedals(
        np.array([0.3, 0.0, 0.0]), np.array([0.0, 0.3, 1.0]), np.array([0.08, 0.05, 0.0])
    )
    with jax.enable_x64():
        road = Condition.plane(np.array([1.0, 0.8, 0.3]), -0.05)
        final_states = [
            np.array(simulate_maneuver(road, pedals, np.zeros(3), 60 * 2**level, 4))
            for level in range(6)
        ]
    errors = np.linalg.norm(np.diff(final_states, axis=0), axis=1)
    assert errors[0].max() < 0.05  # m, over about 50 m traveled
    np.testing.assert_allclose(errors[:-1, :2] / errors[1:, :2], 2, rtol=0.02)
    # Wheels lock within milliseconds, so case 2 converges at first order only for small steps.
    assert np.all(errors[:-1, 2] > errors[1:, 2])
    np.testing.assert_allclose(errors[-2, 2] / errors[-1, 2], 2, rtol=0.05)


@pytest.mark.slow
def test_per_tick_road_sampling_matches_per_substep_sampling():
    """Cover 2 cm roughness at 1 m spacing and ice patch edges, at every phase of a tick."""
    roughness = np.random.default_rng(0).normal(0, 0.02, (80, 21))

    def build_road(heights, band_mu, disc_mu):  # equal shapes share one compilation
        band_patch = rectangle(Vec2(12.0, 0.0), 11.0, 30.0, band_mu)
        grid = Grid(jnp.asarray(heights), Vec2(-5.0, -10.0), Vec2(1.0, 0.0), 1.0)
        disc_patch = disc(Vec2(24.0, 0.0), 2.0, disc_mu)
        return Condition.plane(patches=[band_patch, disc_patch]).replace(heights=grid)

    rough_road, icy_road = build_road(roughness, 1.0, 1.0), build_road(0 * roughness, 0.05, 0.2)
    x = np.linspace(0, 0.27, 8, dtype=np.float32)
    # Error bounds on x and y after about 50 m, on their velocities, and on z.
    for road, pedals, error_bounds in (
        (rough_road, Pedals(0.2, 0.0, 0.02), [0.005, 0.005, 0.002, 0.002, 0.001]),
        (icy_road, Pedals(0.0, 1.0, 0.0), [0.1, 0.005, 0.025, 0.002, 0.001]),
    ):
        reference_state = simulate_maneuver(road, pedals, x, 240, 1)
        assert np.all(
            error_bounds > np.abs(simulate_maneuver(road, pedals, x, 60, 4) - reference_state).T
        )
        # The bounds are sensitive: a quarter of the sampling rate violates them.
        assert np.any(
            error_bounds < np.abs(simulate_maneuver(road, pedals, x, 15, 16) - reference_state).T
        )
