"""OpenSCENARIO parameter declarations, `${...}` expressions and value constraints.

A parameter value may be an array with one element per variant.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.core.config.expressions import Expression
from sf3d_jax.errors import InputError
from sf3d_jax.formats.opendrive.attributes import get_required_attribute, parse_enum
from sf3d_jax.formats.xml import Element, build_element_error

ParameterValue = float | bool | str
ParameterScope = Mapping[str, Any]
REFERENCE_PATTERN = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]*)")
EXPRESSION_CONSTANTS = {"true": True, "false": False, "pi": math.pi}
PARAMETER_TYPES = {
    "double": float,
    **dict.fromkeys(("int", "integer", "unsignedInt", "unsignedShort"), int),
    "boolean": bool,
    "string": str,
    "dateTime": str,
}
COMPARISON_RULES: dict[str, Any] = {
    "equalTo": np.equal,
    "notEqualTo": np.not_equal,
    "greaterThan": np.greater,
    "greaterOrEqual": np.greater_equal,
    "lessThan": np.less,
    "lessOrEqual": np.less_equal,
}
MAX_PARAMETERS = 1000  # per element


def resolve_value(element: Element, text: str, scope: ParameterScope) -> Any:
    """Evaluate attribute `text`, a literal, `$name` or `${expression}`, in `scope`."""
    if not text.startswith("$"):
        return text
    if not (text.startswith("${") and text.endswith("}")):
        return _get_parameter_value(element, text[1:], scope)
    values = {
        f"_{name}": _try_parse_number(_get_parameter_value(element, name, scope))
        for name in REFERENCE_PATTERN.findall(text)
    }
    try:
        return _unwrap_scalar(_parse_expression(text[2:-1]).evaluate(values | EXPRESSION_CONSTANTS))
    except InputError as error:
        raise build_element_error(element, f"has an invalid expression: {error}") from None


def get_declarations(parent: Element) -> list[Element]:
    return [
        declaration
        for group in parent.iterchildren("ParameterDeclarations")
        for declaration in group.iterchildren("ParameterDeclaration")
    ]


def get_parameter_name(declaration: Element, attribute: str = "name") -> str:
    return get_required_attribute(declaration, attribute).removeprefix("$")


def get_parameter_type(declaration: Element) -> type:
    return parse_enum(declaration, "parameterType", PARAMETER_TYPES, str)


def build_scope(
    parent: Element, scope: ParameterScope, assignments: ParameterScope
) -> ParameterScope:
    """Return `scope` extended by the parameters of `parent`, overridden by `assignments`.

    Raise `InputError` if a value violates its constraints.
    """
    inner_scope = _extend_scope(parent, scope, assignments)
    for declaration, is_satisfied in _evaluate_constraints(parent, inner_scope):
        if not is_satisfied:
            name = get_parameter_name(declaration)
            raise build_element_error(
                declaration, f"has constraints that {name} = {inner_scope[name]!r} violates"
            )
    return inner_scope


def get_default_values(parent: Element, varied_names: Iterable[str]) -> ParameterScope:
    """Return the default parameter values of `parent` without checking their constraints.

    Raise `InputError` if `varied_names` contains an undeclared parameter.
    """
    scope = _extend_scope(parent, {}, {})
    _extend_scope(parent, {}, {name: scope.get(name) for name in varied_names})
    return scope


def satisfies_constraints(parent: Element, assignments: ParameterScope) -> Any:
    """Return, per variant, whether `assignments` satisfies all constraints of `parent`."""
    all_satisfied = np.True_
    for _, is_satisfied in _evaluate_constraints(parent, _extend_scope(parent, {}, assignments)):
        all_satisfied = all_satisfied & is_satisfied
    return all_satisfied


def evaluate_comparison(element: Element, value: Any, scope: ParameterScope) -> Any:
    """Compare `value` with the `value` attribute of `element`, using its `rule` attribute.

    Numeric strings are compared as numbers.
    """
    rule = parse_enum(element, "rule", COMPARISON_RULES, None)
    if rule is None:
        raise build_element_error(element, "requires `rule`")
    reference = resolve_value(element, element.get("value", ""), scope)
    if np.asarray(value).dtype == bool:
        return rule(value, coerce_value(element, reference, bool))
    operands = [np.asarray(_try_parse_number(operand)) for operand in (value, reference)]
    if any(operand.dtype.kind == "U" for operand in operands):
        operands = [np.asarray(operand).astype(str) for operand in (value, reference)]
    return rule(*operands)


def _extend_scope(
    parent: Element, scope: ParameterScope, assignments: ParameterScope
) -> ParameterScope:
    if not (declarations := get_declarations(parent)) and not assignments:
        return scope
    if len(declarations) > MAX_PARAMETERS:
        raise build_element_error(
            parent, f"has {len(declarations):,} parameters, over the limit of {MAX_PARAMETERS:,}"
        )
    names = [get_parameter_name(declaration) for declaration in declarations]
    if unknown_names := sorted(assignments.keys() - set(names)):
        hint = suggest_name(unknown_names[0], names, "declared parameters: {}")
        raise build_element_error(
            parent, f"does not declare the assigned parameter {unknown_names[0][:60]!r}; {hint}"
        )
    inner_scope = dict(scope)
    for name, declaration in zip(names, declarations, strict=True):
        if name in assignments:
            value = assignments[name]
        else:
            value = resolve_value(declaration, declaration.get("value", ""), inner_scope)
        inner_scope[name] = coerce_value(declaration, value, get_parameter_type(declaration))
    return inner_scope


def _evaluate_constraints(parent: Element, scope: ParameterScope) -> Iterator[tuple[Element, Any]]:
    """Yield each constrained declaration and whether all constraints of any of its groups hold."""
    for declaration in get_declarations(parent):
        if groups := list(declaration.iterchildren("ConstraintGroup")):
            value = scope[get_parameter_name(declaration)]
            disjunction: Any = False
            for group in groups:
                conjunction: Any = True
                for constraint in group.iterchildren("ValueConstraint"):
                    conjunction = conjunction & evaluate_comparison(constraint, value, scope)
                disjunction = disjunction | conjunction
            yield declaration, disjunction


def coerce_value(element: Element, value: Any, value_type: type) -> Any:
    """Convert `value` to a `value_type` parameter. Integers are returned as rounded floats."""
    if value_type is str:
        return value
    array = np.asarray(_try_parse_number(value))
    if value_type is bool:
        literals = np.char.lower(array.astype(str))
        if np.isin(literals, ("true", "false", "1.0", "0.0")).all():
            return _unwrap_scalar(np.isin(literals, ("true", "1.0")))
    elif array.dtype.kind != "U" and (array.ndim or np.isfinite(array)):
        return _unwrap_scalar(np.rint(array) if value_type is int else array.astype(float))
    expected = "true or false" if value_type is bool else "a finite number"
    raise build_element_error(element, f"requires {expected} as its value, got {str(value)[:60]!r}")


def _try_parse_number(value: Any) -> Any:
    try:
        return np.asarray(value).astype(float) if np.asarray(value).dtype.kind == "U" else value
    except ValueError:
        return value


def _unwrap_scalar(value: Any) -> Any:
    return value if np.ndim(value) else np.asarray(value).item()


def _get_parameter_value(element: Element, name: str, scope: ParameterScope) -> Any:
    if name not in scope:
        hint = suggest_name(name, scope, "the syntax for an expression is ${{...}}")
        raise build_element_error(
            element, f"uses the parameter {name[:60]!r}, which is not declared; {hint}"
        )
    return scope[name]


@lru_cache(4096)
def _parse_expression(text: str) -> Expression:
    names = [f"_{name}" for name in REFERENCE_PATTERN.findall(text)]
    return Expression.parse(REFERENCE_PATTERN.sub(r"_\1", text), [*names, *EXPRESSION_CONSTANTS])
