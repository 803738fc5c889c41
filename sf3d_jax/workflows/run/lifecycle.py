"""`open_run`: the lifecycle of a run directory, shared by all workflows."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from sf3d_jax.cluster.process_group import exit_if_worker
from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.storage import FileContent, compute_file_digest, write_file_atomically
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.run.directory_format import LOCK_FILE, MANIFEST_FILE, RunDirectoryFormat


@dataclass
class ActiveRun:
    """A run inside its `open_run` block. If `directory` is None, nothing is stored."""

    run_format: RunDirectoryFormat
    manifest: dict[str, Any]
    directory: Path | None
    _exit_stack: ExitStack
    was_complete: bool = False  # `directory` held this run, complete, when it was locked
    _is_locked: bool = False
    _has_new_output: bool = False

    def acquire_lock(self) -> None:
        """Lock `directory`, and write `manifest` unless the run is complete. Idempotent.

        Raise `InputError`, without modifying `directory`, if it contains anything but this run.
        """
        if self.directory is None or self._is_locked:
            return
        try:
            self.run_format.check_directory(self.directory, self.manifest)
            self.directory.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.directory / LOCK_FILE, blocking=False)
            self._exit_stack.enter_context(lock)
        except filelock.Timeout:
            raise InputError(
                f"{self.directory}: another run is writing to this directory; "
                "wait for it to finish or choose another directory"
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.directory}: cannot be used as an output directory: {error.strerror}"
            ) from None
        # Another run may have written to the directory between the first check and the lock.
        self.was_complete = self.run_format.check_directory(self.directory, self.manifest)
        self._is_locked = True
        if not self.was_complete:
            write_file_atomically(self.directory / MANIFEST_FILE, self.manifest)

    def write_output(self, name: str, content: FileContent) -> None:
        """Write the file `name` in `directory` atomically. Do nothing if `directory` is None."""
        if self.directory:
            write_file_atomically(self.directory / name, content)
            self._has_new_output = True

    def _mark_complete(self) -> None:
        """Write the complete manifest after all outputs, and only then delete partial results."""
        if self.directory is None:
            return
        if self._has_new_output or not self.was_complete:
            self.manifest = self.manifest | {"complete": True}
            if names := self.run_format.digested_files:
                self.manifest["files"] = {
                    name: compute_file_digest(self.directory / name) for name in names
                }
            write_file_atomically(self.directory / MANIFEST_FILE, self.manifest)
        for name in self.run_format.temporary_directories:
            shutil.rmtree(self.directory / name, ignore_errors=True)


@contextmanager
def open_run(
    run_format: RunDirectoryFormat,
    manifest: dict[str, Any],
    out: str | Path | None,
    out_root: str | Path | None = None,
    name_prefix: str = "run",
    *,
    workers: WorkerPool | None = None,
    defer_lock: bool = False,
) -> Iterator[ActiveRun]:
    """Lock the directory of the run that `manifest` describes, and mark it complete on exit.

    The directory is `out`, else `out_root/<name_prefix>-<digest of the run>`, else None. Only
    process 0 of a group opens it; the others serve `workers`, if given. With `defer_lock`, the
    block calls `acquire_lock` before it writes. An exception leaves the run resumable.
    """
    directory = None if out is None else expand_path(out)
    if directory is None and out_root is not None:
        identity = json.dumps([manifest["config"], manifest["run"]]).encode()
        digest = hashlib.sha256(identity).hexdigest()[:8]
        directory = expand_path(out_root) / f"{name_prefix}-{digest}"
    if workers:
        workers.join_job(lambda: manifest["config"] | manifest["run"], out=directory)
    elif directory:
        exit_if_worker()
    with ExitStack() as exit_stack:
        run = ActiveRun(run_format, manifest, directory, exit_stack)
        if not defer_lock:
            run.acquire_lock()
        yield run
        run._mark_complete()
