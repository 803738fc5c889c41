"""Execution of a batched function in fixed-shape tiles of worlds, one tile per device.

Every world goes through the same executable, whichever worlds share its tile. So rounding does not
depend on the batch, and memory does not grow with the number of worlds.

A *tiled* pytree has a leading device axis on every leaf, and is sharded along it.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sf3d_jax.core.arrays import remove_weak_types
from sf3d_jax.core.tree_util import concatenate_batches, is_prng_key, to_host_array
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.execution.packing import PackedTree, pack_tree
from sf3d_jax.execution.pipeline import run_pipeline

TILE_AXIS_NAME = "tile"


class BatchExecutor:
    """Compiles and runs functions on padded batches of one tile per device."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.tile_size = backend.tile_size
        self.device_count = len(backend.devices)
        self.batch_size = self.device_count * self.tile_size
        self._sharding = NamedSharding(
            Mesh(np.array(backend.devices), TILE_AXIS_NAME), PartitionSpec(TILE_AXIS_NAME)
        )
        self._programs: dict[Any, CachedJit] = {}
        self._pack_tile = CachedJit(_pack_tile, persistent=False)
        self._tables: dict[Any, tuple[list[Any], Any]] = {}

    def map_worlds(
        self,
        function: Callable[[Any, Any], Any],
        shared_inputs: Any,
        world_inputs: Any,
        builder: Callable[[Any], Any] | None = None,
        progress: ProgressCallback | None = None,
    ) -> Any:
        """Apply `function(shared_inputs, tile)` to all worlds, and copy the results to the host.

        The leaves of `world_inputs` and of the results have worlds on their last axis. If a
        `builder` is given, `function` receives `builder(tile)`, which need not be traceable.
        """
        batches = self.map_batches(
            function, shared_inputs, world_inputs, self.gather_to_host, builder, progress
        )
        return concatenate_batches(batches)

    def map_batches[Result](
        self,
        function: Callable[[Any, Any], Any],
        shared_inputs: Any,
        world_inputs: Any,
        finish_batch: Callable[[Any, int], Result],
        builder: Callable[[Any], Any] | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[Result]:
        """Like `map_worlds`, but yield `finish_batch(tiled_result, world_count)` for each batch."""
        world_count = np.shape(jax.tree.leaves(world_inputs)[0])[-1]
        program = self.compile_function(function)
        shared_inputs = self.replicate_inputs(shared_inputs)

        def prepare_batch(batch: slice) -> Any:
            worlds = jax.tree.map(operator.itemgetter((..., batch)), world_inputs)
            return (
                self.shard_inputs(worlds) if builder is None else self.build_tiles(builder, worlds)
            )

        def execute_batch(batch: slice, tiles: Any) -> tuple[Any, int]:
            if progress:
                progress(batch.start, world_count)
            return jax.block_until_ready(program(shared_inputs, tiles)), batch.stop - batch.start

        batches = self.split_batches(world_count)
        return run_pipeline(
            batches, prepare_batch, execute_batch, lambda output: finish_batch(*output)
        )

    def split_batches(self, world_count: int) -> list[slice]:
        start_indices = range(0, world_count, self.batch_size)
        return [
            slice(start_index, min(start_index + self.batch_size, world_count))
            for start_index in start_indices
        ]

    def compile_function(
        self, function: Callable[..., Any], donate_argnums: tuple[int, ...] = ()
    ) -> CachedJit:
        """Turn `function` of one tile into a program of tiled pytrees.

        The arguments at the indices `donate_argnums` are invalid after a call.
        """
        if (function, donate_argnums) not in self._programs:
            self._programs[function, donate_argnums] = CachedJit(
                partial(_apply_to_tiles, function, self._sharding),
                out_shardings=self._sharding,
                donate_argnums=donate_argnums,
                compiler_options=self.backend.compiler_options,
            )
        return self._programs[function, donate_argnums]

    def replicate_inputs(self, tree: Any) -> Any:
        """Return a tiled pytree that holds `tree` on every device."""
        return self._stack_on_host([tree] * self.device_count)

    def shard_inputs(self, world_inputs: Any) -> Any:
        """Return at most `batch_size` worlds as a tiled pytree, padded with the last world."""
        return jax.device_put(jax.tree.map(self._pad_batch, world_inputs), self._sharding)

    def build_tiles(self, builder: Callable[..., Any], *world_inputs: Any) -> Any:
        """Call `builder` with each tile of at most `batch_size` worlds, and tile the results.

        The result of a jitted `builder` stays on the devices. It is not sharded, because XLA folds
        its constants in a different order for one device than for several.
        """
        padded_inputs = jax.tree.map(self._pad_batch, world_inputs)
        tile_inputs = [
            jax.tree.map(operator.itemgetter(i), padded_inputs) for i in range(self.device_count)
        ]
        tiles = [builder(*arguments) for arguments in tile_inputs]
        if _get_shapes(tiles[0]) != _get_shapes(tiles[-1]):
            # The builder's shared tables grew between calls, and now cover every tile.
            tiles = [builder(*arguments) for arguments in tile_inputs]
        stacked_tiles = self._stack_on_devices(
            [_map_tables(lambda *_: None, tile) for tile in tiles]
        )
        return _map_tables(self._transfer_table, stacked_tiles, *tiles)

    def gather_to_host(self, tiled_tree: Any, world_count: int) -> Any:
        """Copy the first `world_count` worlds to the host, on the last axis of each leaf.

        A random key becomes its bits, on the axis before the worlds.
        """

        def join_leaf(leaf: Any, values: np.ndarray) -> np.ndarray:
            return _join_tiles(
                values.swapaxes(-1, -2) if is_prng_key(leaf) else values, world_count
            )

        arrays = jax.tree.map(
            lambda leaf: to_host_array(leaf) if is_prng_key(leaf) else leaf, tiled_tree
        )
        return jax.tree.map(join_leaf, tiled_tree, jax.device_get(arrays))

    def gather_packed_tree(self, tiled_tree: Any, world_count: int) -> Any:
        """Like `gather_to_host` for a pytree without random keys, in one transfer per dtype.

        That costs a compilation, which is amortized over many leaves in many batches.
        """
        arrays = jax.device_get(self.compile_function(pack_tree)(tiled_tree)).unpack()
        return jax.tree.map(partial(_join_tiles, world_count=world_count), arrays)

    def _pad_batch(self, values: Any) -> Any:
        """Reshape `[..., world]` to `[device, ..., tile_size]`."""
        values = values if is_prng_key(values) else np.asarray(values)
        if (world_count := values.shape[-1]) < self.batch_size:
            values = values[..., np.minimum(np.arange(self.batch_size), world_count - 1)]
        tiles = values.reshape(*values.shape[:-1], self.device_count, self.tile_size)
        return (jnp if is_prng_key(values) else np).moveaxis(tiles, -2, 0)

    def _stack_on_host(self, trees: Sequence[Any]) -> Any:
        def stack_leaves(*leaves: Any) -> Any:
            # NumPy needs no compilation, but cannot hold a random key.
            return jnp.stack(leaves) if is_prng_key(leaves[0]) else np.stack(leaves)

        return jax.device_put(jax.tree.map(stack_leaves, *trees), self._sharding)

    def _stack_on_devices(self, trees: Sequence[Any]) -> Any:
        """Stack `trees` in packed form, since a device transfer has a fixed cost per array."""

        def assemble_shards(*shards: Any) -> Any:
            shape = self.device_count, *shards[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, self._sharding, list(shards))

        shards = [
            jax.device_put(self._pack_tile(tree), device)
            for tree, device in zip(trees, self.backend.devices, strict=True)
        ]
        return self.compile_function(PackedTree.unpack)(jax.tree.map(assemble_shards, *shards))

    def _transfer_table(self, name: str, _: None, *tables: Any) -> Any:
        """Tile a table that worlds share, unless the previous batch had the same arrays."""
        leaves = jax.tree.leaves(tables)
        previous_leaves, tiled_tree = self._tables.get(name, (None, None))
        if previous_leaves is None or list(map(id, previous_leaves)) != list(map(id, leaves)):
            tiled_tree = self._stack_on_host(tables)
            self._tables[name] = leaves, tiled_tree
        return tiled_tree


def _apply_to_tiles(
    function: Callable[..., Any], sharding: NamedSharding, *tiled_arguments: Any
) -> Any:
    def apply_to_tile(*arguments: Any) -> Any:
        return _add_device_axis(function(*jax.tree.map(lambda leaf: leaf[0], arguments)))

    mesh, spec = sharding.mesh, sharding.spec
    apply_to_shards = jax.shard_map(
        apply_to_tile, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    return apply_to_shards(*tiled_arguments)


def _join_tiles(tiles: Any, world_count: int) -> np.ndarray:
    """Reshape `[device, ..., tile_size]` to `[..., world]`, without the padding."""
    return np.concatenate(tiles, axis=-1)[..., :world_count]


def _add_device_axis(tree: Any) -> Any:
    return remove_weak_types(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree))


def _pack_tile(tree: Any) -> PackedTree:
    return _add_device_axis(pack_tree(tree))


def _map_tables(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Replace each field that a node lists in `SHARED` with `function(name, *values)`."""

    def has_tables(node: Any) -> bool:
        return hasattr(node, "SHARED")

    def replace_tables(node: Any, *other_nodes: Any) -> Any:
        if not has_tables(node):
            return node
        nodes = node, *other_nodes
        return node.replace(
            **{
                name: function(name, *(getattr(member, name) for member in nodes))
                for name in node.SHARED
            }
        )

    return jax.tree.map(replace_tables, tree, *other_trees, is_leaf=has_tables)


def _get_shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]
