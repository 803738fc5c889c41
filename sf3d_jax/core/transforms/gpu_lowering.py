"""Annotations under which a program is restructured when it is lowered for a GPU.

The choice is made when lowering, so every `jax.jit` gets it. Other platforms ignore them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Primitive, create_call_primitive
from jax.interpreters import batching, mlir

from sf3d_jax.core.transforms import gpu_rewriter
from sf3d_jax.core.transforms.calls import bind_closure
from sf3d_jax.core.transforms.gpu_rewriter import GpuRewriter
from sf3d_jax.core.transforms.row_rules import materialize_value, pack_scalars

_region_primitive = create_call_primitive(gpu_rewriter.REGION)
_any_primitive = Primitive(gpu_rewriter.ANY_IN_BATCH)


def rewrite_on_gpu[Tree](function: Callable[[], Tree], thread_shape: tuple[int, ...]) -> Tree:
    """Return `function()`. For a GPU, `GpuRewriter` rewrites it and its derivatives.

    `thread_shape` is `[vehicle, *batch]`, the shape of which a GPU thread computes one element.
    """
    return bind_closure(_region_primitive, function, thread_shape=thread_shape)


def speculate_on_gpu[Tree](function: Callable[[], Tree], thread_shape: tuple[int, ...]) -> Tree:
    """Like `rewrite_on_gpu`, and merge all branches on `any_in_batch` into one.

    A GPU first runs `function` without those branches, and repeats it if any was needed. So an
    element of the result may depend on a branch only where that branch's mask holds.
    """
    return rewrite_on_gpu(
        lambda: _name_leaves(function(), gpu_rewriter.SPECULATED_RESULT), thread_shape
    )


def mark_kernel_boundary[Tree](tree: Tree) -> Tree:
    """Return `tree`. Within `rewrite_on_gpu`, no GPU kernel spans its producers and its users."""
    return _name_leaves(tree, gpu_rewriter.KERNEL_BOUNDARY)


def replace_on_gpu(value: Array, gpu_value: Array | bool) -> Array:
    """Return `gpu_value` in a program that is lowered for a GPU, and `value` in any other."""
    branches = {gpu_rewriter.PLATFORM: lambda: gpu_value, "default": lambda: value}
    return jax.lax.platform_dependent(**branches)


def any_in_batch(mask: Array) -> Array:
    """Return `mask.any()`, which under `jax.vmap` also spans the mapped axis.

    A `cond` on a mapped predicate would run both of its branches.
    """
    return _any_primitive.bind(mask)


def _name_leaves[Tree](tree: Tree, name: str) -> Tree:
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, name), tree)


def _evaluate_region(*arrays: Array, call_jaxpr: Jaxpr, thread_shape: tuple[int, ...]) -> list[Any]:
    results = GpuRewriter(thread_shape).evaluate_region(call_jaxpr, pack_scalars(arrays))
    return list(map(materialize_value, results))


def _batch_any(masks: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, None]:
    return any_in_batch(*masks), None


mlir.register_lowering(
    _region_primitive, mlir.lower_fun(_evaluate_region), gpu_rewriter.PLATFORM, cacheable=False
)
_any_primitive.def_impl(jnp.any)
_any_primitive.def_abstract_eval(lambda mask: jax.typeof(jax.eval_shape(jnp.any, mask)))
mlir.register_lowering(_any_primitive, mlir.lower_fun(jnp.any, multiple_results=False))
batching.primitive_batchers[_any_primitive] = _batch_any
