"""Results of tracing, stored beside JAX's compilation cache so that a later process skips it."""

import json
import os
import uuid
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
from jax.extend.backend import register_backend_cache

from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.execution.descriptions import UserCodeError
from sf3d_jax.execution.fingerprints import compute_fingerprints
from sf3d_jax.execution.provenance import compute_source_digest

SUBDIRECTORY = "traced"
FORWARD_COMPATIBILITY_OPTION = "jax_export_ignore_forward_compatibility"  # set while exporting


class DiskCache:
    """Entries that are valid for one version of the source, the libraries and JAX's settings.

    `jax.clear_caches()` signals that code was patched, and disables this cache for the process.
    """

    def __init__(self) -> None:
        self._is_cleared = False
        register_backend_cache(self, "sf3d_jax disk cache")

    def cache_clear(self) -> None:
        """Disable the cache. `jax.clear_caches()` calls this method."""
        self._is_cleared = True

    def get_or_create(self, key: Any, create_content: Callable[[], bytes]) -> bytes | None:
        """Return the entry for the JSON value `key`, and replace a missing, stale or corrupt one.

        Return None without calling `create_content` if the cache is disabled or user code was
        patched into the package.
        """
        directory = self._get_directory()
        if directory is None:
            return None
        try:
            fingerprints = compute_fingerprints()
        except UserCodeError:
            return None
        path = directory / compute_text_digest([json.dumps(key), *_describe_environment()])
        with suppress(OSError, ValueError, zlib.error):  # zlib verifies a checksum
            header, _, content = zlib.decompress(path.read_bytes()).partition(b"\n")
            stored_fingerprints = json.loads(header)
            if all(
                stored_fingerprints.get(name, value) == value
                for name, value in fingerprints.items()
            ):
                return content
        content = create_content()
        try:
            directory.mkdir(parents=True, exist_ok=True)
            write_atomically(
                path, zlib.compress(json.dumps(fingerprints).encode() + b"\n" + content)
            )
        except OSError as error:
            warnings.warn(f"cannot write to the cache {directory}: {error.strerror}", stacklevel=1)
        return content

    def _get_directory(self) -> Path | None:
        settings = jax.config.values
        directory = settings["jax_compilation_cache_dir"]
        is_local = directory and "://" not in directory
        if self._is_cleared or not (is_local and settings["jax_enable_compilation_cache"]):
            return None
        return Path(directory) / SUBDIRECTORY


DISK_CACHE = DiskCache()


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` completely or not at all, even if several processes write it concurrently."""
    temporary_path = path.with_name(f"{uuid.uuid4()}.unfinished")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _describe_environment() -> list[str]:
    settings = jax.config.values | {FORWARD_COMPATIBILITY_OPTION: None}
    return [
        compute_source_digest(),
        *(library.__version__ for library in (jax, jaxlib, flax, np)),
        repr(sorted(settings.items())),
        os.environ.get("XLA_FLAGS", ""),
        jax.default_backend(),
        jax.local_devices()[0].device_kind,
    ]
