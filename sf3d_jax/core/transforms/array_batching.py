"""Batching rules of array primitives, for operands and results with a trailing mapped axis.

Only primitives whose own rule in JAX moves the mapped axis to the front need a rule here. Each rule
takes an equation for one element and its operands, at least one of which is mapped.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from sf3d_jax.core.transforms.jaxprs import bind_equation, get_result_shape


class Operand(NamedTuple):
    """A value under `vmap`. If `is_mapped`, `array` has the mapped axis as an extra last axis."""

    array: Any
    is_mapped: bool

    def ensure_mapped_axis(self, axis_size: int) -> Array:
        """Return the array with a mapped axis, which has length `axis_size` if it is added."""
        if self.is_mapped:
            return self.array
        shape = jnp.shape(self.array)
        return lax.broadcast_in_dim(self.array, (*shape, axis_size), tuple(range(len(shape))))


ArrayRule = Callable[[JaxprEqn, Sequence[Operand], int], Array]


def batch_broadcasting(equation: JaxprEqn, operands: Sequence[Operand], axis_size: int) -> Array:
    """Batch an elementwise primitive that broadcasts scalars and axes of length 1."""
    rank = len(get_result_shape(equation))

    def align_rank(operand: Operand) -> Array:
        if not operand.is_mapped:
            return operand.ensure_mapped_axis(1) if jnp.ndim(operand.array) else operand.array
        return lax.expand_dims(operand.array, range(rank + 1 - operand.array.ndim))

    return bind_equation(equation, *map(align_rank, operands))


def batch_select(equation: JaxprEqn, operands: Sequence[Operand], axis_size: int) -> Array:
    """Batch an elementwise primitive whose operands are scalars or have the result's shape."""
    shape = get_result_shape(equation)
    arrays = [
        jnp.broadcast_to(operand.ensure_mapped_axis(axis_size), (*shape, axis_size))
        for operand in operands
    ]
    return bind_equation(equation, *arrays)


def batch_by_broadcast(equation: JaxprEqn, operands: Sequence[Operand], axis_size: int) -> Array:
    """Batch a primitive whose parameters only name axes, which a trailing axis leaves valid."""
    return bind_equation(equation, *(operand.ensure_mapped_axis(axis_size) for operand in operands))


def batch_broadcast_in_dim(
    equation: JaxprEqn, operands: Sequence[Operand], axis_size: int
) -> Array:
    shape, dimensions = get_result_shape(equation), equation.params["broadcast_dimensions"]
    return lax.broadcast_in_dim(operands[0].array, (*shape, axis_size), (*dimensions, len(shape)))


def batch_reshape(equation: JaxprEqn, operands: Sequence[Operand], axis_size: int) -> Array:
    axis_order = equation.params["dimensions"]
    axis_order = None if axis_order is None else (*axis_order, len(axis_order))
    return lax.reshape(operands[0].array, (*get_result_shape(equation), axis_size), axis_order)


def batch_transpose(equation: JaxprEqn, operands: Sequence[Operand], axis_size: int) -> Array:
    permutation = equation.params["permutation"]
    return lax.transpose(operands[0].array, (*permutation, len(permutation)))


def batch_dynamic_slice(equation: JaxprEqn, operands: Sequence[Operand], axis_size: int) -> Array:
    source, *start_indices = operands
    slice_sizes = equation.params["slice_sizes"]
    if not any(start_index.is_mapped for start_index in start_indices):
        indices = [start_index.array for start_index in start_indices]
        indices.append(lax.full_like(indices[0], 0))
        return bind_equation(
            equation, source.array, *indices, slice_sizes=(*slice_sizes, axis_size)
        )
    axes = tuple(range(len(slice_sizes)))
    dimension_numbers = lax.GatherDimensionNumbers(axes, (), axes)
    if source.is_mapped:
        dimension_numbers = dimension_numbers._replace(
            operand_batching_dims=(len(axes),), start_indices_batching_dims=(0,)
        )
        slice_sizes = (*slice_sizes, 1)
    index_vectors = jnp.stack(
        [start_index.ensure_mapped_axis(axis_size) for start_index in start_indices], axis=-1
    )
    return lax.gather(source.array, index_vectors, dimension_numbers, slice_sizes, mode="clip")


def batch_gather(equation: JaxprEqn, operands: Sequence[Operand], axis_size: int) -> Array:
    source, indices = operands
    dimension_numbers, slice_sizes = (
        equation.params["dimension_numbers"],
        equation.params["slice_sizes"],
    )
    if not indices.is_mapped:
        offset_dims = (*dimension_numbers.offset_dims, len(get_result_shape(equation)))
        return bind_equation(
            equation,
            source.array,
            indices.array,
            dimension_numbers=dimension_numbers._replace(offset_dims=offset_dims),
            slice_sizes=(*slice_sizes, axis_size),
        )
    # The last axis of the indices holds an index vector. The axis before it is last in the result.
    index_vectors = jnp.swapaxes(indices.array, -1, -2)
    if source.is_mapped:
        dimension_numbers = dimension_numbers._replace(
            operand_batching_dims=(*dimension_numbers.operand_batching_dims, len(slice_sizes)),
            start_indices_batching_dims=(
                *dimension_numbers.start_indices_batching_dims,
                index_vectors.ndim - 2,
            ),
        )
        slice_sizes = (*slice_sizes, 1)
    return bind_equation(
        equation,
        source.array,
        index_vectors,
        dimension_numbers=dimension_numbers,
        slice_sizes=slice_sizes,
        unique_indices=False,
        indices_are_sorted=False,
    )


_BROADCASTING_PRIMITIVES = (
    *("add", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2", "random_fold_in"),
    *("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"),
    *("and", "or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
)

ARRAY_RULES: dict[str, ArrayRule] = {
    **dict.fromkeys(_BROADCASTING_PRIMITIVES, batch_broadcasting),
    **dict.fromkeys(("select_n", "clamp"), batch_select),
    **dict.fromkeys(("concatenate", "stack", "squeeze"), batch_by_broadcast),
    "broadcast_in_dim": batch_broadcast_in_dim,
    "reshape": batch_reshape,
    "transpose": batch_transpose,
    "dynamic_slice": batch_dynamic_slice,
    "gather": batch_gather,
}
