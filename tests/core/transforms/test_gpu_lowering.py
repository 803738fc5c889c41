"""The GPU's program structure, run on any device and compared with the original program."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import sf3d_jax as sf3d
from sf3d_jax.core.arrays import apply_if_any, to_leading_axis
from sf3d_jax.core.geometry.rotation import Quaternion
from sf3d_jax.core.transforms.gpu_lowering import rewrite_on_gpu, speculate_on_gpu
from sf3d_jax.core.transforms.gpu_rewriter import GpuRewriter
from sf3d_jax.core.transforms.row_rules import materialize_value, pack_scalars
from sf3d_jax.sim.episode import advance_episode, initialize_episode

THREAD_SHAPE = (3, 5)

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")


def evaluate_rewritten(jaxpr, thread_shape, *arguments):
    operands = pack_scalars(list(map(jnp.asarray, jax.tree.leaves(arguments))))
    return list(map(materialize_value, GpuRewriter(thread_shape).evaluate_jaxpr(jaxpr, operands)))


def apply_rewriter(function, thread_shape=THREAD_SHAPE, is_eager=False):
    """Return `function` with the structure that it would be given for a GPU.

    A CPU takes minutes to compile that structure for a whole tick, so set `is_eager` for one.
    """

    def run_rewritten(*arguments):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        with jax.disable_jit(is_eager):
            results = jax.jit(partial(evaluate_rewritten, jaxpr, thread_shape))(*arguments)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run_rewritten


def lower_for_gpu(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def assert_trees_close(actual, expected, tolerance=1e-5):
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


def mix_rows(wheels, body, gain):
    """Apply each row rule, and operations on split arrays that have no rule."""
    rows = jnp.where(
        to_leading_axis([True, False, True, False], body), wheels * gain, jnp.sin(body)
    )
    pairs = body[:, None] - body

    def accumulate_row(running_sum, row):
        return 0.5 * running_sum + row, running_sum * rows[1]

    short_scan = jax.lax.scan(accumulate_row, body, rows, reverse=True)
    long_scan = jax.lax.scan(
        lambda carry, x: (carry * x + gain, carry[0]), rows, jnp.linspace(0.5, 1, 7)
    )
    branch = jax.lax.cond(gain > 0, lambda: (rows[::2], gain), lambda: (wheels[1:3], -gain))
    reductions = rows.min(0), rows.sum((0, 2)), rows.max(1), (rows > 0).all(0) * 1.0, pairs.max(0)
    other_results = (
        jnp.cumsum(rows, 0),
        rows[:, 1:],
        rows[1:] @ rows[0].T,
        jnp.stack([body, rows[3]]),
    )
    return short_scan, long_scan, branch, reductions, other_results


@pytest.mark.parametrize("gain", [0.7, -1.3])
def test_rewriting_preserves_values_and_gradients(gain):
    generator = np.random.default_rng(0)
    wheels, body = (generator.normal(size=(*rows, *THREAD_SHAPE)) for rows in ((4,), ()))
    arguments = np.float32(wheels), np.float32(body), np.float32(gain)

    def compute_loss(*arguments):
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(mix_rows(*arguments)))

    for function in (mix_rows, jax.grad(compute_loss, (0, 1, 2))):
        assert_trees_close(apply_rewriter(function)(*arguments), jax.jit(function)(*arguments))


def apply_two_branches(x):
    """Apply two branches: the first mixes vehicles, and the second mask depends on its result."""

    def apply_both_branches():
        swapped_values = apply_if_any(x > 1, lambda x: x[::-1] - 4, x)
        return speculate_on_gpu(
            lambda: apply_if_any(swapped_values < -2, jnp.square, swapped_values) * 2, x.shape
        )

    return speculate_on_gpu(apply_both_branches, x.shape)


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-3, 1), (-1, 3), (-3, 3)])
def test_speculation_preserves_values_and_gradients(low, high):
    x = np.float32(np.random.default_rng(1).uniform(low, high, THREAD_SHAPE))
    swapped_values = np.where(x > 1, x[::-1] - 4, x)
    expected = 2 * np.where(swapped_values < -2, swapped_values**2, swapped_values)
    np.testing.assert_allclose(apply_rewriter(apply_two_branches)(x), expected, rtol=1e-6)
    compute_gradient = jax.grad(lambda x: jnp.sin(apply_two_branches(x)).sum())
    assert_trees_close(apply_rewriter(compute_gradient)(x), jax.jit(compute_gradient)(x))


def test_speculation_preserves_ordinary_branches():
    def negate_if_positive(x):
        return speculate_on_gpu(
            lambda: jax.lax.cond((x > 0).any(), jnp.negative, jnp.abs, x), x.shape
        )

    x = np.float32(np.arange(15).reshape(THREAD_SHAPE) - 13)
    np.testing.assert_array_equal(apply_rewriter(negate_if_positive)(x), -x)


def test_a_peeled_iteration_runs_once():
    def count_iterations(x):
        def run_iteration(carry, _):
            return (carry[0] + jnp.where(carry[1], 100, 1), False), None

        return rewrite_on_gpu(
            lambda: jax.lax.scan(run_iteration, (x, True), length=6)[0][0], x.shape
        )

    np.testing.assert_array_equal(apply_rewriter(count_iterations)(np.zeros(THREAD_SHAPE)), 105)


@pytest.mark.slow
def test_the_gpu_chunk_matches_for_contact_free_colliding_and_overturned_vehicles():
    closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=5))
    scene, condition = jax.jit(closure.scene)(np.arange(3)), closure.condition(0.3, 0.05)
    arguments = scene, condition, sf3d.IDM(), closure.task()
    episode = jax.jit(partial(initialize_episode, safety=True))(*arguments)
    motion = episode.state.motion
    # World 0 has no contact. In world 1 two vehicles overlap, and in world 2 one is overturned.
    x = motion.position.x.at[1, 1].set(motion.position.x[0, 1] - 4.5)
    roll = Quaternion.from_euler_angles(0 * x, 0, jnp.zeros_like(x).at[0, 2].set(1.5))
    motion = motion.replace(position=motion.position.replace(x=x), attitude=motion.attitude @ roll)
    episode = episode.replace(state=episode.state.replace(motion=motion))

    expected = jax.jit(advance_episode)(*arguments, episode)
    failures = [sf3d.Failure.NONE, sf3d.Failure.COLLISION, sf3d.Failure.ROLLOVER]
    assert expected.outcome.failure[0].tolist() == failures
    assert expected.state.motion.position.z[0, 2] > motion.position.z[0, 2] + 0.05
    assert expected.safety.sample_count[:, 0].tolist() == [1] * 5
    assert_trees_close(
        apply_rewriter(advance_episode, x.shape, is_eager=True)(*arguments, episode), expected, 2e-3
    )


def test_a_mapped_and_sharded_rollout_is_rewritten_for_a_gpu():
    closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=5))

    def get_distance(seed, mu):
        worlds = closure.scene(seed), closure.condition(mu)
        return sf3d.rollout(*worlds, sf3d.IDM(), closure.task(), 0.2)[0].outcome.distance

    mesh = jax.sharding.Mesh(jax.devices()[:1], "worlds")
    specs = {"in_specs": PartitionSpec("worlds"), "out_specs": PartitionSpec("worlds")}
    get_sharded_distance = jax.shard_map(
        jax.vmap(get_distance), mesh=mesh, check_vma=False, **specs
    )
    text = lower_for_gpu(get_sharded_distance, np.arange(16), np.ones(16, np.float32))
    assert text.count("stablehlo.case") == 2  # for contact, and within it for the ground
