"""A decorator under which `jax.vmap` computes with the mapped axis last.

JAX's batching rules move the mapped axis to the front, which leaves the few vehicles of one world
as the innermost loop of each kernel. The decorated function is still traced for one element, so the
results are those of `jax.vmap`.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend import core
from jax.extend.core import create_call_primitive
from jax.interpreters import batching

from sf3d_jax.core.transforms.calls import bind_closure, has_tracers
from sf3d_jax.core.transforms.jaxpr_batching import JaxprBatcher, get_mask, move_axis_last

_call_primitive = create_call_primitive("trailing_batch_call")
_apply_default_rule = batching.fancy_primitive_batchers[_call_primitive]


def batch_on_last_axis[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Make `jax.vmap` of `function`, and of its derivatives, keep the mapped axis last inside it.

    The arguments may be any Python objects, and the result must be a pytree of arrays. Without
    `vmap` the compiled program is that of `function` itself.
    """

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not has_tracers((args, kwargs)):
            return function(*args, **kwargs)
        return bind_closure(_call_primitive, lambda: function(*args, **kwargs))

    return call_function


def _batch_call_primitive(
    axis_data: Any, arrays: Sequence[Any], axes: Sequence[int | None], *, call_jaxpr: core.Jaxpr
) -> tuple[Sequence[Any], Sequence[int | None]]:
    if not (
        _is_supported(axis_data, call_jaxpr) and _exceeds_inner_axis(axis_data.size, call_jaxpr)
    ):
        return _apply_default_rule(axis_data, arrays, axes, call_jaxpr=call_jaxpr)
    operands = list(map(move_axis_last, arrays, axes, strict=True))
    body, mapped_outputs = JaxprBatcher(axis_data).batch_jaxpr(call_jaxpr, get_mask(operands))
    results = _call_primitive.bind(*(operand.array for operand in operands), call_jaxpr=body)
    return results, [
        result.ndim - 1 if is_mapped else None
        for result, is_mapped in zip(results, mapped_outputs, strict=True)
    ]


def _is_supported(axis_data: Any, jaxpr: core.Jaxpr) -> bool:
    """Return whether `JaxprBatcher` can batch `jaxpr` over the axis of `axis_data`.

    It handles neither sharding in types, nor effects (references, callbacks and collectives), nor
    values other than arrays.
    """
    has_sharded_types = (
        axis_data.spmd_name is not None
        or axis_data.explicit_mesh_axis is not None
        or bool(jax.sharding.get_abstract_mesh().explicit_axes)
    )
    return not has_sharded_types and not jaxpr.effects and _has_only_arrays(jaxpr)


def _has_only_arrays(jaxpr: core.Jaxpr) -> bool:
    """Return False if `jaxpr` holds a value of a type defined with `jax.experimental.hijax`."""
    if not jaxpr.is_high:
        return True
    variables = [
        *jaxpr.invars,
        *(variable for equation in jaxpr.eqns for variable in equation.outvars),
    ]
    is_array = (isinstance(variable.aval, ShapedArray) for variable in variables)
    return all(is_array) and all(map(_has_only_arrays, core.subjaxprs(jaxpr)))


def _exceeds_inner_axis(axis_size: Any, jaxpr: core.Jaxpr) -> bool:
    """Return whether `axis_size` exceeds the most common length of a last axis in `jaxpr`.

    The longer axis is the more efficient inner loop. A symbolic length counts as the longer.
    """
    avals = (variable.aval for equation in jaxpr.eqns for variable in equation.outvars)
    length_counts = Counter(
        aval.shape[-1] for aval in avals if isinstance(aval, ShapedArray) and aval.ndim
    )
    inner_size = max(length_counts, key=length_counts.__getitem__, default=0)
    return not is_symbolic_dim(inner_size) and (
        is_symbolic_dim(axis_size) or axis_size > inner_size
    )


batching.fancy_primitive_batchers[_call_primitive] = _batch_call_primitive
