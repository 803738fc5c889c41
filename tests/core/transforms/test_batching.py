"""`batch_on_last_axis`, against a Python loop over the elements and against JAX's own `vmap`."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import sf3d_jax as sf3d
from sf3d_jax.core.arrays import apply_if_any
from sf3d_jax.core.transforms.batching import batch_on_last_axis

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

AXIS_SIZE = 7  # longer than any other axis, so that it becomes the last one
X, Y = np.random.default_rng(0).normal(size=(2, AXIS_SIZE, 2, 3)).astype(np.float32)


def assert_trees_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(actual))


def apply_elementwise(x, y):
    return x * y[:1] + y.mean(), jnp.where(x[0, 0] > 0, x, y), lax.clamp(-0.5, y, x + 3), y**2


def apply_layout(x, y):
    stacked_array = jnp.stack([x, y], axis=2).transpose(2, 0, 1)
    return stacked_array, jnp.concatenate([x, y[:1]]), lax.reshape(x, (6,), (1, 0)), x[1][:, None]


def apply_indexing(x, y):
    index = (y * 2).astype(int)  # includes negative and out-of-bounds values
    return (
        x.reshape(-1)[index],
        x[:, index[0]],
        jnp.take_along_axis(x, index, axis=1, mode="fill", fill_value=9.0),
        lax.dynamic_slice(x, (index[0, 0], index[0, 1]), (1, 2)),
        x.at[:, index[0]].add(y),
    )


def apply_control_flow(x, y):
    def update_carry(carry, row):
        # A mapped row reaches the last carried value only in the third iteration.
        first_value, second_value, third_value = carry
        return (row * y[0], jnp.sin(first_value), second_value + third_value), third_value

    scan_result = lax.scan(jax.checkpoint(update_carry), (jnp.ones(3),) * 3, jnp.tile(x, (2, 1)))
    # The square root is NaN where its branch is not taken, and must not reach the gradient.
    branches = lambda: (jnp.sqrt(y[0, 0]) * x, y), lambda: (y, jnp.zeros_like(y))
    return scan_result, lax.cond(y[0, 0] > 0, *branches)


@jax.custom_vjp
def triple_gradient(x):
    return x


triple_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (3 * cotangent,))


def apply_default_rules(x, y):
    iteration_count = lax.while_loop(
        lambda iteration_count: iteration_count < jnp.abs(y[0, 0]) * 3,
        lambda iteration_count: iteration_count + 1,
        0,
    )
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), iteration_count), (3,))
    return x @ y.T, jnp.sort(x), jax.nn.softplus(x + y), triple_gradient(x) * noise


def sum_squares(function):
    return lambda *args: sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(function(*args)))


def iterate_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for subjaxpr in jax.extend.core.jaxprs_in_params(equation.params):
            yield from iterate_equations(subjaxpr)


def find_equations(name, function, *args):
    equations = iterate_equations(jax.make_jaxpr(function)(*args))
    return [equation for equation in equations if equation.primitive.name == name]


def get_scan_shapes(function, *args):
    return {
        variable.aval.shape
        for equation in find_equations("scan", function, *args)
        for variable in equation.outvars
    }


@pytest.mark.parametrize(
    "function",
    [apply_elementwise, apply_layout, apply_indexing, apply_control_flow, apply_default_rules],
)
def test_values_and_gradients_match_a_loop_over_the_elements(function):
    def evaluate_with_gradient(function, x, y):
        return function(x, y), jax.grad(sum_squares(function), (0, 1))(x, y)

    @jax.jit
    def evaluate_mapped(x, y):
        evaluate_batchable = partial(evaluate_with_gradient, batch_on_last_axis(function))
        return [
            jax.vmap(evaluate_batchable, (1, 0))(x.swapaxes(0, 1), y),
            jax.vmap(evaluate_batchable, (0, None))(x, y[1]),
            jax.vmap(evaluate_batchable, (None, 0))(x[1], y),
        ]

    evaluate_element = jax.jit(partial(evaluate_with_gradient, function))
    inputs = (X, Y), (X, [Y[1]] * AXIS_SIZE), ([X[1]] * AXIS_SIZE, Y)
    for actual, (xs, ys) in zip(evaluate_mapped(X, Y), inputs, strict=True):
        elements = map(evaluate_element, xs, ys, strict=True)
        assert_trees_close(actual, jax.tree.map(lambda *rows: np.stack(rows), *elements))


def shard_elements(function):
    mesh, spec = jax.make_mesh((1,), "device", (jax.sharding.AxisType.Auto,)), jax.P("device")
    return jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=spec, out_specs=spec)


def integrate_state(x, y):
    offset = jnp.interp(y.mean(), jnp.arange(3.0) - 1, x[0])  # uses a hijax primitive
    return lax.scan(lambda carry, row: (jnp.sin(carry) * row + offset, None), y, x)[0]


TRANSFORMATIONS = {
    "grad": lambda function: jax.grad(sum_squares(jax.vmap(jax.checkpoint(function))), (0, 1)),
    "jacfwd": lambda function: jax.vmap(jax.jacfwd(function)),
    "jit": lambda function: jax.vmap(jax.jit(function)),
    "nested": lambda function: jax.vmap(jax.vmap(function, (0, None)), (None, 0)),
    "shard_map": shard_elements,
    "checkify": lambda function: (
        lambda x, y: checkify.checkify(jax.vmap(function), checkify.float_checks)(x, y)[1]
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_composed_transformations_keep_the_results_and_the_trailing_axis(transform):
    run_transformed = transform(batch_on_last_axis(integrate_state))
    assert_trees_close(jax.jit(run_transformed)(X, Y), jax.jit(transform(integrate_state))(X, Y))
    assert AXIS_SIZE in {shape[-1] for shape in get_scan_shapes(run_transformed, X, Y) if shape}


def test_collectives_and_references_keep_their_results():
    def subtract_mean(x):
        return x - lax.pmean(x, "world") + lax.axis_index("world")

    def accumulate_rows(x):
        reference = jax.new_ref(x)
        reference[0] += x[1]
        return reference[...]

    for function in subtract_mean, jax.jit(accumulate_rows):
        actual = jax.vmap(batch_on_last_axis(function), axis_name="world")(X)
        assert_trees_close(actual, jax.vmap(function, axis_name="world")(X))


def test_a_custom_vmap_rule_may_add_a_constant_inside_a_checkpoint():
    offsets = np.arange(3.0)
    add_offsets = jax.custom_batching.custom_vmap(lambda x: x + jnp.arange(3.0))
    add_offsets.def_vmap(lambda axis_size, is_mapped, x: (x + offsets, True))
    run_mapped = jax.vmap(batch_on_last_axis(jax.checkpoint(add_offsets)))
    assert_trees_close(jax.jit(jax.vmap(run_mapped))(X[None]), X[None] + offsets)


def test_a_mapped_axis_shorter_than_the_inner_axis_stays_first():
    function = batch_on_last_axis(lambda x: lax.fori_loop(0, 2, lambda _, y: jnp.sin(y), x))
    assert get_scan_shapes(jax.vmap(function), X[:2]) - {()} == {(2, 2, 3)}


def test_apply_if_any_keeps_one_branch_for_the_batch():
    run_mapped = jax.vmap(batch_on_last_axis(lambda x: apply_if_any(x > 1, jnp.sin, x)))
    (branch,) = find_equations("cond", run_mapped, X)
    assert branch.outvars[0].aval.shape == (2, 3, AXIS_SIZE)
    assert_trees_close(run_mapped(X), np.where(X > 1, np.sin(X), X))


def test_without_vmap_the_lowered_program_is_unchanged_and_has_no_dead_output():
    def lower_program(decorate):
        function = decorate(lambda x, y: (integrate_state(x, y), jnp.tanh(x)))
        return jax.jit(lambda x, y: function(x, y)[0]).lower(X[0], Y[0]).as_text()

    program = lower_program(batch_on_last_axis)
    assert program == lower_program(lambda function: function)
    assert "tanh" not in program


def test_vmap_of_rollout_and_of_the_environment_carries_worlds_on_the_last_axis():
    closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=4))

    class ClosureWorlds:
        def draw(self, key):
            return sf3d.draw(partial(jax.random.randint, minval=0, maxval=99), key)

        def build(self, seed):
            return sf3d.World(closure.scene(seed), closure.condition(), closure.task())

    def simulate_world(key):
        env = sf3d.Environment(ClosureWorlds())
        state, _ = env.reset(key)
        world = env.worlds.build(state.world_sample)
        final_episode, _ = sf3d.rollout(world.scene, world.condition, sf3d.IDM(), world.task, 0.1)
        return final_episode, env.step(state, jnp.zeros((4, 2)))

    shapes = get_scan_shapes(
        jax.vmap(simulate_world), jax.random.split(jax.random.key(0), AXIS_SIZE)
    )
    assert (4, AXIS_SIZE) in shapes
    assert all(AXIS_SIZE not in shape[:-1] for shape in shapes)
