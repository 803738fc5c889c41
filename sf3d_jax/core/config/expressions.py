"""Arithmetic and logical expressions, interpreted from a validated syntax tree without `eval`."""

import ast
import reprlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.errors import InputError

MAX_LENGTH = 2000
MAX_DEPTH = 100
OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.fmod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
FUNCTIONS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "sign", "abs", "radians")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    "round": np.rint,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
}


@dataclass(frozen=True)
class Expression:
    """An expression in Python syntax on numbers (float64), strings or NumPy arrays of them."""

    text: str
    tree: ast.expr

    @staticmethod
    def parse(text: str, names: Collection[str]) -> Expression:
        try:
            if len(text) > MAX_LENGTH:
                raise InputError(f"is longer than {MAX_LENGTH} characters")
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(" ".join(text.split()), mode="eval").body
            _validate_node(tree, names, 0)
        except SyntaxError, RecursionError, MemoryError:
            problem = "is not a valid expression; example: gap > 2 * speed (equality operator: ==)"
        except InputError as error:
            problem = str(error)
        else:
            return Expression(text, tree)
        raise InputError(f"{reprlib.repr(text) if len(text) > 80 else repr(text)}: {problem}")

    @property
    def names(self) -> set[str]:
        """The identifiers in the expression, including function names."""
        return {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Evaluate with the variables `values`. Invalid arithmetic returns infinity or NaN."""
        return self._run_visitor(_evaluate_node, values)

    def compute_violation(self, values: Mapping[str, Any]) -> Any:
        """Return the constraint violation at `values`: positive where false, and 0 where true."""
        return self._run_visitor(_compute_violation, values)

    def _run_visitor(self, visitor: Any, values: Mapping[str, Any]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return visitor(self.tree, values)
        except InputError:
            raise
        except TypeError, ValueError, OverflowError:
            raise InputError(f"{self.text!r}: mixes strings, numbers and booleans") from None


def _validate_node(node: ast.AST, names: Collection[str], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"is nested more than {MAX_DEPTH} levels deep")
    children: list[Any] = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(name):
            if name not in names:
                raise InputError(f"unknown name {name!r}; {suggest_name(name, names)}")
            children = []
        case ast.Call(ast.Name(name), children, []):
            if name not in FUNCTIONS:
                raise InputError(f"unknown function {name!r}; {suggest_name(name, FUNCTIONS)}")
            if len(children) != FUNCTIONS[name].nin:
                raise InputError(
                    f"{name}: expected {FUNCTIONS[name].nin} arguments, got {len(children)}"
                )
        case ast.Constant(int() | float() | str()):
            pass
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare():
            pass
        case ast.Tuple():
            raise InputError("has an unexpected comma; use a decimal point, as in 1.5")
        case _ if type(node) not in OPERATORS:
            raise InputError("may contain only numbers, names, + - * / % **, comparisons and logic")
    for child in children:
        _validate_node(child, names, depth + 1)


def _evaluate_node(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value if isinstance(value, str | bool) else np.float64(value)  # type: ignore[arg-type]
        case ast.Name(name):
            value = values[name]
            return np.asarray(value, float) if np.asarray(value).dtype.kind in "iuf" else value
        case ast.Call(ast.Name(name), arguments):
            return FUNCTIONS[name](*(_evaluate_node(child, values) for child in arguments))
        case ast.UnaryOp(operator, operand):
            return OPERATORS[type(operator)](_evaluate_node(operand, values))
        case ast.BinOp(left, operator, right):
            return OPERATORS[type(operator)](
                _evaluate_node(left, values), _evaluate_node(right, values)
            )
        case ast.BoolOp(operator, operands):
            return reduce(
                OPERATORS[type(operator)], (_evaluate_node(child, values) for child in operands)
            )
    return reduce(
        np.logical_and, (is_satisfied for is_satisfied, _, _ in _evaluate_comparisons(node, values))
    )


def _evaluate_comparisons(node: ast.expr, values: Mapping[str, Any]) -> list[tuple[Any, Any, Any]]:
    assert isinstance(node, ast.Compare)
    operands = [_evaluate_node(child, values) for child in (node.left, *node.comparators)]
    return [
        (OPERATORS[type(operator)](left, right), left, right)
        for operator, left, right in zip(node.ops, operands, operands[1:], strict=False)
    ]


def _compute_violation(node: ast.expr, values: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.BoolOp):
        combine_violations = np.maximum if isinstance(node.op, ast.And) else np.minimum
        return reduce(
            combine_violations, (_compute_violation(child, values) for child in node.values)
        )
    if not isinstance(node, ast.Compare):
        if np.asarray(is_satisfied := _evaluate_node(node, values)).dtype != bool:
            raise InputError(f"{ast.unparse(node)!r}: must be a comparison, such as gap > 10")
        return np.where(is_satisfied, 0.0, 1.0)

    def compute_distance(left: Any, right: Any) -> Any:
        distance = np.abs(left - right) if np.asarray(left).dtype.kind == "f" else 1.0
        return np.clip(np.nan_to_num(distance, nan=1.0), 1e-12, None)

    comparisons = _evaluate_comparisons(node, values)
    return reduce(
        np.maximum,
        (
            np.where(is_satisfied, 0.0, compute_distance(*operands))
            for is_satisfied, *operands in comparisons
        ),
    )
