"""Adversary training that writes a checkpoint after each stage and resumes from it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np

from sf3d_jax.core.storage import write_file_atomically
from sf3d_jax.workflows.adversary.training import Adversary, AdversaryTrainer
from sf3d_jax.workflows.run.checkpoint import CheckpointCodec, translate_checkpoint_errors

CHECKPOINT_FILE = "adversary.npz"
ADVERSARY_CODEC = CheckpointCodec(jax.tree_util.keystr)


def train_with_checkpoints(
    trainer: AdversaryTrainer,
    directory: Path | None,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Adversary:
    path = directory and directory / CHECKPOINT_FILE
    state = trainer.initial_state
    if path and path.exists():
        # The errors that zipfile and NumPy raise for corrupt data have no narrower base class.
        with translate_checkpoint_errors(path, Exception), np.load(path, allow_pickle=False) as npz:
            state = ADVERSARY_CODEC.decode_state(npz, state)
        state = state.replace(completed_stage_count=int(state.completed_stage_count))
    for stage_state in trainer.run_stages(state, progress):
        state = stage_state
        if path:
            arrays = ADVERSARY_CODEC.encode_state(stage_state)
            write_file_atomically(path, partial(np.savez, **arrays))
    return trainer.build_adversary(state)
