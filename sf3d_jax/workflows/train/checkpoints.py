"""Orbax checkpoints of the full training state, for bit-exact resumption."""

import json
import shutil
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import jax
import orbax.checkpoint as ocp

from sf3d_jax.core.storage import compute_file_digest, translate_write_errors, write_file_atomically
from sf3d_jax.learn.ppo import TrainState
from sf3d_jax.workflows.run.checkpoint import CheckpointCodec, translate_checkpoint_errors

CHECKPOINT_DIRECTORY, STATE_DIRECTORY, METADATA_FILENAME = "checkpoints", "state", "notes.json"
MAX_CHECKPOINT_COUNT = 2
TRAINING_CODEC = CheckpointCodec(partial(jax.tree_util.keystr, simple=True, separator="-"))


@dataclass(frozen=True)
class TrainingProgress:
    """The update, decision and time counters of a run."""

    update: int = 0
    decisions: int = 0
    seconds: float = 0.0  # time in updates, excluding compilation


class CheckpointManager:
    """Stores the latest checkpoints of a run, each in a directory named after its update index.

    A checkpoint is complete once its metadata file exists. That file has a digest of each file.
    """

    def __init__(self, run_directory: Path) -> None:
        self.directory = run_directory / CHECKPOINT_DIRECTORY

    def save_state(self, state: TrainState, progress: TrainingProgress) -> None:
        path = self.directory / str(progress.update)
        if (path / METADATA_FILENAME).exists():
            return
        with translate_write_errors(path), _create_checkpointer() as checkpointer:
            shutil.rmtree(path, ignore_errors=True)
            checkpointer.save(path.resolve() / STATE_DIRECTORY, TRAINING_CODEC.encode_state(state))
        write_file_atomically(
            path / METADATA_FILENAME,
            {"position": asdict(progress), "files": _compute_digests(path)},
        )
        for stale_path in self._list_complete_checkpoints()[:-MAX_CHECKPOINT_COUNT]:
            shutil.rmtree(stale_path, ignore_errors=True)

    def restore_state(self, initial_state: TrainState) -> tuple[TrainState, TrainingProgress]:
        """Load the latest checkpoint. If there is none, return `initial_state`."""
        if not self._list_complete_checkpoints():
            return initial_state, TrainingProgress()
        path = self._list_complete_checkpoints()[-1]
        expected_arrays = TRAINING_CODEC.encode_state(initial_state)
        with translate_checkpoint_errors(path, OSError, ValueError, KeyError, TypeError):
            metadata = json.loads((path / METADATA_FILENAME).read_bytes())
            progress = TrainingProgress(**metadata["position"])
            if metadata["files"] != _compute_digests(path) or str(progress.update) != path.name:
                raise ValueError("its files do not match its metadata")
            with _create_checkpointer() as checkpointer:
                arrays = checkpointer.restore(path.resolve() / STATE_DIRECTORY, expected_arrays)
            for name, expected_array in expected_arrays.items():
                if arrays[name].shape != expected_array.shape:
                    raise ValueError(
                        f"expected shape {expected_array.shape}, got {arrays[name].shape} "
                        f"for {name}"
                    )
        return TRAINING_CODEC.decode_state(arrays, initial_state), progress

    def _list_complete_checkpoints(self) -> list[Path]:
        paths = (file.parent for file in self.directory.glob(f"*/{METADATA_FILENAME}"))
        numbered_paths = (path for path in paths if path.name.isdecimal())
        return sorted(numbered_paths, key=lambda path: int(path.name))


def _create_checkpointer() -> ocp.StandardCheckpointer:
    """Create a checkpointer that involves only this process, even in a multi-process run."""
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    return ocp.StandardCheckpointer(multiprocessing_options=options)


def _compute_digests(path: Path) -> dict[str, str]:
    files = sorted(file for file in (path / STATE_DIRECTORY).rglob("[!.]*") if file.is_file())
    return {file.relative_to(path).as_posix(): compute_file_digest(file) for file in files}
