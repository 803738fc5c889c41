"""Digests of simulation inputs, and the check that paired cells differ only in their condition."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from sf3d_jax.core.tree_util import to_host_array
from sf3d_jax.errors import InputError

# The digests that must be equal in a pair. The only other digest of a cell is `terrain`.
MATCHED_DIGEST_KEYS = ("seeds", "scene", "routes", "initial_state", "task", "others", "controller")


def compute_tree_digest(*trees: Any) -> str:
    """Return a short hash of the dtypes, shapes and bytes of all leaves of `trees`."""
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(trees):
        array = to_host_array(leaf)
        hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()[:16]


def compute_text_digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def compute_world_digests(tree: Any, seeds: np.ndarray, prefix: str = "") -> pa.Array:
    """Return a digest of `prefix` and each world on the last axis of the leaves.

    Worlds with equal `seeds` are usually identical, and are then hashed only once.
    """
    leaves = [np.reshape(leaf, (-1, len(seeds))) for leaf in jax.tree.leaves(tree)]
    _, first_indices, group_indices = np.unique(seeds, return_index=True, return_inverse=True)
    source_indices = first_indices[group_indices]
    is_duplicate = np.ones(len(seeds), bool)
    for leaf in leaves:
        bits = leaf.view(f"u{leaf.itemsize}")  # distinguishes -0.0 from 0.0
        is_duplicate &= (bits == bits.take(source_indices, axis=1)).all(axis=0)
    source_indices = np.where(is_duplicate, source_indices, np.arange(len(seeds)))
    distinct_indices, inverse_indices = np.unique(source_indices, return_inverse=True)
    values = np.concatenate(
        [leaf.take(distinct_indices, axis=1) for leaf in leaves], dtype=np.float64
    )
    header = prefix.encode()
    worlds = np.ascontiguousarray(values.T)
    digests = [hashlib.sha256(header + world.tobytes()).hexdigest()[:16] for world in worlds]
    return pa.array(digests).take(inverse_indices)


def check_matched_pair(
    reference_digests: Mapping[str, str], treated_digests: Mapping[str, str], label: str
) -> None:
    """Raise `InputError` if a digest in `MATCHED_DIGEST_KEYS` differs between the two cells."""
    if mismatched_keys := [
        key for key in MATCHED_DIGEST_KEYS if reference_digests[key] != treated_digests[key]
    ]:
        raise InputError(
            f"{label} is not a matched pair with its reference: they differ in "
            f"{', '.join(mismatched_keys)}"
        )
