"""Evaluation of jaxprs and of their equations, for interpreters."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal


def interpret_jaxpr[Value](
    jaxpr: Jaxpr,
    operands: Sequence[Value],
    apply_equation: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    wrap_constant: Callable[[Any], Value],
) -> list[Value]:
    """Evaluate `jaxpr` by `apply_equation`, in the current trace and with its source locations."""
    inputs = [*map(wrap_constant, jaxpr.consts), *operands]
    values = dict(zip(jaxpr.all_invars, inputs, strict=True))

    def read_atom(atom: Any) -> Value:
        return wrap_constant(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        source = equation.source_info
        name_stack = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=name_stack),
            equation.ctx.manager,
        ):
            results = apply_equation(equation, list(map(read_atom, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def bind_equation(equation: JaxprEqn, *arrays: Any, **changed_params: Any) -> Any:
    """Apply the primitive of `equation` to `arrays`, with `changed_params` replacing its own."""
    primitive = equation.primitive
    return primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changed_params))


def bind_to_list(equation: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    """Like `bind_equation`, but return a list even for a primitive with one result."""
    result = bind_equation(equation, *arrays)
    return result if equation.primitive.multiple_results else [result]


def get_result_shape(equation: JaxprEqn) -> tuple[int, ...]:
    """Return the shape of the first result of `equation`."""
    aval: Any = equation.outvars[0].aval
    return aval.shape
