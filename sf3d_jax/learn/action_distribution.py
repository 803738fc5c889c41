"""The policy's Beta action distribution, used only in training. It isolates the Distrax import."""

import warnings

import jax
import jax.numpy as jnp
from jax import Array

from sf3d_jax.control.policy import concentrations
from sf3d_jax.core.arrays import materialize_arrays
from sf3d_jax.core.transforms.gpu_rewriter import PLATFORM

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import distrax

SAMPLE_EPSILON = 1e-6  # a float32 draw can be exactly 0 or 1, where the density is zero
PROPOSAL_COUNT = 5  # for a Gamma draw; all are rejected with a probability below 3e-7


def _build_distribution(outputs: Array) -> distrax.Beta:
    # Flatten and materialize: with a last axis of 2, XLA's gamma functions are 18 times slower.
    return distrax.Beta(*materialize_arrays(jax.tree.map(jnp.ravel, concentrations(outputs))))


def _unflatten_samples(flat_values: Array, outputs: Array) -> Array:
    return materialize_arrays(flat_values).reshape(*outputs.shape[:-1], -1)


def sample_actions(outputs: Array, key: Array) -> Array:
    """Sample actions in (0, 1), `[vehicle, world, 2]`, from `outputs` with one `key` per world."""

    def sample_world(outputs: Array, key: Array) -> Array:
        return _unflatten_samples(_build_distribution(outputs).sample(seed=key), outputs)

    def sample_world_without_loop(outputs: Array, key: Array) -> Array:
        return sample_beta_without_loop(*concentrations(outputs), key)

    # Distrax loops until all draws are accepted, and a GPU waits for the host in each iteration.
    samplers = {"default": sample_world, PLATFORM: sample_world_without_loop}
    branches = {name: jax.vmap(sampler, (1, 0), 1) for name, sampler in samplers.items()}
    return jnp.clip(
        jax.lax.platform_dependent(outputs, key, **branches), SAMPLE_EPSILON, 1 - SAMPLE_EPSILON
    )


def sample_beta_without_loop(alpha: Array, beta: Array, key: Array) -> Array:
    """Draw from Beta distributions whose `alpha` and `beta` are at least 1.

    Each is a ratio of Gamma draws by Marsaglia and Tsang's method (2000), which accepts over 95% of
    its proposals. If it rejects all `PROPOSAL_COUNT`, the Gamma draw is its shape minus 1/3.
    """
    shifted_shape = jnp.stack([alpha, beta]) - 1 / 3
    normal_key, uniform_key = jax.random.split(key)
    shape = PROPOSAL_COUNT, *shifted_shape.shape
    normal_samples = jax.random.normal(normal_key, shape, shifted_shape.dtype)
    log_uniform = jnp.log(jax.random.uniform(uniform_key, shape, shifted_shape.dtype))
    ratio = jnp.maximum(1 + normal_samples * jax.lax.rsqrt(9 * shifted_shape), 0.0) ** 3
    is_accepted = log_uniform < normal_samples**2 / 2 + shifted_shape * (1 - ratio + jnp.log(ratio))
    alpha_gamma, beta_gamma = shifted_shape * jnp.select(list(is_accepted), list(ratio), 1.0)
    return alpha_gamma / (alpha_gamma + beta_gamma)


def compute_log_prob(outputs: Array, samples: Array) -> Array:
    log_probs = _build_distribution(outputs).log_prob(samples.ravel())
    return _unflatten_samples(log_probs, outputs).sum(axis=-1)


def compute_entropy(outputs: Array) -> Array:
    return _unflatten_samples(_build_distribution(outputs).entropy(), outputs).sum(axis=-1)
