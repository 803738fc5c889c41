"""Data-parallel PPO, with the worlds sharded over devices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sf3d_jax.core.arrays import remove_weak_types
from sf3d_jax.errors import InputError
from sf3d_jax.execution.backend import compiler_options
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.learn.metrics import UpdateMetrics
from sf3d_jax.learn.ppo import PPO, TrainState

WORLD_AXIS_NAME = "worlds"
MIN_WORLDS_PER_DEVICE = 16  # below this, the overhead of another device exceeds its benefit


class Sharded:
    """`PPO.update`, compiled for several devices. Results match one device's up to rounding.

    Args:
        ppo: The algorithm.
        devices: The devices to use. The default is the largest number of local devices that divides
            `ppo.worlds` and leaves at least 16 worlds on each.
        is_distributed: Select the default devices from every process of `jax.distributed`. All
            processes must then make the same calls.

    Raises:
        InputError: The process count does not divide `ppo.worlds`.
    """

    def __init__(
        self, ppo: PPO, devices: Sequence[Any] | None = None, is_distributed: bool = False
    ) -> None:
        if devices is None:
            process_indices = range(jax.process_count()) if is_distributed else [None]
            devices = _select_devices(ppo.worlds, process_indices)
        self.mesh = Mesh(np.array(devices), WORLD_AXIS_NAME)
        self._update = CachedJit(
            partial(_update_shards, self.mesh),
            persistent=False,
            compiler_options=compiler_options(),
        )
        self.set_algorithm(ppo)

    def set_algorithm(self, ppo: PPO) -> None:
        """Replace the algorithm by `ppo`. Changing only leaf values causes no recompilation."""
        self.ppo = self._put_tree(ppo, jax.tree.map(lambda _: PartitionSpec(), ppo))

    def place(self, state: TrainState) -> TrainState:
        """Return `state` sharded over the devices. Call this once before `update`."""
        return self._put_tree(remove_weak_types(state), _build_partition_specs(state))

    def gather_state(self, state: TrainState) -> TrainState:
        """Return `state` in a form that is fully addressable from this process."""
        if not self.mesh.is_multi_process:
            return state
        replicated_sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.jit(remove_weak_types, out_shardings=replicated_sharding)(state)

    def compile_update(self, state: TrainState) -> None:
        """Compile the update for `state` ahead of time, so that timings exclude compilation."""
        self._update.lower(self.ppo, state).compile()

    def get_program_text(self, state: TrainState) -> str:
        """Return the lowered StableHLO text of the update for `state`."""
        return self._update.lower(self.ppo, state).as_text()

    def update(self, state: TrainState) -> tuple[TrainState, UpdateMetrics]:
        """Run `PPO.update` on the sharded `state`. Return the next state and the metrics."""
        return self._update(self.ppo, state)

    def _put_tree(self, tree: Any, specs: Any) -> Any:
        def put_leaf(leaf: Any, spec: PartitionSpec) -> Any:
            sharding = NamedSharding(self.mesh, spec)
            if not self.mesh.is_multi_process:
                return jax.device_put(leaf, sharding)
            # `device_put` would run an extra program to compare each leaf across processes.
            shard_indices = sharding.addressable_devices_indices_map(np.shape(leaf))
            shards = [
                jax.device_put(leaf[index] if spec else leaf, device)
                for device, index in shard_indices.items()
            ]
            return jax.make_array_from_single_device_arrays(np.shape(leaf), sharding, shards)

        return jax.tree.map(put_leaf, tree, specs)


def _select_devices(world_count: int, process_indices: Sequence[int | None]) -> list[Any]:
    worlds_per_process, remainder = divmod(world_count, len(process_indices))
    if remainder:
        raise InputError(
            f"ppo.worlds: {world_count} is not divisible by {len(process_indices)} processes"
        )
    process_devices = [jax.local_devices(process_index) for process_index in process_indices]
    max_count = min(*map(len, process_devices), max(worlds_per_process // MIN_WORLDS_PER_DEVICE, 1))
    device_count = max(
        divisor for divisor in range(1, max_count + 1) if worlds_per_process % divisor == 0
    )
    return [device for devices in process_devices for device in devices[:device_count]]


def _update_shards(mesh: Mesh, ppo: PPO, state: TrainState) -> tuple[TrainState, UpdateMetrics]:
    specs = _build_partition_specs(state)
    return jax.shard_map(
        lambda ppo, state: remove_weak_types(ppo.update(state, WORLD_AXIS_NAME)),
        mesh=mesh,
        in_specs=(PartitionSpec(), specs),
        out_specs=(specs, PartitionSpec()),
        check_vma=False,
    )(ppo, state)


def _build_partition_specs(state: TrainState) -> TrainState:
    def shard_axis(axis: int, tree: Any) -> Any:
        def build_spec(leaf: Any) -> PartitionSpec:
            if not leaf.ndim:
                return PartitionSpec()
            return PartitionSpec(*[None] * (axis % leaf.ndim), WORLD_AXIS_NAME)

        return jax.tree.map(build_spec, tree)

    runner = state.runner
    return TrainState(
        learner=jax.tree.map(lambda _: PartitionSpec(), state.learner),
        runner=shard_axis(-1, runner).replace(
            observation=shard_axis(1, runner.observation), memory=shard_axis(1, runner.memory)
        ),
        critic_memory=shard_axis(1, state.critic_memory),
    )
