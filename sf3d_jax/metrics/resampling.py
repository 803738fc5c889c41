"""Sums of per-world values over seeded bootstrap resamples of the worlds."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sf3d_jax.core.types import FloatArray

RESAMPLE_COUNT = 2000
BLOCK_SIZE = 2**21  # resamples times worlds in a block; each block has its own seed
MAX_CACHE_BYTES = 2**28  # larger count matrices are generated again on each use

CountArray = NDArray[np.uint8]


def resample_sums(values: FloatArray) -> FloatArray:
    """Sum `values`, `[column, world]`, over the worlds of each resample.

    Returns `[column, 1 + RESAMPLE_COUNT]`, with the sum over the original worlds at index 0. The
    resamples depend only on the world count, so the columns of separate calls are paired too.
    """
    world_count = values.shape[1]
    sums = np.repeat(values.sum(axis=1, keepdims=True), 1 + RESAMPLE_COUNT, axis=1)
    # A constant column, such as a vehicle count, has the same sum in every resample.
    is_varying = (values != values[:, :1]).any(axis=1)
    if is_varying.any():
        is_cached = RESAMPLE_COUNT * world_count <= MAX_CACHE_BYTES
        varying_values = values[is_varying]
        start_index = 1
        for world_counts in (_get_cached_counts if is_cached else _generate_counts)(world_count):
            sums[is_varying, start_index : start_index + len(world_counts)] = (
                varying_values @ world_counts.astype(float).T
            )
            start_index += len(world_counts)
    return sums


@lru_cache(maxsize=1)
def _get_cached_counts(world_count: int) -> list[CountArray]:
    return list(_generate_counts(world_count))


def _generate_counts(world_count: int) -> Iterator[CountArray]:
    """Yield the multiplicity of each world in each resample, in blocks of `[resample, world]`."""
    block_length = max(BLOCK_SIZE // world_count, 1)
    for start_index in range(0, RESAMPLE_COUNT, block_length):
        shape = (min(block_length, RESAMPLE_COUNT - start_index), world_count)
        indices = np.random.default_rng(start_index).integers(world_count, size=shape)
        indices += world_count * np.arange(len(indices))[:, None]
        yield np.bincount(indices.ravel(), minlength=indices.size).reshape(shape).astype(np.uint8)
