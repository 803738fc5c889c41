"""`RunDirectoryFormat`: the manifest format and identity check of a run directory."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sf3d_jax.core.differences import format_differences
from sf3d_jax.core.storage import TEMPORARY_SUFFIX
from sf3d_jax.errors import InputError

MANIFEST_FILE = "manifest.json"
LOCK_FILE = ".lock"


@dataclass(frozen=True)
class RunDirectoryFormat:
    """A kind of run. Two runs are the same if their manifests have equal `config` and `run`."""

    name: str
    version: int
    display_name: str
    partial_result_patterns: tuple[str, ...]  # globs; if none matches, the directory is reusable
    output_files: tuple[str, ...]  # all exist in a complete run
    digested_files: tuple[str, ...] = ()  # a complete manifest has their digests under `files`
    temporary_directories: tuple[str, ...] = ()  # deleted once the run is complete

    def build_manifest(self, config: Any, run: Any) -> dict[str, Any]:
        header = {"format": self.name, "format_version": self.version, "complete": False}
        return header | {"config": config, "run": run}

    def read_manifest(self, directory: Path) -> dict[str, Any]:
        """Return the manifest in `directory`. Raise `InputError` for another format or version."""
        try:
            manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
            is_valid = manifest["format"] == self.name
            is_valid = is_valid and {"complete", "config", "run"} <= manifest.keys()
            version_offset = is_valid and manifest["format_version"] - self.version
        except OSError, ValueError, KeyError, TypeError, RecursionError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{directory}: not a {self.display_name} directory of sf3d "
                f"(it has no readable {MANIFEST_FILE} of that format)"
            )
        if version_offset:
            hint = "upgrade sf3d-jax" if version_offset > 0 else "run it again in a new directory"
            raise InputError(
                f"{directory}: has format version {manifest['format_version']}; {hint}"
            )
        return manifest

    def check_directory(self, directory: Path, manifest: dict[str, Any]) -> bool:
        """Return whether `directory` contains the complete run that `manifest` describes.

        Raise `InputError` if it contains unrelated files or the results of a different run.
        """
        entries = {entry.name for entry in directory.iterdir()} if directory.exists() else set()
        if entries <= {LOCK_FILE, MANIFEST_FILE + TEMPORARY_SUFFIX}:
            return False
        if MANIFEST_FILE not in entries:
            raise InputError(
                f"{directory}: contains files that sf3d did not create; "
                "choose a new or empty directory"
            )
        stored_manifest = self.read_manifest(directory)
        partial_results = map(directory.rglob, self.partial_result_patterns)
        if not (stored_manifest["complete"] or any(map(any, partial_results))):
            return False
        # Compare only the keys that identify this run.
        if isinstance(stored_manifest["run"], Mapping):
            stored_manifest["run"] = {
                key: stored_manifest["run"].get(key) for key in manifest["run"]
            }
        changes = (
            format_differences(stored_manifest[key], manifest[key]) for key in ("config", "run")
        )
        if differences := "; ".join(filter(None, changes)):
            raise InputError(
                f"{directory}: contains a run with other settings ({differences}); "
                "choose another directory"
            )
        return stored_manifest["complete"] and entries >= set(self.output_files)
