"""The array layout and its helper functions.

Worlds are on the trailing axes, written `*batch`: no axis for one world, one axis for a tile.
Arrays are `[*batch]` per world, `[vehicle, *batch]` per vehicle, `[wheel, vehicle, *batch]` per
wheel and `[other, vehicle, *batch]` per pair, so each shape broadcasts against the next.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.transforms.gpu_lowering import any_in_batch, replace_on_gpu

Number = Array | float  # a scalar, or an array in the layout above


def materialize_arrays[Tree](tree: Tree) -> Tree:
    """Return `tree` unchanged, and have XLA compute it once.

    XLA otherwise copies a chain of cheap operations into every kernel that uses its result.
    """
    return jax.tree.map(jax.lax.optimization_barrier, tree)


def materialize_tangent[Tree](tree: Tree) -> Tree:
    """Apply `materialize_arrays` to the tangent only, to avoid backward-pass recomputation."""
    return jax.tree.map(_materialize_leaf_tangent, tree)


@jax.custom_jvp
def _materialize_leaf_tangent(x: Array) -> Array:
    return x


_materialize_leaf_tangent.defjvps(lambda tangent, _, x: materialize_arrays(tangent))


@jax.custom_jvp
def attach_surrogate_gradient(surrogate: Array, value: Array) -> Array:
    """Return `value` with the derivative of `surrogate`, which is equal but cheaper.

    Under `jit`, `surrogate` is computed only when a derivative is required.
    """
    return value


attach_surrogate_gradient.defjvps(lambda tangent, _, surrogate, value: tangent, None)


def remove_weak_types[Tree](tree: Tree) -> Tree:
    """Remove weak types, so that initial, stepped and restored states share one program."""
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, tree)


def tree_where[Tree](mask: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `jnp.where` to each pair of leaves of `if_true` and `if_false`."""
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), if_true, if_false)


def apply_if_any[Tree](
    mask: Array,
    update: Callable[[Tree], Tree],
    tree: Tree,
    gpu_predicate: Array | bool | None = None,
) -> Tree:
    """Apply an expensive `update` to `tree` where `mask` is true; skip it if `mask` is all false.

    Both branches give bit-identical results, so a world is independent of its batch. A leaf with
    fewer axes than `mask` is shared by all worlds and is not updated. A GPU branches on
    `gpu_predicate`, if set: a compile-time scalar that is true whenever `mask` has a true element.
    """

    @jax.checkpoint  # or reverse mode would store the intermediates, as zeros, when it is skipped
    def apply_masked(tree: Tree) -> Tree:
        return jax.tree.map(
            lambda new_leaf, old_leaf: (
                old_leaf if old_leaf.ndim < mask.ndim else jnp.where(mask, new_leaf, old_leaf)
            ),
            update(tree),
            tree,
        )

    predicate = any_in_batch(mask)
    if gpu_predicate is not None:
        predicate = replace_on_gpu(predicate, gpu_predicate)
    return jax.lax.cond(predicate, apply_masked, lambda operand: operand, tree)


@jax.custom_jvp
def abs_zero_subgradient(x: Array) -> Array:
    """Return `abs(x)` with derivative 0 at 0. JAX's value of 1 would bias straight driving."""
    return jnp.abs(x)


abs_zero_subgradient.defjvps(lambda tangent, _, x: tangent * jnp.sign(x))


def sum_leading_axis[Tree](tree: Tree) -> Tree:
    """Sum each leaf over its first axis, in a fixed order so that tiles are bit-identical."""
    return jax.tree.map(lambda rows: reduce(jnp.add, list(rows)), tree)


def min_leading_axis(rows: Array) -> Array:
    """Return the minimum of `rows` over the first axis."""
    return reduce(jnp.minimum, list(rows))


def to_leading_axis(values: Sequence[float] | Array, reference: Array) -> Array:
    """Reshape `values` to a leading axis that broadcasts against `reference`."""
    return jnp.asarray(values).reshape(-1, *[1] * jnp.ndim(reference))


def draw(sample: Callable[..., Array], key: Array, shape: Sequence[int] = ()) -> Array:
    """Sample random values with a separate key for each world.

    JAX samples different values in float64; fix the dtype if a seed must be precision-independent.

    Args:
        sample: A function `sample(key, shape)`, such as `jax.random.normal`.
        key: One PRNG key per world, `[*batch]`.
        shape: The shape of the samples of one world.

    Returns:
        The samples, `[*shape, *batch]`.
    """
    samples = jax.vmap(lambda world_key: sample(world_key, tuple(shape)), out_axes=-1)(
        key.reshape(-1)
    )
    return samples.reshape(*shape, *key.shape)


def sample_uniform(key: Array, shape: Sequence[int]) -> Array:
    """Return samples in [0, 1), `[*shape, *batch]`, that are equal in float32 and float64."""
    return draw(partial(jax.random.uniform, dtype=jnp.float32), key, shape).astype(float)


def interpolate_range(bounds: tuple[Number, Number], fraction: Array) -> Array:
    """Interpolate linearly between the two `bounds` at `fraction`."""
    return bounds[0] + (bounds[1] - bounds[0]) * fraction


def sample_categorical(weights: Sequence[float], fraction: Array) -> Array:
    """Map the uniform sample `fraction` to an index with probability proportional to `weights`."""
    thresholds = list(accumulate(weights))
    return sum(
        (fraction * thresholds[-1] >= threshold for threshold in thresholds[:-1]),
        jnp.zeros(fraction.shape, int),
    )


def seeds_to_keys(seeds: Array) -> Array:
    """Return a Threefry key for each of `seeds`, regardless of JAX's default generator."""
    keys = jax.vmap(partial(jax.random.key, impl="threefry2x32"))(seeds.reshape(-1))
    return keys.reshape(seeds.shape)


def to_typed_key(key: Array) -> Array:
    """Return `key` as a typed key, converting a legacy `jax.random.PRNGKey` array."""
    return jax.random.wrap_key_data(key) if key.dtype == jnp.uint32 else key


def fold_in(key: Array, data: Array | int) -> Array:
    """Apply `jax.random.fold_in` with `data` to the key of each world."""
    data = jnp.broadcast_to(data, key.shape)
    return jax.vmap(jax.random.fold_in)(key.reshape(-1), data.reshape(-1)).reshape(key.shape)


def gather_flat(table: Array, index: Array) -> Array:
    """Gather from `table`, which all worlds share, at the flat `index`, clamped to its bounds."""
    return table.reshape(-1).at[index].get(mode="clip", wrap_negative_indices=False)


def round_up_to_power_of_two(size: int) -> int:
    """Round `size` up to a power of two, so that padded tables share compiled programs."""
    return 1 << (max(int(size), 1) - 1).bit_length()
