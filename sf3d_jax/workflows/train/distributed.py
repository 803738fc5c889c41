"""Training state and updates, synchronized across the processes of a run."""

from typing import Any

import jax
import numpy as np

from sf3d_jax.cluster.jax_internals import STDOUT_DESCRIPTOR, suppress_output
from sf3d_jax.cluster.process_group import MISMATCH_HINT
from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.control.policy import Policy
from sf3d_jax.core.hashing import compute_text_digest, compute_tree_digest
from sf3d_jax.errors import InputError
from sf3d_jax.learn.metrics import UpdateMetrics
from sf3d_jax.learn.ppo import PPO, TrainState
from sf3d_jax.learn.sharding import Sharded
from sf3d_jax.workflows.train.checkpoints import TRAINING_CODEC


class DistributedLearner:
    """Runs PPO updates on all processes. Process 0 calls the public methods; workers follow.

    States are keyed by update index. The last two are retained, because an update can diverge.
    """

    def __init__(self, ppo: PPO, shapes: TrainState, is_distributed: bool) -> None:
        self.is_distributed = is_distributed
        self._sharded = Sharded(ppo, is_distributed=is_distributed)
        self._shapes = shapes
        self._states: dict[int, TrainState] = {}
        self.workers = WorkerPool(
            self._load_state, self._run_local_update, self._gather_local_state
        )

    def broadcast_state(self, update_index: int, state: TrainState) -> None:
        """Send `state` to every process and compile the update. Verify that the programs match."""
        arguments = [(update_index, TRAINING_CODEC.encode_state(state))] * len(
            self.workers.capacities
        )
        if len(set(self.workers.run_each(self._load_state, arguments))) > 1:
            raise InputError(
                f"the processes differ in the code or files of their recipe; {MISMATCH_HINT}"
            )

    def _load_state(self, update_index: int, arrays: dict[str, np.ndarray]) -> str:
        sharded_ppo = self._sharded
        state = self._states[update_index] = sharded_ppo.place(
            TRAINING_CODEC.decode_state(arrays, self._shapes)
        )
        if self.is_distributed:
            # Gloo connects at the first collective, and would time out if a peer were compiling.
            with suppress_output(STDOUT_DESCRIPTOR):  # Gloo prints a line for each connection
                jax.block_until_ready(sharded_ppo.gather_state(state))
        sharded_ppo.compile_update(state)
        if not self.is_distributed:
            return ""
        program_text = sharded_ppo.get_program_text(state)
        return compute_text_digest([program_text, compute_tree_digest(sharded_ppo.ppo)])

    def run_update(self, update_index: int) -> tuple[UpdateMetrics, Any]:
        """Run one update from the state at `update_index`. Return its metrics and the weights."""
        return self.workers.run_all(self._run_local_update, update_index)

    def _run_local_update(self, update_index: int) -> tuple[UpdateMetrics, Any]:
        state, metrics = self._sharded.update(self._states[update_index])
        self._states = {update_index: self._states[update_index], update_index + 1: state}
        return jax.device_get((metrics, state.learner.weights))

    def gather_state(self, update_index: int) -> TrainState:
        return self.workers.run_all(self._gather_local_state, update_index)

    def _gather_local_state(self, update_index: int) -> TrainState:
        return self._sharded.gather_state(self._states[update_index])

    def get_policy(self, update_index: int) -> Policy:
        return jax.device_get(self._sharded.ppo.policy(self._states[update_index]))
