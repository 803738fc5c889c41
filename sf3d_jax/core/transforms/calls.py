"""Call primitives: regions of a program that keep their identity under JAX's transformations."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from sf3d_jax.core.jax_internals import register_checkify_rule


def has_tracers(tree: Any) -> bool:
    """Return whether `tree` contains a tracer. An eager call should keep its values concrete."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def bind_closure[Tree](
    primitive: core.Primitive, function: Callable[[], Tree], **params: Any
) -> Tree:
    """Return `function()`, computed by a call of `primitive`.

    The tracers that `function` closes over become operands, and Python numbers stay concrete.
    """
    register_checkify_rule(primitive)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = primitive.bind(*jaxpr.consts, call_jaxpr=jaxpr.with_consts(()), **params)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
