"""Lazy loading of scenes from a file or directory, with format detection by file content."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.storage import TEMPORARY_SUFFIX
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import UnsupportedFormatError, prefix_input_errors
from sf3d_jax.formats.registry import InputFile, detect_format
from sf3d_jax.formats.scenic import is_scenic
from sf3d_jax.formats.source import Source
from sf3d_jax.formats.validation import check_source
from sf3d_jax.formats.xml import XML_ENTITIES_MESSAGE, peek_xml

MAX_LISTED_FILES = 5
OPENSCENARIO_MESSAGE = (
    "is an OpenSCENARIO file, which must be passed directly to eval, inspect or generate"
)


def read_sources(path: str | Path) -> Iterator[Source]:
    """Lazily read and validate the scenes of a file or directory.

    Args:
        path: A file in a supported format, or a directory, which is traversed depth-first in name
            order. Hidden, temporary and unsupported files in a directory are skipped, and listed
            in `Source.ignored` of the next scene, or of the last scene if none follows.

    Yields:
        One `Source` per scene; there is at least one.

    Raises:
        InputError: If `path` is unreadable or contains no scene, or a file is malformed. The
            scenes that precede the error are yielded first.
    """
    path = expand_path(path)
    with _translate_read_errors(path):
        is_directory = path.is_dir()
    yield from _read_directory(path) if is_directory else _read_file(path)


def read_source(path: str | Path, index: int = 0) -> Source:
    """Return the scene at the zero-based `index` in the file or directory `path`."""
    scene_count = 0
    for scene_count, source in enumerate(read_sources(path), 1):
        if scene_count == index + 1:
            return source
    raise InputError(f"index: expected 0 to {scene_count - 1} for {path}, got {index}")


def is_openscenario(path: str | Path) -> bool:
    """Return whether `path` is an OpenSCENARIO file, whose script a `Source` cannot represent."""
    try:
        return expand_path(path).is_file() and peek_xml(expand_path(path))[0] == "OpenSCENARIO"
    except OSError, ValueError:
        return False


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file or directory") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from None


def _read_file(path: Path) -> Iterator[Source]:
    with _translate_read_errors(path):
        if not path.is_file():
            path.stat()  # raises if the path is missing or inaccessible
            raise UnsupportedFormatError(path, "is not a regular file")
        file = InputFile(path)
        if (file_format := detect_format(file)) is None:
            raise UnsupportedFormatError(path, _describe_unknown_file(file))
        content = file_format.read(file)
        for location, source in [(str(path), content)] if isinstance(content, Source) else content:
            with prefix_input_errors(location):
                check_source(source)
            yield source


def _describe_unknown_file(file: InputFile) -> str:
    """Return the reason why no format matches `file`."""
    if not file.head:
        return "is empty"
    if file.head.startswith(b"\x1f\x8b"):
        return "is compressed with gzip and must be decompressed first"
    if is_scenic(file.path):
        return "is a Scenic program, which is executed only if passed directly to eval or inspect"
    root_tag, has_entities = peek_xml(file.path)
    if has_entities:
        return XML_ENTITIES_MESSAGE
    if root_tag == "OpenSCENARIO":
        return OPENSCENARIO_MESSAGE
    if root_tag:
        return f"is XML with the unsupported root element <{root_tag[:40]}>"
    return "has an unrecognized format or a truncated header"


def _read_directory(directory: Path) -> Iterator[Source]:
    skipped_paths: list[str] = []
    # One scene is buffered, so that the last scene can list the skipped files that follow it.
    buffered_source = None
    try:
        for source in _iter_directory_sources(directory, skipped_paths):
            if buffered_source is not None:
                yield buffered_source
            buffered_source = _add_skipped_note(source, skipped_paths)
            skipped_paths.clear()
    except InputError:
        if buffered_source is not None:
            yield _add_skipped_note(buffered_source, skipped_paths)
        raise
    if buffered_source is None:
        detail = f", only {_format_paths(skipped_paths)}" if skipped_paths else ""
        raise UnsupportedFormatError(directory, f"contains no file in a supported format{detail}")
    yield _add_skipped_note(buffered_source, skipped_paths)


def _iter_directory_sources(directory: Path, skipped_paths: list[str]) -> Iterator[Source]:
    """Yield the scenes in `directory` depth-first, appending skipped files to `skipped_paths`."""
    stack = [directory]
    visited_directories = set()
    while stack:
        path = stack.pop()
        is_hidden = path != directory and (
            path.name.startswith(".") or path.name.endswith(TEMPORARY_SUFFIX)
        )
        with _translate_read_errors(path):
            if not is_hidden and path.is_dir():
                if path.resolve() not in visited_directories:  # symbolic links can form cycles
                    visited_directories.add(path.resolve())
                    stack += sorted(path.iterdir(), key=lambda entry: entry.name, reverse=True)
                continue
        try:
            if not is_hidden:
                yield from _read_file(path)
                continue
        except UnsupportedFormatError:
            pass
        skipped_paths.append(path.relative_to(directory).as_posix())


def _format_paths(paths: list[str]) -> str:
    suffix = ", and more" if len(paths) > MAX_LISTED_FILES else ""
    return ", ".join(paths[:MAX_LISTED_FILES]) + suffix


def _add_skipped_note(source: Source, skipped_paths: list[str]) -> Source:
    if not skipped_paths:
        return source
    noun = "files" if len(skipped_paths) > 1 else "file"
    note = f"{len(skipped_paths)} other {noun} in the directory ({_format_paths(skipped_paths)})"
    return replace(source, ignored=(*source.ignored, note))
