"""Serialization of a `Source` as a versioned, pickle-free .npz archive.

The archive contains a JSON header and three arrays, which concatenate the rows of all lanes, all
edges and all tracks. The header stores the row count of each lane, edge and track.
"""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.storage import write_new_file
from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import prefix_input_errors
from sf3d_jax.formats.source import Lane, LaneUse, Source, Track, TrackKind, TrackMotion
from sf3d_jax.formats.validation import check_source

FORMAT_NAME = "sf3d-scene"
FORMAT_VERSION = 1
HEADER_MEMBER_NAME = f"{FORMAT_NAME}.npy"
MAX_UNCOMPRESSED_BYTES = 600_000_000  # exceeds the size of any scene that passes validation
MAX_HEADER_BYTES = 50_000_000
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
CORRUPTION_ERRORS = (*ZIP_ERRORS, KeyError, ValueError, TypeError, SyntaxError, TokenError)


class LaneMetadata(BaseModel):
    name: str
    use: LaneUse
    successors: tuple[NonNegativeInt, ...]
    rows: PositiveInt


class TrackMetadata(BaseModel):
    name: str
    kind: TrackKind
    motion: TrackMotion
    ego: bool
    length: float
    width: float
    height: float | None
    goal: tuple[float, float] | None
    via: list[tuple[float, float]] | None = None
    rows: PositiveInt


class SceneArchiveHeader(BaseModel):
    format: str
    format_version: int
    name: str
    source_format: str
    ignored: tuple[str, ...]
    lanes: list[LaneMetadata]
    edges: list[PositiveInt]  # row count of each edge
    tracks: list[TrackMetadata]


def save_source(source: Source, path: str | Path) -> None:
    """Atomically save a scene as an .npz archive, which `read_sources` restores exactly.

    Equal scenes produce identical bytes.

    Args:
        source: The scene to validate and save.
        path: The output file. Missing parent directories are created.

    Raises:
        InputError: If `source` is invalid, or `path` is not writable or already exists with
            different content.
    """
    with prefix_input_errors(f"{path}: cannot save {source.name}"):
        check_source(source)
    header = json.dumps(_build_header(source).model_dump(), allow_nan=False)
    lanes = [
        np.column_stack([lane.left, lane.right, lane.friction, lane.speed_limit])
        for lane in source.lanes
    ]
    tracks = [
        np.column_stack([track.time, track.position, track.heading, track.speed])
        for track in source.tracks
    ]
    arrays: dict[str, np.ndarray] = {
        HEADER_MEMBER_NAME: np.frombuffer(header.encode(), np.uint8),
        "lanes.npy": _concatenate_rows(lanes, 8),
        "edges.npy": _concatenate_rows(source.edges, 3),
        "tracks.npy": _concatenate_rows(tracks, 6),
    }

    # Members are uncompressed, because compressed bytes would depend on the zlib build.
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(name)  # has the fixed default timestamp of 1980
            entry.create_system = 3  # Unix, regardless of the platform
            with archive.open(entry, "w") as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)
    write_new_file(expand_path(path), content.getvalue())


def is_scene_archive(head: bytes) -> bool:
    """Return whether the file prefix `head` starts a zip whose first member is the scene header."""
    return head.startswith(b"PK\x03\x04") and head[30:].startswith(HEADER_MEMBER_NAME.encode())


def read_scene_archive(path: Path) -> Source:
    """Read the archive `path`; raise `InputError` if it is corrupt, too large or too new."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                limit_text = f"{MAX_UNCOMPRESSED_BYTES / 1e6:.0f} MB"
                raise InputError(f"{path}: has an uncompressed size over the {limit_text} limit")
            if (header_size := archive.getinfo(HEADER_MEMBER_NAME).file_size) > MAX_HEADER_BYTES:
                raise ValueError(
                    f"the header exceeds {MAX_HEADER_BYTES:,} bytes, got {header_size:,}"
                )
            fields = json.loads(_read_array(archive, HEADER_MEMBER_NAME, "u1").tobytes())
            _check_version(fields, path)
            return _read_source(SceneArchiveHeader.model_validate(fields), archive)
    except InputError:
        raise
    except CORRUPTION_ERRORS:
        raise InputError(
            f"{path}: is a corrupt or truncated scene archive; import the original file again"
        ) from None


def _check_version(fields: Any, path: Path) -> None:
    if not isinstance(fields, dict) or fields["format"] != FORMAT_NAME:
        raise ValueError(f"expected the `format` {FORMAT_NAME!r}, got {fields!r:.100}")
    if not isinstance(version := fields["format_version"], int) or version < 1:
        raise ValueError(f"`format_version` must be a positive integer, got {version!r:.40}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {version}, newer than {FORMAT_VERSION}; upgrade sf3d-jax"
        )


def _build_header(source: Source) -> SceneArchiveHeader:
    return SceneArchiveHeader(
        format=FORMAT_NAME,
        format_version=FORMAT_VERSION,
        name=source.name,
        source_format=source.format,
        ignored=source.ignored,
        lanes=[
            LaneMetadata(
                name=lane.name, use=lane.use, successors=lane.successors, rows=len(lane.left)
            )
            for lane in source.lanes
        ],
        edges=[len(edge) for edge in source.edges],
        tracks=[
            TrackMetadata(
                name=track.name,
                kind=track.kind,
                motion=track.motion,
                ego=track.ego,
                length=track.length,
                width=track.width,
                height=None if np.isnan(track.height) else track.height,
                goal=None if track.goal is None else (track.goal[0], track.goal[1]),
                via=None if track.via is None else track.via.tolist(),
                rows=len(track.time),
            )
            for track in source.tracks
        ],
    )


def _read_source(header: SceneArchiveHeader, archive: zipfile.ZipFile) -> Source:
    lane_arrays = _read_row_groups(archive, "lanes.npy", [lane.rows for lane in header.lanes], 8)
    step_counts = [track.rows for track in header.tracks]
    track_arrays = _read_row_groups(archive, "tracks.npy", step_counts, 6)
    lanes = tuple(
        Lane(
            lane.name, rows[:, :3], rows[:, 3:6], rows[:, 6], rows[:, 7], lane.successors, lane.use
        )
        for lane, rows in zip(header.lanes, lane_arrays, strict=True)
    )
    tracks = tuple(
        Track(
            **track.model_dump(exclude={"height", "goal", "via", "rows"}),
            height=np.nan if track.height is None else track.height,
            goal=None if track.goal is None else np.array(track.goal),
            via=np.array(track.via) if track.via else None,
            time=rows[:, 0],
            position=rows[:, 1:4],
            heading=rows[:, 4],
            speed=rows[:, 5],
        )
        for track, rows in zip(header.tracks, track_arrays, strict=True)
    )
    edges = tuple(_read_row_groups(archive, "edges.npy", header.edges, 3))
    return Source(header.name, header.source_format, lanes, tracks, edges, header.ignored)


def _concatenate_rows(arrays: Sequence[FloatArray], column_count: int) -> FloatArray:
    return np.ascontiguousarray(np.concatenate([np.empty((0, column_count)), *arrays]), "<f8")


def _read_row_groups(
    archive: zipfile.ZipFile, name: str, row_counts: list[int], column_count: int
) -> list[FloatArray]:
    if (array := _read_array(archive, name, "<f8")).shape != (sum(row_counts), column_count):
        raise ValueError(
            f"{name}: expected shape {sum(row_counts), column_count}, got {array.shape}"
        )
    return [
        array[start_row:end_row] for start_row, end_row in pairwise([0, *accumulate(row_counts)])
    ]


def _read_array(archive: zipfile.ZipFile, name: str, dtype: str) -> FloatArray:
    """Read the member `name`. Unlike `np.load`, verify the CRC first and never over-allocate."""
    member = io.BytesIO(archive.read(name))
    np.lib.format.read_magic(member)
    shape, fortran_order, stored_dtype = np.lib.format.read_array_header_1_0(member)
    values = np.frombuffer(member.read(), dtype)
    if stored_dtype != dtype or fortran_order or values.size != math.prod(shape):
        raise ValueError(
            f"{name}: expected {math.prod(shape)} {dtype} values in C order, "
            f"got {values.size} {stored_dtype} values with {fortran_order=}"
        )
    return values.reshape(shape).copy()
