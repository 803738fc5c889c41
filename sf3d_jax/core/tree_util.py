"""Host-side pytree utilities."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def is_prng_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host_array(leaf: Any) -> np.ndarray:
    """Return `leaf` as a NumPy array, converting a PRNG key to its raw data."""
    return np.asarray(jax.random.key_data(leaf) if is_prng_key(leaf) else leaf)


def concatenate_batches[Tree](batches: Iterable[Tree], world_count: int | None = None) -> Tree:
    """Concatenate `batches` on the world axis, keeping the first `world_count` worlds if set."""
    return jax.tree.map(lambda *fields: np.concatenate(fields, -1)[..., :world_count], *batches)
