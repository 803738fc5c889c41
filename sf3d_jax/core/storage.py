"""Atomic file writes."""

import hashlib
import json
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from sf3d_jax.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

DIGEST_INDEX_FILE = ".written"
TEMPORARY_SUFFIX = ".unfinished"  # suffix of a file that is being written

type FileContent = str | bytes | dict[str, Any] | Callable[[IO[bytes]], Any]


def sanitize_filename(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", name, flags=re.ASCII)[-60:]


def write_file_atomically(path: Path, content: FileContent) -> None:
    """Write `content` atomically: a string, bytes, a dict as JSON, or a writer's output."""
    if isinstance(content, dict):
        content = json.dumps(content, indent=2, allow_nan=False) + "\n"
    temporary_path = path.with_name(path.name + TEMPORARY_SUFFIX)
    with translate_write_errors(path):
        with temporary_path.open("wb") as file:
            if isinstance(content, str | bytes):
                file.write(content.encode() if isinstance(content, str) else content)
            else:
                content(file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)


def write_parquet(path: Path, table: pa.Table) -> None:
    """Write `table` as a compressed Parquet file with page checksums."""
    import pyarrow as pa  # deferred, since most importers of this module write no table
    import pyarrow.parquet as pq

    # Dictionary encoding of measured values doubles the write time and enlarges the file.
    string_columns = [field.name for field in table.schema if pa.types.is_string(field.type)]
    options = {"compression": "zstd", "use_dictionary": string_columns, "write_page_checksum": True}
    write_file_atomically(path, partial(pq.write_table, table, **options))


def write_new_file(path: Path, content: bytes) -> None:
    """Write `path` and create its parents. Raise `InputError` if it has different content."""
    with translate_write_errors(path):
        if path.exists() and path.read_bytes() != content:
            raise InputError(
                f"{path}: already exists with different content; delete it or change --out"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
    write_file_atomically(path, content)


def write_managed_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` under `directory`, or none if one would replace an unmanaged file.

    An index file stores the digest of every file written, so edited files are also protected.
    """
    index_path = directory / DIGEST_INDEX_FILE
    with translate_write_errors(index_path):
        known_digests = (
            set(index_path.read_text("ascii", "replace").split()) if index_path.exists() else set()
        )
        known_digests |= {hashlib.sha256(content).hexdigest() for content in files.values()}
        for path in (directory / name for name in files):
            if path.exists() and compute_file_digest(path) not in known_digests:
                raise InputError(
                    f"{path}: existing file was not written by sf3d or was modified; "
                    "move it or pass a different --out"
                )
    write_file_atomically(index_path, "\n".join(sorted(known_digests)))
    for name, content in files.items():
        with translate_write_errors(directory / name):
            (directory / name).parent.mkdir(exist_ok=True)
        write_file_atomically(directory / name, content)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from None


@contextmanager
def defer_sigint() -> Iterator[None]:
    """Defer SIGINT (Ctrl-C) until the block exits."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending_signals: list[int] = []
    previous_handler = signal.signal(
        signal.SIGINT, lambda signal_number, frame: pending_signals.append(signal_number)
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if pending_signals:
        signal.raise_signal(signal.SIGINT)
