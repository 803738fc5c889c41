"""Selection of the values of a jaxpr that XLA's CPU backend should store instead of recomputing.

That backend emits one kernel per stored array, and copies every cheap producer into each kernel
that reads it. A local search adds stored arrays while they lower the estimated total cost.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from jax.export import is_symbolic_dim
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

# Costs per element, in multiples of one arithmetic operation or one load.
STORE_COST = 8
EXPENSIVE_COST = 6
LAUNCH_COST = 6000  # per kernel
MAX_SWEEP_COUNT = 4

# Names of the primitives that XLA fuses.
INDEXING_PRIMITIVES = {
    *("broadcast_in_dim", "reshape", "slice", "squeeze"),
    *("convert_element_type", "copy", "name", "stop_gradient"),
}
CHEAP_PRIMITIVES = {
    *("abs", "add", "add_any", "integer_pow", "mul", "neg", "sign", "square", "sub"),
    *("ceil", "clamp", "floor", "max", "min", "reduce_precision"),
    *("and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "xor"),
    *("concatenate", "pad", "select_n", "stack"),
}
# XLA stores the result of one of these if it has several users.
EXPENSIVE_PRIMITIVES = {
    *("atan", "atan2", "cos", "exp", "log", "log1p", "logistic", "sin", "tanh"),
    *("div", "gather", "rsqrt", "sqrt"),
}
REDUCING_PRIMITIVES = {"reduce_sum", "unstack"}  # each counts as a kernel of its operand's size
FUSIBLE_PRIMITIVES = (
    INDEXING_PRIMITIVES | CHEAP_PRIMITIVES | EXPENSIVE_PRIMITIVES | REDUCING_PRIMITIVES
)


def select_stored_values(jaxpr: Jaxpr) -> set[Var]:
    """Return the variables of `jaxpr` on which an optimization barrier lowers the cost."""
    graph = KernelGraph(jaxpr)
    candidates = [value for value in graph.producers if graph.is_candidate(value)]
    for _ in range(MAX_SWEEP_COUNT):
        if not sum(map(graph.toggle_if_cheaper, reversed(candidates))):
            break
    return {value for value in candidates if value in graph.kernels}


class KernelGraph:
    """For each stored value of a jaxpr, the values that its kernel computes or loads."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.producers: dict[Var, JaxprEqn] = {}  # of fusible values
        self.operands: dict[Var, list[Var]] = {}
        self.users: dict[Var, list[Var]] = defaultdict(list)
        stored_values = set(_filter_arrays(jaxpr.outvars))
        for equation in jaxpr.eqns:
            operands = _filter_arrays(equation.invars)
            if equation.primitive.name in FUSIBLE_PRIMITIVES and operands:
                result = equation.outvars[0]
                self.producers[result], self.operands[result] = equation, operands
                for operand in operands:
                    self.users[operand].append(result)
            else:
                stored_values.update(operands)
        self.kernels: dict[Var, set[Var]] = {
            value: set()
            for value, equation in self.producers.items()
            if value in stored_values
            or equation.primitive.name in REDUCING_PRIMITIVES
            or (equation.primitive.name in EXPENSIVE_PRIMITIVES and len(self.users[value]) > 1)
        }
        self.readers: dict[Var, set[Var]] = defaultdict(set)  # the inverse of `kernels`
        for root in self.kernels:
            self._set_kernel(root, self._collect_members(root))

    def is_candidate(self, value: Var) -> bool:
        """Return whether XLA might compute an element of `value` more than once."""
        users = self.users[value]
        is_reused = len(users) > 1 or any(
            _count_elements(user) > _count_elements(value) for user in users
        )
        is_indexing = self.producers[value].primitive.name in INDEXING_PRIMITIVES
        return is_reused and not is_indexing and value not in self.kernels

    def toggle_if_cheaper(self, value: Var) -> bool:
        """Start or stop storing `value` if that lowers the cost, and return whether it did."""
        readers = list(self.readers[value])
        was_stored = value in self.kernels
        old_roots = [*readers, value] if was_stored else readers
        new_roots = readers if was_stored else [*readers, value]
        old_kernels = {root: self.kernels[root] for root in old_roots}
        old_cost = self._estimate_cost(old_kernels)
        if was_stored:
            del self.kernels[value]
        else:
            self.kernels[value] = set()
        new_kernels = {root: self._collect_members(root) for root in new_roots}
        is_cheaper = self._estimate_cost(new_kernels) < old_cost
        self.kernels.pop(value, None)
        if not is_cheaper:
            self.kernels.update(old_kernels)
            return False
        for root, members in old_kernels.items():
            for member in members:
                self.readers[member].remove(root)
        for root, members in new_kernels.items():
            self._set_kernel(root, members)
        return True

    def _set_kernel(self, root: Var, members: set[Var]) -> None:
        self.kernels[root] = members
        for member in members:
            self.readers[member].add(root)

    def _collect_members(self, root: Var) -> set[Var]:
        members: set[Var] = set()
        pending_values = list(self.operands[root])
        while pending_values:
            value = pending_values.pop()
            if value not in members:
                members.add(value)
                if value not in self.kernels:
                    pending_values.extend(self.operands.get(value, ()))
        return members

    def _estimate_cost(self, kernels: dict[Var, set[Var]]) -> int:
        return sum(
            LAUNCH_COST
            + self._count_iterations(root) * (STORE_COST + sum(map(self._get_member_cost, members)))
            for root, members in kernels.items()
        )

    def _count_iterations(self, root: Var) -> int:
        is_reducing = self.producers[root].primitive.name in REDUCING_PRIMITIVES
        return _count_elements(self.operands[root][0] if is_reducing else root)

    def _get_member_cost(self, value: Var) -> int:
        if value in self.kernels or value not in self.producers:
            return 1
        name = self.producers[value].primitive.name
        return (
            0
            if name in INDEXING_PRIMITIVES
            else EXPENSIVE_COST
            if name in EXPENSIVE_PRIMITIVES
            else 1
        )


def _filter_arrays(atoms: Sequence[Var | Literal]) -> list[Var]:
    """Return the distinct variables in `atoms` that have several elements. Scalars cost nothing."""
    variables = (atom for atom in atoms if isinstance(atom, Var) and _count_elements(atom) > 1)
    return list(dict.fromkeys(variables))


def _count_elements(value: Var) -> int:
    """Return the size of `value`, in which a symbolic dimension counts as 1."""
    shape = getattr(value.aval, "shape", ())
    return math.prod(size for size in shape if not is_symbolic_dim(size))
