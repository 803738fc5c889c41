"""The values of `GpuRewriter`, and the rules of array primitives on arrays split into rows.

A value is an array, the list of an array's rows along axis 0, or a `Deferred` array. A rule returns
None where it does not apply, and the equation then receives unsplit arrays.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from sf3d_jax.core.transforms.jaxprs import bind_equation, get_result_shape

Value = Any

ELEMENTWISE_PRIMITIVES = frozenset(
    (
        *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min"),
        *("pow", "integer_pow", "square", "sqrt", "rsqrt", "exp", "log", "log1p", "logistic"),
        *("sin", "cos", "tan", "atan", "atan2", "tanh", "floor", "ceil", "round", "is_finite"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n", "clamp"),
        *("convert_element_type", "stop_gradient"),
    )
)
REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": operator.add,
    "reduce_min": jnp.minimum,
    "reduce_max": jnp.maximum,
    "reduce_or": operator.or_,
    "reduce_and": operator.and_,
}


@dataclass(frozen=True)
class PackedScalar:
    """`vector[index]`, which is sliced again in each loop or branch that uses it."""

    vector: Array
    index: int

    def compute_array(self) -> Array:
        return lax.index_in_dim(self.vector, self.index, keepdims=False)


@dataclass(frozen=True)
class AnyPredicate:
    """`mask.any()`, as the predicate of a branch that may be skipped."""

    mask: Array
    dtype: Any = bool

    def compute_array(self) -> Array:
        return self.mask.any().astype(self.dtype)


Deferred = PackedScalar | AnyPredicate


def pack_scalars(arrays: Sequence[Array]) -> list[Value]:
    """Replace the float32 scalars among `arrays` by the entries of one vector.

    XLA limits a kernel to 96 operands and results, and the vector counts as one.
    """
    values: list[Value] = list(arrays)
    indices = [
        i for i, array in enumerate(arrays) if array.shape == () and array.dtype == jnp.float32
    ]
    if indices:
        vector = lax.optimization_barrier(jnp.stack([arrays[index] for index in indices]))
        for position, index in enumerate(indices):
            values[index] = PackedScalar(vector, position)
    return values


def resolve_deferred(value: Value) -> Value:
    return value.compute_array() if isinstance(value, Deferred) else value


def materialize_value(value: Value) -> Array:
    return jnp.stack(value) if isinstance(value, list) else resolve_deferred(value)


def split_rows(value: Value) -> list[Array]:
    return value if isinstance(value, list) else list(jnp.unstack(jnp.asarray(value)))


def consume_rows(equation: JaxprEqn, rows: list[Array]) -> list[Value] | None:
    """Return the results of an `equation` that removes axis 0 of its operand `rows`."""
    name, params = equation.primitive.name, equation.params
    if name == "unstack" and params["axis"] == 0:
        return rows
    if name == "squeeze" and params["dimensions"] == (0,):
        return rows
    if name in REDUCTIONS and 0 in params["axes"]:
        row = reduce(REDUCTIONS[name], rows)
        row_axes = tuple(axis - 1 for axis in params["axes"] if axis)
        return [bind_equation(equation, row, axes=row_axes) if row_axes else row]
    return None


def produce_rows(equation: JaxprEqn, operands: Sequence[Value]) -> list[Array] | None:
    """Return the rows of the result of `equation`."""
    name, params, shape = equation.primitive.name, equation.params, get_result_shape(equation)

    def broadcast_rows(value: Value) -> list[Array]:
        rows = split_rows(value) if isinstance(value, list) or np.ndim(value) else [value]
        return rows * (shape[0] // len(rows))

    if name in ELEMENTWISE_PRIMITIVES:
        columns = zip(*map(broadcast_rows, operands), strict=True)
        return [bind_equation(equation, *column) for column in columns]
    if name == "broadcast_in_dim":
        [source], axes = operands, params["broadcast_dimensions"]
        rows = broadcast_rows(source) if 0 in axes else [materialize_value(source)] * shape[0]
        row_axes = [axis - 1 for axis in axes if axis]
        return [lax.broadcast_in_dim(row, shape[1:], row_axes) for row in rows]
    if name == "stack" and params["axis"] == 0:
        return list(map(materialize_value, operands))
    if name == "slice" and isinstance(operands[0], list) and np.shape(operands[0][0]) == shape[1:]:
        stride = params["strides"] and params["strides"][0]
        return operands[0][params["start_indices"][0] : params["limit_indices"][0] : stride]
    return None
