"""A pytree of many small arrays as one array per dtype. A call costs microseconds per array."""

import math
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.tree_util import PyTreeDef


class PackedTree(struct.PyTreeNode):
    buffers: dict[str, Any]  # by dtype: the flattened leaves, concatenated on the last axis
    structure: PyTreeDef = struct.field(pytree_node=False)
    # The dtype and shape of each leaf.
    layout: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False)

    def unpack(self) -> Any:
        """Restore the pytree. Leading axes of the buffers become leading axes of each leaf."""
        offsets = dict.fromkeys(self.buffers, 0)
        leaves = []
        for dtype, shape in self.layout:
            buffer, start_offset = self.buffers[dtype], offsets[dtype]
            offsets[dtype] += math.prod(shape)
            leaves.append(
                buffer[..., start_offset : offsets[dtype]].reshape(buffer.shape[:-1] + shape)
            )
        return self.structure.unflatten(leaves)


def pack_tree(tree: Any) -> PackedTree:
    leaves, structure = jax.tree.flatten(tree)
    leaves_by_dtype = defaultdict(list)
    for leaf in leaves:
        leaves_by_dtype[str(leaf.dtype)].append(leaf.reshape(-1))
    buffers = {dtype: jnp.concatenate(group) for dtype, group in leaves_by_dtype.items()}
    return PackedTree(buffers, structure, tuple((str(leaf.dtype), leaf.shape) for leaf in leaves))
