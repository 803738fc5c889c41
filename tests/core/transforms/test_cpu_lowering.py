"""`checkpoint_with_barriers` preserves derivatives and restructures only the backward pass."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

from sf3d_jax.core.transforms.barrier_placement import select_stored_values
from sf3d_jax.core.transforms.cpu_lowering import checkpoint_with_barriers

TABLE = np.linspace(0.5, 1.5, 4, dtype=np.float32).reshape(4, 1, 1)
STATE = np.random.default_rng(0).uniform(0.1, 1, (3, 64)).astype(np.float32)


def compute_loss(state, gain):
    """Return a loss with broadcasts on each axis, short loops, a branch and a constant."""

    @jax.checkpoint
    def update_state(state, _):
        rows = jax.jit(lambda state: jnp.sin(state * TABLE))(state) * gain
        state = rows.sum(0) * state[:1] + state[:, :1]
        return lax.cond(state[0, 0] > 0, jnp.tanh, jnp.cos, state), state

    state, first_states = lax.scan(update_state, state, length=1)
    state, later_states = lax.scan(update_state, state, length=2)
    return (state * first_states * later_states).mean()


def compute_sharded_gradient(function):
    mesh = jax.make_mesh((1,), ("world",), (jax.sharding.AxisType.Auto,))
    specs = (PartitionSpec(None, "world"), PartitionSpec())
    return jax.shard_map(jax.grad(function, (0, 1)), mesh=mesh, in_specs=specs, out_specs=specs)


TRANSFORMS = {
    "grad": lambda function: jax.grad(function, (0, 1)),
    "hessian": lambda function: jax.hessian(function, 1),
    "vmap": lambda function: (
        lambda x, gain: jax.vmap(jax.grad(function), (0, None))(jnp.stack([x, -x]), gain)
    ),
    "shard_map": compute_sharded_gradient,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_derivatives_match_those_without_the_checkpoint(transform):
    actual = jax.jit(transform(checkpoint_with_barriers(compute_loss)))(STATE, 0.3)
    expected = jax.jit(transform(compute_loss))(STATE, 0.3)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-7)


def test_only_the_backward_pass_is_restructured():
    def compute_output(x):
        return (jnp.sin(x) * TABLE)[0, 0, 0]

    compute_checkpointed_output = checkpoint_with_barriers(compute_output)
    assert "barrier" not in jax.jit(compute_checkpointed_output).lower(STATE).as_text()
    assert "reduce" in jax.jit(jax.grad(compute_output)).lower(STATE).as_text()
    assert (
        "stablehlo.reduce"
        not in jax.jit(jax.grad(compute_checkpointed_output)).lower(STATE).as_text()
    )


@pytest.mark.parametrize(("operation_count", "expected_count"), [(1, 0), (30, 1)])
def test_a_reused_value_is_stored_only_if_it_is_expensive(operation_count, expected_count):
    def compute_outputs(x):
        for _ in range(operation_count):
            x = x + 1
        return x * 2, x * 3, x * 4

    jaxpr = jax.make_jaxpr(compute_outputs)(jnp.ones((12, 64)))
    reused_values = jaxpr.eqns[operation_count - 1].outvars
    assert select_stored_values(jaxpr) == set(reused_values[:expected_count])
