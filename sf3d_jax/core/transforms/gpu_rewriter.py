"""An interpreter that restructures a jaxpr so that XLA compiles it to few GPU kernels.

XLA fuses only operations of one shape, and nothing across a loop, a branch or a barrier. So this

- splits a short leading axis into rows, after which wheels and chassis share one kernel;
- unrolls short loops, and peels a first iteration that differs from the others;
- drops the barriers that the CPU needs, and adds those of `mark_kernel_boundary`;
- merges the branches of `speculate_on_gpu`, at each of which the host would wait for the device.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from sf3d_jax.core.transforms.jaxprs import bind_to_list, interpret_jaxpr
from sf3d_jax.core.transforms.row_rules import (
    AnyPredicate,
    Value,
    consume_rows,
    materialize_value,
    produce_rows,
    resolve_deferred,
    split_rows,
)

PLATFORM = "cuda"
# Names of primitives.
REGION = "gpu_region"
ANY_IN_BATCH = "any_in_batch"
CHECKPOINT = "checkpoint_call"
# Names of values.
KERNEL_BOUNDARY = "kernel_boundary"
SPECULATED_RESULT = "speculated_result"
MAX_ROW_COUNT = 4  # of an axis that is split
MAX_TRIP_COUNT = 4  # of a loop that is unrolled

INLINED_CALLS = {  # primitive name -> the parameter that holds the callee
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "eval_jaxpr"), "call_jaxpr"),
    **dict.fromkeys(("trailing_batch_call", CHECKPOINT), "call_jaxpr"),
}


@dataclass(frozen=True)
class GpuRewriter:
    """Evaluates jaxprs in the current trace. `row_rules` describes the values.

    A branch on `any_in_batch` is always taken if `takes_branches`. It is skipped if
    `skipped_masks` is a list, to which its mask is then appended.
    """

    thread_shape: tuple[int, ...]
    takes_branches: bool = False
    skipped_masks: list[Array] | None = None

    def evaluate_jaxpr(self, jaxpr: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        return interpret_jaxpr(jaxpr, operands, self._apply_equation, lambda constant: constant)

    def evaluate_region(self, jaxpr: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        if self.skipped_masks is not None:
            return self.evaluate_jaxpr(jaxpr, operands)
        if not self._can_speculate(jaxpr):
            return replace(self, takes_branches=False).evaluate_jaxpr(jaxpr, operands)
        masks: list[Array] = []
        skipping_rewriter = GpuRewriter(self.thread_shape, skipped_masks=masks)
        speculative_results = self._normalize_values(
            skipping_rewriter.evaluate_jaxpr(jaxpr, operands)
        )
        if not masks:
            return speculative_results

        def correct_results() -> list[Value]:
            # The passes may round differently, so select, or a world would depend on its batch.
            taking_rewriter = GpuRewriter(self.thread_shape, takes_branches=True)
            results = self._normalize_values(taking_rewriter.evaluate_jaxpr(jaxpr, operands))
            return jax.tree.map(
                partial(jnp.where, reduce(operator.or_, masks)), results, speculative_results
            )

        return lax.cond(
            reduce(operator.or_, masks).any(), correct_results, lambda: speculative_results
        )

    def _can_speculate(self, jaxpr: Jaxpr) -> bool:
        """Return False if a transformation added results or moved the axes of `thread_shape`."""
        speculated_values = {
            equation.outvars[0]
            for equation in jaxpr.eqns
            if equation.primitive.name == "name" and equation.params["name"] == SPECULATED_RESULT
        }
        rank = len(self.thread_shape)
        return all(
            not isinstance(result, Literal)
            and result in speculated_values
            and _get_shape(result)[-rank:] == self.thread_shape
            for result in jaxpr.outvars
        )

    def _is_split(self, shape: tuple[int, ...]) -> bool:
        """Return whether `shape` is a short axis followed by axes broadcasting to the threads."""
        if len(shape) != len(self.thread_shape) + 1 or not 0 < shape[0] <= MAX_ROW_COUNT:
            return False
        sizes = zip(shape[1:], self.thread_shape, strict=True)
        return all(size in (1, thread_size) for size, thread_size in sizes)

    def _normalize_values(self, values: Sequence[Value]) -> list[Value]:
        """Split exactly the values that satisfy `_is_split`; control flow needs one structure."""
        return [
            value
            if isinstance(value, list) or not self._is_split(np.shape(value))
            else split_rows(value)
            for value in map(resolve_deferred, values)
        ]

    def _apply_equation(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name == REGION:
            return self.evaluate_region(params["call_jaxpr"], operands)
        if name in INLINED_CALLS:
            return self.evaluate_jaxpr(params[INLINED_CALLS[name]], operands)
        if name == "scan":
            return self._apply_scan(operands, params)
        if name == "cond":
            return self._apply_cond(operands[0], operands[1:], params)
        if name == "name" and params["name"] == KERNEL_BOUNDARY:
            return lax.optimization_barrier(self._normalize_values(operands))
        if name in ("name", "optimization_barrier"):
            return operands
        if (
            name == ANY_IN_BATCH
            and np.shape(mask := materialize_value(operands[0])) == self.thread_shape
        ):
            return [AnyPredicate(mask)]
        if name == "convert_element_type" and isinstance(operands[0], AnyPredicate):
            return [replace(operands[0], dtype=params["new_dtype"])]
        return self._apply_array_equation(equation, list(map(resolve_deferred, operands)))

    def _apply_array_equation(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        has_rows = bool(operands) and isinstance(operands[0], list)
        if has_rows and (results := consume_rows(equation, operands[0])):
            return results
        shapes = list(map(_get_shape, equation.outvars))
        if shapes and self._is_split(shapes[0]) and (rows := produce_rows(equation, operands)):
            return [rows]
        return bind_to_list(equation, list(map(materialize_value, operands)))

    def _apply_cond(self, index: Value, operands: list[Value], params: Any) -> list[Value]:
        branches = _get_gpu_branches(params)
        if isinstance(index, AnyPredicate) and self.skipped_masks is not None:
            self.skipped_masks.append(index.mask)
            branches = branches[:1]
        elif isinstance(index, AnyPredicate) and self.takes_branches:
            branches = branches[1:]
        if len(branches) == 1:
            return self.evaluate_jaxpr(branches[0], operands)

        def run_branch(branch: Jaxpr) -> list[Value]:
            return self._normalize_values(
                GpuRewriter(self.thread_shape).evaluate_jaxpr(branch, operands)
            )

        return lax.switch(
            resolve_deferred(index), [partial(run_branch, branch) for branch in branches]
        )

    def _apply_scan(self, operands: list[Value], params: Any) -> list[Value]:
        body, length, reverse = params["jaxpr"], params["length"], params["reverse"]
        constants, carry, inputs = map(list, params["ft_in"].update(operands).unpack())

        def run_iteration(carry: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Any]]:
            results = self.evaluate_jaxpr(body, [*constants, *carry, *inputs])
            return results[: len(carry)], list(map(materialize_value, results[len(carry) :]))

        def run_rolled_iteration(carry: list[Value], inputs: list[Value]) -> Any:
            carry, outputs = run_iteration(carry, inputs)
            return self._normalize_values(carry), outputs

        is_fusible = self.skipped_masks is not None or not _has_branch(body)
        if length == 1 or (0 < length <= MAX_TRIP_COUNT and is_fusible):
            input_rows = [split_rows(value) for value in inputs]
            outputs: list[Any] = [None] * length
            for index in reversed(range(length)) if reverse else range(length):
                carry, outputs[index] = run_iteration(carry, [rows[index] for rows in input_rows])
            return [*carry, *map(jnp.stack, zip(*outputs, strict=True))]
        has_only_carry = not inputs and len(body.outvars) == len(carry)
        if length and has_only_carry and _has_first_iteration_flag(carry, body):
            carry, length = run_iteration(carry, [])[0], length - 1
        carry, stacked_outputs = lax.scan(
            run_rolled_iteration,
            self._normalize_values(carry),
            list(map(materialize_value, inputs)),
            length,
            reverse,
            params["unroll"],
        )
        return [*carry, *stacked_outputs]


def _get_shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())  # a token has no shape


def _get_gpu_branches(params: Any) -> Sequence[Jaxpr]:
    """Return the branches of a `cond` that a GPU can take: one, if it selects by platform."""
    if (platforms := params.get("branches_platforms")) is None:
        return params["branches"]
    pairs = zip(params["branches"], platforms, strict=True)
    return [next(branch for branch, names in pairs if names is None or PLATFORM in names)]


def _has_branch(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` branches at run time, in which case unrolling fuses nothing."""
    for equation in jaxpr.eqns:
        callees = list(jaxprs_in_params(equation.params))
        is_branch = equation.primitive.name == "cond" and not equation.params.get(
            "branches_platforms"
        )
        if is_branch or any(map(_has_branch, callees)):
            return True
    return False


def _has_first_iteration_flag(carry: Sequence[Value], body: Jaxpr) -> bool:
    """Return whether a carried value starts as the constant True and `body` sets it to False."""
    return any(
        isinstance(initial_value, bool | np.ndarray | np.generic)
        and isinstance(result, Literal)
        and np.asarray(initial_value).tolist() is True
        and not result.val
        for initial_value, result in zip(carry, body.outvars, strict=True)
    )
