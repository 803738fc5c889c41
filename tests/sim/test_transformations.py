"""Tests of a full rollout under `vmap` and `grad`, and of per-world PRNG keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.core.arrays import fold_in

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

CLOSURE = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=4, first=(35, 39)))


def simulate_final_x(seeds, mu=0.1, controller=sf3d.IDM()):
    scene, road = CLOSURE.scene(seeds), CLOSURE.condition(mu, 0.03)
    final_episode, _ = sf3d.rollout(scene, road, controller, CLOSURE.task(), 5)
    return final_episode.state.motion.position.x


@pytest.mark.slow
def test_vmap_over_single_worlds_matches_a_native_batch():
    seeds = np.arange(6)
    np.testing.assert_allclose(
        jax.jit(jax.vmap(simulate_final_x, out_axes=-1))(seeds),
        jax.jit(simulate_final_x)(seeds),
        atol=1e-3,
    )


def test_closed_loop_gradients_in_friction_and_gains_match_finite_differences():
    def compute_distance(values):
        return simulate_final_x(3, values[0], sf3d.IDM(acceleration=values[1])).sum()

    with jax.enable_x64():
        parameters = jnp.array([0.05, 1.0])
        compute_value_and_grad = jax.jit(jax.value_and_grad(compute_distance))
        analytic_gradient = compute_value_and_grad(parameters)[1]
        numeric_gradient = [
            (
                compute_value_and_grad(parameters + step)[0]
                - compute_value_and_grad(parameters - step)[0]
            )
            / 2e-6
            for step in 1e-6 * np.eye(2)
        ]
    assert np.abs(numeric_gradient).min() > 0.1
    np.testing.assert_allclose(analytic_gradient, numeric_gradient, rtol=0.01)


def test_random_numbers_of_a_world_depend_only_on_its_seed():
    def sample_noise(seeds):
        return sf3d.draw(jax.random.normal, fold_in(CLOSURE.scene(seeds).key, 7), (4,))

    batch = jax.jit(sample_noise)(np.array([5, 6, 7]))
    np.testing.assert_allclose(batch[:, 1], jax.jit(sample_noise)(6), rtol=1e-6)
    assert len(np.unique(batch)) == 12


@pytest.mark.parametrize(
    ("seeds", "mu", "length", "field_name"),
    [(0, np.ones(4), 4.6, "Patch.mu"), (np.arange(4), 1.0, np.full(4, 4.6), "Vehicle.length")],
)
def test_field_that_would_broadcast_along_the_wrong_axis_is_rejected(seeds, mu, length, field_name):
    def run_rollout():
        scene = CLOSURE.scene(seeds).replace(vehicle=sf3d.Vehicle(length=length))
        return sf3d.rollout(scene, CLOSURE.condition(mu), sf3d.IDM(), CLOSURE.task(), 1)

    with pytest.raises(sf3d.InputError, match=rf"{field_name} has shape \(4,\)"):
        jax.eval_shape(run_rollout)
