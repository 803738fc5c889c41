"""Tests of the perception model and traffic signals."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sf3d_jax import Vec2
from sf3d_jax.core.arrays import seeds_to_keys
from sf3d_jax.core.geometry.boxes import OrientedBox
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.sim.scene.perception import Perception
from sf3d_jax.sim.scene.signals import Light, Signal, find_upcoming_signal


@jax.jit
def measure_scene(perception, x, y, heading, top, tick=0):
    zero, present = jnp.zeros_like(x), jnp.ones(x.shape, bool)
    zero_vector = Vec2(zero, zero)
    box = OrientedBox(
        Vec2(x, y),
        Vec2.from_angle(heading),
        zero_vector,
        zero + 2,
        zero + 1,
        zero,
        top,
        zero_vector,
    )
    keys = seeds_to_keys(jnp.arange(x.shape[1]))
    return perception.measure_actors(
        box, present, NeighborList(), keys, jnp.full(x.shape[1:], tick)
    )


@given(st.integers(0, 1000))
def test_occlusion_matches_dense_sampling_of_the_line_of_sight(seed):
    rng = np.random.default_rng(seed)
    (x, y), heading = rng.uniform(-10, 10, (2, 3, 50)), rng.uniform(-3, 3, (3, 50))
    top = np.stack([np.full(50, 1.5), np.full(50, 1.5), rng.choice([0.5, 2.0], 50)])
    is_visible = measure_scene(Perception(occlusion=True), x, y, heading, top)[1]
    position = x + 1j * y
    ray_points = (np.linspace(position[0], position[1], 4000) - position[2]) * np.exp(
        -1j * heading[2]
    )
    depth = np.minimum(2 - abs(ray_points.real), 1 - abs(ray_points.imag)).max(0)
    is_unambiguous = abs(depth) > 0.01
    np.testing.assert_array_equal(
        is_visible[1, 0][is_unambiguous], ((depth < 0) | (top[2] < 0.75))[is_unambiguous]
    )


def test_range_noise_and_dropout_match_their_settings_and_refresh_at_10_hz():
    x = np.array([[0.0], [29.0], [31.0]]) * np.ones(4000)
    arguments = Perception(range=30.0, noise=0.5, dropout=0.2), x, 0 * x, 0 * x, 0 * x + 1
    box, is_visible = measure_scene(*arguments, 0)
    assert not is_visible[2, 0].any()
    assert abs(is_visible[1, 0].mean() - 0.8) < 0.02
    errors = np.stack([box.centre.x[1] - 29, box.centre.y[1], box.velocity.x[1], box.centre.y[2]])
    np.testing.assert_allclose(np.cov(errors), np.eye(4) / 4, atol=0.02)
    assert (measure_scene(*arguments, 5)[0].centre.y == box.centre.y).all()
    assert (
        abs(np.corrcoef(measure_scene(*arguments, 6)[0].centre.y[1], box.centre.y[1])[0, 1]) < 0.05
    )


def test_signal_cycles_and_the_nearest_signal_on_the_route_is_reported():
    signal = Signal(50.0, green=10.0, amber=3.0, red=7.0, phase=4.0)
    lights = signal.get_light(jnp.array([0, 5.9, 6.1, 9.1, 15.9, 16.1]))
    assert [Light(int(light)).name[0] for light in lights] == list("GGARRG")
    signals = Signal(90.0, dark=True), signal, Signal(20.0, route=1)
    upcoming_signal = find_upcoming_signal(
        signals, jnp.zeros(3, int), jnp.array([10.0, 60.0, 95.0]), 10.0
    )
    assert upcoming_signal.distance.tolist() == [40, 30, 1e4]
    assert upcoming_signal.light.tolist() == [Light.RED, Light.DARK, Light.DARK]
